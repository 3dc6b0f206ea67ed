//! One connection, from the end of its handshake until nobody needs it.
//!
//! It owns its session, its links and its waiters, and reaches the rest of the endpoint only through
//! [`Shared`].

mod meter;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_blob::Incarnation;
use rivelet_core::Pool;
use rivelet_core::drive::{Arm, Signal};
use rivelet_proto::segments::TransferMemory;
use rivelet_proto::session::{Accepted, Changes, Session, Stage, TransferId, TransferRequest};
use rivelet_proto::{Error, ErrorKind, Limits, Message, Reason, Traffic, Undelivered};

use self::meter::Meter;
use super::active::{Activity, PollCost};
use super::directory::Listing;
use super::draining::Destroyed;
use super::inboxes::{InboxId, MemberId, Membership};
use super::shared::Shared;
use super::stats::ConnectionStats;
use super::table::Id;
use crate::link::Effort;
use crate::link::path::Path;
use crate::link::set::{CONTROL, ClosedLinks, LinkSet};

/// A sender whose link has no room polls it after this many messages.
const BACKLOG_POLL: u32 = 64;

pub(crate) type ConnectionId = Id<OpenConnection>;

/// The next message, a clean end or the failure.
pub(crate) type Received = Result<Option<Message>, Error>;

/// What never changes about a connection.
#[derive(Debug)]
pub(crate) struct ConnectionInfo {
    pub(crate) id: ConnectionId,
    pub(crate) peer: Incarnation,
    pub(crate) hello: Vec<u8>,
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
    pub(crate) limits: Limits,
    pub(crate) path: Path,
    pub(crate) fallbacks: usize,
    pub(crate) pool: Pool,
}

/// When a message that has been accepted leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dispatch {
    AtOnce,
    /// It may wait for others to fill its frame.
    Batched,
}

pub(crate) struct OpenConnection {
    id: ConnectionId,
    session: Session,
    /// Gone once the session has ended.
    links: Option<LinkSet>,
    activity: Activity,
    poll_cost: PollCost,
    /// Sends that found the link without room.
    backlog: u32,
    readable: Signal,
    writable: Signal,
    progressed: Signal,
    /// By transfer id.
    transfers: Vec<Signal>,
    membership: Option<Membership>,
    listing: Listing,
    /// Whether the application, or a queue on its behalf, still has it.
    is_held: bool,
    is_link_destroyed: bool,
    meter: Meter,
    info: Arc<ConnectionInfo>,
}

/// What the application does.
impl OpenConnection {
    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    /// Changes the session, sends what that makes ready and wakes waiters.
    #[inline]
    pub(crate) fn with_session<T>(
        &mut self,
        shared: &mut Shared,
        change: impl FnOnce(&mut Session) -> T,
    ) -> T {
        let result = change(&mut self.session);
        self.flush_queued(shared);
        result
    }

    /// Sends the messages that were left waiting for others to share their frame.
    #[inline]
    pub(crate) fn flush_queued(&mut self, shared: &mut Shared) {
        self.activate(shared);
        if self.session.may_transmit() || self.session.has_changes() {
            self.transmit(shared, |_| true);
        }
    }

    /// Returns whether the message was accepted.
    #[inline]
    pub(crate) fn send(
        &mut self,
        shared: &mut Shared,
        message: &mut Message,
        dispatch: Dispatch,
    ) -> Result<bool, Error> {
        let is_urgent = dispatch == Dispatch::AtOnce;
        let with_room = self.links.as_mut().filter(|links| links.has_room());
        let frame = (is_urgent && with_room.is_some()).then_some(&mut shared.frame);
        let Some(accepted) = self.session.send(message, frame)? else {
            self.begin_stall(shared);
            return Ok(false);
        };
        match (accepted, with_room) {
            (Accepted::Framed, Some(links)) => {
                links.send(&mut self.session, &shared.frame, None);
                if self.session.has_changes() {
                    self.wake_waiters(shared);
                }
            }
            (_, Some(_)) if is_urgent => self.transmit(shared, |_| true),
            (_, Some(_)) if self.session.fills_a_frame() => {
                self.transmit(shared, Session::fills_a_frame);
            }
            (_, Some(_)) => {}
            (_, None) => {
                self.backlog = self.backlog.wrapping_add(1);
                if self.backlog.is_multiple_of(BACKLOG_POLL) {
                    self.poll_out_of_line(shared, Effort::Once);
                }
            }
        }
        // Last, so that it delays no message.
        self.activate(shared);
        Ok(true)
    }

