//! An established connection: order, credit, transfers, liveness and close.

mod bodies;
mod closing;
mod liveness;
mod packer;
mod quota;
mod receive;
mod receive_queue;
mod reorder;
mod request_window;
mod send_queue;
mod serving;
mod transfers;
mod turns;

use std::sync::LazyLock;
use std::time::Instant;

use rivelet_blob::{Incarnation, LeaseId};
use rivelet_core::Pool;

use self::bodies::{Bodies, Holder, Purpose};
use self::closing::Closing;
use self::liveness::Liveness;
use self::packer::Packer;
use self::quota::Quota;
use self::receive_queue::ReceiveQueue;
use self::reorder::Reorder;
use self::send_queue::SendQueue;
use self::serving::Serving;
use self::transfers::Transfers;
pub use self::transfers::{TransferId, TransferRequest};
use super::budget::{Budget, SessionKey};
use super::error::{Error, ErrorKind, Reason};
pub use super::frame::Stage;
use super::frame::{self, FRAME_HEAD, Notice, Outcome, Record};
use super::leases::LeaseTable;
use super::link_io::{FrameParts, LinkProfile, OutgoingBody};
use super::message::{Message, Undelivered};
use super::segments::TransferMemory;
use super::traffic::Traffic;
use crate::handshake::Negotiated;

/// What waiters may want to look at again.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Changes {
    pub readable: bool,
    pub writable: bool,
    /// A pong, a confirmation, a finished transfer or the end.
    pub other: bool,
}

const EVERYTHING: Changes = Changes {
    readable: true,
    writable: true,
    other: true,
};

/// What a session shares with the others of its endpoint.
pub struct Resources {
    pub pool: Pool,
    pub budget: Budget,
    pub leases: LeaseTable,
    /// What the budget calls this session.
    pub key: SessionKey,
}

/// A frame has been written, and is to be sent with this body.
pub struct Transmit {
    pub body: Option<OutgoingBody>,
}

pub struct Session {
    send_queue: SendQueue,
    receive_queue: ReceiveQueue,
    transfers: Transfers,
    serving: Serving,
    bodies: Bodies,
    reorder: Reorder,
    liveness: Liveness,
    closing: Closing,
    pool: Pool,
    profile: LinkProfile,
    next_frame: u32,
    heartbeat_due: bool,
    /// Messages, requests and answers take turns at going first in a frame.
    turn: u8,
    /// False only if `poll_transmit` would certainly give nothing.
    may_transmit: bool,
    changes: Changes,
    /// The error of a fabric, and when to give up waiting for a better explanation.
    pending_failure: Option<(Instant, Error)>,
    /// How its last carrier was lost, while it has none.
    outage: Option<Error>,
    end: Option<Result<(), Error>>,
    /// Whether every message of the peer had arrived when the session ended.
    ended_whole: bool,
    /// Whether nobody can receive any more, so that messages are dropped as they come.
    is_discarding: bool,
    /// Whether the peer has said that its fabric failed.
    has_fabric_failed: bool,
    /// Since when the peer has held up other sessions, with how far its messages had come then.
    holding_up: Option<(Instant, (u64, usize))>,
}

impl Session {
    pub fn new(
        now: Instant,
        peer: Incarnation,
        negotiated: Negotiated,
        profile: LinkProfile,
        Resources {
            pool,
            budget,
            leases,
            key,
        }: Resources,
    ) -> Self {
        Self {
            send_queue: SendQueue::new(negotiated.limits),
            receive_queue: ReceiveQueue::new(
                negotiated.limits,
                Quota::new(budget, key, negotiated.limits),
            ),
            transfers: Transfers::default(),
            serving: Serving::new(peer, leases),
            bodies: Bodies::default(),
            reorder: Reorder::new(negotiated.limits, profile),
            liveness: Liveness::new(now, &negotiated),
            closing: Closing::default(),
            pool,
            profile,
            next_frame: 0,
            heartbeat_due: false,
            turn: 0,
            may_transmit: false,
            changes: Changes::default(),
            pending_failure: None,
            outage: None,
            end: None,
            ended_whole: false,
            is_discarding: false,
            has_fabric_failed: false,
            holding_up: None,
        }
    }

