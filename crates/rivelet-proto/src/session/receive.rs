//! What a session does with what its link reports.

use super::bodies::{Arrival, Holder, Purpose};
use super::{EVERYTHING, Session};
use crate::error::{Error, ErrorKind, escape};
use crate::frame::{self, Data, Frame, Notice, Outcome, Record, Stage};
use crate::leases::Status;
use crate::link_io::{BodyId, Inbound, OfferedBody, Placement};

impl Inbound for Session {
    #[inline]
    fn frame(&mut self, frame: &[u8], body: Option<OfferedBody>) -> bool {
        self.attempt(|session| session.handle_frame(frame, body))
    }

    #[inline]
    fn next_placement(&mut self) -> Option<Placement> {
        self.bodies.placements.pop_front()
    }

    fn completed(&mut self, id: BodyId) {
        self.attempt(|session| session.handle_completed(id));
    }

    fn heard(&mut self) {
        self.liveness.heard = true;
    }
}

impl Session {
    /// Runs one step of a live session, and returns whether it still lives.
    #[inline]
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<(), Error>) -> bool {
        if self.end.is_some() {
            return false;
        }
        let received = self.receive_queue.received();
        if let Err(error) = step(self) {
            self.fail(error);
        }
        self.changes.readable |= self.receive_queue.received() != received;
        self.changes.other |= !self.transfers.finished.is_empty();
        if self.closing.has_begun() && self.end.is_none() {
            self.changes = EVERYTHING;
            self.may_transmit = true;
            if self.is_discarding {
                self.discard_messages();
            }
            if self.closing.is_agreed() && self.receive_queue.is_whole() {
                self.conclude(Ok(()));
            }
        }
        self.end.is_none()
    }

    #[inline]
    fn handle_frame(&mut self, frame: &[u8], body: Option<OfferedBody>) -> Result<(), Error> {
        self.liveness.heard = true;
        match Frame::parse(frame)? {
            Frame::Numbered(number, records) if self.reorder.take_turn(number) => {
                self.handle_records(records, body)?;
                if self.reorder.is_empty() {
                    Ok(())
                } else {
                    self.handle_held_frames()
                }
            }
            Frame::Numbered(number, records) => self.reorder.hold(number, records, body),
            Frame::Notice(notice) => self.handle_notice(notice),
        }
    }

    #[cold]
    fn handle_held_frames(&mut self) -> Result<(), Error> {
        while let Some((records, body)) = self.reorder.release() {
            self.handle_records(&records, body)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn handle_records(
        &mut self,
        mut records: &[u8],
        mut body: Option<OfferedBody>,
    ) -> Result<(), Error> {
        while !records.is_empty() {
            if self.closing.peer == Stage::Open
                && let Some((tag, header, payload)) = frame::read_message(&mut records)
            {
                self.receive_queue.handle_whole(tag, header, payload)?;
            } else {
                self.handle_record(&mut records, &mut body)?;
            }
        }
        body.map_or(Ok(()), |_| {
            Err(Error::violation("it sent a body that no record claims"))
        })
    }

    #[inline(never)]
    fn handle_record(
        &mut self,
        records: &mut &[u8],
        body: &mut Option<OfferedBody>,
    ) -> Result<(), Error> {
        self.may_transmit = true;
        match Record::read(records)
            .ok_or_else(|| Error::violation("it sent a record that cannot be read"))?
        {
            Record::Begin { tag, header, len } if self.closing.peer == Stage::Open => self
                .receive_queue
                .handle_begin(tag, header, len, &self.pool),
            Record::Message { .. } | Record::Begin { .. } => {
                Err(Error::violation("it sent a message after its last"))
            }
            Record::Part(data) => self
                .receive_queue
                .handle_part(self.arrival(data, body)?, &mut self.bodies),
            Record::Credit(credit) => {
                self.changes.writable = true;
                self.send_queue.handle_credit(credit)
            }
            Record::Ping(number) => {
                self.liveness.handle_ping(number);
                Ok(())
            }
            Record::Pong(number) => {
                self.changes.other = true;
                self.liveness.handle_pong(number);
                Ok(())
            }
            Record::End { .. } if self.receive_queue.is_mid_message() => {
                Err(Error::violation("it ended inside a message"))
            }
            Record::End { stage, reason } => self.closing.handle_end(stage, reason),
            Record::EndAck(stage) => {
                self.closing.handle_ack(stage)?;
                self.send_queue.confirm(u64::MAX);
                Ok(())
            }
            Record::Read {
                request,
                lease,
                offset,
                len,
            } => self.serving.handle_read(request, lease, offset, len),
            Record::Data { request, data } => {
                self.transfers
                    .handle_data(request, self.arrival(data, body)?, &mut self.bodies)
            }
            Record::Write {
                request,
                lease,
                offset,
                data,
            } => {
                let data = self.arrival(data, body)?;
                self.serving
                    .handle_write(request, lease, offset, data, &mut self.bodies)
            }
            Record::Release { request, lease } => self.serving.handle_release(request, lease),
            Record::Status { request, status } => {
                self.transfers
                    .handle_status(request, status, &mut self.bodies)
            }
            Record::Blocked { next, backlog } => {
                self.receive_queue.quota.handle_blocked(next, backlog)?;
                self.rebalance();
                // A `recv` that is asleep must say again that it waits.
                self.changes.readable |= self.receive_queue.quota.is_starved();
                Ok(())
            }
            Record::Recall => {
                self.send_queue.handle_recall();
                Ok(())
            }
            Record::Return(amount) => {
                self.receive_queue.quota.handle_return(amount)?;
                self.rebalance();
                self.changes.readable |= self.receive_queue.quota.is_starved();
                Ok(())
            }
            Record::Confirm(count) => {
                self.receive_queue.to_confirm = count;
                Ok(())
            }
            Record::Invite => self.send_queue.handle_invite(),
            Record::Evict => {
                // A `flush` must ask again.
                self.changes.writable = true;
                self.send_queue.handle_evict()
            }
        }
    }

    /// Matches a record's data with the frame's body.
    fn arrival<'a>(
        &self,
        data: Data<'a>,
        body: &mut Option<OfferedBody>,
    ) -> Result<Arrival<'a>, Error> {
        match data {
            Data::Inline(bytes) => Ok(Arrival::Inline(bytes)),
            Data::Body(_) if self.bodies.is_full() => {
                Err(Error::violation("it has too many bodies under way"))
            }
            Data::Body(len) => {
                let body = body.take_if(|body| body.len == len);
                body.map(Arrival::Body)
                    .ok_or_else(|| Error::violation("a record does not match its frame's body"))
            }
        }
    }

    fn handle_completed(&mut self, id: BodyId) -> Result<(), Error> {
        self.may_transmit = true;
        let Some(purpose) = self.bodies.complete(id) else {
            return Ok(());
        };
        self.handle_freed(purpose.holder());
        match purpose {
            Purpose::MessageIn(number) => self.receive_queue.handle_placed(number)?,
            Purpose::PullIn { request, .. } => self.transfers.handle_placed(request),
            Purpose::PushIn {
                request,
                holder: Holder::Nobody,
            } => self.serving.answer(request, Status::ENDED),
            Purpose::PushIn { request, .. } => self.serving.answer(request, Status::DONE),
            Purpose::MessageOut | Purpose::PushOut(_) | Purpose::PullOut(_) => {}
        }
        Ok(())
    }

    /// A body has this holder's memory no more.
    fn handle_freed(&mut self, holder: Holder) {
        match holder {
            Holder::Transfer(id) => self.transfers.handle_freed(id),
            Holder::Lease(lease) => self.serving.leases().end_access(lease),
            Holder::Nobody => {}
        }
    }

    /// Whether the link has memory that is wanted back. It should then be asked, after all that it does.
    #[inline]
    pub fn has_recalled_bodies(&self) -> bool {
        self.bodies.has_recalled()
    }

    /// Asks the link to `let_go` of the memory of each such body, which it still completes as usual.
    #[cold]
    pub fn take_back_bodies(&mut self, let_go: impl FnMut(BodyId) -> bool) {
        for holder in self.bodies.take_back(let_go) {
            self.handle_freed(holder);
        }
        self.changes.other |= !self.transfers.finished.is_empty();
    }

    #[cold]
    fn handle_notice(&mut self, notice: Notice) -> Result<(), Error> {
        self.send_queue.confirm(notice.received);
        match notice.outcome {
            // It stands for the last acknowledgement, which the peer did not wait to deliver.
            Outcome::Closed if self.closing.peer == Stage::Closed => {
                self.closing.handle_ack(Stage::Closed)
            }
            Outcome::Closed => Err(Error::violation("it left without closing")),
            Outcome::Aborted => Err(Error::with_reason(
                ErrorKind::Aborted,
                "the peer aborted the connection",
                notice.reason,
            )),
            Outcome::FabricFailed if let Some((_, error)) = self.pending_failure.take() => {
                self.has_fabric_failed = true;
                Err(error)
            }
            Outcome::Failed | Outcome::FabricFailed => {
                self.has_fabric_failed = notice.outcome == Outcome::FabricFailed;
                let text = format!(
                    "the peer gave up the connection, saying: {}",
                    escape(notice.reason.text())
                );
                Err(Error::new(ErrorKind::Disconnected, text))
            }
        }
    }
}
