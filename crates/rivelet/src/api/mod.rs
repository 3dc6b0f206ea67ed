//! Handles and futures, over the engine that an endpoint keeps behind its lock.

mod batches;
pub(crate) mod builder;
pub(crate) mod byte_stream;
pub(crate) mod closing;
pub(crate) mod connect;
pub(crate) mod connection;
pub(crate) mod endpoint;
mod engine;
mod environment;
mod halves;
pub(crate) mod inbox;
pub(crate) mod lease;
pub(crate) mod listener;
pub(crate) mod memory;
pub(crate) mod message_stream;
pub(crate) mod messages;
mod secret;
pub(crate) mod stats;
pub(crate) mod target;
pub(crate) mod transfer;

use std::time::{Duration, Instant};

pub use self::engine::ShutdownReport;

/// Long enough to mean never, and short enough to add to any `Instant`.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(FOREVER)
}
