use std::ffi::CStr;
use std::{fmt, io};

use crate::{Version, sys};

/// A UCX status code, `ucs_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Status(pub(crate) i8);

impl Status {
    pub(crate) const OK: Self = Self(0);
    pub(crate) const IN_PROGRESS: Self = Self(1);
    pub(crate) const NO_RESOURCE: Self = Self(-2);
    pub(crate) const BUSY: Self = Self(-15);

    /// No transport reaches the peer.
    pub const UNREACHABLE: Self = Self(-6);
    /// The request was ended from this side.
    pub const CANCELED: Self = Self(-16);
    /// The peer closed the connection, or died.
    pub const CONNECTION_RESET: Self = Self(-25);
    /// The peer stopped answering.
    pub const ENDPOINT_TIMEOUT: Self = Self(-80);

    /// The number, which is negative for an error.
    pub fn code(self) -> i8 {
        self.0
    }

    pub(crate) fn check(self, doing: &'static str) -> Result<(), Error> {
        if self == Self::OK {
            Ok(())
        } else {
            Err(self.into_error(doing))
        }
    }

    #[cold]
    pub(crate) fn into_error(self, doing: &'static str) -> Error {
        Error::Ucx {
            doing,
            status: self,
            detail: String::new(),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // UCX formats a code that it does not know into one buffer that all threads share.
        if !matches!(self.0, -25..=1 | -80) {
            return write!(f, "status {}", self.0);
        }
        // SAFETY: for these codes UCX returns a string constant.
        f.write_str(&unsafe { CStr::from_ptr(sys::ucs_status_string(*self)) }.to_string_lossy())
    }
}

/// Makes a set-up call, and puts what UCX logs about its failure into the error.
pub(crate) fn set_up(doing: &'static str, call: impl FnOnce() -> Status) -> Result<(), Error> {
    let _running = sys::hold_exit().ok_or(Status::CANCELED.into_error(doing))?;
    match sys::explained(call) {
        (Status::OK, _) => Ok(()),
        (status, detail) => Err(Error::Ucx {
            doing,
            status,
            detail,
        }),
    }
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// UCX reported a failure.
    #[error("UCX could not {doing}: {status}{}{detail}", if detail.is_empty() { "" } else { ": " })]
    #[non_exhaustive]
    Ucx {
        /// What was being done.
        doing: &'static str,
        /// UCX's code.
        status: Status,
        /// What UCX logged about it, which may be nothing.
        detail: String,
    },
    /// A setting has a value that UCX does not take.
    #[error("UCX does not take the setting {0:?}")]
    Setting(String),
    /// The peer runs another release of UCX, and a connection would crash or hang.
    #[error("the peer runs UCX {theirs} and this side {ours}; use one version on both")]
    #[non_exhaustive]
    Version {
        /// This side's version.
        ours: Version,
        /// The peer's version.
        theirs: Version,
    },
    /// The peer's worker does not take messages with this id.
    #[error("the peer's worker does not take active messages with id {0}")]
    MessageId(u16),
    /// A header is too long.
    #[error("a header of {len} bytes is over this worker's limit of {limit}")]
    #[non_exhaustive]
    HeaderTooLong {
        /// Its length.
        len: usize,
        /// The longest that is allowed.
        limit: usize,
    },
    /// A receive buffer is not the size of the data.
    #[error("the receive buffer has {buffer} bytes, but the data has {data}")]
    #[non_exhaustive]
    BufferSize {
        /// The buffer's length.
        buffer: usize,
        /// The data's length.
        data: usize,
    },
    /// The endpoint or offer is not one that this worker still has.
    #[error("the {0} is closed, or belongs to another worker")]
    Stale(&'static str),
}

impl Error {
    /// UCX's code, if the failure came from UCX.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Ucx { status, .. } => Some(*status),
            _ => None,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.status() {
            Some(Status::UNREACHABLE) => io::ErrorKind::HostUnreachable,
            Some(Status::CONNECTION_RESET) => io::ErrorKind::ConnectionReset,
            Some(Status::ENDPOINT_TIMEOUT) => io::ErrorKind::TimedOut,
            Some(_) => io::ErrorKind::Other,
            None => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}
