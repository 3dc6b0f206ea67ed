//! Requests in flight: posting them, and routing each result to its waiter.

use std::mem;

use super::{Engine, WaitKey};
use crate::worker::{Outcome, PostedRequest, RequestId};
use crate::{EndpointId, Error, Status, Worker};

/// How many unfinished requests a worker may have.
pub(super) const MAX_IN_FLIGHT: usize = 1 << 16;

/// What a request belongs to. When its owner fails or is dropped, the request fails.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    Endpoint(EndpointId),
    /// The [`AsyncWorker`](crate::AsyncWorker), as for a receive that any peer may match.
    Worker,
    Nobody,
}

/// Where a request's result goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ResultTarget {
    Waiter(WaitKey),
    /// For an implicit operation, whose failure the next flush reports.
    NextFlush,
    Discard,
}

/// A request that UCX has not completed.
pub(super) struct InFlight {
    pub(super) id: RequestId,
    pub(super) owner: Owner,
    pub(super) target: ResultTarget,
}

impl Engine {
    /// Starts a request, and returns the key to wait for its result on. `post` is given its token.
    pub(crate) fn start(
        &mut self,
        owner: Owner,
        post: impl FnOnce(&mut Worker, u64) -> Result<PostedRequest, Error>,
    ) -> WaitKey {
        let key = self.waiters.open();
        match self.check_request_limit() {
            Ok(()) => self.start_on(key, owner, post),
            Err(error) => self.waiters.set_result(key, Err(error)),
        }
        key
    }

    /// Like [`Self::start`], on a wait queue that exists, and exempt from [`MAX_IN_FLIGHT`].
    pub(crate) fn start_on(
        &mut self,
        key: WaitKey,
        owner: Owner,
        post: impl FnOnce(&mut Worker, u64) -> Result<PostedRequest, Error>,
    ) {
        match self.post_and_track(owner, ResultTarget::Waiter(key), post) {
            Ok(PostedRequest::Pending(_)) => {}
            Ok(PostedRequest::Done(outcome)) => self.waiters.set_result(key, Ok(outcome)),
            Err(error) => self.waiters.set_result(key, Err(error)),
        }
    }

    /// Starts an implicit operation: one with no waiter, which only a flush completes.
    pub(crate) fn start_implicit(
        &mut self,
        endpoint: EndpointId,
        post: impl FnOnce(&mut Worker, u64) -> Result<PostedRequest, Error>,
    ) -> Result<(), Error> {
        self.check_request_limit()?;
        self.post_and_track(Owner::Endpoint(endpoint), ResultTarget::NextFlush, post)?;
        Ok(())
    }

    fn check_request_limit(&self) -> Result<(), Error> {
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            return Err(Error::TooManyRequests(MAX_IN_FLIGHT));
        }
        Ok(())
    }

    /// Starts a flush of one endpoint, or of the whole worker. Flushing is how a caller gets back
    /// under [`MAX_IN_FLIGHT`], so it is exempt.
    pub(crate) fn start_flush(&mut self, endpoint: Option<EndpointId>) -> WaitKey {
        let key = self.waiters.open();
        match endpoint {
            Some(endpoint) => self.start_on(key, Owner::Endpoint(endpoint), |worker, token| {
                worker.flush_endpoint(endpoint, token)
            }),
            None => self.start_on(key, Owner::Worker, Worker::flush),
        }
        key
    }

    /// Fails if an implicit operation has failed since the last call.
    pub(crate) fn take_implicit_failure(&mut self) -> Result<(), Error> {
        match self.implicit_failure.take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Posts a request, and records it as in flight unless it completes at once.
    fn post_and_track(
        &mut self,
        owner: Owner,
        target: ResultTarget,
        post: impl FnOnce(&mut Worker, u64) -> Result<PostedRequest, Error>,
    ) -> Result<PostedRequest, Error> {
        if let Owner::Endpoint(endpoint) = owner {
            self.check_endpoint(endpoint)?;
        }
        let token = self.in_flight.vacant_key();
        let posted = post(&mut self.worker, token as u64)?;
        let PostedRequest::Pending(id) = posted else {
            return Ok(posted);
        };
        self.in_flight.insert(InFlight { id, owner, target });
        if let ResultTarget::Waiter(key) = target {
            self.waiters.set_token(key, token);
        }
        if let Owner::Endpoint(endpoint) = owner
            && let Some(state) = self.endpoints.get_mut(&endpoint)
        {
            state.in_flight += 1;
        }
        Ok(posted)
    }

    /// Handles UCX's completion of a request.
    pub(super) fn complete(&mut self, token: u64, result: Result<Outcome, Error>) {
        if result.is_err() {
            self.worker.trim_parked(self.queue_limit);
        }
        let Some(InFlight { owner, target, .. }) = self.in_flight.try_remove(token as usize) else {
            return;
        };
        let implicit_failure = match (target, &result) {
            (ResultTarget::NextFlush, Err(error)) => Some(error.clone()),
            _ => None,
        };
        self.deliver_result(target, result);
        if let Owner::Endpoint(endpoint) = owner {
            self.handle_endpoint_completion(endpoint, implicit_failure);
        }
    }

    fn deliver_result(&mut self, target: ResultTarget, result: Result<Outcome, Error>) {
        match (target, result) {
            (ResultTarget::Waiter(key), result) => self.waiters.set_result(key, result),
            (ResultTarget::NextFlush, Err(error)) => self.implicit_failure = Some(error),
            _ => {}
        }
    }

    /// Fails all of `owner`'s requests now, because UCX never completes some. They stay in flight,
    /// with their buffers, until it does.
    pub(super) fn fail_requests(&mut self, owner: Owner, error: &Error) {
        let mut targets = Vec::new();
        for (_, request) in &mut self.in_flight {
            if request.owner == owner {
                self.worker.cancel(request.id);
                targets.push(mem::replace(&mut request.target, ResultTarget::Discard));
            }
        }
        for target in targets {
            self.deliver_result(target, Err(error.clone()));
        }
    }

    /// Cancels the request that `key` waits for, if UCX can.
    pub(crate) fn cancel(&mut self, key: WaitKey) {
        if let Some(token) = self.waiters.token(key) {
            self.worker.cancel(self.in_flight[token].id);
        }
    }

    /// Cancels the receives, probes and flushes of an [`AsyncWorker`](crate::AsyncWorker) that has
    /// been dropped.
    pub(crate) fn cancel_worker_waits(&mut self) {
        self.fail_requests(Owner::Worker, &Status::CANCELED.into_error("finish"));
        self.waiters.close(self.on_progress);
        self.close_message_queue();
    }
}
