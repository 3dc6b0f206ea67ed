//! What the engine does to a connection: opening it, polling and arming it, and taking it down.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_core::drive::{Arm, Signal, Watch};
use rivelet_proto::session::{Changes, Session, Stage, TransferId};
use rivelet_proto::{Error, Traffic};

use super::meter::Meter;
use super::{ConnectionInfo, Control, Datapath, Entry, OpenConnection};
use crate::engine::active::{Activity, PollCost};
use crate::engine::draining::Destroyed;
use crate::engine::shared::Shared;
use crate::link::Effort;
use crate::link::links::Links;
use crate::link::set::ClosedLinks;

/// With this many busy sockets, each is left to its task once that has received so many messages.
const CROWD: usize = 3;
const RECEIVES_BEFORE_WATCH: u32 = 16;
/// How long a socket is left to a task that waits and does not read, whose runtime may be blocked.
const WATCH_PATIENCE: Duration = Duration::from_millis(32);

impl Entry {
    /// `describe` is given the connection's datapath. `links` come with whether they [are reported again](Self::is_reported_again).
    pub(in crate::engine) fn new(
        session: Session,
        (links, is_level_triggered): (Links, bool),
        describe: impl FnOnce(Arc<Datapath>) -> ConnectionInfo,
        shared: &mut Shared,
    ) -> Self {
        let poll_cost = if links.is_on_socket() {
            PollCost::SystemCall
        } else {
            PollCost::MemoryRead
        };
        let (timeout, datapath) = (
            session.poll_timeout(),
            Arc::new(Datapath::new(session, links)),
        );
        let info = Arc::new(describe(datapath.clone()));
        shared.timers.set(info.id, timeout);
        shared.leases.borrowers.handle_connected(info.peer);
        let control = Control {
            id: info.id,
            poll_cost,
            is_level_triggered,
            receives: 0,
            activity: Activity::default(),
            readable: Signal::default(),
            writable: Signal::default(),
            progressed: Signal::default(),
            transfers: Vec::new(),
            membership: None,
            listing: shared.directory.handle_opened(info.peer, info.id),
            is_held: true,
            unfenced: 0,
            last_rails: Vec::new(),
            is_link_destroyed: false,
            meter: Meter::default(),
            info,
        };
        let mut entry = Self { datapath, control };
        entry.open().activate(shared);
        entry
    }

    pub(in crate::engine) fn info(&self) -> &Arc<ConnectionInfo> {
        &self.control.info
    }

    #[inline(always)]
    pub(crate) fn open(&mut self) -> OpenConnection<'_> {
        OpenConnection {
            datapath: &self.datapath,
            path: self.datapath.lock(),
            control: &mut self.control,
        }
    }

    /// Nothing while a caller has the datapath, perhaps for a system call. Waiting for that would hold
    /// up the whole endpoint.
    #[inline(always)]
    pub(in crate::engine) fn try_open(&mut self) -> Option<OpenConnection<'_>> {
        Some(OpenConnection {
            datapath: &self.datapath,
            path: self.datapath.try_lock()?,
            control: &mut self.control,
        })
    }

    /// Polls it as one of the active set.
    #[inline(always)]
    pub(in crate::engine) fn poll_active(&mut self, shared: &mut Shared, effort: Effort) -> bool {
        if self.datapath.take_is_self_polled() && self.open().leave_to_callers(shared) {
            return false;
        }
        self.try_open()
            .is_some_and(|mut it| it.poll_active(shared, effort))
    }

    pub(in crate::engine) fn is_transferring(&self) -> bool {
        (self.datapath.try_lock())
            .is_some_and(|path| path.links.is_some() && path.session.is_transferring())
    }

    /// Whether a report that is ignored comes again. One that was made in user space does not.
    pub(in crate::engine) fn is_reported_again(&self) -> bool {
        self.control.is_level_triggered
    }

    pub(in crate::engine) fn can_start_transfer(&self) -> bool {
        self.datapath
            .lock()
            .session
            .check_before(Stage::Closed)
            .is_ok()
    }

    /// Takes a connection back from callers who have not polled it since the last check, which was
    /// `interval` ago. Returns whether that found any work.
    pub(in crate::engine) fn check_self_polled(
        &mut self,
        shared: &mut Shared,
        interval: Duration,
    ) -> bool {
        let Control { id, activity, .. } = &mut self.control;
        activity.unlist();
        if !activity.is_self_polled() {
            return false;
        }
        let is_polled = self.datapath.take_is_self_polled();
        let unpolled = activity.note_check(is_polled, interval);
        if is_polled || (unpolled < WATCH_PATIENCE && self.datapath.is_awaited()) {
            shared.active.keep_self_polled(*id, activity);
            return false;
        }
        let mut connection = self.open();
        connection.activate(shared);
        connection.poll_out_of_line(shared, Effort::Once)
    }

    /// A task that waits on the watch came before whoever asks, so it is given the first turn.
    #[inline]
    pub(crate) fn readable(&mut self) -> &mut Signal {
        if self.datapath.is_watched() {
            (self.datapath).recall_waiter(&mut self.datapath.lock(), &mut self.control.readable);
        }
        &mut self.control.readable
    }

    #[inline]
    pub(crate) fn writable(&mut self) -> &mut Signal {
        &mut self.control.writable
    }

    /// Notified on a pong, a confirmation and the end.
    pub(crate) fn progressed(&mut self) -> &mut Signal {
        &mut self.control.progressed
    }

    pub(crate) fn transfer_finished(&mut self, id: TransferId) -> &mut Signal {
        &mut self.control.transfers[id.0]
    }
}

