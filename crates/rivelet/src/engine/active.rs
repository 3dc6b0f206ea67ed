//! Which connections are polled directly.
//!
//! A connection is *active* while it has been busy lately. Every other one is armed, and is looked at
//! only when the poller reports it or its timer is due. So a poll costs in proportion to the
//! connections that have work.

use super::connection::ConnectionId;

/// A connection's part of the set, which it keeps itself so that the hot path touches nothing else.
#[derive(Default)]
pub(super) struct Activity {
    is_active: bool,
    /// Whether it has had work since [`Self::take_was_busy`].
    was_busy: bool,
    /// Whether it is active only because a descriptor was ready, which may be for a mere heartbeat.
    is_tentative: bool,
}

impl Activity {
    pub(super) fn is_active(&self) -> bool {
        self.is_active
    }

    #[inline]
    pub(super) fn note_work(&mut self) {
        self.was_busy = true;
    }

    pub(super) fn take_was_busy(&mut self) -> bool {
        std::mem::take(&mut self.was_busy)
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
}

impl ActiveSet {
    /// Makes a connection active, because something is expected of it.
    #[inline]
    pub(super) fn insert(&mut self, id: ConnectionId, activity: &mut Activity, cost: PollCost) {
        activity.was_busy = true;
        if !activity.is_active {
            activity.is_active = true;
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
        if !std::mem::take(activity).is_active {
            return;
        }
        let place = self.places[id.index()];
        let (_, cost) = self.members.swap_remove(place as usize);
        self.system_calls -= usize::from(cost == PollCost::SystemCall);
        if let Some((moved, _)) = self.members.get(place as usize) {
            self.places[moved.index()] = place;
        }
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
