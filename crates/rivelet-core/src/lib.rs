#![doc = include_str!("../README.md")]

mod defer;
pub mod drive;
pub mod fork;
#[doc(hidden)]
pub mod log;
pub mod memlock;
mod memory;
pub mod race;
pub mod sysfs;

pub use drive::Unusable;
pub use memory::{
    Allocation, BlockError, BlockPool, Buffer, BufferMut, Exposed, Frozen, NotHostMemory,
    OutOfMemory, Piece, Pool, Region, TakeBlocks, prefetch,
};
