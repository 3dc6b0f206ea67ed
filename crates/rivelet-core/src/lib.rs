#![doc = include_str!("../README.md")]

mod defer;
pub mod drive;
pub mod fork;
mod memory;
pub mod race;

pub use memory::{
    Allocation, Buffer, BufferMut, Exposed, Frozen, NotHostMemory, OutOfMemory, Piece, Pool, Region,
};
