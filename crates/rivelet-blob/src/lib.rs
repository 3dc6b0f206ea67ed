#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod address;
mod dial_point;
mod envelope;
mod gid;
mod incarnation;
mod text;
mod token;
pub mod velo;

pub use address::{Address, DialPointCountError};
pub use dial_point::{DialPoint, DialPointError, DialProtocol};
/// For the formats of rivelet's other crates. It is no API.
#[doc(hidden)]
pub use envelope::Envelope;
pub use envelope::{FormatError, Problem};
pub use gid::{Gid, GidError, GidType};
pub use incarnation::Incarnation;
pub use token::{LeaseId, LeaseToken};
