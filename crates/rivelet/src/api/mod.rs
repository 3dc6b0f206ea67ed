//! Handles and futures, over the engine that an endpoint keeps behind its lock.

mod advertise;
pub(crate) mod builder;
pub(crate) mod connection;
pub(crate) mod credentials;
pub(crate) mod endpoint;
mod environment;
pub(crate) mod inbox;
pub(crate) mod io;
pub(crate) mod lease;
pub(crate) mod listener;
pub(crate) mod memory;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
pub(crate) mod ops;
mod secret;
pub(crate) mod target;

use std::time::{Duration, Instant};

/// Long enough to mean never, and short enough to add to any `Instant`.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(FOREVER)
}
