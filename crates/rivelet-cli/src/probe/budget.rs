//! The memory that `serve` holds for all its clients, which they wait for in order.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// How often a waiter looks whether its client is still there.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Budget {
    total: usize,
    /// Waiters give up once the queue has not moved for this long.
    patience: Duration,
    state: Mutex<State>,
}

struct State {
    free: usize,
    last_ticket: u64,
    /// By ticket.
    waiters: BTreeMap<u64, Thread>,
    last_grant: Instant,
}

impl State {
    fn wake_first(&self) {
        if let Some((_, first)) = self.waiters.first_key_value() {
            first.unpark();
        }
    }
}

/// A share of a [`Budget`], which gets it back when this is dropped.
pub(super) struct Grant<'a> {
    budget: &'a Budget,
    len: usize,
}

impl Budget {
    pub(super) fn new(total: usize, patience: Duration) -> Self {
        Self {
            total,
            patience,
            state: Mutex::new(State {
                free: total,
                last_ticket: 0,
                waiters: BTreeMap::new(),
                last_grant: Instant::now(),
            }),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for `len` bytes, or for the whole budget if that is less. An error of `check` ends the wait.
    pub(super) fn acquire(&self, len: usize, check: impl Fn() -> Result<()>) -> Result<Grant<'_>> {
        let ticket = {
            let mut state = self.lock();
            state.last_ticket += 1;
            let ticket = state.last_ticket;
            state.waiters.insert(ticket, thread::current());
            ticket
        };
        let result = self.wait(ticket, len.min(self.total), check);
        let mut state = self.lock();
        state.waiters.remove(&ticket);
        state.wake_first();
        result
    }

    fn wait(&self, ticket: u64, len: usize, check: impl Fn() -> Result<()>) -> Result<Grant<'_>> {
        let start = Instant::now();
        loop {
            let mut state = self.lock();
            if state.waiters.keys().next() == Some(&ticket) && state.free >= len {
                state.free -= len;
                state.last_grant = Instant::now();
                return Ok(Grant { budget: self, len });
            }
            ensure!(
                start.max(state.last_grant).elapsed() < self.patience,
                "the server is busy: other clients have held its {} MiB for {:?}; try again later, or with a smaller --size",
                self.total >> 20,
                self.patience
            );
            drop(state);
            check()?;
            thread::park_timeout(CHECK_INTERVAL);
        }
    }
}

impl Drop for Grant<'_> {
    fn drop(&mut self) {
        let mut state = self.budget.lock();
        state.free += self.len;
        state.wake_first();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiters_are_served_in_order_and_none_overtakes() {
        let budget = Budget::new(10, Duration::MAX);
        let held = budget.acquire(4, || Ok(())).unwrap();
        let served = Mutex::new(Vec::new());
        thread::scope(|scope| {
            // The second would fit at once. No two fit together.
            for (ahead, len) in [9, 6, 100, 5].into_iter().enumerate() {
                let (budget, served) = (&budget, &served);
                scope.spawn(move || {
                    let _grant = budget.acquire(len, || Ok(())).unwrap();
                    served.lock().unwrap().push(len);
                });
                while budget.lock().last_ticket < ahead as u64 + 2 {
                    thread::yield_now();
                }
            }
            drop(held);
        });
        assert_eq!(served.into_inner().unwrap(), [9, 6, 100, 5]);
    }

    #[test]
    fn waiter_that_gives_up_says_why_and_leaves_the_queue() {
        let budget = Budget::new(10, Duration::from_millis(1));
        let _held = budget.acquire(6, || Ok(())).unwrap();
        let error = budget.acquire(6, || Ok(())).err().unwrap();
        assert!(error.to_string().starts_with("the server is busy"));
        assert!(budget.acquire(4, || Ok(())).is_ok());
    }
}
