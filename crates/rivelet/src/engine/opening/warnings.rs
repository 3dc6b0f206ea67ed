//! Warnings that a stranger can cause, at a rate that cannot fill a disk.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use rivelet_proto::{Error, ErrorKind};

use crate::link::rate_limiter::RateLimiter;

/// Each cause gets a line this often, after a burst.
const INTERVAL: Duration = Duration::from_secs(1);
const BURST: u32 = 5;

/// Causes are counted apart, so that a flood of one hides no other.
#[derive(Default)]
pub(super) struct Warnings(HashMap<ErrorKind, Allowance>);

struct Allowance {
    limiter: RateLimiter,
    left_out: u64,
}

impl Warnings {
    pub(super) fn warn(&mut self, what: impl fmt::Display, error: &Error) {
        match self.admit(Instant::now(), error.kind()) {
            None => {}
            Some(0) => rivelet_core::log!(WARN, "{what}: {error}"),
            Some(left_out) => {
                rivelet_core::log!(
                    WARN,
                    "{what}: {error} (and {left_out} like it that were not logged)"
                )
            }
        }
    }

    /// If a line may be logged now: how many were left out before it.
    fn admit(&mut self, now: Instant, cause: ErrorKind) -> Option<u64> {
        let allowance = self.0.entry(cause).or_insert(Allowance {
            limiter: RateLimiter::new(INTERVAL, BURST),
            left_out: 0,
        });
        if !allowance.limiter.admit(now) {
            allowance.left_out += 1;
            return None;
        }
        Some(std::mem::take(&mut allowance.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flood_gets_a_burst_then_a_line_a_second_and_hides_no_other_cause() {
        let (mut warnings, start) = (Warnings::default(), Instant::now());
        let times = (0..=3000).map(|millis| start + Duration::from_millis(millis));
        let lines =
            Vec::from_iter(times.filter_map(|now| warnings.admit(now, ErrorKind::Protocol)));
        assert_eq!(lines, [0, 0, 0, 0, 0, 995, 999, 999]);
        let now = start + 3 * INTERVAL;
        assert_eq!(warnings.admit(now, ErrorKind::Unauthenticated), Some(0));
    }
}
