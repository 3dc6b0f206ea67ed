//! Checks for free descriptors, lockable memory and space in `/dev/shm`, since UCX handles a lack of each badly.

use rivelet_core::memlock;
use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Status};

/// Several times what a context or a worker opens, with UCX's own thread.
const SPARE_DESCRIPTORS: usize = 32;
/// A worker takes about a third of this.
const SPARE_SHARED_MEMORY: u64 = 2 << 20;

/// UCX aborts the process if it runs out of descriptors while it starts its thread.
pub(crate) fn check_descriptors(doing: &'static str) -> Result<(), Error> {
    let spare = (0..SPARE_DESCRIPTORS).map(|_| eventfd(0, EventfdFlags::CLOEXEC));
    match spare.collect::<Result<Vec<_>, _>>() {
        Ok(_) => Ok(()),
        Err(cause) => Err(Error::system(
            doing,
            format_args!("{cause}; raise the limit with `ulimit -n`"),
        )),
    }
}

/// UCX tries for ever to post a worker's first RDMA receives, if it cannot pin them.
pub(crate) fn check_locked_memory(doing: &'static str, wanted: u64) -> Result<(), Error> {
    match memlock::limit() {
        Some(limit) if wanted > 0 && memlock::pinned().unwrap_or(0) + wanted > limit => {
            Err(Error::system(
                doing,
                format_args!(
                    "its RDMA queues pin up to {wanted} bytes, and the locked-memory limit is {limit}; {}",
                    memlock::ADVICE
                ),
            ))
        }
        _ => Ok(()),
    }
}

/// The free bytes of `/dev/shm`, if they are too few.
fn low_shared_memory() -> Option<u64> {
    let shm = rustix::fs::statvfs("/dev/shm").ok()?;
    Some(shm.f_bavail * shm.f_frsize).filter(|&free| free < SPARE_SHARED_MEMORY)
}

/// Whether `/dev/shm` may be too full for another worker. A context that UCX 1.22 makes meanwhile
/// never gets shared memory, so do not keep one.
pub fn is_shared_memory_low() -> bool {
    low_shared_memory().is_some()
}

/// Adds advice to an error that a full `/dev/shm` may have caused. UCX 1.12 reports that only as a
/// lack of memory, and 1.22 as a lack of transports.
pub(crate) fn explain(mut error: Error) -> Error {
    if let Error::Ucx {
        status: Status::NO_MEMORY | Status::NO_RESOURCE | Status::UNREACHABLE,
        detail,
        ..
    } = &mut error
        && let Some(free) = low_shared_memory()
    {
        *detail = format!(
            "{detail}, and /dev/shm has {free} bytes free; enlarge it, with `--shm-size` for a container"
        );
    }
    error
}
