//! How a future yields and sleeps on an executor that we know nothing about.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll};

/// There is no such runtime.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RuntimeId {}

#[inline]
pub(super) fn runtime_of_task() -> Option<RuntimeId> {
    None
}

pub(super) fn spawn_driver_task<T>(_shared: T, _generation: u64) {}

pub(super) enum Registration {}

impl Registration {
    pub(super) fn new(_socket: Arc<dyn AsFd + Send + Sync>) -> Option<Self> {
        None
    }

    pub(super) fn poll_read(&self, _: &mut Context<'_>, _: impl FnOnce() -> bool) -> Poll<bool> {
        match *self {}
    }
}

#[derive(Default)]
pub(super) struct Reactor {}

impl Reactor {
    /// No executor watches the descriptor for us, so the background thread does.
    pub(super) fn watch(&self, _fd: &OwnedFd, _cx: &mut Context<'_>) -> bool {
        false
    }

    pub(super) fn is_quiet(&self, _cx: &mut Context<'_>) -> bool {
        false
    }
}

pub(super) fn yield_task(cx: &mut Context<'_>) {
    cx.waker().wake_by_ref();
}

#[inline]
pub(super) fn cooperate<T>(
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    poll(cx)
}
