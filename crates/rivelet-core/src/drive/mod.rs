//! Whoever waits, drives: the leader/followers pattern, with a background thread as the last resort.
//!
//! Waking another thread costs more than a round trip on a fast fabric, so a caller that waits for
//! a [`Source`] polls it itself. The waiter that began to drive last is the *leader*. It spins for a
//! short time, then arms the source and sleeps on its descriptor. The others are *followers*: they
//! sleep on their wakers, and the latest is promoted when the leader leaves.
//!
//! A task on tokio never drives. It is *hosted*: it sleeps on its waker, and one *driver task* polls for
//! all such waiters, spins, and then arms the source and has the runtime watch its descriptor.
//!
//! Before any of this, an operation may be attempted [directly](Operation::attempt_directly), or await a
//! socket of its own through a [`Watch`].
//!
//! # A waiter's states
//!
//! | State | What it does | It leaves when | For |
//! | --- | --- | --- | --- |
//! | New | Attempts its operation | That fails | Spinning, as the leader; or Asleep, if it is hosted, never spins, or is a future behind the head of a queue |
//! | Spinning | Polls the source in rounds, and attempts after any progress | Its spin expires as the leader | Asleep on the descriptor, where its thread or runtime can |
//! | | | Its spin expires otherwise | Asleep on its waker, as a follower |
//! | Asleep on the descriptor | Nothing | The descriptor is readable, a timer is due, or it is woken | Spinning |
//! | Asleep on its waker | Nothing | Its [`Signal`] is notified, or it is promoted | Spinning, unless another is driving |
//! | Any | | An attempt succeeds, or it is dropped | Done, promoting a follower if it led |
//!
//! # The background thread's states
//!
//! | State | What it does | It leaves when | For |
//! | --- | --- | --- | --- |
//! | Driving | Polls the source | A caller polls | Standing by |
//! | | | Its spin expires | Asleep; for one tick, if the source cannot be armed |
//! | Standing by | Wakes at each tick: of 1 ms, or of 32 while the driver task watches | No caller has polled since, or it is told to take over | Driving |
//! | Asleep | Sleeps on the descriptor | A caller takes the lock | Standing by |
//! | | | The descriptor is readable, or a timer is due | Driving; or Standing by, if the leader was woken too |
//!
//! # Invariants
//!
//! 1. The background thread alone is enough for every operation to finish. Callers only make it
//!    faster, so a future that is never polled again blocks nobody.
//! 2. Either the source is armed, or the background thread wakes within a tick. Whoever takes
//!    the lock and finds the source armed clears that flag and makes the thread stand by.
//! 3. A leader or a driver task that is asleep on the descriptor trusts the source to be armed. Any other
//!    caller that may undo that either drives, or wakes them.
//! 4. A waiter registers its waker under the same lock as its last failed attempt, so no notification
//!    is lost.
//! 5. Being the leader gives no right to poll, only to sleep on the descriptor.
//! 6. Wakers, the destructors of buffers, log events and [`after_unlock`] jobs run after unlocking.
//! 7. After a panic on the background thread nobody touches the source again, except to drop it.

mod background;
mod backoff;
mod driver;
mod handover;
mod hosting;
mod named;
pub(crate) mod parker;
mod queue;
#[cfg(feature = "tokio")]
mod reactor;
#[cfg(not(feature = "tokio"))]
#[path = "no_reactor.rs"]
mod reactor;
mod signal;
mod sleepers;
mod spin;
mod state;
#[cfg(feature = "tokio")]
mod task;
mod wait;
mod waiter;
mod watch;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub use backoff::Backoff;
pub use driver::Driver;
pub use signal::Signal;
pub use wait::Wait;
pub use watch::Watch;

use crate::defer::{self, Job};
use crate::fork::Inherited;

/// Something that makes progress when it is polled, and can be slept on when it is armed.
///
/// Every method runs under the driver's lock, and does a bounded amount of work without blocking.
pub trait Source: Send + 'static {
    /// Does what can be done now, and returns whether that was anything.
    fn poll(&mut self, sweep: Sweep) -> bool;

    /// Prepares for a sleep. After [`Arm::Sleep`], any new work makes [`Self::fd`] readable.
    fn arm(&mut self) -> Arm;

    /// The descriptor to sleep on. It is asked for once.
    fn fd(&self) -> BorrowedFd<'_>;

    /// How many fruitless polls take about a microsecond. A waiter makes that many between yields.
    fn polls_per_round(&self) -> u32 {
        32
    }

    /// How many peers would have to wake it if it slept now. Waiters spin a little longer for each.
    fn arming_cost(&self) -> u32 {
        0
    }

    /// Whether large buffers are moving, which makes waiters spin six times as long.
    fn is_transferring(&self) -> bool {
        false
    }

    /// Whether a poll costs a system call and work comes in batches, so that a driver task would only
    /// take the processor from those who make the next batch.
    fn is_pipelined(&self) -> bool {
        false
    }

    /// Whether the background thread may drop the source, once the last [`Driver`] has gone.
    fn is_settled(&self) -> bool {
        true
    }
}

/// How much a poll should look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sweep {
    /// Like [`Self::Active`], and only once: the caller, or its core, has other work to get to.
    Once,
    /// Only what has been busy lately. This is the hot path, and should not read the clock.
    Active,
    /// Also what is armed, and timers. It comes after each sleep, and every few microseconds.
    All,
}

