//! How a future yields and sleeps on tokio. On any other executor each of these falls back to
//! what `no_reactor.rs` does.

use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::runtime::{Handle, Id};

pub(super) use super::task::spawn as spawn_driver_task;

pub(super) type RuntimeId = Id;

/// Nothing for a future in `block_on`, which only its own thread could wake cheaply.
#[inline]
pub(super) fn runtime_of_task() -> Option<RuntimeId> {
    tokio::task::try_id()?;
    Handle::try_current().ok().map(|handle| handle.id())
}

/// The source's descriptor in the reactor of the runtime that slept on it last. It is missing if
/// that runtime refused it.
#[derive(Default)]
pub(super) struct Reactor(Mutex<Option<(Id, Option<AsyncFd<OwnedFd>>)>>);

impl Reactor {
    /// Has the current runtime wake the task when `fd` next becomes readable, if it can.
    pub(super) fn watch(&self, fd: &OwnedFd, cx: &mut Context<'_>) -> bool {
        let Ok(runtime) = Handle::try_current().map(|handle| handle.id()) else {
            return false;
        };
        // Replacing a waker can drop a task, and with it a future that comes back here.
        let Some(mut slot) = self.0.try_lock() else {
            return false;
        };
        if slot.as_ref().is_none_or(|(known, _)| *known != runtime) {
            let Ok(fd) = fd.try_clone() else { return false };
            // A runtime built without `enable_io` says so only by panicking, which under
            // `panic = "abort"` ends the process.
            // SAFETY: an `OwnedFd` stays open, and is the same descriptor, until it is dropped.
            let register = AssertUnwindSafe(|| unsafe {
                AsyncFd::register_with_interest(fd, Interest::READABLE)
            });
            *slot = Some((runtime, catch_unwind(register).ok().and_then(Result::ok)));
        }
        let Some((_, Some(fd))) = &*slot else {
            return false;
        };
        loop {
            match fd.poll_read_ready(cx) {
                // The caller arms the source next, which finds whatever this event announced.
                Poll::Ready(Ok(mut event)) => event.clear_ready(),
                Poll::Ready(Err(_)) => return false,
                Poll::Pending => return true,
            }
        }
    }

    /// Whether the current runtime watches it, has seen nothing since, and will wake this task.
    pub(super) fn is_quiet(&self, cx: &mut Context<'_>) -> bool {
        let runtime = Handle::try_current().ok().map(|handle| handle.id());
        match self.0.try_lock().as_deref() {
            Some(Some((known, Some(fd)))) if Some(*known) == runtime => {
                fd.poll_read_ready(cx).is_pending()
            }
            _ => false,
        }
    }
}

/// Unlike waking ourselves, this lets the runtime's other tasks and its reactor run first.
pub(super) fn yield_task(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

/// Keeps a task whose operations are always ready from starving the others.
#[inline]
pub(super) fn cooperate<T>(
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    let budget = ready!(tokio::task::coop::poll_proceed(cx));
    let output = ready!(poll(cx));
    budget.made_progress();
    Poll::Ready(output)
}
