//! What UCX needs of the system, where it does not itself report the lack well.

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

/// UCX 1.12 calls a full `/dev/shm` only a lack of memory, and 1.22 a lack of transports.
pub(crate) fn explain(mut error: Error) -> Error {
    if let Error::Ucx {
        status: Status::NO_MEMORY | Status::NO_RESOURCE | Status::UNREACHABLE,
        detail,
        ..
    } = &mut error
        && let Ok(shm) = rustix::fs::statvfs("/dev/shm")
        && let free @ ..SPARE_SHARED_MEMORY = shm.f_bavail * shm.f_frsize
    {
        *detail = format!(
            "{detail}, and /dev/shm has {free} bytes free; enlarge it, with `--shm-size` for a container"
        );
    }
    error
}
