//! How a future yields and sleeps on tokio. On any other executor each of these falls back to
//! what `no_reactor.rs` does.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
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

struct Descriptor {
    number: RawFd,
    _owner: Arc<dyn AsFd + Send + Sync>,
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.number
    }
}

/// Adds a descriptor to the reactor of the current runtime, whose id is given.
fn register(runtime: Id, owner: Arc<dyn AsFd + Send + Sync>) -> Option<AsyncFd<Descriptor>> {
    /// A runtime built without `enable_io` says so only by panicking, which under `panic = "abort"`
    /// ends the process. It is not asked again.
    static WITHOUT_IO: Mutex<Option<Id>> = Mutex::new(None);

    if WITHOUT_IO.try_lock().is_some_and(|it| *it == Some(runtime)) {
        return None;
    }
    let descriptor = Descriptor {
        number: owner.as_fd().as_raw_fd(),
        _owner: owner,
    };
    // SAFETY: the descriptor was borrowed from `_owner`, which is shared from then on and dropped with it.
    let register = AssertUnwindSafe(|| unsafe {
        AsyncFd::register_with_interest(descriptor, Interest::READABLE)
    });
    let registered = catch_unwind(register);
    if registered.is_err()
        && let Some(mut without_io) = WITHOUT_IO.try_lock()
    {
        *without_io = Some(runtime);
    }
    registered.ok()?.ok()
}

/// A socket in the reactor of one runtime.
pub(super) struct Registration(AsyncFd<Descriptor>);

impl Registration {
    pub(super) fn new(socket: Arc<dyn AsFd + Send + Sync>) -> Option<Self> {
        register(runtime_of_task()?, socket).map(Self)
    }

    #[inline]
    pub(super) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        read: impl FnOnce() -> bool,
    ) -> Poll<bool> {
        let Ok(mut event) = ready!(self.0.poll_read_ready(cx)) else {
            return Poll::Ready(false);
        };
        if read() {
            event.clear_ready();
        }
        Poll::Ready(true)
    }
}

/// The source's descriptor in the reactor of the runtime that slept on it last. It is missing if
/// that runtime refused it.
#[derive(Default)]
pub(super) struct Reactor(Mutex<Option<(Id, Option<AsyncFd<Descriptor>>)>>);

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
            *slot = Some((runtime, register(runtime, Arc::new(fd))));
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
