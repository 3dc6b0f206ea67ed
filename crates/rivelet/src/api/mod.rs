//! Handles and futures, over the engine that an endpoint keeps behind its lock.

/// Declares a named future that wraps a `Wait`.
macro_rules! future {
    ($(#[$doc:meta])* $name:ident$(<$param:ident: $bound:path>)?($operation:ty) -> $output:ty) => {
        $(#[$doc])*
        #[must_use = "await this, or call `wait`"]
        pub struct $name$(<$param: $bound>)?(rivelet_core::drive::Wait<$operation>);

        impl$(<$param: $bound>)? $name$(<$param>)? {
            /// Blocks this thread until it is done.
            #[inline(always)]
            pub fn wait(self) -> $output {
                self.0.wait()
            }

            /// Blocks this thread for at most `timeout`. After `None` it is still under way.
            pub fn wait_timeout(&mut self, timeout: std::time::Duration) -> Option<$output> {
                self.0.wait_timeout(timeout)
            }
        }

        impl$(<$param: $bound>)? Future for $name$(<$param>)? {
            type Output = $output;

            #[inline]
            fn poll(mut self: std::pin::Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> std::task::Poll<$output> {
                std::pin::Pin::new(&mut self.0).poll(cx)
            }
        }

        impl$(<$param: $bound>)? std::fmt::Debug for $name$(<$param>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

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
