//! The peers that have leases of their own, and how long each has been without a connection.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use rivelet_blob::{Incarnation, LeaseId};

use super::timers::Timers;

#[derive(Default)]
struct Peer {
    connections: usize,
    leases: HashSet<LeaseId>,
}

pub(super) struct Borrowers {
    /// Those that have a connection or a live lease.
    peers: HashMap<Incarnation, Peer>,
    /// When each that has no connection is lost.
    absences: Timers<Incarnation>,
    timeout: Duration,
}

impl Borrowers {
    pub(super) fn new(timeout: Duration) -> Self {
        Self {
            peers: HashMap::new(),
            absences: Timers::default(),
            timeout,
        }
    }

    pub(super) fn handle_connected(&mut self, peer: Incarnation) {
        self.change(peer, |it| it.connections += 1);
    }

    pub(super) fn handle_disconnected(&mut self, peer: Incarnation) {
        self.change(peer, |it| it.connections -= 1);
    }

    pub(super) fn handle_lent(&mut self, peer: Incarnation, lease: LeaseId) {
        self.change(peer, |it| _ = it.leases.insert(lease));
    }

    pub(super) fn handle_ended(&mut self, peer: Incarnation, lease: LeaseId) {
        self.change(peer, |it| _ = it.leases.remove(&lease));
    }

    fn change(&mut self, id: Incarnation, change: impl FnOnce(&mut Peer)) {
        let peer = self.peers.entry(id).or_default();
        change(peer);
        if peer.connections == 0 && !peer.leases.is_empty() {
            return self
                .absences
                .bring_forward(id, Instant::now() + self.timeout);
        }
        self.absences.set(id, None);
        if peer.connections == 0 {
            self.peers.remove(&id);
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.absences.next()
    }

    /// The leases of a peer that has been absent for too long.
    pub(super) fn pop_lost(&mut self, now: Instant) -> Option<HashSet<LeaseId>> {
        Some(self.peers.remove(&self.absences.pop_due(now)?)?.leases)
    }
}
