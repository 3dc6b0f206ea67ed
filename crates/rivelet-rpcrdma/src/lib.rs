#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

// A bare § in this crate is a section of RFC 8166.

mod credit;
mod header;
mod placement;
mod private_data;
pub mod record;
mod rules;
pub mod stream;
mod view;

pub use credit::{Credits, grant};
pub use header::{Body, Chunks, Header, Procedure, ReadSegment, Segment, TransportError};
pub use placement::{CallPlan, ItemError, Part, Source, cut, fill, put_back};
pub use private_data::PrivateData;
pub use rules::{Rejection, Screening, Violation, check_reply, screen_call, screen_reply};
pub use view::{DecodeError, Segments, View};

/// The version of the protocol.
pub const VERSION: u32 = 1;

/// The length of a header with no chunks (§4.5).
pub const MIN_HEADER_LEN: usize = 28;
