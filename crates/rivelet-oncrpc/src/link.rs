//! What each role needs of a transport. A link is a plain state object, and no method blocks.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rivelet_core::Buffer;

use crate::{Builder, Error, Message, Request, Transport, stream};

pub(crate) trait Link: Send {
    /// It is watched for edges: it shows again only what has changed.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Its descriptor has shown something.
    fn wake(&mut self);

    /// Prepares for a sleep, and returns true; or returns false if it has work.
    fn arm(&mut self) -> bool;
}

/// What has come for a requester.
#[derive(Default)]
pub(crate) struct Answers {
    /// By XID.
    pub(crate) finished: Vec<(u32, Result<Buffer, Error>)>,
    /// How many messages were dropped, as malformed or for no open call.
    pub(crate) dropped: u64,
}

pub(crate) trait Calling: Link {
    /// Starts a call that has been checked, or returns false if it must wait. An error is that call's alone.
    fn send(&mut self, xid: u32, request: &mut Request) -> Result<bool, Error>;

    /// Nobody waits for the call any more. Returns whether the link has forgotten it; if not, it
    /// keeps its credit and its memory, and will still finish.
    fn abandon(&mut self, _xid: u32) -> bool {
        false
    }

    /// Returns whether anything happened. An error ends the connection.
    fn poll(&mut self, answers: &mut Answers) -> Result<bool, Error>;
}

/// A link's name for a call that it has handed over.
pub(crate) type CallKey = usize;

pub(crate) trait Serving: Link {
    /// Appends whole calls, each of at least 4 bytes, and returns whether anything happened. An
    /// error ends the connection.
    fn poll(&mut self, calls: &mut Vec<(CallKey, Buffer)>) -> Result<bool, Error>;

    /// Ends a call with a reply that has been checked. An error says that the requester was told
    /// of a failure instead.
    fn reply(&mut self, call: CallKey, reply: Message) -> Result<(), Error>;

    /// Ends a call with no reply.
    fn discard(&mut self, call: CallKey);

    /// Whether every reply has left.
    fn is_flushed(&self) -> bool;
}

/// A connection that has not been accepted yet. Dropping it refuses it.
pub(crate) type Candidate = Box<dyn FnOnce(&Builder) -> Result<Box<dyn Serving>, Error>>;

pub(crate) trait Listening: Send {
    fn fd(&self) -> BorrowedFd<'_>;

    fn local_addr(&self) -> SocketAddr;

    fn next(&mut self) -> Result<Option<(SocketAddr, Candidate)>, Error>;
}

#[cfg(not(feature = "verbs"))]
fn no_rdma() -> Error {
    Error::invalid("RDMA needs the `verbs` feature of rivelet-oncrpc")
}

/// This one blocks.
pub(crate) fn dial(
    settings: &Builder,
    address: SocketAddr,
    timeout: Duration,
) -> Result<Box<dyn Calling>, Error> {
    match settings.transport {
        Transport::Tcp | Transport::Framed => stream::dial(settings, address, timeout),
        #[cfg(feature = "verbs")]
        Transport::Rdma => crate::rdma::dial(settings, address, timeout),
        #[cfg(not(feature = "verbs"))]
        Transport::Rdma => Err(no_rdma()),
    }
}

pub(crate) fn listen(
    transport: Transport,
    address: SocketAddr,
) -> Result<Box<dyn Listening>, Error> {
    match transport {
        Transport::Tcp | Transport::Framed => stream::listen(address),
        #[cfg(feature = "verbs")]
        Transport::Rdma => crate::rdma::listen(address),
        #[cfg(not(feature = "verbs"))]
        Transport::Rdma => Err(no_rdma()),
    }
}