    /// Returns how many were accepted. Only the first one's refusal is an error.
    pub(crate) fn feed_many(
        &mut self,
        shared: &mut Shared,
        messages: &[Message],
    ) -> Result<usize, Error> {
        let mut count = 0;
        while count < messages.len() {
            // The last goes the ordinary way, which sends the frames that are full.
            count += (self.session).send_small(&messages[count..messages.len() - 1]);
            match self.send(shared, &mut messages[count].clone(), Dispatch::Batched) {
                Ok(true) => count += 1,
                Err(error) if count == 0 => return Err(error),
                Ok(false) | Err(_) => {
                    self.flush_queued(shared);
                    break;
                }
            }
        }
        Ok(count)
    }

    /// Whether a message would be accepted now, or never will be. `None` while there is no credit.
    #[inline]
    pub(crate) fn poll_credit(&mut self, shared: &mut Shared) -> Option<Result<(), Error>> {
        match self.session.can_send() {
            Ok(false) => {
                self.begin_stall(shared);
                None
            }
            Ok(true) => Some(Ok(())),
            Err(error) => Some(Err(error)),
        }
    }

    #[cold]
    fn begin_stall(&mut self, shared: &mut Shared) {
        self.meter.begin_stall();
        self.activate(shared);
    }

    /// Whether an exit would lose none of the first `count` messages. Where the link cannot tell,
    /// the peer is asked to confirm them.
    pub(crate) fn poll_flush(
        &mut self,
        shared: &mut Shared,
        count: u64,
    ) -> Option<Result<(), Error>> {
        self.flush_queued(shared);
        if let Some(links) = &self.links {
            let session = &self.session;
            if session.is_confirmed(count) || (session.is_flushed() && links.is_flushed()) {
                return Some(Ok(()));
            }
            self.with_session(shared, |session| session.ask_for_confirmation(count));
        }
        self.session.end().cloned()
    }

    #[inline(always)]
    pub(crate) fn recv(&mut self, shared: &mut Shared) -> Option<Received> {
        self.activate(shared);
        self.recv_again(shared)
    }

    /// Like [`Self::recv`], and leaves an armed connection armed, since a waiter is often woken only
    /// to drive for others. Credit goes out first, so that the message is moved only once.
    #[inline(always)]
    pub(crate) fn recv_again(&mut self, shared: &mut Shared) -> Option<Received> {
        let is_claimed = self.session.claim();
        if self.session.may_transmit() {
            self.activate(shared);
            self.transmit(shared, |_| true);
        }
        self.session.take_claimed(is_claimed)
    }

    /// A `recv` has been dropped. Any other that waits must ask the budget again.
    pub(crate) fn cancel_recv(&mut self, shared: &mut Shared) {
        if self.session.is_starved() {
            self.with_session(shared, |session| session.set_awaited(false));
            self.wake_readers(shared);
        }
    }

