//! Holds back other people's code while this thread has a driver's lock.
//!
//! A waker or a buffer's destructor may call into the same driver. Whether the lock is held is a
//! fact about the thread, so keeping it here spares every holder of a buffer from knowing.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::task::Waker;

use bytes::Bytes;

/// The common kinds have variants of their own so that deferring them allocates nothing.
pub(crate) enum Job {
    Wake(Waker),
    DropWaker(Waker),
    DropBytes(Bytes),
    Call(Box<dyn FnOnce()>),
}

impl Job {
    fn run(self) {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::DropWaker(waker) => drop(waker),
            Self::DropBytes(bytes) => drop(bytes),
            Self::Call(call) => call(),
        }
    }
}

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static HAS_JOBS: Cell<bool> = const { Cell::new(false) };
    static WAKES: Cell<u32> = const { Cell::new(0) };
    // Never destroyed, because other thread-locals' destructors may still take a lock. `CLEANUP`
    // frees its allocation.
    static JOBS: std::mem::ManuallyDrop<RefCell<Vec<Job>>> =
        const { std::mem::ManuallyDrop::new(RefCell::new(Vec::new())) };
    static CLEANUP: Cleanup = const { Cleanup };
}

struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        JOBS.with(|jobs| jobs.take());
    }
}

/// Runs `job` now, or when this thread's outermost [`Scope`] ends.
#[inline]
pub(crate) fn run(job: Job) {
    if DEPTH.get() == 0 {
        return job.run();
    }
    HAS_JOBS.set(true);
    if matches!(job, Job::Wake(_)) {
        WAKES.set(WAKES.get().saturating_add(1));
    }
    JOBS.with(|jobs| jobs.borrow_mut().push(job));
}

/// How many waiters will be woken when this thread unlocks.
#[inline]
pub(crate) fn wakes() -> u32 {
    WAKES.get()
}

/// Defers jobs for as long as it lives.
pub(crate) struct Scope(PhantomData<*const ()>);

impl Scope {
    #[inline]
    pub(crate) fn enter() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        if HAS_JOBS.get() && DEPTH.get() == 0 {
            run_deferred();
        }
    }
}

fn run_deferred() {
    HAS_JOBS.set(false);
    WAKES.set(0);
    let mut taken = JOBS.with(|jobs| jobs.take());
    for job in taken.drain(..) {
        // The job is someone else's. Its panic, which the hook has reported, must not unwind this
        // caller or end the background thread.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job.run()));
    }
    if CLEANUP.try_with(|_| ()).is_ok() {
        JOBS.with(|jobs| jobs.replace(taken));
    }
}
