use std::sync::Arc;
use std::{fmt, io};

use rivelet_core::{BlockError, Unusable};

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting, an address or a token is not valid.
    Invalid,
    /// A message or a request is over a limit of size. The connection is unharmed.
    TooLarge,
    /// This side or the peer has reached a limit of number, such as that of connections.
    Limit,
    /// A call that does not wait would have had to.
    WouldBlock,
    /// No dial point could be reached.
    Unreachable,
    /// The listener refused the connection. See [`Error::reason`].
    Refused,
    /// Another incarnation answered at the address, and none of its dial points can still lead to
    /// the old one: its process has restarted.
    Restarted,
    /// The two sides share no protocol version, or one lacks a feature that the other requires.
    Incompatible,
    /// No transport that both sides allow works between them.
    NoRoute,
    /// The peer sent something that the protocol does not allow, or is not a rivelet endpoint.
    Protocol,
    /// A deadline passed, or the peer was silent for the liveness timeout.
    TimedOut,
    /// The peer died, or its side of the connection failed.
    Disconnected,
    /// One side aborted the connection. See [`Error::reason`].
    Aborted,
    /// The connection or the endpoint was closed in good order.
    Closed,
    /// The fabric reported a failure.
    Fabric,
    /// There is no live connection to the owner of a token.
    NotConnected,
    /// The lease has ended, or never existed.
    LeaseEnded,
    /// The lease does not allow this peer to do this.
    Denied,
    /// A span lies outside the lease or the local memory.
    OutOfRange,
    /// The operating system refused something.
    Io,
    /// The two sides' credentials differ, or a certificate was refused.
    Unauthenticated,
    /// The system refused the memory for a message or a pull.
    OutOfMemory,
    /// The handle was inherited through `fork`. The child must make an endpoint of its own.
    Inherited,
    /// The endpoint's background thread panicked, and the endpoint can no longer be used.
    Internal,
    /// The transfer was cancelled.
    Cancelled,
}

/// Why a call failed. It prints as one line, in which any text from a peer is escaped.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.text)]
pub struct Error(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    text: String,
    reason: Option<Reason>,
    /// Whether a host said that nothing listens at the address.
    is_port_closed: bool,
}

impl Error {
    #[cold]
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Inner {
            kind,
            text: text.into(),
            reason: None,
            is_port_closed: false,
        }))
    }

    #[cold]
    #[doc(hidden)]
    pub fn with_reason(kind: ErrorKind, text: &str, reason: Reason) -> Self {
        let text = if reason == Reason::default() {
            text.to_owned()
        } else {
            format!("{text}: {reason}")
        };
        Self(Arc::new(Inner {
            kind,
            text,
            reason: Some(reason),
            is_port_closed: false,
        }))
    }

    #[cold]
    #[doc(hidden)]
    pub fn violation(what: &str) -> Self {
        Self::new(
            ErrorKind::Protocol,
            format!("the peer broke the protocol: {what}"),
        )
    }

    #[cold]
    #[doc(hidden)]
    pub fn io(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        Self::new(ErrorKind::Io, format!("cannot {doing}: {}", error.into()))
    }

    #[cold]
    #[doc(hidden)]
    pub fn port_closed() -> Self {
        Self(Arc::new(Inner {
            kind: ErrorKind::Unreachable,
            text: "connection refused; is the server running, and listening there?".to_owned(),
            reason: None,
            is_port_closed: true,
        }))
    }

    #[doc(hidden)]
    pub fn is_port_closed(&self) -> bool {
        self.0.is_port_closed
    }

    /// The same error with `context` before its text.
    #[doc(hidden)]
    pub fn context(&self, context: impl fmt::Display) -> Self {
        self.with_text(format!("{context}: {self}"))
    }

    /// The same error with `more` after its text.
    #[doc(hidden)]
    pub fn and(&self, more: impl fmt::Display) -> Self {
        self.with_text(format!("{self}; {more}"))
    }

    fn with_text(&self, text: String) -> Self {
        Self(Arc::new(Inner {
            text,
            ..Inner::clone(&self.0)
        }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The code and text that came with a refusal, a close or an abort.
    pub fn reason(&self) -> Option<&Reason> {
        self.0.reason.as_ref()
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.text)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;

        let kind = match error.kind() {
            ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::OutOfRange => Io::InvalidInput,
            ErrorKind::Limit => Io::QuotaExceeded,
            ErrorKind::WouldBlock => Io::WouldBlock,
            ErrorKind::Unreachable | ErrorKind::Refused | ErrorKind::Restarted => {
                Io::ConnectionRefused
            }
            ErrorKind::Incompatible | ErrorKind::NoRoute => Io::Unsupported,
            ErrorKind::Protocol => Io::InvalidData,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Disconnected => Io::ConnectionReset,
            ErrorKind::Aborted => Io::ConnectionAborted,
            ErrorKind::Closed => Io::BrokenPipe,
            ErrorKind::NotConnected => Io::NotConnected,
            ErrorKind::LeaseEnded => Io::NotFound,
            ErrorKind::Denied | ErrorKind::Unauthenticated => Io::PermissionDenied,
            ErrorKind::OutOfMemory => Io::OutOfMemory,
            ErrorKind::Fabric
            | ErrorKind::Io
            | ErrorKind::Inherited
            | ErrorKind::Internal
            | ErrorKind::Cancelled => Io::Other,
        };
        Self::new(kind, error)
    }
}

macro_rules! invalid_input {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::new(ErrorKind::Invalid, error.to_string())
            }
        }
    )*};
}