impl OpenConnection<'_> {
    /// Has the engine poll it, because something is expected of it.
    #[inline]
    pub(crate) fn activate(&mut self, shared: &mut Shared) {
        self.take_back();
        (shared.active).insert(
            self.control.id,
            &mut self.control.activity,
            self.control.poll_cost,
        );
    }

    #[inline]
    fn take_back(&mut self) {
        let path = &mut *self.path;
        if std::mem::take(&mut path.is_armed)
            && let Some(links) = &mut path.links
        {
            links.disarm();
        }
        self.datapath.end_streak(path);
        if self.datapath.is_watched() {
            self.datapath.end_watch(path, &mut self.control.readable);
        }
        if self.control.activity.is_self_polled()
            && let Some(Err(error)) = path.links.as_mut().map(Links::unmute_carrier)
        {
            path.session.fail(error);
        }
    }

    /// Returns whether it has left the active set.
    #[cold]
    fn leave_to_callers(&mut self, shared: &mut Shared) -> bool {
        let path = &mut *self.path;
        let is_left = !(path.has_readers || path.has_writers || path.session.has_changes())
            && path.links.as_mut().is_some_and(Links::mute_carrier);
        if is_left {
            (shared.active).leave_to_callers(self.control.id, &mut self.control.activity);
        }
        is_left
    }

    /// A message has been received through the engine. On a busy socket, the next need not be.
    #[inline(never)]
    pub(super) fn consider_watch(&mut self, shared: &mut Shared) {
        self.control.receives += 1;
        if self.control.receives < RECEIVES_BEFORE_WATCH {
            return;
        }
        self.control.receives = 0;
        let links = self.path.links.as_ref().filter(|links| links.has_room());
        // A busy byte stream's task does much for each read, so the driver task would only add a hand-over.
        let is_busy_stream = self.datapath.is_byte_stream() && shared.active.is_pipelined();
        if (shared.active.busy_sockets() >= CROWD || is_busy_stream)
            && !self.path.session.may_transmit()
            && let Some(socket) = links.and_then(Links::only_socket)
        {
            self.activate(shared);
            if let Some(watch) = Watch::new(socket)
                && self.leave_to_callers(shared)
            {
                self.datapath.begin_watch(&mut self.path, watch);
            }
        }
    }

    /// Moves both directions on, and returns whether there was any work.
    #[inline(always)]
    fn poll(&mut self, shared: &mut Shared, effort: Effort) -> bool {
        if !self.path.poll(effort) && !self.path.session.has_changes() {
            self.control.activity.note_idle_poll();
            return false;
        }
        self.control.activity.note_work();
        self.wake_waiters(shared);
        true
    }

    /// For callers off the hot path, which need no copy of [`Self::poll`].
    #[inline(never)]
    pub(super) fn poll_out_of_line(&mut self, shared: &mut Shared, effort: Effort) -> bool {
        self.poll(shared, effort)
    }

    #[inline(always)]
    fn poll_active(&mut self, shared: &mut Shared, effort: Effort) -> bool {
        if self.control.activity.take_is_tentative() {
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

    pub(super) fn idle_snapshot(&self) -> Option<(u32, u64)> {
        self.path
            .links
            .as_ref()
            .and(self.path.session.idle_snapshot())
    }

    #[inline(never)]
    pub(super) fn transmit(&mut self, shared: &mut Shared) {
        self.path.transmit();
        self.wake_waiters(shared);
    }

    /// The poller has reported the link in `slot`.
    pub(in crate::engine) fn handle_ready(&mut self, shared: &mut Shared, slot: u8) {
        let Some(links) = &mut self.path.links else {
            return;
        };
        // Counting an active fabric's report as work would keep it active for as long as any other is busy.
        if !links.handle_ready(slot.into(), self.control.activity.is_active()) {
            return;
        }
        self.take_back();
        (shared.active).insert_tentative(
            self.control.id,
            &mut self.control.activity,
            self.control.poll_cost,
        );
    }

    /// Arms its links. Unless they have work, it then leaves the active set.
    pub(in crate::engine) fn arm(&mut self, shared: &mut Shared) -> Arm {
        let mut arm = Arm::Sleep(None);
        let path = &mut *self.path;
        if let Some(links) = &mut path.links {
            arm = links.arm_for(&mut path.session);
            if !matches!(arm, Arm::Sleep(_)) {
                links.mark_sockets_due();
            }
        }
        if let Arm::Sleep(deadline) = arm {
            path.is_armed = true;
            shared
                .active
                .remove(self.control.id, &mut self.control.activity);
            if let Some(at) = deadline {
                shared.timers.bring_forward(self.control.id, at);
            }
        }
        arm
    }

    /// Arms it for a sleep of the whole endpoint, after which it is likely to be busy again.
    pub(in crate::engine) fn arm_for_sleep(&mut self, shared: &mut Shared) -> Arm {
        let is_warm = self.control.activity.is_warm(self.control.poll_cost);
        let arm = self.arm(shared);
        if is_warm && self.path.is_armed {
            shared.active.note_warm(self.control.id);
        }
        arm
    }

    /// Polls it again after a short sleep, which spares its peer the doorbell.
    pub(in crate::engine) fn resume(&mut self, shared: &mut Shared) {
        if self.path.is_armed && self.path.links.is_some() {
            self.take_back();
            shared.active.resume(
                self.control.id,
                &mut self.control.activity,
                self.control.poll_cost,
            );
        }
    }

    /// Arms it if it has had no work since the last call, and for long enough to pay for that.
    pub(in crate::engine) fn arm_if_idle(&mut self, shared: &mut Shared) {
        if self.control.activity.take_is_idle(self.control.poll_cost) {
            self.arm(shared);
        }
    }

    /// Returns whether the timer led to more than a heartbeat.
    pub(in crate::engine) fn handle_timeout(&mut self, shared: &mut Shared, now: Instant) -> bool {
        let received = |this: &Self| this.idle_snapshot().map(|(_, messages)| messages);
        let before = received(self).filter(|_| self.path.is_armed);
        self.activate(shared);
        if let Some(links) = &mut self.path.links {
            links.mark_sockets_due();
        }
        // What has arrived counts before the silence does: this process may have been stopped.
        self.poll_out_of_line(shared, Effort::Reported);

        if self.path.session.has_no_transfers() {
            self.control.transfers = Vec::new();
        }
        if let Some(links) = &mut self.path.links {
            links.shrink();
        }
        let path = &mut *self.path;
        if path.session.handle_timeout(now)
            && let Some(rails) = path.links.as_mut().and_then(Links::rails)
        {
            rails.bond().handle_heartbeat(&mut path.session);
        }
        shared
            .timers
            .set(self.control.id, self.path.session.poll_timeout());
        self.poll_out_of_line(shared, Effort::Reported);

        let is_heartbeat = before.is_some() && received(self) == before;
        !(is_heartbeat && matches!(self.arm(shared), Arm::Sleep(_)))
    }

    /// Tells waiters what has changed in the session, and acts on its end.
    #[inline(always)]
    pub(super) fn wake_waiters(&mut self, shared: &mut Shared) {
        let Changes {
            readable,
            writable,
            other,
        } = self.path.session.take_changes();
        if writable {
            self.control.writable.notify();
            if self.control.meter.is_stalled() && !matches!(self.path.session.can_send(), Ok(false))
            {
                self.control.meter.end_stall();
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
    pub(in crate::engine) fn wake_readers(&mut self, shared: &mut Shared) {
        self.datapath.note_notification();
        self.control.readable.notify();
        self.mark_ready(shared);
    }

    /// Gives it a turn in its inbox, if it is in one.
    #[inline]
    pub(in crate::engine) fn mark_ready(&self, shared: &mut Shared) {
        if let Some(membership) = self.control.membership {
            shared.inboxes.mark_ready(membership);
        }
    }

    #[inline(never)]
    fn handle_other_changes(&mut self, shared: &mut Shared) {
        shared
            .timers
            .set(self.control.id, self.path.session.poll_timeout());
        if let Some(end) = self.path.session.end().cloned()
            && let Some(links) = self.path.links.take()
        {
            self.teardown(shared, links, &end);
        }
        self.attend_to_rails(shared);
        self.control.progressed.notify();
        self.wake_finished_transfers();
    }

    fn wake_finished_transfers(&mut self) {
        while let Some(id) = self.path.session.poll_finished_transfer() {
            self.control.transfers[id.0].notify();
        }
    }

    /// Takes down the links of a session that has ended.
    fn teardown(&mut self, shared: &mut Shared, links: Links, end: &Result<(), Error>) {
        if let Err(error) = end {
            let peer = self.control.info.peer_addr;
            rivelet_core::log!(DEBUG, "connection with {peer} failed: {error}");
        }
        (self.datapath).end_watch(&mut self.path, &mut self.control.readable);
        self.control.meter.note_link(links.stats());
        let notice = self.path.session.teardown();
        if shared.shutdown.has_begun() {
            shared
                .shutdown
                .record(end, self.path.session.take_undelivered());
        }
        shared
            .active
            .remove(self.control.id, &mut self.control.activity);
        shared.directory.handle_ended(self.control.listing);
        (shared.leases.borrowers).handle_disconnected(self.control.info.peer);

        match links {
            Links::Fixed(links) => match links.close(Some(&notice)) {
                ClosedLinks {
                    control,
                    fabric: Some(fabric),
                } => return shared.draining.destroy(self.control.id, control, fabric),
                ClosedLinks { control, .. } => shared.draining.linger(control, &mut shared.leases),
            },
            Links::Rails(rails) => self.close_rails(shared, *rails, &notice, end),
        }
        if self.control.unfenced == 0 {
            self.handle_link_destroyed(shared, None);
        }
    }

    /// No link has the memory of a transfer any more, so those can fail and give it back.
    pub(in crate::engine) fn handle_link_destroyed(
        &mut self,
        shared: &mut Shared,
        destroyed: Option<Destroyed>,
    ) {
        self.control.is_link_destroyed = true;
        let accesses = self.path.session.handle_link_destroyed();
        match destroyed {
            Some(destroyed) => (shared.draining).add_ended(destroyed, accesses, &mut shared.leases),
            None => shared.leases.end_accesses(accesses),
        }
        self.wake_finished_transfers();
        self.report_if_unused(shared);
        shared.finish_shutdown_if_drained();
    }

    pub(super) fn report_if_unused(&self, shared: &mut Shared) {
        if !self.control.is_held
            && self.control.is_link_destroyed
            && self.path.session.has_no_transfers()
        {
            shared.unused.push(self.control.id);
        }
    }

    /// Returns all that it has carried.
    pub(in crate::engine) fn retire(&mut self, shared: &mut Shared) -> Traffic {
        shared.timers.set(self.control.id, None);
        shared
            .active
            .remove(self.control.id, &mut self.control.activity);
        self.traffic()
    }

    pub(in crate::engine) fn traffic(&mut self) -> Traffic {
        if let Some(links) = &self.path.links {
            self.control.meter.note_link(links.stats());
        }
        self.control.meter.complete(self.path.session.traffic())
    }
}
