//! The driver task, which is to a source what tokio's reactor is to sockets.
//!
//! A task that polled the source itself would have to yield between polls, and each yield wakes another
//! worker. Many such tasks would each poll every link. So tasks only register their wakers. This one
//! polls for all of them, and runs when its worker has nothing else to do.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, RuntimeFlavor};

use super::hosting::Rest;
use super::parker::EventFd;
use super::reactor::{self, Reactor};
use super::state::{Round, Shared};
use super::{Arm, Backoff, Source};
use crate::defer;

/// How long it polls before it lets the runtime look at its own sockets and timers. On one thread a
/// yield is cheap, and nobody else would look.
const SLICE_ON_ONE_THREAD: Duration = Duration::from_micros(3);
const SLICE: Duration = Duration::from_micros(30);

const BEFORE_YIELDING_CORE: Duration = Duration::from_micros(25);

/// With this many tasks woken at once, more is sure to have come when they have run.
const BATCH: u32 = 4;

pub(super) fn spawn<S: Source>(shared: Weak<Shared<S>>, generation: u64) {
    let runtime = Handle::current();
    let has_workers = runtime.runtime_flavor() != RuntimeFlavor::CurrentThread;
    runtime.spawn(DriverTask {
        shared,
        generation,
        slice: if has_workers {
            SLICE
        } else {
            SLICE_ON_ONE_THREAD
        },
        reminder: has_workers
            .then(EventFd::new)
            .and_then(Result::ok)
            .map(|event| (event, Reactor::default())),
        reactor: Reactor::default(),
        yielded: None,
        keeping_core: Backoff::default(),
        has_yielded_core: false,
        placement: Placement::default(),
    });
}

struct DriverTask<S: Source> {
    shared: Weak<Shared<S>>,
    generation: u64,
    slice: Duration,
    reactor: Reactor,
    /// For [`Self::yield_task`].
    reminder: Option<(EventFd, Reactor)>,
    /// When it yielded, and how many tasks it had just woken.
    yielded: Option<(Instant, u32)>,
    /// Whether to spin for a while without yielding the core. A yield lets a sibling run that tokio has
    /// woken for nothing, and the next such wake-up is free only until it has. But the peer may need the core.
    keeping_core: Backoff,
    has_yielded_core: bool,
    placement: Placement,
}

/// Where the task runs on a runtime that has workers.
#[derive(Default)]
struct Placement {
    /// The thread and its core.
    last: Option<(ThreadId, usize)>,
    /// Whether a sibling runs it on the core of the worker that got the tasks it woke. The kernel may
    /// have preempted that worker for the sibling, and a spin would then hold up what it waits for.
    may_have_preempted: bool,
}

impl Placement {
    fn begin_run(&mut self, thread: ThreadId, core: usize, has_woken: bool) {
        let last = self.last.replace((thread, core));
        self.may_have_preempted =
            has_woken && last.is_some_and(|it| it.0 != thread && it.1 == core);
    }
}

enum Next {
    Poll { should_yield_core: bool },
    Yield { woken: u32 },
    Sleep,
    Idle,
    Exit,
}

impl<S: Source> DriverTask<S> {
    /// Polls once. `start` is when this run of the task began, and `is_first` whether that was just now.
    fn step(
        &mut self,
        shared: &Shared<S>,
        cx: &Context<'_>,
        start: Instant,
        is_first: bool,
    ) -> Next {
        let Ok(mut guard) = shared.enter() else {
            return Next::Exit;
        };
        let state = &mut *guard;
        if !state.hosting.is_current(self.generation) {
            return Next::Exit;
        }
        if is_first {
            shared.set_rest(state, None);
            match self.yielded {
                None => state.sweep_next(),
                Some((_, 0)) => {}
                Some((at, woken)) => state.spin.handle_work((start - at) / woken),
            }
        }
        if state.hosting.waiters.is_empty() {
            shared.wake_sleeping_leader(state);
            shared.set_rest(state, Some((Rest::Idle, cx.waker())));
            return Next::Idle;
        }

        shared.note_poll(state);
        let progress = state.poll_round(Round::OnePoll, |_| false);
        let (now, woken) = (Instant::now(), defer::wakes());
        let has_yielded_core =
            std::mem::take(&mut self.has_yielded_core) && state.spin.shares_core();
        match (progress, is_first) {
            (true, _) if has_yielded_core => self.keeping_core.handle_miss(),
            (true, false) => self.keeping_core.handle_hit(),
            _ => {}
        }
        let keeps_core = self.reminder.is_some()
            && !self.placement.may_have_preempted
            && self.keeping_core.is_worth_trying()
            && now - state.spin.idle_since(now) < BEFORE_YIELDING_CORE;
        let should_yield_core = state.end_round(now) && !keeps_core;
        self.has_yielded_core = should_yield_core;
        let goes_on = (progress && woken == 0)
            || woken >= BATCH
            || (state.may_spin(state.spin.idle_since(now), now)
                && !(self.reminder.is_some() && state.source.is_pipelined()));
        if !goes_on {
            Next::Sleep
        } else if woken > 0 || self.yielded.is_none() || now - start >= self.slice {
            // Only after a yield is it known that no other task is ready on this worker.
            Next::Yield { woken }
        } else {
            Next::Poll { should_yield_core }
        }
    }

