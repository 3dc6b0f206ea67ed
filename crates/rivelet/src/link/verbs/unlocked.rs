//! Pinning and unpinning, which are too slow to do under a lock.

use crossbeam_channel::Receiver;
use rivelet_core::drive::after_unlock;

/// A result that is at hand, or that the thread which has the lock works out once it has let go of that.
pub(super) enum Unlocked<T> {
    Done(T),
    Started(Receiver<T>),
}

impl<T: Default + 'static> Unlocked<T> {
    pub(super) fn start(work: impl FnOnce() -> T + 'static) -> Self {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        // It fails only if the link has gone.
        after_unlock(move || drop(sender.send(work())));
        Self::Started(receiver)
    }

    /// Whether [`Self::wait`] would return at once.
    pub(super) fn is_done(&self) -> bool {
        match self {
            Self::Done(_) => true,
            Self::Started(receiver) => !receiver.is_empty(),
        }
    }

    pub(super) fn wait(self) -> T {
        match self {
            Self::Done(result) => result,
            Self::Started(receiver) => receiver.recv().unwrap_or_default(),
        }
    }
}