/// The result of [`Source::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// Sleep on the descriptor, until the given time if there is one.
    Sleep(Option<Instant>),
    /// There is work already: poll again.
    Ready,
    /// There is work that cannot proceed, and the descriptor will not say when it can: nap.
    Stalled,
}

impl Arm {
    /// The result for two sources that are slept on together.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Ready, _) | (_, Self::Ready) => Self::Ready,
            (Self::Stalled, _) | (_, Self::Stalled) => Self::Stalled,
            (Self::Sleep(one), Self::Sleep(other)) => {
                Self::Sleep(one.into_iter().chain(other).min())
            }
        }
    }
}

/// Why a [`Driver`] can no longer be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unusable {
    /// This is a forked child.
    #[error(transparent)]
    Inherited(#[from] Inherited),
    /// The source panicked on the background thread, with this message.
    #[error("the background thread panicked, which is a fault in rivelet: {0}")]
    Panicked(Arc<str>),
}

/// Something that a caller waits for. [`Wait`] makes it a future and a blocking call.
pub trait Operation: Unpin {
    /// What makes it progress.
    type Source: Source;
    /// What it is done on: a cheap handle that keeps the driver alive.
    type Handle: Handle<Self::Source>;
    /// Its result.
    type Output;

    /// Whether it is expected to take long, so that its waiter should neither spin nor drive.
    const NEVER_SPINS: bool = false;

    /// Whether its task has other work to get to, so that each of its rounds should be one poll.
    const POLLS_ONCE: bool = false;

    /// Whether [`Self::cancel`] must run even if the operation was never attempted.
    const STARTS_AT_ONCE: bool = false;

    /// Whether it keeps its turn after it has finished, until its [`Wait`] is dropped.
    const KEEPS_TURN: bool = false;

    /// Whether it competes with others on its signal, as for the next message or for credit. Those
    /// that do are attempted one at a time, in the order of their first polls.
    #[inline]
    fn takes_turns(&self) -> bool {
        false
    }

    /// Finishes the operation without the driver's lock, if the handle has a way to. It is called once,
    /// before any other attempt. Wakers and destructors wait for its end, as they do under the lock.
    #[inline(always)]
    fn attempt_directly(
        &mut self,
        _handle: &Self::Handle,
        _patience: Patience,
    ) -> Option<Self::Output> {
        None
    }

    /// Whether the handle may have a [`Watch`] for [`Self::poll_watched`]. It takes no lock.
    #[inline(always)]
    fn has_watch(_handle: &Self::Handle) -> bool {
        false
    }

    /// Like [`Self::attempt_directly`], and waits on the handle's [`Watch`]. It is called until it
    /// gives no more [`Poll::Pending`]. After `None` the operation turns to the driver.
    #[inline(always)]
    fn poll_watched(
        &mut self,
        _handle: &Self::Handle,
        _cx: &mut Context<'_>,
    ) -> Option<Poll<Self::Output>> {
        None
    }

    /// Its waiter is about to poll the source. Returns how many like it have finished directly since
    /// the last call, which shows how well spinning has paid.
    #[inline(always)]
    fn prepare_to_spin(&mut self, _handle: &Self::Handle, _source: &mut Self::Source) -> u32 {
        0
    }

    /// Whether a source that was armed before an attempt still is.
    #[inline(always)]
    fn leaves_armed(&self, _source: &Self::Source) -> bool {
        false
    }

    /// Finishes the operation if it can be finished now. It is not called again after that.
    fn attempt(&mut self, handle: &Self::Handle, source: &mut Self::Source)
    -> Option<Self::Output>;

    /// What the source notifies when another attempt may succeed, or `None` if that no longer exists.
    fn signal<'a>(
        &self,
        handle: &Self::Handle,
        source: &'a mut Self::Source,
    ) -> Option<&'a mut Signal>;

    /// The output when the source cannot be touched.
    fn fail(&mut self, error: Unusable) -> Self::Output;

    /// Tidies up after a waiter that was dropped before the end.
    fn cancel(&mut self, _handle: &Self::Handle, _source: &mut Self::Source) {}
}

/// How an operation may wait before it turns to the driver.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Patience {
    /// Whether the caller has its thread to itself, and is not one of an executor's many futures.
    pub is_thread: bool,
    /// How long it may spin.
    pub spin: Duration,
}

/// A way to reach a driver: the [`Driver`] itself, or an `Arc` of something that has one.
pub trait Handle<S: Source>: Unpin {
    /// The driver.
    fn driver(&self) -> &Driver<S>;
}

impl<S: Source> Handle<S> for Driver<S> {
    #[inline]
    fn driver(&self) -> &Self {
        self
    }
}

impl<S: Source, T: AsRef<Driver<S>>> Handle<S> for Arc<T> {
    #[inline]
    fn driver(&self) -> &Driver<S> {
        T::as_ref(self)
    }
}

/// Has a tokio task polled again once the other tasks of its worker have run. Returns false, and does
/// nothing, anywhere else.
pub fn yield_to_other_tasks(cx: &mut Context<'_>) -> bool {
    let is_in_task = reactor::runtime_of_task().is_some();
    if is_in_task {
        reactor::yield_task(cx);
    }
    is_in_task
}

/// Runs `job` once this thread holds no driver's lock, which may be at once.
///
/// A source uses it for any callback or destructor that is not its own.
pub fn after_unlock(job: impl FnOnce() + 'static) {
    defer::run(Job::Call(Box::new(job)));
}
