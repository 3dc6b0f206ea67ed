//! The state of an endpoint's shutdown, and its report.

use std::time::Instant;

use rivelet_core::drive::Signal;
use rivelet_proto::{Error, ErrorKind, Undelivered};

/// What [`Endpoint::shutdown`](crate::Endpoint::shutdown) found and left.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Connections that closed with every message confirmed.
    pub closed: usize,
    /// Connections that failed meanwhile, or were aborted when the time ran out.
    pub failed: usize,
    /// The messages of those that failed.
    pub undelivered: Undelivered,
    /// Leases that were still live, and have been ended.
    pub leases: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Running,
    /// Connections that are still open at the deadline are aborted.
    Closing(Instant),
    Aborting,
    Finished,
}

#[derive(Default)]
pub(crate) struct Shutdown {
    phase: Phase,
    report: ShutdownReport,
    finished: Signal,
}

impl Shutdown {
    /// A second call can only bring the deadline forward.
    pub(super) fn begin(&mut self, deadline: Instant) {
        self.phase = match self.phase {
            Phase::Running => Phase::Closing(deadline),
            Phase::Closing(earlier) => Phase::Closing(earlier.min(deadline)),
            later => later,
        };
    }

    pub(super) fn has_begun(&self) -> bool {
        self.phase != Phase::Running
    }

    pub(super) fn is_under_way(&self) -> bool {
        matches!(self.phase, Phase::Closing(_) | Phase::Aborting)
    }

    pub(super) fn error() -> Error {
        Error::new(ErrorKind::Closed, "the endpoint has been shut down")
    }

    pub(super) fn check_running(&self) -> Result<(), Error> {
        if self.has_begun() {
            return Err(Self::error());
        }
        Ok(())
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        match self.phase {
            Phase::Closing(deadline) => Some(deadline),
            _ => None,
        }
    }

    /// Returns whether it is time to abort every connection.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> bool {
        let is_due = self.poll_timeout().is_some_and(|at| at <= now);
        if is_due {
            self.phase = Phase::Aborting;
        }
        is_due
    }

    /// Counts a connection that has ended since the shutdown began.
    pub(super) fn record(&mut self, end: &Result<(), Error>, left: Undelivered) {
        match end {
            Ok(()) => self.report.closed += 1,
            Err(_) => self.report.failed += 1,
        }
        self.report.undelivered.unconfirmed += left.unconfirmed;
        self.report.undelivered.unsent.extend(left.unsent);
    }

    pub(super) fn finish(&mut self, ended_leases: usize) {
        self.phase = Phase::Finished;
        self.report.leases += ended_leases;
        self.finished.notify();
    }

    /// The first caller gets the report, and any other an empty one.
    pub(crate) fn take_report(&mut self) -> Option<ShutdownReport> {
        (self.phase == Phase::Finished).then(|| std::mem::take(&mut self.report))
    }

    pub(crate) fn finished(&mut self) -> &mut Signal {
        &mut self.finished
    }
}
