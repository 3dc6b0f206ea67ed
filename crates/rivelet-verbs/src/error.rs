use std::net::SocketAddr;
use std::{fmt, io};

use rivelet_core::memlock;

use crate::{Fault, LinkLayer, PortState};

/// Why a call failed, with the fix where one is known.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs could not be loaded.
    #[error("libibverbs is not installed; on Debian, install ibverbs-providers")]
    NoLibrary,
    /// The kernel has no RDMA device, or no support for any.
    #[error("this machine has no RDMA device; if it has a card, load its driver and ib_uverbs")]
    NoDevice,
    /// The kernel has a device that this process cannot see.
    #[error(
        "the kernel has the RDMA device {0}, but /dev/infiniband is missing; in a container, pass it with `--device /dev/infiniband`, else load ib_uverbs"
    )]
    NoDeviceFiles(String),
    /// The kernel has a device that libibverbs cannot drive.
    #[error(
        "libibverbs has no provider for the RDMA device {0}; on Debian, install ibverbs-providers"
    )]
    NoProvider(String),
    /// This is a forked child of the process that made it, or its background thread panicked.
    #[error(transparent)]
    Unusable(#[from] rivelet_core::drive::Unusable),
    /// No device has the name.
    #[error("there is no RDMA device called {wanted:?}; this machine has {}", present.join(", "))]
    #[non_exhaustive]
    UnknownDevice {
        /// The name that was asked for.
        wanted: String,
        /// The names that there are.
        present: Vec<String>,
    },
    /// The device has gone since it was opened.
    #[error("the RDMA device {0} was removed; open it again once it is back")]
    DeviceRemoved(String),
    /// The port cannot carry traffic.
    #[error("port {port} is {state}; {}", state.advice())]
    #[non_exhaustive]
    PortDown {
        /// The device and port, such as `mlx5_0:1`.
        port: String,
        /// Its state.
        state: PortState,
    },
    /// The port's GID table is empty or all zeros.
    #[error(
        "port {0} has no GID; give its network interface an address, and in a container make that interface visible, as with `--network host`"
    )]
    NoGid(String),
    /// The port is not in the partition that was asked for.
    #[error(
        "port {port} is not in the partition {key:#06x}; leave the key out to have one chosen, or add the port in the subnet manager"
    )]
    #[non_exhaustive]
    UnknownPartition {
        /// The device and port.
        port: String,
        /// The key that was asked for.
        key: u16,
    },
    /// The GID that was asked for is not in the table.
    #[error("port {port} has no GID at index {index}; leave the index out to have one chosen")]
    #[non_exhaustive]
    UnknownGid {
        /// The device and port.
        port: String,
        /// The index that was asked for.
        index: u32,
    },
    /// The two ports have no GIDs of one type and address family.
    #[error(
        "the two ports have no GIDs of one type and address family: this side has {ours}, and the peer {theirs}"
    )]
    #[non_exhaustive]
    GidMismatch {
        /// What this side has.
        ours: String,
        /// What the peer has.
        theirs: String,
    },
    /// One port is on InfiniBand and the other on Ethernet.
    #[error("this port is on {0} and the peer's on {1}")]
    LinkLayerMismatch(LinkLayer, LinkLayer),
    /// A number does not fit its field.
    #[error("{what} {value} is not from {least} to {most}")]
    #[non_exhaustive]
    OutOfRange {
        /// The field.
        what: &'static str,
        /// The number.
        value: u32,
        /// The field's least value.
        least: u32,
        /// Its greatest.
        most: u32,
    },
    /// The memory cannot be pinned.
    #[error(
        "cannot pin {wanted} bytes: the locked-memory limit is {limit}; {}",
        memlock::ADVICE
    )]
    #[non_exhaustive]
    MemlockLimit {
        /// The bytes that were to be pinned.
        wanted: usize,
        /// The limit, in bytes, for all that the process pins.
        limit: u64,
    },
    /// Linux counts the right to bind a window as writing.
    #[error("pages that are mapped read-only cannot have a window; open them with `Domain::open`")]
    ReadOnlyPages,
    /// The device lacks a feature.
    #[error("the RDMA device {0} has no {1}")]
    Unsupported(String, &'static str),
    /// A queue has no room. Take completions, and try again.
    #[error("the {0} is full")]
    Full(&'static str),
    /// The call makes no sense as it was made.
    #[error("{0}")]
    Invalid(&'static str),
    /// The queue pair has stopped.
    #[error(transparent)]
    Stopped(#[from] Fault),
    /// A peer's [`PairAddress`](crate::PairAddress) cannot be read.
    #[error(transparent)]
    Format(#[from] rivelet_blob::FormatError),
    /// The connection manager cannot reach the address.
    #[error("cannot connect to {address} over RDMA: {why}")]
    #[non_exhaustive]
    Unreachable {
        /// The address.
        address: SocketAddr,
        /// What went wrong.
        why: &'static str,
    },
    /// The listener rejected the connection.
    #[error("{address} rejected the RDMA connection")]
    #[non_exhaustive]
    Rejected {
        /// The listener's address.
        address: SocketAddr,
        /// What it sent with the rejection, padded with zeros.
        private_data: Vec<u8>,
    },
    /// The library or the kernel refused a call.
    #[error("cannot {doing}: {cause}")]
    #[non_exhaustive]
    Os {
        /// What was being done.
        doing: String,
        /// The operating system's error.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn os(doing: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::Os {
            doing: doing.into(),
            cause: cause.into(),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Kind;
        let kind = match &error {
            Error::Os { cause, .. } => cause.kind(),
            Error::NoDevice | Error::UnknownDevice { .. } => Kind::NotFound,
            Error::OutOfRange { .. } | Error::Invalid(_) | Error::ReadOnlyPages => {
                Kind::InvalidInput
            }
            Error::MemlockLimit { .. } => Kind::OutOfMemory,
            Error::Unsupported(..) => Kind::Unsupported,
            Error::Full(_) => Kind::WouldBlock,
            Error::Format(_) => Kind::InvalidData,
            Error::Unreachable { .. } => Kind::HostUnreachable,
            Error::Rejected { .. } => Kind::ConnectionRefused,
            _ => Kind::Other,
        };
        Self::new(kind, error)
    }
}

/// An error, and the memory that the call had been given.
#[derive(thiserror::Error)]
#[error("{}", .0.0)]
pub struct Failure<T>(Box<(Error, T)>);

impl<T> Failure<T> {
    #[cold]
    pub(crate) fn new(error: Error, memory: T) -> Self {
        Self(Box::new((error, memory)))
    }

    /// Why the call was refused.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The memory, which the device never touched.
    pub fn into_inner(self) -> T {
        self.0.1
    }
}

impl<T> fmt::Debug for Failure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<T> From<Failure<T>> for Error {
    fn from(failure: Failure<T>) -> Self {
        failure.0.0
    }
}

/// Narrows `value` to a field that holds `least` to `most`.
pub(crate) fn in_range<T: TryFrom<u32>>(
    what: &'static str,
    value: u32,
    least: u32,
    most: u32,
) -> Result<T, Error> {
    let narrowed = T::try_from(value)
        .ok()
        .filter(|_| (least..=most).contains(&value));
    narrowed.ok_or(Error::OutOfRange {
        what,
        value,
        least,
        most,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn io_error_keeps_the_kind_and_the_advice() {
        let (wanted, limit) = (2, 1);
        let error = io::Error::from(Error::MemlockLimit { wanted, limit });
        assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
        assert!(error.to_string().contains("ulimit -l"));
        let denied = Error::os("open", io::ErrorKind::PermissionDenied);
        assert_eq!(
            io::Error::from(denied).kind(),
            io::ErrorKind::PermissionDenied
        );
    }
}
