//! The owner's side of leases: lifetimes, and waiting for their end.

use std::collections::HashMap;
use std::time::Instant;

use rivelet_blob::{Incarnation, LeaseId};
use rivelet_core::drive::Signal;
use rivelet_proto::leases::LeaseTable;
use rivelet_proto::segments::TransferMemory;
use rivelet_proto::{Error, ErrorKind, LeaseEnd};

use super::borrowers::Borrowers;
use super::config::Config;
use super::timers::{Timers, earliest};
use crate::link::os::random;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Expiry(LeaseId),
    /// A `reclaim` gives up.
    Reclaim(LeaseId),
}

pub(crate) struct Leases {
    table: LeaseTable,
    /// Made only for a lease that has had a waiter.
    signals: HashMap<LeaseId, Signal>,
    timers: Timers<Timer>,
    pub(super) borrowers: Borrowers,
    limit: usize,
}

impl Leases {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            table: LeaseTable::default(),
            signals: HashMap::new(),
            timers: Timers::default(),
            borrowers: Borrowers::new(config.borrower_timeout),
            limit: config.max_leases,
        }
    }

    pub(crate) fn table(&self) -> &LeaseTable {
        &self.table
    }

    /// An id for one more lease, if the limit allows that.
    pub(super) fn reserve(&self) -> Result<LeaseId, Error> {
        if self.table.len() >= self.limit {
            let limit = self.limit;
            let text = format!("the endpoint has reached its limit of {limit} leases");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        Ok(LeaseId::from_bytes(random()?))
    }

    pub(crate) fn insert(
        &mut self,
        id: LeaseId,
        memory: TransferMemory,
        borrower: Option<Incarnation>,
    ) {
        self.table.insert(id, memory, borrower);
        if let Some(peer) = borrower {
            self.borrowers.handle_lent(peer, id);
        }
    }

    /// Returns whether the lease is still live.
    pub(crate) fn set_expiry(&mut self, id: LeaseId, at: Instant) -> bool {
        let is_live = self.table.end_of(id).is_none();
        if is_live {
            self.timers.set(Timer::Expiry(id), Some(at));
        }
        is_live
    }

    pub(crate) fn withdraw(&mut self, id: LeaseId) {
        self.table.end(id, LeaseEnd::Withdrawn);
        self.wake_waiters();
    }

    /// Returns how many were live.
    pub(super) fn end_all(&mut self) -> usize {
        let ended = self.table.end_all();
        self.wake_waiters();
        ended
    }

    /// Returns the memory if nothing can touch it. If not, the lease's signal is notified by `deadline`.
    pub(crate) fn reclaim(&mut self, id: LeaseId, deadline: Instant) -> Option<TransferMemory> {
        let memory = self.table.take(id);
        if memory.is_some() {
            self.forget(id);
        } else {
            self.signals.entry(id).or_default();
            self.timers.set(Timer::Reclaim(id), Some(deadline));
        }
        memory
    }

    /// The lease's owner has dropped it.
    pub(crate) fn discard(&mut self, id: LeaseId) {
        self.table.end(id, LeaseEnd::Withdrawn);
        self.table.disown(id);
        self.forget(id);
    }

    /// The lease's owner has left it to end by itself, at `at` if not before.
    pub(crate) fn detach(&mut self, id: LeaseId, at: Instant) {
        self.set_expiry(id, at);
        self.table.disown(id);
        self.timers.set(Timer::Reclaim(id), None);
    }

    fn forget(&mut self, id: LeaseId) {
        self.signals.remove(&id);
        self.timers.set(Timer::Reclaim(id), None);
        self.wake_waiters();
    }

    /// Ends accesses that a connection had left unfinished.
    pub(super) fn end_accesses(&mut self, accesses: Vec<LeaseId>) {
        for id in accesses {
            self.table.end_access(id);
        }
        self.wake_waiters();
    }

    /// How the lease ended. If it has not, its signal is notified when it does.
    pub(crate) fn poll_end(&mut self, id: LeaseId) -> Option<LeaseEnd> {
        let end = self.table.end_of(id);
        if end.is_none() {
            self.signals.entry(id).or_default();
        }
        end
    }

    /// Notified when the lease ends, and when its last access does after that.
    pub(crate) fn changed(&mut self, id: LeaseId) -> Option<&mut Signal> {
        self.signals.get_mut(&id)
    }

    #[inline]
    pub(super) fn wake_waiters(&mut self) {
        if self.table.has_changed() {
            self.handle_ends();
        }
    }

    #[inline(never)]
    fn handle_ends(&mut self) {
        for (id, borrower) in self.table.take_changed() {
            self.timers.set(Timer::Expiry(id), None);
            if let Some(peer) = borrower {
                self.borrowers.handle_ended(peer, id);
            }
            self.notify(id);
        }
    }

    fn notify(&mut self, id: LeaseId) {
        if let Some(signal) = self.signals.get_mut(&id) {
            signal.notify();
            if !self.table.contains(id) {
                self.signals.remove(&id);
            }
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        earliest([self.timers.next(), self.borrowers.poll_timeout()])
    }

    /// Returns whether any timer was due.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Some(timer) = self.timers.pop_due(now) {
            any = true;
            match timer {
                Timer::Expiry(id) => _ = self.table.end(id, LeaseEnd::Expired),
                Timer::Reclaim(id) => self.notify(id),
            }
        }
        while let Some(leases) = self.borrowers.pop_lost(now) {
            any = true;
            for id in leases {
                self.table.end(id, LeaseEnd::BorrowerLost);
            }
        }
        self.wake_waiters();
        any
    }
}
