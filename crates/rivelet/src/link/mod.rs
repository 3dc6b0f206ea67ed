//! The fabrics, each behind one small interface, and what joins them to the protocol.

pub(crate) mod poller;
pub(crate) mod remains;
pub(crate) mod routes;
pub(crate) mod rudp;
pub(crate) mod setup;
pub(crate) mod tcp;
#[cfg(feature = "ucx")]
mod ucx;
#[cfg(feature = "verbs")]
mod verbs;
pub(crate) mod wire;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::{fmt, io};

use rustix::io::Errno;

use self::rudp::RudpLink;
use crate::proto::error::{Error, ErrorKind};
use crate::proto::path::Transport;
use crate::proto::port::{Body, Cargo, Inbound, Shape, Ticket};

/// The least that a fabric must do: deliver each frame once, in any order, or fail.
///
/// A link is a plain state object with no thread, lock or future. No method blocks.
pub(crate) trait Link: Send {
    fn shape(&self) -> Shape;

    /// Whether a frame would leave promptly. While it would not, messages are packed more densely.
    fn has_room(&self) -> bool;

    /// Whether every frame would arrive even if this process exited now. A link that cannot tell
    /// says no, and the peer is asked.
    fn is_flushed(&self) -> bool {
        false
    }

    /// Takes a frame, even without room. Returns the cargo's ticket if that is already complete.
    fn send(&mut self, frame: &[u8], cargo: Option<Cargo>) -> Result<Option<Ticket>, Error>;

    /// Does a bounded amount of work, and returns whether that was any.
    ///
    /// Where looking is cheap, it looks up to `tries` times for something to do.
    fn poll(&mut self, inbound: &mut dyn Inbound, tries: u32) -> Result<bool, Error>;

    /// Prepares for a sleep on its descriptor.
    fn arm(&mut self) -> Result<Armed, Error>;
}

/// What an armed link waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Armed {
    Readable,
    ReadableOrWritable,
    /// Its work cannot proceed, and its descriptor will not say when it can.
    Stalled,
    /// It has work now.
    Ready,
}

/// A link on a socket, which can carry a handshake. Polling it costs a system call.
pub(crate) trait Dialled: Link {
    fn transport(&self) -> Transport;

    /// Its socket, unless that is shared with other links.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// A link on a shared socket is handed its datagrams, and has timers that someone must run.
    fn as_rudp(&mut self) -> Option<&mut RudpLink> {
        None
    }

    /// This side's address, then the peer's.
    fn addresses(&self) -> (SocketAddr, SocketAddr);

    /// Whether the peer has sent anything at all.
    fn has_heard(&self) -> bool;

    /// Frees what a burst of traffic made it allocate, unless its own timers see to that.
    fn shrink(&mut self) {}

    /// Lets go of all memory that it was given, and from now on discards what arrives.
    fn let_go(&mut self);

    /// Tells the peer, after every frame, that nothing more will come.
    fn finish(&mut self);
}

/// A link that a handshake sets up. Polling it costs no system call.
pub(crate) trait Routed: Link {
    fn fd(&self) -> BorrowedFd<'_>;

    /// Connects to the half that the peer described.
    fn join(&mut self, params: &[u8]) -> Result<(), Error>;

    fn is_on_shared_memory(&self) -> bool {
        false
    }

    /// What it runs on, for people.
    fn details(&self) -> Vec<String>;

    /// Ends the link. Returns any memory that a live peer could still touch.
    fn destroy(self: Box<Self>) -> Option<Parked>;
}

/// Memory that must outlive the peer's side of a link.
pub(crate) struct Parked {
    pub(crate) size: usize,
    pub(crate) _memory: Box<dyn Send>,
}

/// Polls a link that carries no session, and returns what arrived and whether anything happened.
fn poll_frames(link: &mut dyn Link) -> (Vec<Vec<u8>>, Result<bool, Error>) {
    struct Frames(Vec<Vec<u8>>);

    impl Inbound for Frames {
        /// What follows this frame may belong to a session, so a stream leaves it unread.
        fn frame(&mut self, frame: &[u8], _body: Option<Body>) -> bool {
            self.0.push(frame.to_vec());
            false
        }
    }

    let mut frames = Frames(Vec::new());
    let result = link.poll(&mut frames, 1);
    (frames.0, result)
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE)
    )
}

/// The error for a call that makes a descriptor.
pub(crate) fn io_error(doing: impl fmt::Display, error: impl Into<io::Error>) -> Error {
    match error.into() {
        error if Errno::from_io_error(&error) == Some(Errno::MFILE) => Error::new(
            ErrorKind::Io,
            format!("cannot {doing}: {error}; raise the limit with `ulimit -n`"),
        ),
        error => Error::io(doing, error),
    }
}

/// The error for a dial that failed.
pub(crate) fn unreachable_error(error: &io::Error) -> Error {
    match error.kind() {
        _ if let Some(errno @ (Errno::MFILE | Errno::NFILE)) = Errno::from_io_error(error) => {
            io_error("open a socket", errno)
        }
        io::ErrorKind::ConnectionRefused => Error::port_closed(),
        _ => Error::new(ErrorKind::Unreachable, error.to_string()),
    }
}

/// An IPv4 peer of a dual-stack socket, as people know it.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
