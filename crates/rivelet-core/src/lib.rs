#![doc = include_str!("../README.md")]

mod defer;
pub mod drive;
mod memory;

pub use memory::{
    Allocation, Buffer, BufferMut, Exposed, Frozen, NotHostMemory, OutOfMemory, Piece, Pool, Region,
};
