#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod api;
mod link;
mod proto;

pub use rivelet_blob::{
    Address, DialPoint, DialPointCountError, DialPointError, DialProtocol, FormatError,
    Incarnation, LeaseToken, Problem,
};
pub use rivelet_core::{Buffer, BufferMut, Frozen, NotHostMemory, OutOfMemory, Piece, Region};

pub use crate::api::ShutdownReport;
pub use crate::api::builder::Builder;
pub use crate::api::byte_stream::ByteStream;
pub use crate::api::connection::Connection;
pub use crate::api::endpoint::Endpoint;
pub use crate::api::inbox::Inbox;
pub use crate::api::lease::Lease;
pub use crate::api::listener::{Hello, Incoming, ListenOptions, Listener};
pub use crate::api::memory::{Memory, MemoryMut};
pub use crate::api::message_stream::MessageStream;
pub use crate::api::stats::{ConnectionStats, EndpointStats, RefusedHandshakes};
pub use crate::api::target::Target;
pub use crate::proto::error::{Error, ErrorKind, Failure, Reason};
pub use crate::proto::leases::LeaseEnd;
pub use crate::proto::message::{Message, Undelivered};
pub use crate::proto::path::{Lane, Path, Skipped, Transport};
pub use crate::proto::run::Span;
pub use crate::proto::settings::Limits;
pub use crate::proto::traffic::Traffic;

/// The futures of this crate. Each borrows nothing, runs on any executor and can be stored without
/// boxing. Blocking code calls `wait` on it.
pub mod future {
    pub use crate::api::closing::{Close, Closed};
    pub use crate::api::connect::Connect;
    pub use crate::api::endpoint::Shutdown;
    pub use crate::api::inbox::RecvAny;
    pub use crate::api::lease::{Ended, Reclaim};
    pub use crate::api::listener::Accept;
    pub use crate::api::messages::{Flush, Ping, Recv, SendMessage};
    pub use crate::api::transfer::{Pull, Release, Transfer};
}
