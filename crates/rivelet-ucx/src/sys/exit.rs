//! Keeps other threads out of UCX while the process exits.
//!
//! UCX's destructors free its global tables when `main` returns, which is just when a background
//! thread is likely to be destroying a worker.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{RwLock, RwLockReadGuard};

static EXITING: AtomicBool = AtomicBool::new(false);
static GATE: RwLock<()> = RwLock::new(());

pub(super) fn install() {
    // SAFETY: the handler is a plain function. Handlers run before any library's destructors.
    unsafe { libc::atexit(close_gate) };
}

extern "C" fn close_gate() {
    EXITING.store(true, Relaxed);
    drop(GATE.write());
}

#[inline]
pub(crate) fn is_exiting() -> bool {
    EXITING.load(Relaxed)
}

/// Holds off the exit while something is made or destroyed. `None` means that it has begun, and
/// that the caller must leave UCX alone.
pub(crate) fn hold_exit() -> Option<RwLockReadGuard<'static, ()>> {
    Some(GATE.read_recursive()).filter(|_| !is_exiting())
}
