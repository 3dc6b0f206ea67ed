//! A socket that a task awaits in its runtime's reactor, as it would one of tokio's.
//!
//! With many busy sockets, one driver task that read them all would be the bottleneck. So a source
//! can leave a socket to the task that waits on it, which then needs no lock of the driver's.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::Signal;
use super::reactor::Registration;
use super::sleepers::{self, Ticket};
use crate::defer::{self, Job};

/// A socket in the reactor of a tokio runtime, and the one operation that may wait for it there.
///
/// The source must take the socket back if nobody reads it, since that runtime may be blocked.
pub struct Watch {
    registration: Registration,
    /// It outlasts the wait, so that the reactor never drops the last clone under a lock.
    waker: Option<Waker>,
    is_awaited: bool,
}

impl Watch {
    /// Nothing outside a tokio task, or if its runtime refuses the socket.
    pub fn new(socket: Arc<dyn AsFd + Send + Sync>) -> Option<Self> {
        Some(Self {
            registration: Registration::new(socket)?,
            waker: None,
            is_awaited: false,
        })
    }

    /// Calls `read` if the socket may be readable, which returns whether it drained the socket. Gives
    /// false if the runtime has shut down. After [`Poll::Pending`] the caller is the waiter.
    #[inline]
    pub fn poll_read(&mut self, cx: &mut Context<'_>, read: impl FnOnce() -> bool) -> Poll<bool> {
        let polled = self.registration.poll_read(cx, read);
        self.is_awaited = polled.is_pending();
        if self.is_awaited && !sleepers::refresh(&mut self.waker, cx.waker()) {
            self.waker = Some(cx.waker().clone());
        }
        polled
    }

    /// Whether an operation waits on it.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    /// The waiter needs no more.
    #[inline]
    pub fn end_wait(&mut self) {
        self.is_awaited = false;
    }

    /// Wakes the waiter, if there is one, and gives it the first turn on `signal`.
    pub fn recall_waiter(&mut self, signal: &mut Signal) {
        if std::mem::take(&mut self.is_awaited)
            && let Some(waker) = &self.waker
        {
            defer::run(Job::Wake(waker.clone()));
            if signal.queue.is_empty() {
                signal.queue.hold(Ticket::FIRST);
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(waker) = self.waker.take() {
            defer::run(Job::DropWaker(waker));
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}
