//! Handles that any thread may use, and whose requests finish by themselves.

mod endpoint;
mod listener;
mod message;
mod remote;
mod request;
mod target;
mod worker;

pub use self::endpoint::{Endpoint, EndpointOptions};
pub use self::listener::{ConnectionRequest, Listener};
pub use self::message::{Body, Claim, Message};
pub use self::remote::{Atomic, RemoteMemory, Word};
pub use self::request::{Canceller, Request};
pub use self::target::{Received, Target};
pub use self::worker::{AsyncWorker, AsyncWorkerBuilder};

pub(crate) type Driver = rivelet_core::drive::Driver<crate::engine::Engine>;
