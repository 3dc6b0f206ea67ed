use std::task::Waker;

use crate::defer::{self, Job};

/// Names one sleep of one waiter. Later sleeps have higher numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

impl Ticket {
    pub(super) fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// The waiters that are asleep on one condition of a source. Dropping it wakes them.
#[derive(Debug, Default)]
pub struct Signal {
    /// In the order of their tickets.
    sleepers: Vec<(Ticket, Waker)>,
}

impl Signal {
    /// Wakes every waiter, once the driver is unlocked.
    #[inline]
    pub fn notify(&mut self) {
        if !self.sleepers.is_empty() {
            self.sleepers
                .drain(..)
                .for_each(|(_, waker)| defer::run(Job::Wake(waker)));
        }
    }

    pub(super) fn notify_latest(&mut self) {
        if let Some((_, waker)) = self.sleepers.pop() {
            defer::run(Job::Wake(waker));
        }
    }

    pub(super) fn add(&mut self, ticket: Ticket, waker: &Waker) {
        self.sleepers.push((ticket, waker.clone()));
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        if let Some(at) = self.find(ticket) {
            defer::run(Job::DropWaker(self.sleepers.remove(at).1));
        }
    }

    /// Gives a sleeper its latest waker. Returns false if it has been notified.
    pub(super) fn refresh(&mut self, ticket: Ticket, waker: &Waker) -> bool {
        let Some(at) = self.find(ticket) else {
            return false;
        };
        let known = &mut self.sleepers[at].1;
        if !known.will_wake(waker) {
            defer::run(Job::DropWaker(std::mem::replace(known, waker.clone())));
        }
        true
    }

    fn find(&self, ticket: Ticket) -> Option<usize> {
        self.sleepers
            .binary_search_by_key(&ticket, |(ticket, _)| *ticket)
            .ok()
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        self.notify();
    }
}
