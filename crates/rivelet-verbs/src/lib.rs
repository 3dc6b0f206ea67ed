#![doc = include_str!("../README.md")]

mod address;
mod async_queue;
mod cache;
mod completion;
mod device;
mod domain;
mod error;
mod events;
mod fork;
mod gid;
mod manager;
mod memory;
mod open_region;
mod pair_address;
mod partition;
mod path;
mod port;
mod queue;
mod registration;
mod remote;
mod sys;
mod unpinning;
mod work;

pub use rivelet_blob::{Gid, GidError, GidType};
pub use rivelet_core::{Exposed, Frozen, NotHostMemory, Piece, Region};

pub use crate::address::{AddressAttributes, GlobalRoute};
pub use crate::async_queue::{AsyncQueue, Pending};
pub use crate::cache::COST_OF_PINNING;
pub use crate::completion::{Completion, Fault, Kind};
pub use crate::device::{Device, Limits};
pub use crate::domain::{AddressHandle, Domain};
pub use crate::error::{Error, Failure};
pub use crate::events::DeviceEvent;
pub use crate::gid::{GidEntry, gid_as_raw, gid_from_raw};
pub use crate::manager::{Listener, Request, Route};
pub use crate::memory::{Buffers, Memory, Registered};
pub use crate::open_region::OpenRegion;
pub use crate::pair_address::PairAddress;
pub use crate::path::{Path, PortSummary};
pub use crate::port::{LinkLayer, Mtu, Port, PortState};
pub use crate::queue::{CompletionQueue, PairId, PairOptions, QueuePair, SharedQueueId};
pub use crate::remote::{Access, RemoteAddress, RemoteKey};
pub use crate::unpinning::pinned_bytes;
pub use crate::work::{Payload, Work};
