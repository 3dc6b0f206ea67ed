//! The clock that all processes share.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A reading of it.
pub type Time = Duration;

/// Reads it.
pub fn now() -> Time {
    clock_gettime(ClockId::Monotonic)
        .try_into()
        .expect("the monotonic clock is not negative")
}