    /// The session must not have begun to close.
    pub(crate) fn start_transfer(
        &mut self,
        shared: &mut Shared,
        request: TransferRequest,
    ) -> TransferId {
        let id = self.session.start_transfer(request);
        if self.transfers.len() <= id.0 {
            self.transfers.resize_with(id.0 + 1, Signal::default);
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
        let finished = self.session.take_transfer(id)?;
        self.report_if_unused(shared);
        Some(finished)
    }

    pub(crate) fn cancel_transfer(&mut self, shared: &mut Shared, id: TransferId) {
        self.activate(shared);
        self.session.cancel_transfer(id);
        self.report_if_unused(shared);
    }

    pub(crate) fn take_undelivered(&mut self) -> Undelivered {
        self.session.take_undelivered()
    }

    pub(crate) fn join_inbox(
        &mut self,
        shared: &mut Shared,
        inbox: InboxId,
    ) -> Result<MemberId, Error> {
        if self.membership.is_some() {
            let text = "the connection is already in an inbox";
            return Err(Error::new(ErrorKind::Invalid, text));
        }
        let membership = shared.inboxes.join(inbox, self.id);
        Ok(self.membership.insert(membership).member)
    }

    /// Returns the member that it was, if it was in `inbox`.
    pub(crate) fn leave_inbox(&mut self, shared: &mut Shared, inbox: InboxId) -> Option<MemberId> {
        let membership = self.membership.take_if(|it| it.inbox == inbox)?;
        shared.inboxes.leave(membership);
        Some(membership.member)
    }

    /// Nobody has it any more, so it closes in the background.
    pub(crate) fn release(&mut self, shared: &mut Shared) {
        self.with_session(shared, |session| {
            session.begin_closing(Stage::Closed, Reason::default());
            session.discard_messages();
        });
        self.is_held = false;
        self.report_if_unused(shared);
    }

    pub(crate) fn note_rtt(&mut self, rtt: Duration) {
        self.meter.note_rtt(rtt);
    }

    pub(crate) fn stats(&mut self) -> ConnectionStats {
        ConnectionStats {
            traffic: self.traffic(),
            rtt: self.meter.rtt(),
            fallbacks: self.info.fallbacks,
        }
    }

    #[inline]
    pub(crate) fn readable(&mut self) -> &mut Signal {
        &mut self.readable
    }

    #[inline]
    pub(crate) fn writable(&mut self) -> &mut Signal {
        &mut self.writable
    }

    /// Notified on a pong, a confirmation and the end.
    pub(crate) fn progressed(&mut self) -> &mut Signal {
        &mut self.progressed
    }

    pub(crate) fn transfer_finished(&mut self, id: TransferId) -> &mut Signal {
        &mut self.transfers[id.0]
    }
}

/// What the engine does.
impl OpenConnection {
    pub(super) fn new(
        session: Session,
        links: LinkSet,
        info: Arc<ConnectionInfo>,
        shared: &mut Shared,
    ) -> Self {
        shared.timers.set(info.id, session.poll_timeout());
        let mut connection = Self {
            id: info.id,
            session,
            poll_cost: if links.is_on_socket() {
                PollCost::SystemCall
            } else {
                PollCost::MemoryRead
            },
            links: Some(links),
            activity: Activity::default(),
            backlog: 0,
            readable: Signal::default(),
            writable: Signal::default(),
            progressed: Signal::default(),
            transfers: Vec::new(),
            membership: None,
            listing: shared.directory.handle_opened(info.peer, info.id),
            is_held: true,
            is_link_destroyed: false,
            meter: Meter::default(),
            info,
        };
        connection.activate(shared);
        connection
    }

    #[inline]
    fn activate(&mut self, shared: &mut Shared) {
        (shared.active).insert(self.id, &mut self.activity, self.poll_cost);
    }

    /// Moves both directions on, and returns whether there was any work.
    #[inline(always)]
    pub(super) fn poll(&mut self, shared: &mut Shared, mut effort: Effort) -> bool {
        let (Some(links), session) = (&mut self.links, &mut self.session) else {
            return false;
        };
        if effort == Effort::Spin && session.may_transmit() {
            effort = Effort::Once;
        }
        let leases = shared.leases.table_mut();
        let mut progress = links.receive(session, leases, effort);
        if session.may_transmit() {
            progress |= links.transmit(session, leases, &mut shared.frame, |_| true);
        }
        if !progress && !session.has_changes() {
            return false;
        }
        self.activity.note_work();
        self.wake_waiters(shared);
        true
    }

