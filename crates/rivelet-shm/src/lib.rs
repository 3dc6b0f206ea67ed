#![doc = include_str!("../README.md")]

mod allowance;
mod channel;
mod connector;
mod doorbell;
mod duplex;
mod error;
mod layout;
mod mapping;
mod memory;
#[cfg(test)]
mod model;
mod reader;
mod rendezvous;
mod writer;

pub use channel::{Caching, Channel, Record};
pub use connector::{Connector, Listener, Ticket};
pub use error::Error;
pub use layout::MAX_RECORD;