    /// A worker that comes back from `yield_now` has been searching for work, and so wakes a sibling to
    /// take over the search. One that its reactor wakes has not, so this signals the reactor.
    fn yield_task(&self, cx: &mut Context<'_>) {
        match &self.reminder {
            Some((event, reactor)) if reactor.watch(&event.0, cx) => event.signal(),
            _ => reactor::yield_task(cx),
        }
    }

    /// Returns whether it is asleep.
    fn sleep(&self, shared: &Shared<S>, cx: &mut Context<'_>) -> bool {
        let can_watch = self.reactor.watch(&shared.fd, cx);
        let Ok(mut guard) = shared.enter() else {
            return false;
        };
        let state = &mut *guard;
        if !state.hosting.is_current(self.generation) {
            return false;
        }
        match if can_watch { state.arm() } else { Arm::Stalled } {
            Arm::Ready => return false,
            Arm::Sleep(deadline) => {
                shared.set_rest(state, Some((Rest::Watching, cx.waker())));
                shared.leave_deadline(state, deadline);
            }
            Arm::Stalled => {
                shared.set_rest(state, Some((Rest::Idle, cx.waker())));
                shared.background.take_over();
            }
        }
        true
    }
}

impl<S: Source> Future for DriverTask<S> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(shared) = self.shared.upgrade() else {
            return Poll::Ready(());
        };
        if self.reminder.is_some() {
            let (thread, core) = (thread::current().id(), rustix::thread::sched_getcpu());
            let has_woken = self.yielded.is_some_and(|(_, woken)| woken > 0);
            self.placement.begin_run(thread, core, has_woken);
        }
        let (start, mut is_first) = (Instant::now(), true);
        let woken = loop {
            match self.step(&shared, cx, start, std::mem::take(&mut is_first)) {
                Next::Poll {
                    should_yield_core: true,
                } => shared.yield_core(),
                Next::Poll { .. } => shared.let_others_lock(),
                Next::Yield { woken } => break Some(woken),
                Next::Sleep if !self.sleep(&shared, cx) => {
                    // What is in the way may be a thread that needs this core.
                    shared.yield_core();
                    break Some(0);
                }
                Next::Sleep | Next::Idle => break None,
                Next::Exit => return Poll::Ready(()),
            }
        };
        self.yielded = woken.map(|woken| (Instant::now(), woken));
        if woken.is_some() {
            self.yield_task(cx);
        }
        Poll::Pending
    }
}

/// Its runtime may be shutting down, while waiters that began there live on.
impl<S: Source> Drop for DriverTask<S> {
    fn drop(&mut self) {
        if let Some(shared) = Weak::upgrade(&self.shared).as_ref().map(Arc::as_ref)
            && let Ok(mut state) = shared.enter()
            && state.hosting.is_current(self.generation)
        {
            shared.set_rest(&mut state, None);
            state.hosting.dismiss();
            shared.wake_sleeping_leader(&mut state);
            shared.background.take_over();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sibling_on_the_core_of_woken_tasks_is_in_their_way() {
        let (worker, sibling) = (thread::current().id(), thread::spawn(|| ()).thread().id());
        let has_preempted = |(thread, core, has_woken)| {
            let mut placement = Placement::default();
            placement.begin_run(worker, 0, false);
            placement.begin_run(thread, core, has_woken);
            placement.may_have_preempted
        };
        assert!(has_preempted((sibling, 0, true)));
        let others = [(worker, 0, true), (sibling, 1, true), (sibling, 0, false)];
        assert_eq!(others.map(has_preempted), [false; 3]);
    }
}
