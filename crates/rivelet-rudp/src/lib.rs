#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod acceptor;
mod config;
mod connection;
mod error;
mod header;
mod packet;
mod serial;

pub use acceptor::{Acceptor, Admission, Request, refusal_for};
pub use config::{Config, Identity};
pub use connection::{Connection, Stats};
pub use error::{ConnectionError, SendError};
pub use header::{Body, Header, HeaderError, Opcode};
pub use packet::{addressee, reset_for, sender, sender_of_quoted};
pub use serial::{MessageId, Seq};

/// usNIC's number of sequence credits, which is the default receive window in packets.
pub const CREDITS: u16 = 256;

/// usNIC's acknowledgement timeout, which is the least time before a packet is resent on a timer.
pub const ACK_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(5);
