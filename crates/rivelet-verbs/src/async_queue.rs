//! Work as futures, on the drive loop of `rivelet-core`.

use std::os::fd::{AsFd, BorrowedFd};

use rivelet_core::drive::{Arm, Driver, Operation, Signal, Source, Sweep, Unusable, Wait};
use slab::Slab;

use crate::{
    Access, Buffers, Completion, CompletionQueue, Error, Failure, Fault, Kind, PairId, QueuePair,
    Registered, RemoteAddress, Work,
};

/// Marks the tokens of work that has a future.
const AWAITED: u64 = 1 << 63;

/// A completion queue whose work is awaited on any executor, or waited for by blocking.
///
/// Whoever waits polls the queue, and a background thread does when nobody else is. Clones share it.
#[derive(Clone, Debug)]
pub struct AsyncQueue(Driver<State>);

struct State {
    queue: CompletionQueue,
    waiters: Slab<Waiter>,
}

#[derive(Default)]
struct Waiter {
    completion: Option<Completion>,
    finished: Signal,
    is_dropped: bool,
}

impl AsyncQueue {
    /// Starts to drive `queue`. Completions of work that has no future are dropped.
    ///
    /// # Errors
    ///
    /// The system refuses a thread or a descriptor.
    pub fn new(queue: CompletionQueue) -> Result<Self, Error> {
        let state = State {
            queue,
            waiters: Slab::new(),
        };
        let driver = Driver::spawn("rivelet-verbs", state, Driver::<State>::DEFAULT_SPIN);
        driver
            .map(Self)
            .map_err(|cause| Error::os("start a thread", cause))
    }

    /// Uses the queue under its lock: to make, connect or close a pair, or to revoke a grant.
    /// Tokens that have their top bit set are taken.
    ///
    /// # Errors
    ///
    /// This is a forked child, or the background thread panicked.
    pub fn with<T>(&self, change: impl FnOnce(&mut CompletionQueue) -> T) -> Result<T, Error> {
        Ok(self.0.with(|state| change(&mut state.queue))?)
    }

    /// Posts work at once, in place of its token and its quietness.
    ///
    /// # Errors
    ///
    /// As [`QueuePair::stage`]. A later fault is in the future's completion.
    pub fn post(&self, pair: PairId, work: Work<'_>) -> Result<Pending, Failure<Buffers>> {
        let kind = work.action.kind();
        let start = |pair: Result<QueuePair<'_>, Error>, token| match pair {
            Ok(mut pair) => pair.post(work.token(token).quiet(false)),
            Err(error) => Err(Failure::new(error, work.payload.buffers)),
        };
        Ok(self.start(pair, kind, start)?.1)
    }

    /// Posts a receive at once. If its future is dropped, so is the message that takes it.
    ///
    /// # Errors
    ///
    /// As [`QueuePair::stage_receive`].
    pub fn receive(
        &self,
        pair: PairId,
        buffers: impl Into<Buffers>,
    ) -> Result<Pending, Failure<Buffers>> {
        let buffers = buffers.into();
        let start = |pair: Result<QueuePair<'_>, Error>, token| match pair {
            Ok(mut pair) => pair.post_receive(buffers, token),
            Err(error) => Err(Failure::new(error, buffers)),
        };
        Ok(self.start(pair, Kind::Receive, start)?.1)
    }

    /// Makes a [grant](QueuePair::grant). The future is of its end.
    ///
    /// # Errors
    ///
    /// As [`QueuePair::grant`].
    pub fn grant(
        &self,
        pair: PairId,
        memory: Registered,
        access: Access,
    ) -> Result<(RemoteAddress, Pending), Failure<Registered>> {
        self.start(pair, Kind::Grant, |pair, token| match pair {
            Ok(mut pair) => pair.grant(memory, access, token).inspect(|_| pair.submit()),
            Err(error) => Err(Failure::new(error, memory)),
        })
    }

    fn start<T, E>(
        &self,
        pair: PairId,
        kind: Kind,
        post: impl FnOnce(Result<QueuePair<'_>, Error>, u64) -> Result<T, E>,
    ) -> Result<(T, Pending), E> {
        let mut post = Some(post);
        let mut post = |pair: Result<QueuePair<'_>, Error>, token| {
            post.take().expect("it is called once")(pair, token)
        };
        let started = self.0.with(|state| {
            let token = state.waiters.vacant_key() as u64 | AWAITED;
            let value = post(state.queue.pair(pair), token)?;
            Ok((value, state.waiters.insert(Waiter::default())))
        });
        // Without a pair, `post` gives the memory back with the error.
        let (value, key) = started.unwrap_or_else(|error| Ok((post(Err(error.into()), 0)?, 0)))?;
        Ok((
            value,
            Pending(Wait::new(self.0.clone(), Finish { key, pair, kind })),
        ))
    }
}

impl Source for State {
    fn poll(&mut self, sweep: Sweep) -> bool {
        if sweep == Sweep::All {
            self.queue.poll_connections();
        }
        let Some(completion) = self.queue.poll() else {
            return false;
        };
        let key = (completion.token ^ AWAITED) as usize;
        match self.waiters.get_mut(key) {
            Some(Waiter {
                is_dropped: true, ..
            }) => drop(self.waiters.remove(key)),
            Some(waiter) => {
                waiter.completion = Some(completion);
                waiter.finished.notify();
            }
            None => {}
        }
        true
    }

    fn arm(&mut self) -> Arm {
        if self.queue.arm() {
            Arm::Sleep(None)
        } else {
            Arm::Ready
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

struct Finish {
    key: usize,
    pair: PairId,
    kind: Kind,
}

impl Operation for Finish {
    type Source = State;
    type Handle = Driver<State>;
    type Output = Completion;

    const STARTS_AT_ONCE: bool = true;

    fn attempt(&mut self, _: &Self::Handle, state: &mut State) -> Option<Completion> {
        let completion = state.waiters[self.key].completion.take()?;
        state.waiters.remove(self.key);
        Some(completion)
    }

    fn signal<'a>(&self, _: &Self::Handle, state: &'a mut State) -> Option<&'a mut Signal> {
        Some(&mut state.waiters.get_mut(self.key)?.finished)
    }

    fn cancel(&mut self, handle: &Self::Handle, state: &mut State) {
        if self.attempt(handle, state).is_none() {
            state.waiters[self.key].is_dropped = true;
        }
    }

    fn fail(&mut self, _: Unusable) -> Self::Output {
        Completion {
            result: Err(Fault::Unusable),
            ..Completion::new(self.pair, self.kind, 0, Buffers::default())
        }
    }
}

rivelet_core::future! {
    /// Work under way. Dropping or leaking it only stops the waiting: the work goes on, and the queue
    /// keeps its memory until the device is done.
    Pending(Finish) -> Completion
}
