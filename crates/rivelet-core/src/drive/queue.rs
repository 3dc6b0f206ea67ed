//! First come, first served, among the waiters that compete for one thing.
//!
//! Only the *head* of a queue attempts its operation. When it finishes, the next becomes the head.
//!
//! A future that is never polled again must block nobody. So a head that could run, and has not for
//! [`TURN_TIMEOUT`], *lapses*: the queue is emptied and everyone in it woken, and those that are
//! still polled join again with their old tickets.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::sleepers::{self, Ticket};
use crate::defer::{self, Job};

const TURN_TIMEOUT: Duration = Duration::from_millis(100);

/// A lone waiter touches only the first two fields.
#[derive(Debug, Default)]
pub(super) struct Queue {
    head: Option<Ticket>,
    /// Whether the head is asleep and has not been notified, and so holds nobody up.
    is_head_asleep: bool,
    tail: Option<Arc<Mutex<Tail>>>,
}

/// The waiters behind the head. The driver's [`TurnTimers`] reach it without knowing the source.
#[derive(Debug)]
struct Tail {
    /// With its waker, each that is asleep.
    waiters: BTreeMap<Ticket, Option<Waker>>,
    is_head_asleep: bool,
    /// Whether any head has run since the timer was set.
    has_head_run: bool,
    is_timed: bool,
    has_lapsed: bool,
    timers: TurnTimers,
}

impl Tail {
    fn wake_all(&mut self) {
        for waker in std::mem::take(&mut self.waiters).into_values().flatten() {
            defer::run(Job::Wake(waker));
        }
    }
}

/// Records whether the head is asleep, and times its turn if it is not.
fn note_head(shared: &Arc<Mutex<Tail>>, tail: &mut Tail, is_asleep: bool) {
    tail.is_head_asleep = is_asleep;
    if !is_asleep && !std::mem::replace(&mut tail.is_timed, true) {
        tail.has_head_run = false;
        let timer = (Instant::now() + TURN_TIMEOUT, Arc::downgrade(shared));
        tail.timers.0.lock().push_back(timer);
    }
}

impl Queue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.head.is_none()
    }

    #[inline]
    pub(super) fn has_tail(&self) -> bool {
        self.tail.is_some()
    }

    /// Returns whether the waiter may attempt its operation. If not, it is now in the tail, unless
    /// it has no ticket.
    #[inline]
    pub(super) fn enter(&mut self, ticket: Option<Ticket>, timers: &TurnTimers) -> bool {
        if self.tail.is_none() && (self.head.is_none() || self.head == ticket) {
            self.is_head_asleep = false;
            return true;
        }
        self.enter_contended(ticket, timers)
    }

    #[cold]
    fn enter_contended(&mut self, ticket: Option<Ticket>, timers: &TurnTimers) -> bool {
        let shared = self.tail.get_or_insert_with(|| {
            Arc::new(Mutex::new(Tail {
                waiters: BTreeMap::new(),
                is_head_asleep: false,
                has_head_run: false,
                is_timed: false,
                has_lapsed: false,
                timers: timers.clone(),
            }))
        });
        let mut tail = shared.lock();
        if tail.has_lapsed {
            drop(tail);
            (self.head, self.tail) = (None, None);
            return true;
        }
        let is_head = self.head == ticket;
        self.is_head_asleep &= !is_head;
        note_head(shared, &mut tail, self.is_head_asleep);
        tail.has_head_run |= is_head;
        if let Some(ticket) = ticket.filter(|_| !is_head)
            && let Some(Some(waker)) = tail.waiters.insert(ticket, None)
        {
            defer::run(Job::DropWaker(waker));
        }
        is_head
    }

    /// The waiter that was let in has failed, and keeps its turn.
    #[inline]
    pub(super) fn hold(&mut self, ticket: Ticket) {
        self.head = Some(ticket);
        self.is_head_asleep = false;
    }

    #[inline]
    pub(super) fn set_head_asleep(&mut self, is_asleep: bool) {
        self.is_head_asleep = is_asleep;
        if let Some(shared) = &self.tail {
            note_head(shared, &mut shared.lock(), is_asleep);
        }
    }

    /// Puts a waiter in the tail to sleep.
    pub(super) fn sleep(&mut self, ticket: Ticket, waker: &Waker) {
        if let Some(shared) = &self.tail {
            shared.lock().waiters.insert(ticket, Some(waker.clone()));
        }
    }

    /// Gives a sleeper in the tail its latest waker. Returns false if it has been woken.
    pub(super) fn refresh(&mut self, ticket: Ticket, waker: &Waker) -> bool {
        self.tail.as_ref().is_some_and(|shared| {
            let waiters = &mut shared.lock().waiters;
            (waiters.get_mut(&ticket)).is_some_and(|slot| sleepers::refresh(slot, waker))
        })
    }

    #[inline]
    pub(super) fn leave(&mut self, ticket: Ticket) {
        if self.tail.is_some() {
            self.leave_contended(ticket);
        } else if self.head == Some(ticket) {
            self.head = None;
        }
    }

    #[cold]
    fn leave_contended(&mut self, ticket: Ticket) {
        let Some(shared) = &self.tail else { return };
        let mut tail = shared.lock();
        if self.head != Some(ticket) {
            if let Some(Some(waker)) = tail.waiters.remove(&ticket) {
                defer::run(Job::DropWaker(waker));
            }
        } else if let Some((next, waker)) = tail.waiters.pop_first() {
            (self.head, self.is_head_asleep) = (Some(next), false);
            note_head(shared, &mut tail, false);
            tail.has_head_run = true;
            if let Some(waker) = waker {
                defer::run(Job::Wake(waker));
            }
        } else {
            drop(tail);
            (self.head, self.tail) = (None, None);
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(tail) = &self.tail {
            tail.lock().wake_all();
        }
    }
}

type Timer = (Instant, Weak<Mutex<Tail>>);

/// When to look at each queue whose head holds others up, earliest first.
#[derive(Clone, Debug, Default)]
pub(super) struct TurnTimers(Arc<Mutex<VecDeque<Timer>>>);

impl TurnTimers {
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.0.lock().front().map(|timer| timer.0)
    }

    pub(super) fn handle_timeout(&self, now: Instant) {
        while let Some((_, shared)) = self.pop_due(now) {
            let Some(shared) = shared.upgrade() else {
                continue;
            };
            let mut tail = shared.lock();
            tail.is_timed = false;
            if tail.is_head_asleep || tail.has_lapsed {
                continue;
            }
            if tail.has_head_run {
                note_head(&shared, &mut tail, false);
            } else {
                tail.has_lapsed = true;
                tail.wake_all();
            }
        }
    }

    fn pop_due(&self, now: Instant) -> Option<Timer> {
        self.0.lock().pop_front_if(|timer| timer.0 <= now)
    }
}
