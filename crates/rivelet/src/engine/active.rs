//! Which connections are polled directly.
//!
//! A connection is *active* while it has been busy lately. Every other one is armed, and is looked at
//! only when the poller reports it or its timer is due. So a poll costs in proportion to the
//! connections that have work.
//!
//! A third kind is *self-polled*: its callers poll it without the endpoint's lock. It is neither active
//! nor armed, and the engine only checks at each tick that they still do.

use std::time::Duration;

use super::connection::ConnectionId;

/// A wake-up costs both sides about as much as this many polls of memory.
const POLLS_PER_WAKE_UP: u32 = 256;

/// So many messages at once are a batch, which counts for as long as so many later arrivals.
const BATCH: usize = 3;
const BATCH_MEMORY: u8 = 8;

/// A connection's part of the set, which it keeps itself so that the hot path touches nothing else.
#[derive(Default)]
pub(super) struct Activity {
    is_active: bool,
    /// Whether it has had work since [`Self::take_is_idle`].
    was_busy: bool,
    /// How often it has been polled since it last had any.
    idle_polls: u32,
    /// Whether it is active only because a descriptor was ready, which may be for a mere heartbeat.
    is_tentative: bool,
    is_self_polled: bool,
    /// Whether it is in the list of those, which it leaves only at a tick.
    is_listed: bool,
    /// For how long the checks have found that its callers did not poll it.
    unpolled: Duration,
}

impl Activity {
    pub(super) fn is_active(&self) -> bool {
        self.is_active
    }

    #[inline]
    pub(super) fn is_self_polled(&self) -> bool {
        self.is_self_polled
    }

    /// The list that [`ActiveSet::take_self_polled`] gave no longer has it.
    pub(super) fn unlist(&mut self) {
        self.is_listed = false;
    }

    /// Returns for how long its callers have not polled it.
    pub(super) fn note_check(&mut self, is_polled: bool, interval: Duration) -> Duration {
        self.unpolled = match is_polled {
            true => Duration::ZERO,
            false => self.unpolled + interval,
        };
        self.unpolled
    }

    #[inline]
    pub(super) fn note_work(&mut self) {
        (self.was_busy, self.idle_polls) = (true, 0);
    }

    #[inline]
    pub(super) fn note_idle_poll(&mut self) {
        self.idle_polls = self.idle_polls.saturating_add(1);
    }

    /// Whether polling it is still cheaper than having its peer wake it.
    pub(super) fn is_warm(&self, cost: PollCost) -> bool {
        cost == PollCost::MemoryRead && self.idle_polls < POLLS_PER_WAKE_UP
    }

    pub(super) fn take_is_idle(&mut self, cost: PollCost) -> bool {
        !std::mem::take(&mut self.was_busy) && !self.is_warm(cost)
    }

    #[inline]
    pub(super) fn take_is_tentative(&mut self) -> bool {
        std::mem::take(&mut self.is_tentative)
    }
}

/// What it costs to poll a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PollCost {
    MemoryRead,
    SystemCall,
}

#[derive(Default)]
pub(super) struct ActiveSet {
    members: Vec<(ConnectionId, PollCost)>,
    /// By the index of a member's id: its place in `members`.
    places: Vec<u32>,
    system_calls: usize,
    self_polled: Vec<ConnectionId>,
    /// Those that were still warm when they were armed for a sleep.
    warm: Vec<ConnectionId>,
    /// Above zero while a socket has lately brought a batch.
    batches: u8,
}

impl ActiveSet {
    /// Makes a connection active, because something is expected of it.
    #[inline]
    pub(super) fn insert(&mut self, id: ConnectionId, activity: &mut Activity, cost: PollCost) {
        activity.note_work();
        if !activity.is_active {
            (activity.is_active, activity.is_self_polled) = (true, false);
            self.push(id, cost);
        }
    }

    pub(super) fn insert_tentative(
        &mut self,
        id: ConnectionId,
        activity: &mut Activity,
        cost: PollCost,
    ) {
        activity.is_tentative |= !activity.is_active;
        self.insert(id, activity, cost);
    }

    pub(super) fn note_warm(&mut self, id: ConnectionId) {
        self.warm.push(id);
    }

    pub(super) fn pop_warm(&mut self) -> Option<ConnectionId> {
        self.warm.pop()
    }

    /// Makes a warm connection active again, and no warmer. A sleep counts as several polls.
    pub(super) fn resume(&mut self, id: ConnectionId, activity: &mut Activity, cost: PollCost) {
        let idle_polls = activity.idle_polls + POLLS_PER_WAKE_UP / 8;
        self.insert(id, activity, cost);
        activity.idle_polls = idle_polls;
    }

    #[cold]
    fn push(&mut self, id: ConnectionId, cost: PollCost) {
        if self.places.len() <= id.index() {
            self.places.resize(id.index() + 1, 0);
        }
        self.places[id.index()] = self.members.len() as u32;
        self.members.push((id, cost));
        self.system_calls += usize::from(cost == PollCost::SystemCall);
    }

    /// The last member takes its place, so going through the set backwards may remove as it goes.
    pub(super) fn remove(&mut self, id: ConnectionId, activity: &mut Activity) {
        let after = Activity {
            is_listed: activity.is_listed,
            idle_polls: activity.idle_polls,
            ..Activity::default()
        };
        if !std::mem::replace(activity, after).is_active {
            return;
        }
        let place = self.places[id.index()];
        let (_, cost) = self.members.swap_remove(place as usize);
        self.system_calls -= usize::from(cost == PollCost::SystemCall);
        if let Some((moved, _)) = self.members.get(place as usize) {
            self.places[moved.index()] = place;
        }
    }

    pub(super) fn leave_to_callers(&mut self, id: ConnectionId, activity: &mut Activity) {
        self.remove(id, activity);
        activity.is_self_polled = true;
        self.keep_self_polled(id, activity);
    }

    pub(super) fn keep_self_polled(&mut self, id: ConnectionId, activity: &mut Activity) {
        if !std::mem::replace(&mut activity.is_listed, true) {
            self.self_polled.push(id);
        }
    }

    /// Those that have been self-polled since the last call. Some may have gone.
    pub(super) fn take_self_polled(&mut self, into: &mut Vec<ConnectionId>) {
        into.append(&mut self.self_polled);
    }

    pub(super) fn has_self_polled(&self) -> bool {
        !self.self_polled.is_empty()
    }

    /// A reader of a socket has been woken for so many messages.
    #[inline]
    pub(super) fn note_arrival(&mut self, messages: usize) {
        self.batches = match messages {
            BATCH.. => BATCH_MEMORY,
            _ => self.batches.saturating_sub(1),
        };
    }

    pub(super) fn is_pipelined(&self) -> bool {
        self.batches > 0 && self.system_calls == self.members.len()
    }

    /// About how many sockets are busy, whoever polls them.
    pub(super) fn busy_sockets(&self) -> usize {
        self.system_calls + self.self_polled.len()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub(super) fn get(&self, place: usize) -> Option<ConnectionId> {
        self.members.get(place).map(|&(id, _)| id)
    }

    /// How many members cost a system call to poll. Past one, asking the poller is cheaper.
    #[inline]
    pub(super) fn system_calls(&self) -> usize {
        self.system_calls
    }

    /// The only member, if polling it costs no system call.
    #[inline]
    pub(super) fn only_cheap_member(&self) -> Option<ConnectionId> {
        match self.members[..] {
            [(id, PollCost::MemoryRead)] => Some(id),
            _ => None,
        }
    }
}
