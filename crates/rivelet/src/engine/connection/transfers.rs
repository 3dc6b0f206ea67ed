//! What the application does to a connection's transfers.

use std::time::Instant;

use rivelet_core::drive::Signal;
use rivelet_proto::segments::TransferMemory;
use rivelet_proto::session::{TransferId, TransferRequest};
use rivelet_proto::{Error, ErrorKind};

use super::OpenConnection;
use crate::engine::shared::Shared;

impl OpenConnection<'_> {
    /// The session must not have begun to close.
    pub(crate) fn start_transfer(
        &mut self,
        shared: &mut Shared,
        request: TransferRequest,
    ) -> TransferId {
        let id = self.path.session.start_transfer(request);
        if self.control.transfers.len() <= id.0 {
            (self.control.transfers).resize_with(id.0 + 1, Signal::default);
        }
        self.flush_queued(shared);
        id
    }

    /// The result of a transfer that has finished, and its memory.
    pub(crate) fn take_transfer(
        &mut self,
        shared: &mut Shared,
        id: TransferId,
    ) -> Option<(Result<(), Error>, Option<TransferMemory>)> {
        self.activate(shared);
        let finished = self.path.session.take_transfer(id)?;
        self.forget_transfer(shared, id);
        Some(finished)
    }

    pub(crate) fn set_transfer_deadline(&self, shared: &mut Shared, id: TransferId, at: Instant) {
        shared.deadlines.set((self.control.id, id), Some(at));
    }

    pub(in crate::engine) fn handle_transfer_deadline(
        &mut self,
        shared: &mut Shared,
        id: TransferId,
    ) {
        let error = Error::new(ErrorKind::TimedOut, "the transfer's deadline has passed");
        self.with_session(shared, |session| session.stop_transfer(id, error));
    }

    pub(crate) fn cancel_transfer(&mut self, shared: &mut Shared, id: TransferId) {
        let error = Error::new(ErrorKind::Cancelled, "the transfer was cancelled");
        self.with_session(shared, |session| session.stop_transfer(id, error));
    }

    /// Nobody will take it.
    pub(crate) fn abandon_transfer(&mut self, shared: &mut Shared, id: TransferId) {
        self.with_session(shared, |session| session.abandon_transfer(id));
        self.forget_transfer(shared, id);
    }

    fn forget_transfer(&self, shared: &mut Shared, id: TransferId) {
        shared.deadlines.set((self.control.id, id), None);
        self.report_if_unused(shared);
    }
}
