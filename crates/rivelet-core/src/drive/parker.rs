//! How a thread sleeps so that a waker can end the sleep.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::thread::{self, Thread};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::fork::Process;

/// Interrupts a sleep on a descriptor.
pub(super) struct EventFd(pub(super) OwnedFd);

pub(super) struct Woken {
    pub(super) was_signalled: bool,
    pub(super) readable: bool,
}

impl EventFd {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?))
    }

    pub(super) fn signal(&self) {
        // It fails only when the counter is full, and then the sleeper wakes anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(super) fn sleep(&self, fd: BorrowedFd<'_>, deadline: Option<Instant>) -> Woken {
        let timeout =
            deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
        let mut fds = [self.0.as_fd(), fd].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        // A Unix signal ends the sleep early, which every caller allows for.
        let _ = poll(&mut fds, timeout.as_ref());
        let [was_signalled, readable] = fds.map(|fd| !fd.revents().is_empty());
        if was_signalled {
            let _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
        Woken {
            was_signalled,
            readable,
        }
    }
}

const AWAKE: u8 = 0;
const NOTIFIED: u8 = 1;
const PARKED: u8 = 2;
const WATCHING: u8 = 3;

/// The waker of a thread that blocks.
pub(crate) struct Parker {
    process: Process,
    thread: Thread,
    state: AtomicU8,
    /// Made on first need, so that only threads that sleep on a descriptor spend one of their own.
    event: OnceLock<EventFd>,
}

impl Parker {
    pub(crate) fn current() -> Arc<Self> {
        thread_local!(static PARKER: RefCell<Arc<Parker>> = RefCell::new(Parker::new()));
        let own = |parker: &RefCell<Arc<Self>>| {
            // A forked child would share the descriptor, and take its parent's wake-ups.
            if parker.borrow().process.check().is_err() {
                parker.replace(Self::new());
            }
            parker.borrow().clone()
        };
        PARKER.try_with(own).unwrap_or_else(|_| Self::new())
    }

    fn new() -> Arc<Self> {
        Arc::new(Self {
            process: Process::current(),
            thread: thread::current(),
            state: AWAKE.into(),
            event: OnceLock::new(),
        })
    }

    /// Whether this thread can sleep on a descriptor. It cannot when the process has run out of them.
    pub(super) fn prepare_to_watch(&self) -> bool {
        self.event.get().is_some() || EventFd::new().is_ok_and(|new| self.event.set(new).is_ok())
    }

    /// Sleeps until it is woken, `fd` is readable or `deadline` passes. It may return early.
    pub(crate) fn sleep(&self, fd: Option<BorrowedFd<'_>>, deadline: Option<Instant>) {
        let watch = fd.zip(self.event.get());
        let mode = if watch.is_some() { WATCHING } else { PARKED };
        if self.state.swap(mode, SeqCst) != NOTIFIED {
            match (watch, deadline) {
                (Some((fd, event)), _) => drop(event.sleep(fd, deadline)),
                (None, Some(at)) => {
                    thread::park_timeout(at.saturating_duration_since(Instant::now()))
                }
                (None, None) => thread::park(),
            }
        }
        self.state.store(AWAKE, SeqCst);
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        match (self.state.swap(NOTIFIED, SeqCst), self.event.get()) {
            (PARKED, _) => self.thread.unpark(),
            (WATCHING, Some(event)) => event.signal(),
            _ => {}
        }
    }
}
