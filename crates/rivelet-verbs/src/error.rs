use std::io;

use crate::{LinkLayer, PortState};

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
