//! The engine's state for each endpoint: reading its stream, failing it and closing it.

use std::any::Any;
use std::io::Read;
use std::sync::Arc;

use rivelet_core::Piece;
use rivelet_core::drive::after_unlock;

use super::{Engine, Owner, WaitKey};
use crate::worker::{Destination, EndpointParams};
use crate::{EndpointId, Error, Lane, Status, Worker};

/// The caller's own value for an endpoint.
pub(crate) type UserData = Arc<dyn Any + Send + Sync>;

/// How much capacity a stream's buffer keeps once it has been emptied.
const SPARE_CAPACITY: usize = 1 << 20;

/// The wait queues of an endpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EndpointWaitKeys {
    /// Notified when its stream has new bytes, and when it fails.
    pub(crate) on_bytes: WaitKey,
    pub(crate) on_failure: WaitKey,
}

pub(super) struct EndpointState {
    pub(super) data: UserData,
    /// How many of its requests are in flight.
    pub(super) in_flight: usize,
    failure: Option<Error>,
    wait_keys: EndpointWaitKeys,
    /// The waiter of a graceful close, while that is draining the requests in flight.
    closing: Option<WaitKey>,
}

fn is_stream_full(worker: &mut Worker, endpoint: EndpointId, limit: usize) -> bool {
    worker
        .unread(endpoint)
        .is_ok_and(|unread| unread.len() >= limit)
}

impl Engine {
    pub(crate) fn open(
        &mut self,
        destination: Destination<'_>,
        params: EndpointParams,
        data: &UserData,
    ) -> Result<(EndpointId, EndpointWaitKeys), Error> {
        let endpoint = self.worker.open(destination, params)?;
        let wait_keys = EndpointWaitKeys {
            on_bytes: self.waiters.open(),
            on_failure: self.waiters.open(),
        };
        let state = EndpointState {
            data: data.clone(),
            in_flight: 0,
            failure: None,
            wait_keys,
            closing: None,
        };
        self.endpoints.insert(endpoint, state);
        self.worker.start_stream(endpoint);
        // A process id means something only on this host, and a shared-memory lane proves that.
        if let Destination::Worker(address) = destination
            && let Some(pid) = address.process.other_pid()
            && let Ok(lanes) = self.worker.lanes(endpoint)
            && lanes.iter().any(Lane::is_shared_memory)
        {
            self.process_watch.add(&self.epoll, endpoint, pid);
        }
        Ok((endpoint, wait_keys))
    }

    /// Fails if the endpoint has failed or is closed.
    pub(crate) fn check_endpoint(&self, endpoint: EndpointId) -> Result<(), Error> {
        let state = self
            .endpoints
            .get(&endpoint)
            .ok_or(Error::Stale("endpoint"))?;
        match &state.failure {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    pub(super) fn handle_stream_readable(&mut self, endpoint: EndpointId) {
        if let Some(state) = self.endpoints.get(&endpoint) {
            self.waiters.notify(state.wait_keys.on_bytes);
        }
        if is_stream_full(&mut self.worker, endpoint, self.queue_limit) {
            self.pause();
        }
    }

    pub(super) fn has_full_stream(&mut self) -> bool {
        self.endpoints
            .keys()
            .any(|&endpoint| is_stream_full(&mut self.worker, endpoint, self.queue_limit))
    }

    /// Moves stream bytes to `targets` once there are `least` of them, and returns how many.
    /// Bytes that came before a failure can still be read.
    pub(crate) fn read_stream(
        &mut self,
        endpoint: EndpointId,
        targets: &mut [Piece],
        least: usize,
    ) -> Result<Option<usize>, Error> {
        Error::check_len(least, "this worker's queue limit", self.queue_limit)?;
        if self.worker.unread(endpoint)?.len() < least {
            self.check_endpoint(endpoint)?;
            return Ok(None);
        }
        let mut unread = self.worker.unread(endpoint)?;
        let before = unread.len();
        for target in targets {
            let len = target.len().min(unread.len());
            unread
                .read_exact(&mut target.bytes_mut()?[..len])
                .expect("the length was checked");
        }
        if unread.is_empty() {
            unread.shrink_to(SPARE_CAPACITY);
        }
        Ok(Some(before - unread.len()))
    }

    /// Fails an endpoint and all its requests. Only its first failure counts.
    pub(super) fn fail(&mut self, endpoint: EndpointId, error: &Error) {
        let Some(state) = self.endpoints.get_mut(&endpoint) else {
            return;
        };
        if state.failure.is_some() {
            return;
        }
        state.failure = Some(error.clone());
        self.waiters.notify(state.wait_keys.on_bytes);
        self.waiters.notify(state.wait_keys.on_failure);
        self.fail_requests(Owner::Endpoint(endpoint), error);
        self.continue_close(endpoint);
    }

    /// Accounts for a completed request. `implicit_failure` is the error of an implicit operation,
    /// which has no waiter. It fails the endpoint, so that no flush can hide it.
    pub(super) fn handle_endpoint_completion(
        &mut self,
        endpoint: EndpointId,
        implicit_failure: Option<Error>,
    ) {
        if let Some(state) = self.endpoints.get_mut(&endpoint) {
            state.in_flight -= 1;
        }
        match implicit_failure {
            Some(error) => self.fail(endpoint, &error),
            None => self.continue_close(endpoint),
        }
    }

    /// Starts a graceful close, which first drains the endpoint's requests. UCX's own flush does not
    /// wait for a rendezvous that the peer has yet to fetch, and its close would cancel that.
    pub(crate) fn close(&mut self, endpoint: EndpointId) -> WaitKey {
        let key = self.waiters.open();
        if let Some(state) = self.endpoints.get_mut(&endpoint) {
            state.closing = Some(key);
            self.worker.discard_stream(endpoint);
            self.waiters.close(state.wait_keys.on_bytes);
        }
        self.continue_close(endpoint);
        key
    }

    /// Finishes a graceful close, if one is under way and the endpoint has drained or failed.
    fn continue_close(&mut self, endpoint: EndpointId) {
        let Some(state) = self.endpoints.get(&endpoint) else {
            return;
        };
        let Some(key) = state.closing else {
            return;
        };
        if let Some(error) = &state.failure {
            self.waiters.set_result(key, Err(error.clone()));
        } else if state.in_flight == 0 {
            self.start_on(key, Owner::Nobody, |worker, token| {
                worker.close_flushed(endpoint, token)
            });
        } else {
            return;
        }
        self.abort(endpoint);
    }

    /// Removes an endpoint's state, and closes it by force unless it is closed already.
    pub(crate) fn abort(&mut self, endpoint: EndpointId) {
        let Some(state) = self.endpoints.remove(&endpoint) else {
            return;
        };
        self.process_watch.remove(&self.epoll, endpoint);
        self.worker.close(endpoint);
        if state.in_flight > 0 {
            self.fail_requests(
                Owner::Endpoint(endpoint),
                &Status::CANCELED.into_error("finish"),
            );
        }
        self.waiters.close(state.wait_keys.on_bytes);
        self.waiters.close(state.wait_keys.on_failure);
        self.waiters.notify(self.on_progress);
        after_unlock(move || drop(state.data));
    }
}
