//! Wait queues: the blocked threads, tasks and completion callbacks that wait for each thing.

use std::collections::VecDeque;
use std::mem;

use rivelet_core::drive::Signal;

use super::Engine;
use crate::Error;
use crate::worker::{Key, Outcome, Table};

/// Names a wait queue. There is one for the completion of each request, and one for each recurring
/// event, such as new bytes on a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WaitKey(Key);

impl WaitKey {
    /// Names no queue. A request has it if the driver was unusable, as in a forked child.
    pub(crate) const NONE: Self = Self(Key::NONE);
}

/// Tries to finish a request that has a completion callback, and returns whether it did.
pub(crate) type Callback = Box<dyn FnMut(&mut Engine) -> bool + Send>;

#[derive(Default)]
struct WaitQueue {
    signal: Signal,
    callbacks: VecDeque<Callback>,
    /// Whether its key is in [`Waiters::notified`].
    is_notified: bool,
    request: RequestState,
}

/// The request whose completion a queue is for.
#[derive(Default)]
enum RequestState {
    /// The queue is for a recurring event, or the request has not been posted, or its result was taken.
    #[default]
    None,
    InFlight {
        token: usize,
    },
    Complete(Result<Outcome, Error>),
}

/// All the wait queues of a worker.
#[derive(Default)]
pub(crate) struct Waiters {
    queues: Table<WaitQueue>,
    /// The queues whose callbacks are to be tried at the next poll.
    notified: Vec<WaitKey>,
    /// The callbacks of closed queues. At the next poll each finishes as cancelled.
    cancelled: Vec<Callback>,
}

impl Waiters {
    pub(crate) fn open(&mut self) -> WaitKey {
        WaitKey(self.queues.insert(WaitQueue::default()))
    }

    pub(crate) fn is_open(&self, key: WaitKey) -> bool {
        self.queues.get(key.0).is_some()
    }

    /// Removes a queue, which cancels every wait on it.
    pub(crate) fn close(&mut self, key: WaitKey) {
        if let Some(queue) = self.queues.remove(key.0) {
            self.cancelled.extend(queue.callbacks);
        }
    }

    /// Wakes a queue's waiters, and schedules its callbacks.
    pub(crate) fn notify(&mut self, key: WaitKey) {
        let Some(queue) = self.queues.get_mut(key.0) else {
            return;
        };
        queue.signal.notify();
        if !queue.callbacks.is_empty() && !queue.is_notified {
            queue.is_notified = true;
            self.notified.push(key);
        }
    }

    pub(crate) fn signal(&mut self, key: WaitKey) -> Option<&mut Signal> {
        Some(&mut self.queues.get_mut(key.0)?.signal)
    }

    /// The callback is first tried at the next poll, so a chain of callbacks never recurses.
    pub(crate) fn add_callback(&mut self, key: WaitKey, callback: Callback) {
        match self.queues.get_mut(key.0) {
            Some(queue) => queue.callbacks.push_back(callback),
            None => self.cancelled.push(callback),
        }
        self.notify(key);
    }

    pub(super) fn has_scheduled_callbacks(&self) -> bool {
        !self.notified.is_empty() || !self.cancelled.is_empty()
    }

    /// The token of the queue's request, while that is in flight.
    pub(super) fn token(&self, key: WaitKey) -> Option<usize> {
        match self.queues.get(key.0)?.request {
            RequestState::InFlight { token } => Some(token),
            _ => None,
        }
    }

    pub(super) fn set_token(&mut self, key: WaitKey, token: usize) {
        if let Some(queue) = self.queues.get_mut(key.0) {
            queue.request = RequestState::InFlight { token };
        }
    }

    /// Stores the result of the queue's request, and wakes its waiter.
    pub(super) fn set_result(&mut self, key: WaitKey, result: Result<Outcome, Error>) {
        if let Some(queue) = self.queues.get_mut(key.0) {
            queue.request = RequestState::Complete(result);
        }
        self.notify(key);
    }

    /// Gives `None` until the request is complete.
    pub(crate) fn take_result(&mut self, key: WaitKey) -> Option<Result<Outcome, Error>> {
        let queue = self.queues.get_mut(key.0)?;
        match mem::take(&mut queue.request) {
            RequestState::Complete(result) => Some(result),
            other => {
                queue.request = other;
                None
            }
        }
    }
}

impl Engine {
    pub(super) fn try_callbacks(&mut self) {
        for key in mem::take(&mut self.waiters.notified) {
            let Some(queue) = self.waiters.queues.get_mut(key.0) else {
                continue;
            };
            queue.is_notified = false;
            let mut callbacks = mem::take(&mut queue.callbacks);
            if key == self.on_progress {
                // These wait for unrelated things, so each is tried.
                callbacks.retain_mut(|callback| !callback(self));
            } else {
                // These compete for the same items, so they are served first in, first out.
                while let Some(callback) = callbacks.front_mut()
                    && callback(self)
                {
                    callbacks.pop_front();
                }
            }
            match self.waiters.queues.get_mut(key.0) {
                Some(queue) => queue.callbacks = callbacks,
                None => self.waiters.cancelled.extend(callbacks),
            }
        }
        for mut callback in mem::take(&mut self.waiters.cancelled) {
            callback(self);
        }
    }
}
