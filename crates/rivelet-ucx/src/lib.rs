#![doc = include_str!("../README.md")]

mod address;
mod context;
mod engine;
mod error;
mod handles;
mod key;
mod lane;
mod memory;
mod resources;
mod sys;
pub mod velo;
mod worker;

pub use rivelet_blob::{FormatError, Problem};
pub use rivelet_core::drive::Arm;
pub use rivelet_core::{Buffer, Exposed, Frozen, NotHostMemory, Piece, Region};

pub use address::{Version, WorkerAddress};
pub use context::{Context, ContextBuilder};
pub use error::{Error, Status};
pub use handles::{
    AsyncWorker, AsyncWorkerBuilder, Atomic, Body, Canceller, Claim, ConnectionRequest, Endpoint,
    EndpointOptions, Listener, Message, Received, RemoteMemory, Request, Target, Word,
};
pub use key::MemoryKey;
pub use lane::Lane;
pub use memory::Memory;
pub use resources::is_shared_memory_low;
pub use worker::{
    EndpointId, ErrorHandling, Event, Offer, Outgoing, Parked, Posted, Protocol, Worker,
};