invalid_input!(
    rivelet_blob::FormatError,
    rivelet_blob::DialPointError,
    rivelet_blob::DialPointCountError,
    rivelet_core::NotHostMemory
);

impl From<rivelet_core::OutOfMemory> for Error {
    fn from(error: rivelet_core::OutOfMemory) -> Self {
        Self::new(ErrorKind::OutOfMemory, error.to_string())
    }
}

impl From<BlockError> for Error {
    fn from(error: BlockError) -> Self {
        let kind = match error {
            BlockError::OutOfMemory(_) => ErrorKind::OutOfMemory,
            BlockError::TooMany { .. } => ErrorKind::TooLarge,
            BlockError::WouldBlock => ErrorKind::WouldBlock,
            BlockError::Inherited(_) => ErrorKind::Inherited,
            _ => ErrorKind::Invalid,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<Unusable> for Error {
    #[cold]
    fn from(error: Unusable) -> Self {
        match error {
            Unusable::Inherited(_) => Self::new(
                ErrorKind::Inherited,
                "the endpoint was inherited through `fork`, and works only in the parent; the child must make its own",
            ),
            _ => Self::new(ErrorKind::Internal, error.to_string()),
        }
    }
}

/// An error, with what the call was given if that is certainly no longer in use.
///
/// It converts to [`Error`], so `?` works where the value is not wanted back.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Failure<T> {
    error: Error,
    value: Option<Box<T>>,
}

impl<T> Failure<T> {
    #[cold]
    #[doc(hidden)]
    pub fn new(error: Error, value: impl Into<Option<T>>) -> Self {
        Self {
            error,
            value: value.into().map(Box::new),
        }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// What the call was given. Only a transfer can lack it: if its connection failed while a live
    /// peer could still reach the memory, that is freed later, once the peer cannot.
    pub fn into_inner(self) -> Option<T> {
        self.value.map(|value| *value)
    }
}

impl<T> fmt::Debug for Failure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> From<Failure<T>> for Error {
    fn from(failure: Failure<T>) -> Self {
        failure.error
    }
}

impl<T> From<Failure<T>> for io::Error {
    fn from(failure: Failure<T>) -> Self {
        failure.error.into()
    }
}

/// The application's code and text for a refusal, a close or an abort. The default is 0 and no text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reason {
    code: u32,
    text: String,
}

impl Reason {
    /// The most bytes of text. A longer text is cut.
    pub const MAX_TEXT: usize = 512;

    /// A code, whose meaning is the application's, and a text for people.
    pub fn new(code: u32, text: &str) -> Self {
        Self {
            code,
            text: clip(text).to_owned(),
        }
    }

    /// The code.
    pub fn code(&self) -> u32 {
        self.code
    }

    /// The text as it was sent. Printing the `Reason` itself escapes it.
    pub fn text(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.code, escape(&self.text)) {
            (0, text) => f.write_str(&text),
            (code, text) if text.is_empty() => write!(f, "code {code}"),
            (code, text) => write!(f, "{text} (code {code})"),
        }
    }
}

/// Cuts `text` to the length of a reason's, between characters.
pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(Reason::MAX_TEXT)]
}

/// Makes a peer's text safe to print on one line, and no longer than a reason's.
pub(crate) fn escape(text: &str) -> String {
    clip(text)
        .escape_debug()
        .to_string()
        .replace("\\'", "'")
        .replace("\\\"", "\"")
}
