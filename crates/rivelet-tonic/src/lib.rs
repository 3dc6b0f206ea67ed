#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod client;
mod layer;
mod server;

pub use rivelet;

pub use crate::client::{Connect, Connector};
pub use crate::layer::{ConnectionLayer, WithConnection};
pub use crate::server::{Accepted, Incoming, listen};
