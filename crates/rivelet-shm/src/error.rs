use std::io;

/// Why a channel could not be made, or has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused something.
    #[error("cannot {doing}: {cause}")]
    Io {
        /// What was being done.
        doing: &'static str,
        /// The system's error.
        cause: io::Error,
    },
    /// The ticket names no socket that this process can see.
    #[error("the peer's socket cannot be seen from here")]
    Unreachable,
    /// Nobody has connected with the ticket.
    #[error("nobody has come with the ticket")]
    NoPeer,
    /// The peer has dropped its channel or died, and all that it sent has been read.
    #[error("the peer has closed its shared memory")]
    Closed,
    /// The peer broke the protocol.
    #[error("the peer {0}")]
    Violation(&'static str),
}

impl Error {
    pub(crate) fn io<E: Into<io::Error>>(doing: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::Io {
            doing,
            cause: cause.into(),
        }
    }
}
