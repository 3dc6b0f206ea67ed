//! Small things that every raw call needs.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::libc::{EIO, ENODEV};
use rdma_mummy_sys as ffi;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::Error;

/// A C struct that holds only integers and pointers.
///
/// # Safety
///
/// All zeros must be a value of it.
pub(crate) unsafe trait Plain {}

macro_rules! plain {
    ($($name:ident),*) => {$(
        // SAFETY: its fields are integers, raw pointers, and unions and structs of those.
        unsafe impl Plain for ffi::$name {}
    )*};
}

plain!(
    ibv_device_attr,
    ibv_gid_entry,
    ibv_port_attr,
    ibv_qp_attr,
    ibv_qp_init_attr,
    ibv_send_wr,
    ibv_srq_init_attr,
    ibv_wc,
    rdma_conn_param
);

#[inline]
pub(crate) fn zeroed<T: Plain>() -> T {
    // SAFETY: this is what `Plain` promises.
    unsafe { std::mem::zeroed() }
}

/// Whether the kernel has cut this process off from a device, and destroyed all that it had there.
pub(crate) fn is_removal(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(EIO | ENODEV))
}

/// Whether a call that destroys a handle left the device unable to use it. If not, the memory
/// behind the handle must be leaked.
pub(crate) fn is_destroyed(code: i32) -> bool {
    code == 0 || is_removal(&io::Error::from_raw_os_error(code))
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<(), Error> {
    rustix::io::ioctl_fionbio(fd, true).map_err(|cause| Error::os("set up a descriptor", cause))
}

/// The end of a wait, which is never if the time is too long to count.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    pub(crate) fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |at| {
            at.saturating_duration_since(Instant::now())
        })
    }

    /// Sleeps until `fd` may be readable. Returns false, at once, when the time is over.
    pub(crate) fn sleep_on(self, fd: BorrowedFd<'_>) -> bool {
        let left = self.left();
        // The caller looks again after an interruption, as after any other wake-up.
        let _ = rustix::event::poll(
            &mut [PollFd::new(&fd, PollFlags::IN)],
            Timespec::try_from(left).ok().as_ref(),
        );
        !left.is_zero()
    }
}

/// A number that this process has not been given before.
pub(crate) fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}
