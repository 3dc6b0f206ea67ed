#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

// A bare § in this crate is a section of RFC 8166.

/// Declares a named future that wraps a `Wait`.
macro_rules! future {
    ($(#[$doc:meta])* $name:ident($operation:ty) -> $output:ty) => {
        $(#[$doc])*
        #[derive(Debug)]
        #[must_use = "await this, or call `wait`"]
        pub struct $name(rivelet_core::drive::Wait<$operation>);

        impl $name {
            /// Blocks this thread until it is done.
            pub fn wait(self) -> $output {
                self.0.wait()
            }

            /// Blocks this thread for at most `timeout`. After `None` it is still under way.
            pub fn wait_timeout(&mut self, timeout: std::time::Duration) -> Option<$output> {
                self.0.wait_timeout(timeout)
            }
        }

        impl Future for $name {
            type Output = $output;

            fn poll(mut self: std::pin::Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> std::task::Poll<$output> {
                std::pin::Pin::new(&mut self.0).poll(cx)
            }
        }
    };
}

mod builder;
mod error;
mod link;
mod message;
pub mod nfs3;
mod poller;
#[cfg(feature = "verbs")]
mod rdma;
mod replies;
mod requester;
mod responder;
mod rpc;
mod stream;
mod xdr;

pub use rivelet_core::Buffer;

pub use crate::builder::{Builder, Transport};
pub use crate::error::{Error, ErrorKind};
pub use crate::message::{Message, Reply, Request};
pub use crate::requester::Requester;
pub use crate::responder::{Call, Responder};
pub use crate::rpc::{Auth, AuthSys, CallHeader, Status};

/// The futures of this crate. Each borrows nothing and runs on any executor. Blocking code calls
/// `wait` on it.
pub mod future {
    pub use crate::requester::{Connect, Response};
    pub use crate::responder::Next;
}
