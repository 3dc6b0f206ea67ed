use std::time::Duration;

use crate::packet::VERSION;

/// Why a connection failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectionError {
    /// The peer was silent for the idle timeout.
    #[error("the peer has been silent for {0:?}")]
    TimedOut(Duration),
    /// The listener said no.
    #[error("the peer refused the connection")]
    Refused,
    /// The listener speaks only this version.
    #[error("the peer speaks version {0} of the RUDP protocol, and this side version {VERSION}")]
    Version(u8),
    /// The peer has no such connection.
    #[error("the peer does not know this connection: it has closed it, or has restarted")]
    Reset,
    /// The peer's host says that nothing has its port.
    #[error("nothing has the peer's UDP port: its process has ended, or never started")]
    Unreachable,
    /// Packets that were already acknowledged do not fit together.
    #[error("the peer sent packets that do not make up a message")]
    Inconsistent,
    /// The system refused memory for this many bytes of what the peer sent.
    #[error("out of memory for {0} bytes that the peer sent")]
    OutOfMemory(usize),
}

/// Why a message was not taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// It is over the smaller of the two sides' limits. The connection is unharmed.
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLarge {
        /// The message's size.
        size: usize,
        /// The limit.
        limit: u32,
    },
    /// The send buffer is full. Try again when the peer has acknowledged more.
    #[error("the send buffer is full")]
    Full,
    /// The system refused memory for a copy of this many bytes. The connection is unharmed.
    #[error("out of memory for a message of {0} bytes")]
    OutOfMemory(usize),
    /// This side has closed.
    #[error("the connection is closed for sending")]
    Closed,
    /// The connection has failed.
    #[error(transparent)]
    Failed(#[from] ConnectionError),
}
