//! For each inbox, the queue of its members that may have something to receive.

use std::collections::VecDeque;

use rivelet_core::drive::Signal;

use super::connection::ConnectionId;
use super::table::{Id, Table};

pub(crate) type InboxId = Id<ReadyQueue>;
pub(crate) type MemberId = Id<Member>;

/// A connection's place in an inbox.
#[derive(Clone, Copy)]
pub(super) struct Membership {
    pub(super) inbox: InboxId,
    pub(super) member: MemberId,
}

pub(crate) struct Member {
    connection: ConnectionId,
    is_queued: bool,
}

#[derive(Default)]
pub(crate) struct ReadyQueue {
    members: Table<Member>,
    /// An entry whose member has left is passed over.
    ready: VecDeque<MemberId>,
    arrived: Signal,
}

#[derive(Default)]
pub(crate) struct Inboxes(Table<ReadyQueue>);

impl Inboxes {
    pub(crate) fn add(&mut self) -> InboxId {
        self.0.insert(ReadyQueue::default())
    }

    /// Returns the connections that were in it.
    pub(super) fn remove(&mut self, inbox: InboxId) -> Vec<ConnectionId> {
        let mut members = self.0.remove(inbox).unwrap_or_default().members;
        Vec::from_iter(members.values_mut().map(|member| member.connection))
    }

    pub(super) fn join(&mut self, inbox: InboxId, connection: ConnectionId) -> Membership {
        let member = self.0[inbox].members.insert(Member {
            connection,
            is_queued: false,
        });
        let membership = Membership { inbox, member };
        self.mark_ready(membership);
        membership
    }

    pub(super) fn leave(&mut self, Membership { inbox, member }: Membership) {
        let Some(queue) = self.0.get_mut(inbox) else {
            return;
        };
        queue.members.remove(member);
        if queue.ready.len() > 2 * queue.members.len() {
            queue.ready.retain(|&id| queue.members.get(id).is_some());
        }
        if queue.members.is_empty() {
            queue.arrived.notify();
        }
    }

    /// Puts a member at the back of its inbox's queue, unless it is in it.
    #[inline(never)]
    pub(super) fn mark_ready(&mut self, Membership { inbox, member }: Membership) {
        let queue = &mut self.0[inbox];
        if !std::mem::replace(&mut queue.members[member].is_queued, true) {
            queue.ready.push_back(member);
            queue.arrived.notify();
        }
    }

    /// Takes the member at the front of the queue.
    pub(super) fn next_ready(&mut self, inbox: InboxId) -> Option<(MemberId, ConnectionId)> {
        let queue = &mut self.0[inbox];
        loop {
            let id = queue.ready.pop_front()?;
            if let Some(member) = queue.members.get_mut(id) {
                member.is_queued = false;
                return Some((id, member.connection));
            }
        }
    }

    pub(super) fn has_members(&self, inbox: InboxId) -> bool {
        !self.0[inbox].members.is_empty()
    }

    pub(crate) fn arrived(&mut self, inbox: InboxId) -> &mut Signal {
        &mut self.0[inbox].arrived
    }

    pub(super) fn wake_all(&mut self) {
        for queue in self.0.values_mut() {
            queue.arrived.notify();
        }
    }
}