    /// For callers off the hot path, which need no copy of [`Self::poll`].
    #[inline(never)]
    fn poll_out_of_line(&mut self, shared: &mut Shared, effort: Effort) -> bool {
        self.poll(shared, effort)
    }

    /// Polls it as one of the active set.
    #[inline(always)]
    pub(super) fn poll_active(&mut self, shared: &mut Shared, effort: Effort) -> bool {
        if self.activity.take_is_tentative() {
            return self.poll_tentative(shared, effort);
        }
        self.poll(shared, effort)
    }

    /// A mere heartbeat leaves it armed, and is no progress: otherwise idle peers would slow a busy
    /// one, and keep an idle endpoint spinning.
    #[inline(never)]
    fn poll_tentative(&mut self, shared: &mut Shared, effort: Effort) -> bool {
        let before = self.idle_snapshot();
        let progress = self.poll_out_of_line(shared, effort);
        let is_heartbeat = progress && before.is_some() && self.idle_snapshot() == before;
        progress && !(is_heartbeat && matches!(self.arm(shared), Arm::Sleep(_)))
    }

    fn idle_snapshot(&self) -> Option<(u32, u64)> {
        self.links.as_ref().and(self.session.idle_snapshot())
    }

    #[inline(never)]
    fn transmit(&mut self, shared: &mut Shared, wanted: impl Fn(&Session) -> bool) {
        if let Some(links) = &mut self.links {
            let leases = shared.leases.table_mut();
            links.transmit(&mut self.session, leases, &mut shared.frame, wanted);
        }
        self.wake_waiters(shared);
    }

    /// The poller has reported the link in `slot`.
    pub(super) fn handle_ready(&mut self, shared: &mut Shared, slot: u8) {
        let Some(links) = &mut self.links else {
            return;
        };
        if slot == CONTROL {
            links.mark_control_due();
        } else if self.activity.is_active() {
            // Counting this as work would keep it active for as long as any other is busy.
            return links.mute_fabric();
        }
        (shared.active).insert_tentative(self.id, &mut self.activity, self.poll_cost);
    }

    /// Arms its links. Unless they have work, it then leaves the active set.
    pub(super) fn arm(&mut self, shared: &mut Shared) -> Arm {
        let mut arm = Arm::Sleep(None);
        if let Some(links) = &mut self.links {
            // Beside a fabric the control link carries no heartbeats, which would show a death.
            let is_expecting = self.session.expects_answer() || !links.is_on_socket();
            links.control_mut().set_expecting(is_expecting);
            arm = if self.session.may_transmit() && links.has_room() {
                Arm::Ready
            } else {
                // The next poll acts on a failure.
                links.arm().unwrap_or_else(|error| {
                    links.handle_failure(&mut self.session, error);
                    Arm::Ready
                })
            };
            if !matches!(arm, Arm::Sleep(_)) {
                links.mark_control_due();
            }
        }
        if let Arm::Sleep(deadline) = arm {
            shared.active.remove(self.id, &mut self.activity);
            if let Some(at) = deadline {
                shared.timers.bring_forward(self.id, at);
            }
        }
        arm
    }

    /// Arms it if it has had no work since the last call.
    pub(super) fn arm_if_idle(&mut self, shared: &mut Shared) {
        if !self.activity.take_was_busy() {
            self.arm(shared);
        }
    }

    /// Returns whether the timer led to more than a heartbeat.
    pub(super) fn handle_timeout(&mut self, shared: &mut Shared, now: Instant) -> bool {
        let received = |this: &Self| this.idle_snapshot().map(|(_, messages)| messages);
        let before = received(self).filter(|_| !self.activity.is_active());
        self.activate(shared);
        if let Some(links) = &mut self.links {
            links.mark_control_due();
        }
        // What has arrived counts before the silence does: this process may have been stopped.
        self.poll_out_of_line(shared, Effort::Reported);

        if self.session.has_no_transfers() {
            self.transfers = Vec::new();
        }
        if let Some(links) = &mut self.links {
            links.control_mut().shrink();
        }
        self.session.handle_timeout(now);
        shared.timers.set(self.id, self.session.poll_timeout());
        self.poll_out_of_line(shared, Effort::Reported);

        let is_heartbeat = before.is_some() && received(self) == before;
        !(is_heartbeat && matches!(self.arm(shared), Arm::Sleep(_)))
    }

