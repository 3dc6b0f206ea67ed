#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![allow(
    missing_debug_implementations,
    clippy::len_without_is_empty,
    reason = "only the facade sees the state machines, so they have only what it uses"
)]

#[doc(hidden)]
pub mod bond;
#[doc(hidden)]
pub mod budget;
mod error;
mod frame;
#[doc(hidden)]
pub mod handshake;
mod lease_end;
#[doc(hidden)]
pub mod leases;
mod limits;
#[doc(hidden)]
pub mod link_io;
mod message;
#[doc(hidden)]
pub mod route;
#[doc(hidden)]
pub mod segments;
#[doc(hidden)]
pub mod session;
mod span;
#[cfg(test)]
mod tests;
mod traffic;

pub use self::error::{Error, ErrorKind, Failure, Reason};
pub use self::lease_end::LeaseEnd;
pub use self::limits::Limits;
pub use self::message::{Message, Undelivered};
pub use self::span::Span;
pub use self::traffic::Traffic;
