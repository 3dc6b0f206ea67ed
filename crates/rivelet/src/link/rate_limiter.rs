//! A limit on what a stranger can make an endpoint say or send.

use std::time::{Duration, Instant};

/// Allows a burst, and then one event in each interval (the generic cell rate algorithm).
pub(crate) struct RateLimiter {
    interval: Duration,
    burst: u32,
    /// When the events so far would have ended, had they kept to the interval.
    spent_until: Option<Instant>,
}

impl RateLimiter {
    pub(crate) fn new(interval: Duration, burst: u32) -> Self {
        Self {
            interval,
            burst,
            spent_until: None,
        }
    }

    /// One of the events that were counted should not have been.
    pub(crate) fn refund(&mut self) {
        self.spent_until = self
            .spent_until
            .and_then(|at| at.checked_sub(self.interval));
    }

    /// When an event will be allowed, after one has not been.
    pub(crate) fn next_allowed(&self) -> Option<Instant> {
        (self.spent_until? + self.interval).checked_sub(self.interval * self.burst)
    }

    /// Returns whether an event is allowed now, and if so counts it.
    pub(crate) fn admit(&mut self, now: Instant) -> bool {
        let spent_until = self.spent_until.map_or(now, |at| at.max(now)) + self.interval;
        let is_allowed = spent_until <= now + self.interval * self.burst;
        if is_allowed {
            self.spent_until = Some(spent_until);
        }
        is_allowed
    }
}
