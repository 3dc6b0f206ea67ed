use std::time::Duration;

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
    #[error("the peer speaks version {0} of the RUDP protocol, and this side version 1")]
    Version(u8),
    /// The peer has no such connection.
    #[error("the peer does not know this connection: it has closed it, or has restarted")]
    Reset,
    /// The peer's host says that nothing has its port.
    #[error("nothing has the peer's UDP port: its process has ended, or never started")]
    Unreachable,
    /// Small packets pass and packets of this size no longer do. A numbered packet cannot be cut again.
    #[error("the path no longer carries datagrams of {0} bytes: its MTU has shrunk; connect again")]
    PathShrank(usize),
    /// Packets that were already acknowledged do not fit together.
    #[error("the peer sent packets that do not make up a message")]
    Inconsistent,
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
    /// This side has closed.
    #[error("the connection is closed for sending")]
    Closed,
    /// The connection has failed.
    #[error(transparent)]
    Failed(#[from] ConnectionError),
}
