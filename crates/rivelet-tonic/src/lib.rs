#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod client;
mod server;

pub use rivelet;

pub use crate::client::{Connect, Connector};
pub use crate::server::{Accepted, Incoming, listen};
