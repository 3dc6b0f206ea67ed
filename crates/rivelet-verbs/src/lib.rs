#![doc = include_str!("../README.md")]

mod address;
mod device;
mod error;
mod gid;
mod path;
mod port;

pub use rivelet_blob::{Gid, GidType};

pub use crate::address::{AddressAttributes, GlobalRoute};
pub use crate::device::{Device, Limits};
pub use crate::error::Error;
pub use crate::gid::{GidEntry, gid_as_raw, gid_from_raw};
pub use crate::path::{Path, PortSummary};
pub use crate::port::{LinkLayer, Mtu, Port, PortState};
