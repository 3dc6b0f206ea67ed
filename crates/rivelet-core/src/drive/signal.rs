use std::panic::{RefUnwindSafe, UnwindSafe};

use super::queue::Queue;
use super::sleepers::Sleepers;

/// The waiters on one condition of a source. Dropping it wakes them.
#[derive(Debug, Default)]
pub struct Signal {
    /// Of the waiters that take turns, only the head of the queue sleeps here.
    pub(super) sleepers: Sleepers,
    pub(super) queue: Queue,
}

// Nothing is changed through a shared signal, although its queue has a lock.
impl UnwindSafe for Signal {}
impl RefUnwindSafe for Signal {}

impl Signal {
    /// Whether anyone sleeps on it, or waits behind the head of its queue.
    #[inline]
    pub fn has_waiters(&self) -> bool {
        !self.sleepers.is_empty() || self.queue.has_tail()
    }

    /// Wakes the waiters, once the driver is unlocked. Of those that
    /// [take turns](super::Operation::takes_turns) it wakes the first, which passes the turn on.
    #[inline]
    pub fn notify(&mut self) {
        if !self.sleepers.is_empty() {
            self.sleepers.wake_all();
            self.queue.set_head_asleep(false);
        }
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        self.sleepers.wake_all();
    }
}
