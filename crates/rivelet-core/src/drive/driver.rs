use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use parking_lot::Mutex;

use super::background;
use super::handover::{Handover, SystemAlarms};
use super::state::{Round, Shared, State};
use super::{Signal, Source, Unusable};
use crate::defer;
use crate::fork::Process;

/// A [`Source`] behind a lock, with a background thread that drives it when no caller does.
///
/// Clones share the source. When the last is dropped, the thread goes on until
/// [`Source::is_settled`], then drops the source and ends. Every call fails after a panic on that
/// thread, and in a forked child, where also nothing is dropped.
pub struct Driver<S: Source>(Arc<Owner<S>>);

struct Owner<S: Source>(Arc<Shared<S>>);

impl<S: Source> Driver<S> {
    /// How long a waiter spins unless told otherwise.
    pub const DEFAULT_SPIN: Duration = Duration::from_micros(50);

    /// Starts driving `source` on a thread called `name`. Waiters spin for `spin` before they sleep.
    ///
    /// # Errors
    ///
    /// The system refused a thread or a descriptor.
    pub fn spawn(name: &str, source: S, spin: Duration) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            process: Process::current(),
            fd: source.fd().try_clone_to_owned()?,
            state: Mutex::new(State::new(source, spin)),
            background: Handover::new(SystemAlarms::new()?),
            reactor: Default::default(),
            contenders: 0.into(),
            panic: Default::default(),
            spin,
            is_task_watching: false.into(),
            is_leader_asleep: false.into(),
        });
        let driven = shared.clone();
        thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || background::run(&driven))?;
        Ok(Self(Arc::new(Owner(shared))))
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared<S>> {
        &self.0.0
    }

    /// Runs `access`, which reaches part of the source by a lock of its own, unless the driver is
    /// unusable. Wakers and destructors wait for its end, as they do under the driver's lock.
    #[inline(always)]
    pub fn directly<T>(&self, access: impl FnOnce() -> Option<T>) -> Option<T> {
        if !self.shared().is_usable() {
            return None;
        }
        let _scope = defer::Scope::enter();
        access()
    }

    /// Changes the source under the lock. Work that this leaves is done with no further call.
    ///
    /// # Errors
    ///
    /// The driver is unusable.
    #[inline]
    pub fn with<T>(&self, change: impl FnOnce(&mut S) -> T) -> Result<T, Unusable> {
        let shared = self.shared();
        let mut state = shared.enter()?;
        let result = change(&mut state.source);
        shared.wake_sleeping_leader(&mut state);
        Ok(result)
    }

    /// Like [`Self::with`], for a caller that has nobody to report to, such as a destructor.
    #[inline]
    pub fn with_if_usable(&self, change: impl FnOnce(&mut S)) {
        self.with(change).unwrap_or_default();
    }

    /// Looks at the source under the lock, waking nobody.
    ///
    /// # Errors
    ///
    /// The driver is unusable.
    pub fn peek<T>(&self, look: impl FnOnce(&S) -> T) -> Result<T, Unusable> {
        Ok(look(&self.shared().lock_if_usable()?.source))
    }

    /// Tries `attempt`, and if it gives nothing, polls the source once and tries it again.
    ///
    /// It is not tried while any waiter takes turns on the signal that `competes_on` gives.
    ///
    /// # Errors
    ///
    /// The driver is unusable.
    #[inline]
    pub fn try_now<T>(
        &self,
        competes_on: impl FnOnce(&mut S) -> Option<&mut Signal>,
        mut attempt: impl FnMut(&mut S) -> Option<T>,
    ) -> Result<Option<T>, Unusable> {
        let shared = self.shared();
        let state = &mut *shared.enter()?;
        let has_turn = competes_on(&mut state.source)
            .is_none_or(|signal| signal.queue.enter(None, &state.turn_timers));
        let mut attempt = |source: &mut S| if has_turn { attempt(source) } else { None };
        let mut result = attempt(&mut state.source);
        if result.is_none() {
            shared.note_poll(state);
            state.poll_round(Round::OnePoll, |source| {
                result = attempt(source);
                true
            });
        }
        if result.is_none() {
            state.end_round(Instant::now());
        }
        shared.wake_sleeping_leader(state);
        Ok(result)
    }
}

impl<S: Source> Drop for Owner<S> {
    /// In a forked child the missing thread's reference keeps the source from being dropped.
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.enter() {
            state.has_no_handles = true;
            self.0.wake_watching_task(&mut state);
            state.hosting.dismiss();
            self.0.background.take_over();
        }
    }
}

impl<S: Source> Clone for Driver<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Source> fmt::Debug for Driver<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}

/// Clones are equal.
impl<S: Source> PartialEq for Driver<S> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
