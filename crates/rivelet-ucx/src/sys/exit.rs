//! Keeps threads out of UCX while the process exits, and in a forked child.
//!
//! UCX's destructors free its global tables when `main` returns, which is just when a background
//! thread is likely to be destroying a worker. A child has copies of those tables, without the
//! thread that serves them and with whatever locks were held.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{RwLock, RwLockReadGuard};
use rivelet_core::fork::{Inherited, Process};

static EXITING: AtomicBool = AtomicBool::new(false);
/// Held for reading by each thread that is in UCX. The exit handler
/// takes it for writing, to wait for them.
static EXIT_LOCK: RwLock<()> = RwLock::new(());
/// The process that first used UCX.
static OWNER: OnceLock<Process> = OnceLock::new();

pub(super) fn install() {
    OWNER.get_or_init(Process::current);
    // SAFETY: the handler is a plain function. Handlers run before any library's destructors.
    unsafe { libc::atexit(on_exit) };
}

extern "C" fn on_exit() {
    if check_process().is_ok() {
        EXITING.store(true, Relaxed);
        // The exiting thread may itself be in UCX, running a handler.
        drop(EXIT_LOCK.try_write_for(Duration::from_secs(5)));
    }
}

#[inline]
pub(crate) fn check_process() -> Result<(), Inherited> {
    OWNER.get().map_or(Ok(()), |owner| owner.check())
}

/// If so, no call may be made into UCX.
#[inline]
pub(crate) fn is_exiting_or_forked() -> bool {
    EXITING.load(Relaxed) || check_process().is_err()
}

/// Keeps the process's exit waiting for as long as the guard lives. `None` means that the process is
/// exiting or is a forked child, and that no call may be made into UCX.
#[inline]
pub(crate) fn block_exit() -> Option<RwLockReadGuard<'static, ()>> {
    // In a forked child the lock may be held for ever.
    check_process().ok()?;
    let guard = EXIT_LOCK.read_recursive();
    if is_exiting_or_forked() {
        return None;
    }
    Some(guard)
}
