//! A connection behind the traits of the async ecosystem.

pub(crate) mod byte_stream;
mod coalescing;
pub(crate) mod message_stream;
mod stream_state;
