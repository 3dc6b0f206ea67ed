//! Who waits for what.

use std::collections::VecDeque;
use std::mem;

use rivelet_core::drive::Signal;

use super::Engine;
use crate::Error;
use crate::worker::{Key, Outcome, Table};

/// Something that can be waited for: the end of one request, or a change in a queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Topic(Key);

impl Topic {
    /// That of a request which a forked child could not start.
    pub(crate) const NONE: Self = Self(Key::NONE);
}

/// Tries to finish a request that has a callback, and returns whether it did.
pub(crate) type Callback = Box<dyn FnMut(&mut Engine) -> bool + Send>;

#[derive(Default)]
struct Watchers {
    signal: Signal,
    callbacks: VecDeque<Callback>,
    is_due: bool,
    /// For the topic of one request: its token while UCX has it, and then its result.
    token: Option<usize>,
    result: Option<Result<Outcome, Error>>,
}

#[derive(Default)]
pub(crate) struct Board {
    topics: Table<Watchers>,
    /// The topics whose callbacks are worth trying.
    due: Vec<Topic>,
    /// The callbacks of closed topics, which finish at the next try.
    orphans: Vec<Callback>,
}

impl Board {
    pub(crate) fn open(&mut self) -> Topic {
        Topic(self.topics.insert(Watchers::default()))
    }

    pub(crate) fn is_open(&self, topic: Topic) -> bool {
        self.topics.get(topic.0).is_some()
    }

    /// Ends every wait on `topic`.
    pub(crate) fn close(&mut self, topic: Topic) {
        if let Some(watchers) = self.topics.remove(topic.0) {
            self.orphans.extend(watchers.callbacks);
        }
    }

    pub(crate) fn notify(&mut self, topic: Topic) {
        let Some(watchers) = self.topics.get_mut(topic.0) else {
            return;
        };
        watchers.signal.notify();
        if !watchers.callbacks.is_empty() && !mem::replace(&mut watchers.is_due, true) {
            self.due.push(topic);
        }
    }

    pub(crate) fn signal(&mut self, topic: Topic) -> Option<&mut Signal> {
        Some(&mut self.topics.get_mut(topic.0)?.signal)
    }

    /// The callback is first tried at the next poll, so one that starts the next never recurses.
    pub(crate) fn add_callback(&mut self, topic: Topic, callback: Callback) {
        match self.topics.get_mut(topic.0) {
            Some(watchers) => watchers.callbacks.push_back(callback),
            None => self.orphans.push(callback),
        }
        self.notify(topic);
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty() || !self.orphans.is_empty()
    }

    pub(super) fn token(&self, topic: Topic) -> Option<usize> {
        self.topics.get(topic.0)?.token
    }

    pub(super) fn set_token(&mut self, topic: Topic, token: usize) {
        if let Some(watchers) = self.topics.get_mut(topic.0) {
            watchers.token = Some(token);
        }
    }

    pub(super) fn settle(&mut self, topic: Topic, result: Result<Outcome, Error>) {
        if let Some(watchers) = self.topics.get_mut(topic.0) {
            (watchers.token, watchers.result) = (None, Some(result));
        }
        self.notify(topic);
    }

    pub(crate) fn take_result(&mut self, topic: Topic) -> Option<Result<Outcome, Error>> {
        self.topics.get_mut(topic.0)?.result.take()
    }
}

impl Engine {
    pub(super) fn try_callbacks(&mut self) {
        for topic in mem::take(&mut self.board.due) {
            let Some(watchers) = self.board.topics.get_mut(topic.0) else {
                continue;
            };
            watchers.is_due = false;
            let mut callbacks = mem::take(&mut watchers.callbacks);
            // Those that wait for a queue are served in order.
            if topic == self.activity {
                callbacks.retain_mut(|callback| !callback(self));
            } else {
                while callbacks.pop_front_if(|callback| callback(self)).is_some() {}
            }
            match self.board.topics.get_mut(topic.0) {
                Some(watchers) => watchers.callbacks = callbacks,
                None => self.board.orphans.extend(callbacks),
            }
        }
        for mut callback in mem::take(&mut self.board.orphans) {
            callback(self);
        }
    }
}
