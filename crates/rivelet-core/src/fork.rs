//! Keeps a forked child from harming its parent.
//!
//! A child shares its parent's sockets and devices, and has copies of locks whose holders it lacks.
//! So whatever owns such things remembers its [`Process`], and in a child neither uses nor frees
//! them; and descriptors whose closing means something to a peer are [`ParentOnly`].

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{fmt, io, ptr};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The descriptors that a child gives up. It is locked across a fork. The standard mutex can be
/// unlocked in the child, where `parking_lot`'s would hand itself to a thread that is not there.
static PARENT_ONLY: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<ManuallyDrop<Descriptors>>> = const { Cell::new(None) };
}

/// A handle was used in a child of the process that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "this was inherited through `fork`, and works only in the parent; the child must make its own"
)]
#[non_exhaustive]
pub struct Inherited;

impl From<Inherited> for io::Error {
    fn from(error: Inherited) -> Self {
        Self::other(error)
    }
}

/// The process in which something was made. Unlike a process id it takes no system call to check,
/// and is right in a new PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// This process.
    pub fn current() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            // SAFETY: the handlers are plain functions, and the child's allocates nothing.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(GENERATION.load(Relaxed))
    }

    /// Whether it is still the process that is running.
    ///
    /// # Errors
    ///
    /// This is a child of it.
    #[inline]
    pub fn check(self) -> Result<(), Inherited> {
        if self.0 != GENERATION.load(Relaxed) {
            std::hint::cold_path();
            return Err(Inherited);
        }
        Ok(())
    }
}

fn descriptors() -> Descriptors {
    PARENT_ONLY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_held() -> Option<Descriptors> {
    HELD_ACROSS_FORK.take().map(ManuallyDrop::into_inner)
}

extern "C" fn before_fork() {
    HELD_ACROSS_FORK.set(Some(ManuallyDrop::new(descriptors())));
}

extern "C" fn in_parent() {
    drop(take_held());
}

/// Each descriptor is replaced and not just closed, since its owner may yet use or close the number.
extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(held) = take_held() else { return };
    let Some(&first) = held.first() else { return };
    // SAFETY: the numbers belong to `ParentOnly` values, which have agreed to this, and no other
    // thread exists. Closing one first leaves room for the stand-in, on which all I/O fails.
    unsafe {
        libc::close(first);
        let stand_in = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
        for &fd in held.iter().filter(|&&fd| fd != stand_in) {
            libc::dup3(stand_in, fd, libc::O_CLOEXEC);
        }
        if !held.contains(&stand_in) {
            libc::close(stand_in);
        }
    }
}

/// The owner of a descriptor that a forked child does not keep open, so that the peer of a socket
/// sees the parent's death at once. In the child, all I/O on it fails.
pub struct ParentOnly<T: AsFd> {
    owner: ManuallyDrop<T>,
    fd: RawFd,
}

impl<T: AsFd> ParentOnly<T> {
    /// Calls `open` while no thread can fork. It must not block, nor make or drop another of these.
    ///
    /// # Errors
    ///
    /// That of `open`.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        Process::current();
        let mut descriptors = descriptors();
        let owner = ManuallyDrop::new(open()?);
        let fd = owner.as_fd().as_raw_fd();
        descriptors.insert(fd);
        Ok(Self { owner, fd })
    }

    /// For a descriptor that takes long to open. A child that was forked meanwhile keeps it.
    pub fn new(owner: T) -> Self {
        let Ok(adopted) = Self::open(|| Ok::<_, std::convert::Infallible>(owner));
        adopted
    }
}

impl<T: AsFd> Deref for ParentOnly<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsFd> AsFd for ParentOnly<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl<T: AsFd> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        let mut descriptors = descriptors();
        descriptors.remove(&self.fd);
        // SAFETY: it is dropped once, here, while no thread can fork.
        unsafe { ManuallyDrop::drop(&mut self.owner) };
    }
}

impl<T: AsFd + fmt::Debug> fmt::Debug for ParentOnly<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

/// A static that each process makes for itself on first use. A child never touches its parent's.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    value: AtomicPtr<(Process, T)>,
    make: fn() -> T,
}

impl<T: Send + Sync> ProcessLocal<T> {
    /// Threads that race may each call `make`, and one result is kept.
    pub const fn new(make: fn() -> T) -> Self {
        Self {
            value: AtomicPtr::new(ptr::null_mut()),
            make,
        }
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let known = self.value.load(Acquire);
            // SAFETY: it is null, or a box that was published below and is never freed.
            if let Some((process, value)) = unsafe { known.as_ref() }
                && process.check().is_ok()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((Process::current(), (self.make)())));
            if (self.value.compare_exchange(known, new, AcqRel, Acquire)).is_err() {
                // SAFETY: the box was not published.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
