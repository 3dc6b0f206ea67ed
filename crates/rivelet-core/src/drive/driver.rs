use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use parking_lot::Mutex;

use super::background::{self, Bell};
use super::state::{Shared, State};
use super::{Signal, Source};
use crate::fork::{Inherited, Process};

/// A [`Source`] behind a lock, with a background thread that drives it when no caller does.
///
/// Clones share the source. When the last is dropped, the thread goes on until
/// [`Source::is_settled`], then drops the source and ends. In a forked child every call fails, and
/// nothing is dropped.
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
        let (bell, commands) = Bell::new()?;
        let shared = Arc::new(Shared {
            process: Process::current(),
            fd: source.fd().try_clone_to_owned()?,
            state: Mutex::new(State::new(source, spin)),
            bell,
            reactor: Default::default(),
            polled: false.into(),
            watched: false.into(),
        });
        let driven = shared.clone();
        thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || background::run(&driven, &commands))?;
        Ok(Self(Arc::new(Owner(shared))))
    }

    #[inline]
    pub(super) fn shared(&self) -> &Shared<S> {
        &self.0.0
    }

    /// Changes the source under the lock. Work that this leaves is done with no further call.
    ///
    /// # Errors
    ///
    /// This is a forked child.
    #[inline]
    pub fn with<T>(&self, change: impl FnOnce(&mut S) -> T) -> Result<T, Inherited> {
        let shared = self.shared();
        shared.process.check()?;
        let mut state = shared.enter();
        let result = change(&mut state.source);
        shared.wake_watcher(&mut state);
        Ok(result)
    }

    /// Like [`Self::with`], for tidying up, of which a forked child has none to do.
    #[inline]
    pub fn tidy(&self, change: impl FnOnce(&mut S)) {
        self.with(change).unwrap_or_default();
    }

    /// Looks at the source under the lock, waking nobody.
    ///
    /// # Errors
    ///
    /// This is a forked child.
    pub fn peek<T>(&self, look: impl FnOnce(&S) -> T) -> Result<T, Inherited> {
        self.shared().process.check()?;
        Ok(look(&self.shared().lock().source))
    }

    /// Tries `attempt`, and if it gives nothing, polls the source once and tries it again.
    ///
    /// It is not tried while any waiter takes turns on the signal that `competes_on` gives.
    ///
    /// # Errors
    ///
    /// This is a forked child.
    #[inline]
    pub fn try_now<T>(
        &self,
        competes_on: impl FnOnce(&mut S) -> Option<&mut Signal>,
        mut attempt: impl FnMut(&mut S) -> Option<T>,
    ) -> Result<Option<T>, Inherited> {
        let shared = self.shared();
        shared.process.check()?;
        let state = &mut *shared.enter();
        let has_turn = competes_on(&mut state.source)
            .is_none_or(|signal| signal.queue.enter(None, &state.turn_timers));
        let mut attempt = |source: &mut S| if has_turn { attempt(source) } else { None };
        let mut result = attempt(&mut state.source);
        if result.is_none() {
            shared.note_poll(state);
            state.turn(true, |source| {
                result = attempt(source);
                true
            });
        }
        if result.is_none() {
            state.end_turn(Instant::now());
        }
        shared.wake_watcher(state);
        Ok(result)
    }
}

impl<S: Source> Drop for Owner<S> {
    /// In a forked child the missing thread's reference keeps the source from being dropped.
    fn drop(&mut self) {
        if self.0.process.check().is_ok() {
            self.0.enter().abandoned = true;
            self.0.bell.summon();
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
