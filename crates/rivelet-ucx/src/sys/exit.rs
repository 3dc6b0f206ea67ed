//! Keeps threads out of UCX while the process exits, and in a forked child.
//!
//! UCX's destructors free its global tables when `main` returns, which is just when a background
//! thread is likely to be destroying a worker. A child has copies of those tables, without the
//! thread that serves them and with whatever locks were held.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{RwLock, RwLockReadGuard};
use rivelet_core::fork::{Inherited, Process};

static EXITING: AtomicBool = AtomicBool::new(false);
static GATE: RwLock<()> = RwLock::new(());
/// The process that first used UCX.
static OWNER: OnceLock<Process> = OnceLock::new();

pub(super) fn install() {
    OWNER.get_or_init(Process::current);
    // SAFETY: the handler is a plain function. Handlers run before any library's destructors.
    unsafe { libc::atexit(close_gate) };
}

extern "C" fn close_gate() {
    if check_process().is_ok() {
        EXITING.store(true, Relaxed);
        drop(GATE.write());
    }
}

#[inline]
pub(crate) fn check_process() -> Result<(), Inherited> {
    OWNER.get().map_or(Ok(()), |owner| owner.check())
}

/// Whether UCX must be left alone.
#[inline]
pub(crate) fn is_off_limits() -> bool {
    EXITING.load(Relaxed) || check_process().is_err()
}

/// Holds off the exit while something is made or destroyed. `None` means that the caller must leave
/// UCX alone.
pub(crate) fn hold_exit() -> Option<RwLockReadGuard<'static, ()>> {
    check_process().ok()?;
    Some(GATE.read_recursive()).filter(|_| !is_off_limits())
}
