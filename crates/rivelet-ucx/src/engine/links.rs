//! What is kept for each endpoint: its stream, its failure and its close.

use std::any::Any;
use std::io::Read;
use std::sync::Arc;

use rivelet_core::Piece;
use rivelet_core::drive::after_unlock;

use super::{Engine, Owner, Topic};
use crate::worker::{Peer, Style};
use crate::{EndpointId, Error, Status, Worker};

/// The caller's own value for an endpoint.
pub(crate) type UserData = Arc<dyn Any + Send + Sync>;

/// How much room an emptied stream keeps.
const SPARE_CAPACITY: usize = 1 << 20;

pub(super) struct Link {
    pub(super) data: UserData,
    /// How many of its requests UCX has.
    pub(super) flights: usize,
    failure: Option<Error>,
    on_bytes: Topic,
    on_failure: Topic,
    /// Where to report a close that is waiting for those requests.
    closing: Option<Topic>,
}

fn is_full(worker: &mut Worker, endpoint: EndpointId, limit: usize) -> bool {
    worker
        .unread(endpoint)
        .is_ok_and(|unread| unread.len() >= limit)
}

impl Engine {
    /// Returns the endpoint, and its topics for stream bytes and for failure.
    pub(crate) fn open(
        &mut self,
        peer: Peer<'_>,
        style: Style,
        data: &UserData,
    ) -> Result<(EndpointId, [Topic; 2]), Error> {
        let endpoint = self.worker.open(peer, style)?;
        let topics @ [on_bytes, on_failure] = [(); 2].map(|()| self.board.open());
        let link = Link {
            data: data.clone(),
            flights: 0,
            failure: None,
            on_bytes,
            on_failure,
            closing: None,
        };
        self.links.insert(endpoint, link);
        self.worker.tap_stream(endpoint);
        if let Peer::Worker(address) = peer
            && let Some(pid) = address.process.other_pid()
        {
            self.keep_vigil(endpoint, pid);
        }
        Ok((endpoint, topics))
    }

    pub(crate) fn check_link(&self, endpoint: EndpointId) -> Result<(), Error> {
        let link = self.links.get(&endpoint).ok_or(Error::Stale("endpoint"))?;
        link.failure.clone().map_or(Ok(()), Err)
    }

    pub(super) fn note_bytes(&mut self, endpoint: EndpointId) {
        if let Some(link) = self.links.get(&endpoint) {
            self.board.notify(link.on_bytes);
        }
        if is_full(&mut self.worker, endpoint, self.queue_limit) {
            self.set_paused(true);
        }
    }

    pub(super) fn has_full_stream(&mut self) -> bool {
        self.links
            .keys()
            .any(|&endpoint| is_full(&mut self.worker, endpoint, self.queue_limit))
    }

    /// Moves stream bytes to `targets` once there are `least` of them, and returns how many.
    /// Those that came before a failure can still be read.
    pub(crate) fn read_stream(
        &mut self,
        endpoint: EndpointId,
        targets: &mut [Piece],
        least: usize,
    ) -> Result<Option<usize>, Error> {
        Error::check_len(least, "this worker's queue limit", self.queue_limit)?;
        if self.worker.unread(endpoint)?.len() < least {
            return self.check_link(endpoint).map(|()| None);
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

    pub(super) fn fail(&mut self, endpoint: EndpointId, error: &Error) {
        let Some(link) = self
            .links
            .get_mut(&endpoint)
            .filter(|link| link.failure.is_none())
        else {
            return;
        };
        link.failure = Some(error.clone());
        self.board.notify(link.on_bytes);
        self.board.notify(link.on_failure);
        self.fail_flights(Owner::Endpoint(endpoint), error);
        self.continue_close(endpoint);
    }

    /// `implicit_failure` is that of a request which nobody waits for. It fails the endpoint, so
    /// that no flush can hide it.
    pub(super) fn note_landing(&mut self, endpoint: EndpointId, implicit_failure: Option<Error>) {
        if let Some(link) = self.links.get_mut(&endpoint) {
            link.flights -= 1;
        }
        match implicit_failure {
            Some(error) => self.fail(endpoint, &error),
            None => self.continue_close(endpoint),
        }
    }

    /// UCX's own flush does not wait for a rendezvous that the peer has yet to fetch, and its close
    /// would cancel that. So this first waits for the endpoint's requests.
    pub(crate) fn close(&mut self, endpoint: EndpointId) -> Topic {
        let topic = self.board.open();
        if let Some(link) = self.links.get_mut(&endpoint) {
            link.closing = Some(topic);
            self.worker.untap_stream(endpoint);
            self.board.close(link.on_bytes);
        }
        self.continue_close(endpoint);
        topic
    }

    fn continue_close(&mut self, endpoint: EndpointId) {
        let Some(
            link @ &Link {
                closing: Some(topic),
                ..
            },
        ) = self.links.get(&endpoint)
        else {
            return;
        };
        match (link.failure.clone(), link.flights) {
            (Some(error), _) => self.board.settle(topic, Err(error)),
            (None, 0) => self.start_on(topic, Owner::Nobody, |worker, token| {
                worker.close_flushed(endpoint, token)
            }),
            (None, _) => return,
        }
        self.abort(endpoint);
    }

    /// Closes an endpoint by force, unless it is closed already.
    pub(crate) fn abort(&mut self, endpoint: EndpointId) {
        let Some(link) = self.links.remove(&endpoint) else {
            return;
        };
        self.end_vigil(endpoint);
        self.worker.close(endpoint);
        if link.flights > 0 {
            self.fail_flights(
                Owner::Endpoint(endpoint),
                &Status::CANCELED.into_error("finish"),
            );
        }
        self.board.close(link.on_bytes);
        self.board.close(link.on_failure);
        self.board.notify(self.activity);
        after_unlock(move || drop(link.data));
    }
}
