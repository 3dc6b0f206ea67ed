//! What each role needs of a transport. A link is a plain state object, and no method blocks.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rivelet_core::Buffer;

use crate::budget::Grant;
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

/// A whole call, of at least 4 bytes.
pub(crate) struct Received {
    pub(crate) key: CallKey,
    pub(crate) bytes: Buffer,
    /// Its share of the receive budget, unless it is too small to need one.
    pub(crate) grant: Option<Grant>,
}

/// What a connection holds and asks of its responder's budgets.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    /// The bytes that its next call must be granted before it is read.
    pub(crate) wanted: Option<usize>,
    /// Whether it has a grant for a call that is not whole yet.
    pub(crate) is_receiving: bool,
    /// The bytes that it holds of replies.
    pub(crate) unsent: usize,
    /// Whether every reply has left.
    pub(crate) is_flushed: bool,
    /// The bytes that it has ever moved, either way.
    pub(crate) moved: u64,
}

pub(crate) trait Serving: Link {
    /// Appends calls, and returns whether anything happened. An error ends the connection.
    fn poll(&mut self, calls: &mut Vec<Received>) -> Result<bool, Error>;

    /// Gives it what [`Load::wanted`] asked for. The next poll starts to read that call.
    fn admit(&mut self, grant: Grant);

    /// Ends a call with a reply that has been checked. An error says that the requester was told
    /// of a failure instead.
    fn reply(&mut self, call: CallKey, reply: Message) -> Result<(), Error>;

    /// Ends a call with no reply.
    fn discard(&mut self, call: CallKey);

    fn load(&self) -> Load;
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
