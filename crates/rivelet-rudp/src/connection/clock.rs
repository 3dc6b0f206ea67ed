//! The timestamps that packets carry and acknowledgements echo (RFC 7323 §3).

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use crate::packet::Stamp;

/// Counts microseconds from the connection's start. Only this side ever interprets them.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    epoch: Instant,
}

impl Clock {
    pub(super) fn new(now: Instant) -> Self {
        Self { epoch: now }
    }

    /// It rounds up, so that an echo never stands for a time before its packet left.
    fn micros(self, time: Instant) -> u64 {
        let elapsed = time.saturating_duration_since(self.epoch);
        elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros()) + 1
    }

    pub(super) fn stamp(self, now: Instant) -> Option<Stamp> {
        NonZeroU32::new(self.micros(now) as u32).map(Stamp)
    }

    /// The latest time that has this stamp, unless that would be before the connection's start.
    pub(super) fn time_of(self, now: Instant, stamp: Stamp) -> Option<Instant> {
        let micros = self.micros(now);
        let age = (micros as u32).wrapping_sub(stamp.0.get());
        Some(self.epoch + Duration::from_micros(micros.checked_sub(age.into())?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stamp_survives_the_wrap_and_one_from_the_future_is_refused() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let clock = Clock::new(start);
        let sent = start + Duration::from_micros(u32::MAX.into()) - second;
        let read = clock.time_of(sent + 2 * second, clock.stamp(sent).unwrap());
        assert_eq!(read, Some(sent + Duration::from_micros(1)));
        let early = clock.stamp(start + second).unwrap();
        assert_eq!(clock.time_of(start, early), None);
    }
}