    /// Lets its heartbeats leave with those of other sessions that are given the same `epoch`.
    pub fn beating_from(mut self, epoch: Instant) -> Self {
        self.liveness.beat_from(epoch);
        self
    }

    /// From now on its frames go through a bond, whose carriers have this profile.
    pub(crate) fn use_rails(&mut self, profile: LinkProfile) {
        (self.profile, self.bodies.is_on_rails) = (profile, true);
    }

    pub(crate) fn set_outage(&mut self, cause: Option<Error>) {
        self.outage = cause;
    }

    /// Its bond has something for the endpoint to act on.
    pub(crate) fn note_change(&mut self) {
        self.changes.other = true;
    }

    /// Its bond has something to send.
    #[inline]
    pub fn note_output(&mut self) {
        self.may_transmit |= self.end.is_none();
    }

    /// Fails once this side has gone as far as `stage`.
    #[inline]
    pub fn check_before(&self, stage: Stage) -> Result<(), Error> {
        match &self.end {
            Some(Err(error)) => Err(error.clone()),
            _ if self.closing.wanted < stage => Ok(()),
            _ => Err(self.closed_error()),
        }
    }

    #[cold]
    fn closed_error(&self) -> Error {
        match self.closing.wanted {
            Stage::Closed if self.closing.by_peer => Error::with_reason(
                ErrorKind::Closed,
                "the peer closed the connection",
                self.closing.peer_reason.clone(),
            ),
            Stage::Closed => {
                Error::new(ErrorKind::Closed, "the connection was closed on this side")
            }
            _ => Error::new(ErrorKind::Closed, "this side has finished sending"),
        }
    }

    /// Whether a message would be accepted now.
    #[inline]
    pub fn can_send(&self) -> Result<bool, Error> {
        self.check_before(Stage::Finished)
            .map(|()| self.send_queue.has_credit())
    }

