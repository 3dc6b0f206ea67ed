//! Requests, from their start to their result.

use super::{Engine, Topic};
use crate::worker::{Outcome, RequestId, Started};
use crate::{EndpointId, Error, Status, Worker};

/// How many unfinished requests a worker may have.
pub(super) const MAX_FLIGHTS: usize = 1 << 16;

/// What a request ends with, at the latest.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    Endpoint(EndpointId),
    /// The handle of the worker, as for a receive that any peer may match.
    Worker,
    Nobody,
}

/// Where a request's result goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Report {
    To(Topic),
    /// An implicit operation, whose failure is the next flush's.
    AtFlush,
    Nowhere,
}

pub(super) struct Flight {
    pub(super) request: RequestId,
    pub(super) owner: Owner,
    pub(super) report: Report,
}

impl Engine {
    /// Starts a request, whose result will be on the topic. `post` is given its token.
    pub(crate) fn start(
        &mut self,
        owner: Owner,
        post: impl FnOnce(&mut Worker, u64) -> Result<Started, Error>,
    ) -> Topic {
        let topic = self.board.open();
        match self.check_room() {
            Ok(()) => self.start_on(topic, owner, post),
            Err(error) => self.board.settle(topic, Err(error)),
        }
        topic
    }

    /// Like [`Self::start`], on a topic that exists, and whatever the limit.
    pub(crate) fn start_on(
        &mut self,
        topic: Topic,
        owner: Owner,
        post: impl FnOnce(&mut Worker, u64) -> Result<Started, Error>,
    ) {
        if let Some(result) = self.launch(owner, Report::To(topic), post).transpose() {
            self.board.settle(topic, result);
        }
    }

    /// Starts a request that only a flush completes.
    pub(crate) fn start_implicit(
        &mut self,
        endpoint: EndpointId,
        post: impl FnOnce(&mut Worker, u64) -> Result<Started, Error>,
    ) -> Result<(), Error> {
        self.check_room()?;
        self.launch(Owner::Endpoint(endpoint), Report::AtFlush, post)
            .map(drop)
    }

    fn check_room(&self) -> Result<(), Error> {
        if self.flights.len() >= MAX_FLIGHTS {
            return Err(Error::TooManyRequests(MAX_FLIGHTS));
        }
        Ok(())
    }

    /// Starts a flush. It is the cure for a worker that has no room, so it needs none.
    pub(crate) fn start_flush(&mut self, endpoint: Option<EndpointId>) -> Topic {
        let topic = self.board.open();
        match endpoint {
            Some(endpoint) => self.start_on(topic, Owner::Endpoint(endpoint), |worker, token| {
                worker.flush_endpoint(endpoint, token)
            }),
            None => self.start_on(topic, Owner::Worker, Worker::flush),
        }
        topic
    }

    /// The failure of an implicit operation since this was last asked.
    pub(crate) fn take_unreported(&mut self) -> Result<(), Error> {
        self.unreported.take().map_or(Ok(()), Err)
    }

    /// Returns the outcome of a request that is complete at once.
    fn launch(
        &mut self,
        owner: Owner,
        report: Report,
        post: impl FnOnce(&mut Worker, u64) -> Result<Started, Error>,
    ) -> Result<Option<Outcome>, Error> {
        if let Owner::Endpoint(endpoint) = owner {
            self.check_link(endpoint)?;
        }
        let token = self.flights.vacant_key();
        let request = match post(&mut self.worker, token as u64)? {
            Started::Done(outcome) => return Ok(Some(outcome)),
            Started::Pending(request) => request,
        };
        self.flights.insert(Flight {
            request,
            owner,
            report,
        });
        if let Report::To(topic) = report {
            self.board.set_token(topic, token);
        }
        if let Owner::Endpoint(endpoint) = owner
            && let Some(link) = self.links.get_mut(&endpoint)
        {
            link.flights += 1;
        }
        Ok(None)
    }

    /// Takes in a request that UCX has finished with.
    pub(super) fn land(&mut self, token: u64, result: Result<Outcome, Error>) {
        let failure = result.as_ref().err().cloned();
        if failure.is_some() {
            self.worker.trim_parked(self.queue_limit);
        }
        let Some(Flight { owner, report, .. }) = self.flights.try_remove(token as usize) else {
            return;
        };
        self.report(report, result);
        if let Owner::Endpoint(endpoint) = owner {
            self.note_landing(endpoint, failure.filter(|_| report == Report::AtFlush));
        }
    }

    fn report(&mut self, report: Report, result: Result<Outcome, Error>) {
        match (report, result) {
            (Report::To(topic), result) => self.board.settle(topic, result),
            (Report::AtFlush, Err(error)) => self.unreported = Some(error),
            _ => {}
        }
    }

    /// Fails all of `owner`'s requests now, because UCX never completes some. They keep their buffers.
    pub(super) fn fail_flights(&mut self, owner: Owner, error: &Error) {
        let mut reports = Vec::new();
        for (_, flight) in self
            .flights
            .iter_mut()
            .filter(|(_, flight)| flight.owner == owner)
        {
            self.worker.cancel(flight.request);
            reports.push(std::mem::replace(&mut flight.report, Report::Nowhere));
        }
        for report in reports {
            self.report(report, Err(error.clone()));
        }
    }

    /// Cancels the request of `topic`, if UCX can.
    pub(crate) fn cancel(&mut self, topic: Topic) {
        if let Some(token) = self.board.token(topic) {
            self.worker.cancel(self.flights[token].request);
        }
    }

    /// Ends all that waits on the worker itself, whose handle has been dropped.
    pub(crate) fn retire(&mut self) {
        self.fail_flights(Owner::Worker, &Status::CANCELED.into_error("finish"));
        self.board.close(self.activity);
        self.close_mailbox();
    }
}
