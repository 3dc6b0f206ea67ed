use std::sync::Arc;
use std::{fmt, io};

use crate::Status;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, an address or a message of this side makes no sense. Nothing was sent.
    Invalid,
    /// A message is over a limit, or over the room that its call offered.
    TooLarge,
    /// No connection could be made.
    Unreachable,
    /// The time ran out. A call may have run.
    TimedOut,
    /// The connection has ended. A call may have run.
    Disconnected,
    /// The responder answered with RDMA_ERROR. The call may have run.
    Rejected,
    /// The peer broke the protocol.
    Protocol,
    /// The server did not run the procedure, and said why.
    Status(Status),
    /// The RDMA device or its library failed.
    Fabric,
    /// The operating system refused a call.
    Io,
}

/// Why something failed, with the fix where one is known.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    kind: ErrorKind,
    text: Arc<str>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self {
            kind,
            text: text.to_string().into(),
        }
    }

    pub(crate) fn invalid(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, text)
    }

    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(
            ErrorKind::Protocol,
            format_args!("the peer broke the protocol: {what}"),
        )
    }

    pub(crate) fn io(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        Self::new(
            ErrorKind::Io,
            format_args!("cannot {doing}: {}", cause.into()),
        )
    }

    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<rivelet_core::OutOfMemory> for Error {
    fn from(error: rivelet_core::OutOfMemory) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

impl From<rivelet_core::drive::Unusable> for Error {
    fn from(error: rivelet_core::drive::Unusable) -> Self {
        match error {
            rivelet_core::drive::Unusable::Inherited(_) => Self::invalid(error),
            _ => Self::new(ErrorKind::Disconnected, error),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Invalid | ErrorKind::TooLarge => io::ErrorKind::InvalidInput,
            ErrorKind::Unreachable => io::ErrorKind::ConnectionRefused,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Disconnected => io::ErrorKind::ConnectionReset,
            ErrorKind::Protocol => io::ErrorKind::InvalidData,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