    /// Accepts a small message that has nothing to wait behind. The frame must be sent next.
    #[inline(always)]
    pub fn pass_through<'a>(&mut self, message: &'a Message) -> Option<FrameParts<'a>> {
        let (header, payload) = (message.header(), message.payload());
        let is_open = self.end.is_none() && self.closing.wanted == Stage::Open;
        if !(is_open
            && message.later_parts().is_empty()
            && self.send_queue.pass_through(header.len(), payload.len()))
        {
            return None;
        }
        let head =
            frame::lone_message_head(self.next_frame, message.tag, header.len(), payload.len());
        self.next_frame = self.next_frame.wrapping_add(1);
        Some(FrameParts {
            head,
            header,
            payload,
        })
    }

    /// Queues the message, and returns false if it has to wait for credit. A small message is
    /// copied, and a large one taken.
    #[inline]
    pub fn send(&mut self, message: &mut Message) -> Result<bool, Error> {
        let is_accepted = self.send_corked(message)?;
        self.may_transmit |= is_accepted;
        Ok(is_accepted)
    }

    /// Like [`Self::send`], but the message is no cause for a frame until [`Self::uncork`].
    #[inline]
    pub fn send_corked(&mut self, message: &mut Message) -> Result<bool, Error> {
        let size = self.send_queue.limits().check(message)?;
        if !self.can_send()? {
            return Ok(false);
        }
        self.send_queue.push(message, size);
        Ok(true)
    }

    #[inline]
    pub fn uncork(&mut self) {
        self.may_transmit |= !self.send_queue.is_empty() && self.end.is_none();
    }

    /// Accepts as many of `messages` as are small and need not wait, and returns how many.
    pub fn send_small(&mut self, messages: &[Message]) -> usize {
        let count = match self.check_before(Stage::Finished) {
            Ok(()) => self.send_queue.push_small(messages),
            Err(_) => 0,
        };
        self.may_transmit |= count > 0;
        count
    }

    #[inline]
    pub fn fills_a_frame(&self) -> bool {
        self.send_queue.fills_a_frame()
    }

    /// Whether the link has every accepted message, and needs the memory of none. A bond answers for
    /// its own bodies.
    pub fn is_flushed(&self) -> bool {
        self.send_queue.is_empty() && (self.bodies.is_on_rails || !self.bodies.has_outgoing())
    }

    /// Whether the peer has said that it has the first `count` messages.
    pub fn is_confirmed(&self, count: u64) -> bool {
        self.send_queue.confirmed() >= count
    }

    /// Has the peer say so as soon as it has the first `count` messages.
    pub fn ask_for_confirmation(&mut self, count: u64) {
        self.may_transmit |= self.send_queue.ask_for_confirmation(count);
    }

    #[inline]
    pub fn has_message(&self) -> bool {
        self.receive_queue.has_ready()
    }

    /// How many messages are whole, and wait to be received.
    #[inline]
    pub fn unread_messages(&self) -> usize {
        self.receive_queue.ready_len()
    }

    /// Counts the next message as received, and returns whether there is one.
    #[inline(always)]
    pub fn claim(&mut self) -> bool {
        let claimed = self.receive_queue.claim();
        if claimed {
            self.note_taken();
        } else if self.receive_queue.quota.is_starved() {
            self.set_awaited(true);
        }
        claimed
    }

    #[inline(always)]
    fn note_taken(&mut self) {
        if self.receive_queue.owes_credit() && self.end.is_none() {
            self.may_transmit = true;
        }
    }

    /// Whether the peer's next message waits for the budget.
    pub fn is_starved(&self) -> bool {
        self.receive_queue.quota.is_starved()
    }

    /// Whether nothing but input stands between a `recv` and its message.
    #[inline]
    pub fn awaits_only_its_link(&self) -> bool {
        self.end.is_none() && self.closing.peer == Stage::Open && !self.is_starved()
    }

    /// Says whether a `recv` waits for the message that the peer has no quota for.
    #[cold]
    pub fn set_awaited(&mut self, is_awaited: bool) {
        if self.receive_queue.quota.set_awaited(is_awaited) {
            self.rebalance();
        }
    }

    fn rebalance(&mut self) {
        self.receive_queue.quota.rebalance();
        self.note_taken();
    }

    /// Acts on a wake-up from the budget.
    pub fn handle_budget(&mut self, now: Instant) {
        if self.receive_queue.quota.time_invited(now) {
            self.receive_queue.evict();
        }
        self.rebalance();
        self.changes.other = true;
    }

    /// Drops the messages that have arrived, and from now on each that does. They would otherwise
    /// hold the budget, and keep the peer from sending its last.
    pub fn discard_messages(&mut self) {
        self.is_discarding = true;
        while self.claim() {
            self.receive_queue.pop();
        }
    }

    /// Takes up to `limit` of the messages that are whole.
    pub fn take_many(&mut self, into: &mut Vec<Message>, limit: usize) {
        self.receive_queue.take_many(into, limit);
        self.note_taken();
    }

    /// The message that was claimed.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Message> {
        self.receive_queue.pop()
    }

    /// The message that was `claimed`, or else a clean end or the failure. `None` if there is nothing yet.
    #[inline]
    pub fn take_claimed(&mut self, claimed: bool) -> Option<Result<Option<Message>, Error>> {
        if claimed {
            return Some(Ok(self.receive_queue.pop()));
        }
        match &self.end {
            None => self.has_every_message().then_some(Ok(None)),
            Some(Err(error)) if !self.ended_whole => Some(Err(error.clone())),
            Some(_) => Some(Ok(None)),
        }
    }

    #[inline]
    fn has_every_message(&self) -> bool {
        self.closing.peer > Stage::Open && self.receive_queue.is_whole()
    }

    /// Starts a transfer. [`Self::check_before`] must have allowed it.
    pub fn start_transfer(&mut self, request: TransferRequest) -> TransferId {
        self.may_transmit = true;
        self.transfers.start(request)
    }

    pub fn take_transfer(
        &mut self,
        id: TransferId,
    ) -> Option<(Result<(), Error>, Option<TransferMemory>)> {
        self.transfers.take(id)
    }

    /// Fails a transfer, unless it has finished. Its memory comes back with no word from the peer, if
    /// the link can [let go of it](Self::take_back_bodies).
    pub fn stop_transfer(&mut self, id: TransferId, error: Error) {
        self.transfers.fail(id, error, &mut self.bodies);
        self.may_transmit |= self.end.is_none();
        self.changes.other |= !self.transfers.finished.is_empty();
    }

    /// Stops a transfer that nobody will take.
    pub fn abandon_transfer(&mut self, id: TransferId) {
        static DROPPED: LazyLock<Error> =
            LazyLock::new(|| Error::new(ErrorKind::Cancelled, "the transfer was dropped"));

        if !self.transfers.disown(id) {
            self.stop_transfer(id, DROPPED.clone());
        }
    }

    /// How many pulls and pushes have not finished.
    pub fn transfers_under_way(&self) -> usize {
        self.transfers.under_way
    }

    pub fn poll_finished_transfer(&mut self) -> Option<TransferId> {
        self.transfers.finished.pop()
    }

    /// Whether no transfer's result is still to be taken.
    pub fn has_no_transfers(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Whether large buffers are moving.
    #[inline]
    pub fn is_transferring(&self) -> bool {
        !(self.bodies.is_empty() && self.transfers.is_idle() && self.receive_queue.is_whole())
    }

    /// While it is idle: how many frames it has sent, and how many messages it has received. Comparing
    /// two snapshots tells whether more than a heartbeat has passed between them.
    pub fn idle_snapshot(&self) -> Option<(u32, u64)> {
        let is_idle = !self.is_transferring() && self.send_queue.is_empty() && !self.may_transmit;
        is_idle.then(|| (self.next_frame, self.receive_queue.received()))
    }

    /// Whether a send, a transfer, a ping or a close is waiting on the peer.
    pub fn expects_answer(&self) -> bool {
        let is_closing =
            self.closing.confirmed < self.closing.wanted || self.closing.wanted == Stage::Closed;
        !self.send_queue.has_credit()
            || self.send_queue.awaits_peer()
            || self.is_transferring()
            || self.liveness.awaits_pong()
            || is_closing
    }

    /// Asks for a pong, and returns what to give to [`Self::poll_pong`].
    pub fn ping(&mut self) -> u64 {
        self.may_transmit = true;
        self.liveness.ping()
    }

    pub fn poll_pong(&self, number: u64) -> Option<Result<(), Error>> {
        if self.liveness.answered >= number {
            return Some(Ok(()));
        }
        self.end.as_ref().map(|_| self.check_before(Stage::Closed))
    }

    pub fn begin_closing(&mut self, stage: Stage, reason: Reason) {
        self.closing.begin(stage, reason);
        self.may_transmit = true;
        self.changes.writable = true;
    }

    /// Whether the peer has confirmed every message, once this side has finished.
    pub fn poll_finished(&self) -> Option<Result<(), Error>> {
        if self.closing.confirmed > Stage::Open {
            Some(Ok(()))
        } else {
            self.end.clone()
        }
    }

    /// The outcome of a close. It is known early if all that is left is messages of the peer for
    /// which the budget has no room: waiting for those would be waiting for the caller itself.
    pub fn poll_closed(&self) -> Option<Result<(), Error>> {
        let is_done = self.closing.confirmed == Stage::Closed
            && self.receive_queue.quota.is_starved()
            && self.serving.is_idle()
            && self.bodies.is_empty();
        self.end.clone().or(is_done.then_some(Ok(())))
    }

    /// How the session ended, if it has.
    #[inline]
    pub fn end(&self) -> Option<&Result<(), Error>> {
        self.end.as_ref()
    }

    /// The counters that need no clock and no link.
    pub fn traffic(&self) -> Traffic {
        let (messages_sent, bytes_sent) = self.send_queue.accepted();
        let (messages_received, bytes_received) = self.receive_queue.taken();
        Traffic {
            messages_sent,
            bytes_sent,
            messages_received,
            bytes_received,
            transfer_bytes_sent: self.bodies.transferred_out,
            transfer_bytes_received: self.bodies.transferred_in,
            failed_transfers: self.transfers.failed,
            ..Traffic::default()
        }
    }

    #[cfg(test)]
    pub(super) fn whole_messages(&self) -> u64 {
        self.receive_queue.received()
    }

    pub fn peer_reason(&self) -> &Reason {
        &self.closing.peer_reason
    }

    pub fn abort(&mut self, reason: Reason) {
        self.fail(Error::with_reason(
            ErrorKind::Aborted,
            "the connection was aborted on this side",
            reason,
        ));
    }

    /// Ends the session. The caller must then call [`Self::teardown`] and stop the link.
    pub fn fail(&mut self, error: Error) {
        self.conclude(Err(error));
    }

    /// The fabric has failed, perhaps only because the peer is dying or leaving. Returns a notice for
    /// the control link, which a live peer answers in kind. That answer, or the time `at`, ends the
    /// session with `error`; any other end of the control link gives the true cause.
    pub fn handle_fabric_failure(&mut self, at: Instant, error: Error) -> Vec<u8> {
        let reason = Reason::new(0, &error.to_string());
        self.pending_failure.get_or_insert((at, error));
        self.changes.other = true;
        self.notice(Outcome::FabricFailed, reason)
    }

    fn notice(&self, outcome: Outcome, reason: Reason) -> Vec<u8> {
        let received = self.receive_queue.confirmable();
        Notice {
            received,
            outcome,
            reason,
        }
        .to_frame()
    }

    fn conclude(&mut self, end: Result<(), Error>) {
        if self.end.is_none() {
            self.ended_whole = self.has_every_message();
            self.end = Some(end);
            self.may_transmit = false;
            self.changes = EVERYTHING;
        }
    }

    /// Frees everything that an ended session holds, apart from its transfers and what the link was given.
    /// Returns the notice to send on the control link.
    pub fn teardown(&mut self) -> Vec<u8> {
        let error = self
            .check_before(Stage::Open)
            .expect_err("no stage is before the first");
        self.serving.end_all();
        self.receive_queue.end();
        self.reorder.clear();
        self.bodies.placements.clear();
        let (outcome, reason) = match (error.kind(), error.reason()) {
            _ if matches!(self.end, Some(Ok(()))) => (Outcome::Closed, Reason::default()),
            (ErrorKind::Aborted, Some(reason)) => (Outcome::Aborted, reason.clone()),
            _ if self.has_fabric_failed => {
                (Outcome::FabricFailed, Reason::new(0, &error.to_string()))
            }
            _ => (Outcome::Failed, Reason::new(0, &error.to_string())),
        };
        self.notice(outcome, reason)
    }

    /// The link has been destroyed, so transfers can fail and give their memory back. Returns the lease
    /// of each body that it never finished. The caller ends those accesses once no peer can touch them.
    pub fn handle_link_destroyed(&mut self) -> Vec<LeaseId> {
        if let Err(error) = self.check_before(Stage::Open) {
            self.transfers.end_all(&error);
        }
        self.changes.other = true;
        let holders = self.bodies.drain().map(Purpose::holder);
        holders.filter_map(Holder::lease).collect()
    }

    /// Nothing, until the session has ended.
    pub fn take_undelivered(&mut self) -> Undelivered {
        if self.end.is_some() {
            self.send_queue.take_undelivered()
        } else {
            Undelivered::default()
        }
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        self.changes != Changes::default()
    }

    #[inline]
    pub fn changes(&self) -> Changes {
        self.changes
    }

    /// Whether the budget or the leases have something that the endpoint must act on.
    #[inline]
    pub fn has_endpoint_work(&self) -> bool {
        self.receive_queue.quota.budget().has_woken() | self.serving.leases().has_changed()
    }

    #[inline]
    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        if self.end.is_some() {
            return None;
        }
        let pending_failure = self
            .pending_failure
            .as_ref()
            .map(|pending_failure| pending_failure.0);
        let deadlines = [
            Some(self.liveness.deadline()),
            pending_failure,
            self.receive_queue.quota.poll_timeout(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Returns whether it was time for a heartbeat.
    pub fn handle_timeout(&mut self, now: Instant) -> bool {
        if let Some((_, error)) = self
            .pending_failure
            .take_if(|pending_failure| pending_failure.0 <= now)
        {
            self.fail(error);
            return false;
        }
        if self
            .receive_queue
            .quota
            .poll_timeout()
            .is_some_and(|at| at <= now)
        {
            self.handle_budget(now);
        }
        match self.liveness.handle_timeout(now) {
            Ok(false) => {}
            Ok(true) => {
                self.receive_queue.quota.handle_heartbeat();
                self.rebalance();
                self.check_holding_up(now);
                self.recall_ended_leases(now);
                self.heartbeat_due = true;
                self.may_transmit = self.end.is_none();
                self.send_queue.shrink();
                self.receive_queue.shrink();
                self.transfers.shrink();
                self.serving.shrink();
                self.bodies.shrink();
                self.reorder.shrink();
                return true;
            }
            Err(silence) => {
                let cause = self.pending_failure.take().map(|(_, error)| error);
                let cause = cause.or(self.outage.take());
                self.fail(cause.unwrap_or(silence));
            }
        }
        false
    }

    /// Fails a peer that keeps sending heartbeats, but neither uses nor returns what others wait for.
    fn check_holding_up(&mut self, now: Instant) {
        // On a slow link, bulk can delay an honest answer for any time.
        let is_quiet = self.bodies.is_empty() && self.transfers.is_idle() && self.serving.is_idle();
        if !is_quiet
            || !self
                .receive_queue
                .quota
                .holds_others_up(self.receive_queue.is_mid_message())
        {
            self.holding_up = None;
            return;
        }
        let progress = self.receive_queue.progress();
        self.holding_up.take_if(|(_, then)| *then != progress);
        let (since, _) = *self.holding_up.get_or_insert((now, progress));
        if now - since >= self.liveness.timeout() {
            self.fail(Error::violation(
                "it neither uses nor returns room that other connections wait for",
            ));
        }
    }

    /// Takes back the memory of leases that have ended. Where the peer has a key to that, only the
    /// link's end can. One heartbeat passes before this is seen and three after, which leaves one of the five
    /// in a liveness timeout to destroy the link.
    fn recall_ended_leases(&mut self, now: Instant) {
        self.serving.recall_ended(now, &mut self.bodies);
        if (self.bodies.oldest_recall())
            .is_some_and(|since| now - since >= self.liveness.timeout() / 2)
        {
            let text = "the peer still uses the memory of a lease that has ended: it has stopped, or the network is cut";
            self.fail(Error::new(ErrorKind::TimedOut, text));
        }
    }

    #[inline]
    pub fn may_transmit(&self) -> bool {
        self.may_transmit
    }

    /// Writes the next frame to `frame`. `None` means that there is nothing to send.
    pub fn poll_transmit(&mut self, frame: &mut Vec<u8>) -> Option<Transmit> {
        if self.end.is_some() {
            self.may_transmit = false;
            return None;
        }
        match self.pack(frame) {
            Ok(body) if frame.len() > FRAME_HEAD => {
                self.next_frame = self.next_frame.wrapping_add(1);
                return Some(Transmit { body });
            }
            Ok(_) => self.may_transmit = false,
            Err(error) => self.fail(error),
        }
        None
    }

    fn pack(&mut self, frame: &mut Vec<u8>) -> Result<Option<OutgoingBody>, Error> {
        frame::begin_frame(self.next_frame, frame);
        let mut packer = Packer {
            frame,
            body: None,
            profile: self.profile,
            bodies: &mut self.bodies,
        };
        if std::mem::take(&mut self.heartbeat_due)
            || self.receive_queue.owes_credit()
            || self.receive_queue.owes_confirmation()
        {
            packer.put(Record::Credit(self.receive_queue.report()));
            self.receive_queue.quota.pack(&mut packer);
        }
        self.liveness.pack(&mut packer);
        if self.closing.has_begun() {
            let reached = match (self.send_queue.is_empty(), self.transfers.is_idle()) {
                (false, _) => Stage::Open,
                (true, false) => Stage::Finished,
                (true, true) => Stage::Closed,
            };
            self.closing
                .pack(&mut packer, reached, self.receive_queue.is_whole());
        }

        self.send_queue.pack_confirm(&mut packer);
        if self.transfers.is_idle() && self.serving.is_idle() {
            self.send_queue.pack(&mut packer)?;
        } else {
            self.serving.pack_statuses(&mut packer);
            self.turn = (self.turn + 1) % 3;
            for class in (self.turn..3).chain(0..self.turn) {
                match class {
                    0 => self.send_queue.pack(&mut packer)?,
                    1 => self.transfers.pack(&mut packer)?,
                    _ => self.serving.pack_answers(&mut packer)?,
                }
            }
        }
        Ok(packer.body)
    }
}
