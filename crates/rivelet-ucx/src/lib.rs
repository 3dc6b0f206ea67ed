#![doc = include_str!("../README.md")]

mod address;
mod context;
mod error;
mod lane;
mod sys;
mod worker;

pub use address::{Version, WorkerAddress};
pub use context::{Context, ContextBuilder};
pub use error::{Error, Status};
pub use lane::Lane;
pub use worker::{EndpointId, Event, Offer, Parked, Posted, Protocol, Worker};
