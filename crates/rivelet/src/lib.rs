#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]
#![cfg_attr(not(feature = "ucx"), forbid(unsafe_code))]

mod api;
mod engine;
mod link;

pub use rivelet_blob::{
    Address, DialPoint, DialPointCountError, DialPointError, DialProtocol, FormatError,
    Incarnation, LeaseToken, Problem,
};
pub use rivelet_core::{
    BlockError, BlockPool, Buffer, BufferMut, Frozen, NotHostMemory, OutOfMemory, Piece, Region,
};
#[doc(inline)]
pub use rivelet_proto::{
    Error, ErrorKind, Failure, LeaseEnd, Limits, Message, Reason, Span, Traffic, Undelivered,
};
/// The TLS library, for its crypto providers and the types of its certificates.
pub use rustls;

pub use crate::api::builder::Builder;
pub use crate::api::connection::{Connection, WeakConnection};
pub use crate::api::credentials::Credentials;
pub use crate::api::endpoint::Endpoint;
pub use crate::api::inbox::Inbox;
pub use crate::api::io::byte_stream::ByteStream;
pub use crate::api::io::message_stream::MessageStream;
pub use crate::api::lease::Lease;
pub use crate::api::listener::{Incoming, ListenOptions, Listener};
pub use crate::api::memory::{Memory, MemoryMut};
#[cfg(feature = "metrics")]
pub use crate::api::metrics::MetricsExport;
pub use crate::api::target::Target;
pub use crate::engine::{
    ConnectionStats, ConnectionSummary, EndpointStats, Hello, RefusedHandshakes, ShutdownReport,
};
pub use crate::link::path::{Lane, Path, Rail, Skipped};
pub use crate::link::registry::Transport;

/// The futures of this crate. Each borrows nothing, runs on any executor and can be stored without
/// boxing. Blocking code calls `wait` on it.
pub mod future {
    pub use rivelet_core::TakeBlocks;

    pub use crate::api::inbox::RecvAny;
    pub use crate::api::lease::{Ended, Reclaim};
    pub use crate::api::listener::Accept;
    pub use crate::api::ops::close::{Close, Closed, Shutdown};
    pub use crate::api::ops::connect::Connect;
    pub use crate::api::ops::messages::{Flush, Ping, Recv, SendMessage};
    pub use crate::api::ops::transfer::{Pull, Release, Transfer};
}

/// The links' parsers and TLS, for this project's fuzzers and tests. It is no API.
#[cfg(feature = "__testing")]
#[doc(hidden)]
pub mod __testing {
    pub use crate::link::shm::{Reader as ShmReader, Writer as ShmWriter};
    pub use crate::link::tcp::reader::{ReadError, Reader};
    pub use crate::link::tls::{Evidence, KeyExchange, Peer, Secret, Security, Tls};
    #[cfg(feature = "verbs")]
    pub use crate::link::verbs::packet::{Head, Packet};
}