    /// Tells waiters what has changed in the session, and acts on its end.
    #[inline(always)]
    fn wake_waiters(&mut self, shared: &mut Shared) {
        let Changes {
            readable,
            writable,
            other,
        } = self.session.take_changes();
        if writable {
            self.writable.notify();
            if self.meter.is_stalled() && !matches!(self.session.can_send(), Ok(false)) {
                self.meter.end_stall();
            }
        }
        if readable {
            self.wake_readers(shared);
        }
        if other {
            self.handle_other_changes(shared);
        }
        shared.leases.wake_waiters();
    }

    #[inline]
    pub(super) fn wake_readers(&mut self, shared: &mut Shared) {
        self.readable.notify();
        self.mark_ready(shared);
    }

    /// Gives it a turn in its inbox, if it is in one.
    #[inline]
    pub(super) fn mark_ready(&self, shared: &mut Shared) {
        if let Some(membership) = self.membership {
            shared.inboxes.mark_ready(membership);
        }
    }

    #[inline(never)]
    fn handle_other_changes(&mut self, shared: &mut Shared) {
        shared.timers.set(self.id, self.session.poll_timeout());
        if let Some(end) = self.session.end().cloned()
            && let Some(links) = self.links.take()
        {
            self.teardown(shared, links, &end);
        }
        self.progressed.notify();
        self.wake_finished_transfers();
    }

    fn wake_finished_transfers(&mut self) {
        while let Some(id) = self.session.poll_finished_transfer() {
            self.transfers[id.0].notify();
        }
    }

    /// Takes down the links of a session that has ended.
    fn teardown(&mut self, shared: &mut Shared, links: LinkSet, end: &Result<(), Error>) {
        if let Err(error) = end {
            let peer = self.info.peer_addr;
            rivelet_core::log!(DEBUG, "connection with {peer} failed: {error}");
        }
        self.meter.note_link(links.stats());
        let notice = self.session.teardown(shared.leases.table_mut());
        if shared.shutdown.has_begun() {
            shared.shutdown.record(end, self.session.take_undelivered());
        }
        shared.active.remove(self.id, &mut self.activity);
        shared.directory.handle_ended(self.listing);

        let ClosedLinks { control, fabric } = links.close(Some(&notice));
        match fabric {
            Some(fabric) => shared.draining.destroy(self.id, control, fabric),
            None => {
                let destroyed = Destroyed {
                    connection: self.id,
                    control,
                    parked: None,
                };
                self.handle_link_destroyed(shared, destroyed);
            }
        }
    }

    /// No link has the memory of a transfer any more, so those can fail and give it back.
    pub(super) fn handle_link_destroyed(&mut self, shared: &mut Shared, destroyed: Destroyed) {
        self.is_link_destroyed = true;
        let accesses = self.session.handle_link_destroyed();
        (shared.draining).add_ended(destroyed, accesses, &mut shared.leases);
        self.wake_finished_transfers();
        self.report_if_unused(shared);
        shared.finish_shutdown_if_drained();
    }

    fn report_if_unused(&self, shared: &mut Shared) {
        if !self.is_held && self.is_link_destroyed && self.session.has_no_transfers() {
            shared.unused.push(self.id);
        }
    }

    /// Returns all that it has carried.
    pub(super) fn retire(mut self, shared: &mut Shared) -> Traffic {
        shared.timers.set(self.id, None);
        shared.active.remove(self.id, &mut self.activity);
        self.traffic()
    }

    pub(super) fn is_transferring(&self) -> bool {
        self.links.is_some() && self.session.is_transferring()
    }

    pub(super) fn traffic(&mut self) -> Traffic {
        if let Some(links) = &self.links {
            self.meter.note_link(links.stats());
        }
        self.meter.complete(self.session.traffic())
    }
}
