#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

// A bare § in this crate is a section of RFC 8166.

mod addresses;
mod budget;
mod builder;
mod error;
mod link;
mod memory;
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
    pub use crate::responder::NextCall;
}
