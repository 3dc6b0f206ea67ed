//! What the lock guards of the driver task, which polls the source for all the tasks of one runtime.

use std::task::Waker;

use super::reactor::RuntimeId;
use super::sleepers::Sleepers;
use crate::defer::{self, Job};

/// How the task rests.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "there is no task"))]
pub(super) enum Rest {
    /// It has armed the source, and its runtime watches the descriptor.
    Watching,
    Idle,
}

#[derive(Default)]
pub(super) struct Hosting {
    runtime: Option<RuntimeId>,
    /// A task whose number is another has been replaced.
    generation: u64,
    /// Nothing, while the task is running or is due to.
    rest: Option<(Rest, Waker)>,
    /// The waiters that rely on the task. They stay here from their sleep until they run again.
    pub(super) waiters: Sleepers,
}

#[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "there is no task"))]
impl Hosting {
    /// Whether a waiter on `runtime` can rely on the task, which moves there if nobody else does.
    pub(super) fn can_serve(&self, runtime: RuntimeId) -> bool {
        self.runtime == Some(runtime) || self.waiters.is_empty()
    }

    /// Makes sure that a task on `runtime` looks after the source. Returns the number of one to spawn.
    pub(super) fn engage(&mut self, runtime: RuntimeId) -> Option<u64> {
        if self.runtime == Some(runtime) {
            if !self.is_watching() {
                self.wake();
            }
            return None;
        }
        self.dismiss();
        self.runtime = Some(runtime);
        Some(self.generation)
    }

    /// Ends the task, if there is one.
    pub(super) fn dismiss(&mut self) {
        self.wake();
        self.runtime = None;
        self.generation += 1;
    }

    pub(super) fn is_current(&self, generation: u64) -> bool {
        self.generation == generation
    }

    #[inline]
    pub(super) fn is_watching(&self) -> bool {
        matches!(self.rest, Some((Rest::Watching, _)))
    }

    #[inline]
    pub(super) fn wake(&mut self) {
        if let Some((_, waker)) = self.rest.take() {
            defer::run(Job::Wake(waker));
        }
    }

    pub(super) fn set_rest(&mut self, rest: Option<(Rest, &Waker)>) {
        let rest = rest.map(|(rest, waker)| (rest, waker.clone()));
        if let Some((_, waker)) = std::mem::replace(&mut self.rest, rest) {
            defer::run(Job::DropWaker(waker));
        }
    }
}
