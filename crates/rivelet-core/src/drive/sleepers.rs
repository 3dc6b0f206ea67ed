//! The wakers of waiters that are asleep.

use std::task::Waker;

use crate::defer::{self, Job};

/// Names one sleep of one waiter, or its place in a queue. Later ones have higher numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

impl Ticket {
    /// It is before all that are handed out.
    pub(super) const FIRST: Self = Self(0);

    pub(super) fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

#[derive(Debug, Default)]
pub(super) struct Sleepers {
    /// In the order of their tickets. One that leaves from the middle becomes a tombstone, so that
    /// leaving takes constant time on average. The last is never one.
    entries: Vec<(Ticket, Option<Waker>)>,
    tombstones: usize,
}

impl Sleepers {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn wake_all(&mut self) {
        self.tombstones = 0;
        for waker in self.entries.drain(..).filter_map(|(_, waker)| waker) {
            defer::run(Job::Wake(waker));
        }
    }

    #[inline]
    pub(super) fn wake_latest(&mut self) {
        if let Some((_, Some(waker))) = self.entries.pop() {
            defer::run(Job::Wake(waker));
            self.clear_tombstones();
        }
    }

    pub(super) fn add(&mut self, ticket: Ticket, waker: &Waker) {
        self.entries.push((ticket, Some(waker.clone())));
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        if let Some(waker) = self.find(ticket).and_then(Option::take) {
            defer::run(Job::DropWaker(waker));
            self.tombstones += 1;
            self.clear_tombstones();
        }
    }

    /// Gives a sleeper its latest waker. Returns false if it has been woken.
    pub(super) fn refresh(&mut self, ticket: Ticket, waker: &Waker) -> bool {
        self.find(ticket).is_some_and(|slot| refresh(slot, waker))
    }

    fn find(&mut self, ticket: Ticket) -> Option<&mut Option<Waker>> {
        let at = self.entries.binary_search_by_key(&ticket, |entry| entry.0);
        Some(&mut self.entries[at.ok()?].1)
    }

    fn clear_tombstones(&mut self) {
        while self.entries.pop_if(|entry| entry.1.is_none()).is_some() {
            self.tombstones -= 1;
        }
        if 2 * self.tombstones > self.entries.len() {
            self.entries.retain(|entry| entry.1.is_some());
            self.tombstones = 0;
        }
    }
}

/// Replaces the waker in `slot`, and returns whether there is one.
pub(super) fn refresh(slot: &mut Option<Waker>, waker: &Waker) -> bool {
    if let Some(known) = slot
        && !known.will_wake(waker)
    {
        defer::run(Job::DropWaker(std::mem::replace(known, waker.clone())));
    }
    slot.is_some()
}
