use std::ffi::CStr;
use std::{fmt, io};

use rivelet_blob::Incarnation;
use rivelet_blob::velo::BlobError;
use rivelet_core::NotHostMemory;
use rivelet_core::drive::Unusable;
use rivelet_core::fork::Inherited;

use crate::{Version, sys};

/// A UCX status code, `ucs_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Status(pub(crate) i8);

impl Status {
    pub(crate) const OK: Self = Self(0);
    pub(crate) const IN_PROGRESS: Self = Self(1);
    pub(crate) const NO_RESOURCE: Self = Self(-2);
    pub(crate) const NO_MEMORY: Self = Self(-4);
    pub(crate) const TRUNCATED: Self = Self(-9);
    pub(crate) const BUSY: Self = Self(-15);

    /// No transport reaches the peer.
    pub const UNREACHABLE: Self = Self(-6);
    /// The request was ended from this side.
    pub const CANCELED: Self = Self(-16);
    /// The listener refused the connection.
    pub const REJECTED: Self = Self(-23);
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
    sys::check_process()?;
    let _exit_guard = sys::block_exit().ok_or(Status::CANCELED.into_error(doing))?;
    match sys::capture_first_error(call) {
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
    /// A message, a mapping or a wait for part of a stream is too long.
    #[error("{len} bytes are over {what} of {limit}")]
    #[non_exhaustive]
    TooLong {
        /// Its length.
        len: usize,
        /// Which limit it is over.
        what: &'static str,
        /// The longest that is allowed.
        limit: usize,
    },
    /// The worker has as many unfinished requests as it may.
    #[error("the worker has {0} unfinished requests, which is its limit; wait for some to finish")]
    TooManyRequests(usize),
    /// The context was built without what the call needs.
    #[error("this call needs a context that was built with `ContextBuilder::{0}`")]
    Feature(&'static str),
    /// A range is not inside mapped memory.
    #[error("{len} bytes at offset {offset} are outside the {size} bytes that are mapped")]
    #[non_exhaustive]
    OutOfRange {
        /// Where the range starts.
        offset: usize,
        /// Its length.
        len: usize,
        /// The memory's length.
        size: usize,
    },
    /// The word of an atomic operation is not aligned.
    #[error("an atomic operation on {width} bytes cannot use the remote address {address:#x}")]
    #[non_exhaustive]
    Misaligned {
        /// The word's address in the peer.
        address: u64,
        /// Its length, which the address must be a multiple of.
        width: usize,
    },
    /// This release of UCX has no atomic operations together with peer error handling.
    #[error("UCX {0} has atomic operations only on endpoints with `ErrorHandling::None`")]
    NoAtomics(Version),
    /// The memory is not the processor's to read or write.
    #[error(transparent)]
    NotHostMemory(#[from] NotHostMemory),
    /// A velo blob was refused.
    #[error(transparent)]
    Blob(#[from] BlobError),
    /// A velo blob is that of a worker which has since been replaced.
    #[error("the velo worker of incarnation {0} is dead; fetch the peer's current blob")]
    DeadIncarnation(Incarnation),
    /// The system refused a thread, a descriptor or random bytes.
    #[error("cannot {doing}: {detail}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        doing: &'static str,
        /// The system's error.
        detail: String,
    },
    /// The endpoint, offer or other handle is not one that this worker still has.
    #[error("the {0} is closed, or belongs to another worker")]
    Stale(&'static str),
    /// This process was forked from one that had used UCX.
    #[error("UCX was started before a `fork`, and works only in the parent")]
    Inherited,
    /// The worker's background thread panicked.
    #[error("{0}")]
    Panicked(String),
}

impl From<Unusable> for Error {
    fn from(error: Unusable) -> Self {
        match error {
            Unusable::Inherited(_) => Self::Inherited,
            _ => Self::Panicked(error.to_string()),
        }
    }
}

impl From<Inherited> for Error {
    fn from(_: Inherited) -> Self {
        Self::Inherited
    }
}

impl Error {
    #[inline]
    pub(crate) fn check_header(header: &[u8], limit: usize) -> Result<(), Self> {
        match header.len() {
            len if len > limit => Err(Self::HeaderTooLong { len, limit }),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_len(len: usize, what: &'static str, limit: usize) -> Result<(), Self> {
        if len > limit {
            return Err(Self::TooLong { len, what, limit });
        }
        Ok(())
    }

    pub(crate) fn check_range(offset: usize, len: usize, size: usize) -> Result<(), Self> {
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(Self::OutOfRange { offset, len, size });
        }
        Ok(())
    }

    pub(crate) fn system(doing: &'static str, error: impl fmt::Display) -> Self {
        Self::System {
            doing,
            detail: error.to_string(),
        }
    }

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
            Some(Status::REJECTED) => io::ErrorKind::ConnectionRefused,
            Some(_) => io::ErrorKind::Other,
            None if matches!(error, Error::System { .. }) => io::ErrorKind::Other,
            None => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}
