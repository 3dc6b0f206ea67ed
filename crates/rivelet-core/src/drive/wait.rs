//! One caller's wait: attempt, spin, then sleep. The parent module has the table of its states.

use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::parker::Parker;
use super::sleepers::Ticket;
use super::state::Round;
use super::waiter::{List, Phase, Waiter};
use super::{Arm, Handle, Operation, Patience, Source, after_unlock, reactor};

/// The most that a direct attempt spins. A future has an executor's other work waiting behind it.
const DIRECT_SPIN_OF_THREAD: Duration = Duration::from_micros(20);
const DIRECT_SPIN_OF_FUTURE: Duration = Duration::from_micros(1);

/// An [`Operation`] under way: a future for any executor, or a call that blocks.
#[must_use = "an operation is finished only by awaiting it or calling `wait`"]
pub struct Wait<O: Operation> {
    handle: O::Handle,
    operation: O,
    waiter: Waiter,
}

/// Who runs a step.
#[derive(Clone, Copy, PartialEq)]
enum Runner {
    Thread,
    Task { may_yield_core: bool },
}

enum Step {
    Done,
    Again,
    /// Others have had the core, so the answer may well be there now.
    Yielded,
    /// The leader should now sleep on the descriptor, if it can.
    SpinExpired {
        is_leader: bool,
    },
}

enum Sleep<T> {
    Done(T),
    Again,
    OnWaker,
    OnDescriptor(Option<Instant>),
}

impl<O: Operation> Wait<O> {
    /// Prepares to wait for `operation`.
    #[inline]
    pub fn new(handle: O::Handle, operation: O) -> Self {
        Self {
            handle,
            operation,
            waiter: Waiter::default(),
        }
    }

    /// The operation, to adjust before it is first attempted.
    pub fn operation_mut(&mut self) -> &mut O {
        &mut self.operation
    }

    /// The operation and what it is done on, to change it while it is under way.
    pub fn parts(&self) -> (&O, &O::Handle) {
        (&self.operation, &self.handle)
    }

    /// Whether it is asleep, and only its operation's signal or a panic will wake it. Until one of those,
    /// polling it with the same waker has no effect.
    #[inline]
    pub fn awaits_only_its_signal(&self) -> bool {
        self.waiter.is_undisturbed
            && !self.waiter.is_behind
            && self.handle.driver().shared().is_usable()
    }

    /// Blocks until the operation has finished.
    #[inline(always)]
    pub fn wait(mut self) -> O::Output {
        if let Some(output) = self.attempt_directly(true, DIRECT_SPIN_OF_THREAD) {
            return output;
        }
        let mut output = None;
        self.block(None, &mut output);
        output.expect("only a deadline ends a wait early")
    }

    /// Blocks for at most `timeout`. After `None` the operation is still under way.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<O::Output> {
        let mut output = self.attempt_directly(true, DIRECT_SPIN_OF_THREAD.min(timeout));
        if output.is_none() {
            self.block(Instant::now().checked_add(timeout), &mut output);
        }
        output
    }

    #[inline(always)]
    fn attempt_directly(&mut self, is_thread: bool, spin: Duration) -> Option<O::Output> {
        if self.waiter.phase != Phase::New || self.waiter.place.is_some() {
            return None;
        }
        let driver = self.handle.driver();
        let spin = spin.min(driver.shared().spin);
        let patience = Patience { is_thread, spin };
        let output = driver.directly(|| self.operation.attempt_directly(&self.handle, patience));
        if output.is_some() {
            self.waiter.phase = Phase::Done;
        }
        output
    }

    /// An output can be large, so here and below it is written once, in place.
    #[inline(never)]
    fn block(&mut self, deadline: Option<Instant>, output: &mut Option<O::Output>) {
        while output.is_none() {
            match self.step(output, Runner::Thread) {
                Step::Done => return,
                _ if deadline.is_some_and(|at| Instant::now() >= at) => return,
                Step::Again => self.handle.driver().shared().let_others_lock(),
                Step::Yielded => {}
                Step::SpinExpired { is_leader } => *output = self.sleep_thread(is_leader, deadline),
            }
        }
    }

    #[cold]
    fn sleep_thread(&mut self, is_leader: bool, deadline: Option<Instant>) -> Option<O::Output> {
        let parker = Parker::current();
        let can_watch = is_leader && parker.prepare_to_watch();
        match self.fall_asleep(&Waker::from(parker.clone()), can_watch) {
            Sleep::Done(output) => return Some(output),
            Sleep::Again => {}
            Sleep::OnWaker => parker.sleep(None, deadline),
            Sleep::OnDescriptor(timer) => {
                let fd = self.handle.driver().shared().fd.as_fd();
                parker.sleep(Some(fd), deadline.into_iter().chain(timer).min());
            }
        }
        None
    }

    #[cold]
    fn sleep_task(&mut self, is_leader: bool, cx: &mut Context<'_>) -> Poll<O::Output> {
        let shared = self.handle.driver().shared();
        let can_watch = is_leader && shared.reactor.watch(&shared.fd, cx);
        match self.fall_asleep(cx.waker(), can_watch) {
            Sleep::Done(output) => return Poll::Ready(output),
            Sleep::Again => reactor::yield_task(cx),
            Sleep::OnWaker | Sleep::OnDescriptor(_) => {}
        }
        Poll::Pending
    }

    /// Whether this poll of a sleeping waiter is spurious: its task was woken for something else.
    /// If that made it spin again, two waiters in one task would keep each other awake.
    #[cold]
    fn stays_asleep(&mut self, cx: &mut Context<'_>) -> bool {
        let shared = self.handle.driver().shared();
        let is_on_descriptor = self.waiter.is_on_descriptor;
        let Ok(mut state) = shared.lock_if_usable() else {
            return false;
        };
        let undisturbed =
            (self.waiter).refresh(&mut state, &self.operation, &self.handle, cx.waker())
                && (!is_on_descriptor || self.waiter.is_leader(&state));
        drop(state);
        undisturbed && (!is_on_descriptor || shared.reactor.is_quiet(cx))
    }

    /// Attempts the operation, and drives for one round if that is this waiter's part.
    #[inline]
    fn step(&mut self, output: &mut Option<O::Output>, runner: Runner) -> Step {
        let Self {
            handle,
            operation,
            waiter,
        } = self;
        assert!(
            waiter.phase != Phase::Done,
            "an operation was polled after it finished"
        );
        let shared = handle.driver().shared();
        let mut guard = match shared.enter() {
            Ok(guard) => guard,
            Err(error) => {
                *output = Some(operation.fail(error));
                waiter.phase = Phase::Done;
                return Step::Done;
            }
        };
        let state = &mut *guard;
        if waiter.phase == Phase::Asleep {
            waiter.wake_up(shared, state, operation, handle);
        }
        let has_turn = waiter.enter_queue(state, operation, handle);
        let attempt = |operation: &mut O, source: &mut O::Source, output: &mut Option<_>| {
            if has_turn {
                // It is `None`, and not looking at it lets the new value be written straight over it.
                std::mem::forget(std::mem::replace(output, operation.attempt(handle, source)));
            }
            output.is_some()
        };
        if attempt(operation, &mut state.source, output) {
            waiter.finish(shared, state, operation, handle);
            return Step::Done;
        }
        waiter.hold_turn(state, operation, handle);
        // Tasks that spun behind the head would only delay it.
        let is_patient = O::NEVER_SPINS || (!has_turn && runner != Runner::Thread);
        let is_new = waiter.phase == Phase::New;
        if is_patient || !waiter.try_to_lead(shared, state) {
            return Step::SpinExpired { is_leader: false };
        }
        if is_new {
            state.spin.restart();
            let hits = operation.prepare_to_spin(handle, &mut state.source);
            state.spin.handle_hits(hits);
        }

        shared.note_poll(state);
        let progress = state.poll_round(
            if O::POLLS_ONCE {
                Round::OnePoll
            } else {
                Round::Full
            },
            |source| attempt(operation, source, output),
        );
        if output.is_some() {
            waiter.finish(shared, state, operation, handle);
            return Step::Done;
        }

        let now = Instant::now();
        // After its first round a future lets its executor's other tasks send, before the peer has the core.
        let should_yield = state.end_round(now) && waiter.phase != Phase::Spinning(None);
        let since = match waiter.phase {
            // The leader drives for the others too, and arming busy links would only slow them.
            Phase::Spinning(Some(since)) if waiter.is_leader(state) => {
                since.max(state.spin.idle_since(now))
            }
            Phase::Spinning(Some(since)) if !(progress && state.source.is_transferring()) => since,
            _ => now,
        };
        waiter.phase = Phase::Spinning(Some(since));
        if !state.may_spin(since, now) {
            return Step::SpinExpired {
                is_leader: waiter.is_leader(state),
            };
        }
        drop(guard);
        if should_yield
            && runner
                != (Runner::Task {
                    may_yield_core: false,
                })
        {
            shared.yield_core();
            return Step::Yielded;
        }
        Step::Again
    }

    #[cold]
    fn abandon(&mut self) {
        let Self {
            handle,
            operation,
            waiter,
        } = self;
        if waiter.phase == Phase::New && waiter.place.is_none() && !O::STARTS_AT_ONCE {
            return;
        }
        let shared = handle.driver().shared();
        let Ok(mut guard) = shared.enter() else {
            return;
        };
        let state = &mut *guard;
        if waiter.phase == Phase::Asleep {
            waiter.wake_up(shared, state, operation, handle);
        }
        waiter.leave_queue(state, operation, handle);
        if waiter.phase != Phase::Done {
            operation.cancel(handle, &mut state.source);
        }
        waiter.leave(shared, state);
    }

    fn fall_asleep(&mut self, waker: &Waker, can_watch: bool) -> Sleep<O::Output> {
        let Self {
            handle,
            operation,
            waiter,
        } = self;
        let shared = handle.driver().shared();
        // The next step reports why.
        let Ok(mut guard) = shared.enter() else {
            return Sleep::Again;
        };
        let state = &mut *guard;
        if waiter.enter_queue(state, operation, handle)
            && let Some(output) = operation.attempt(handle, &mut state.source)
        {
            waiter.finish(shared, state, operation, handle);
            return Sleep::Done(output);
        }
        waiter.hold_turn(state, operation, handle);

        let mut sleep = Sleep::OnWaker;
        let has_no_other_leader = state.leader.is_none() || waiter.is_leader(state);
        if has_no_other_leader && can_watch {
            match state.arm() {
                Arm::Sleep(timer) => sleep = Sleep::OnDescriptor(timer),
                Arm::Stalled => {}
                Arm::Ready => {
                    drop(guard);
                    // The work may be a send to a full queue, whose reader needs this core.
                    shared.yield_core();
                    return Sleep::Again;
                }
            }
        }

        waiter.sleep_on_signal(state, operation, handle, waker);
        waiter.is_on_descriptor = matches!(sleep, Sleep::OnDescriptor(_));
        waiter.list = if O::NEVER_SPINS || waiter.is_behind {
            List::Bystanders
        } else {
            List::Followers
        };
        let ticket = waiter.ticket;
        if waiter.is_on_descriptor {
            state.leader = Some(ticket);
            shared.is_leader_asleep.store(true, Relaxed);
        } else if has_no_other_leader {
            state.leader = None;
            shared.background.take_over();
            if waiter.list == List::Followers {
                // The thread would leave this waiter to a task whose runtime may have stopped.
                shared.wake_watching_task(state);
            }
        } else {
            shared.wake_sleeping_leader(state);
        }
        waiter.sleepers(state).add(ticket, waker);
        sleep
    }
}

impl<O: Operation> Wait<O> {
    /// Attempts the operation, and leaves the driving to the driver task. Gives nothing if the waiter
    /// must drive for itself.
    fn poll_hosted(&mut self, cx: &Context<'_>) -> Option<Poll<O::Output>> {
        let Self {
            handle,
            operation,
            waiter,
        } = self;
        let is_asleep = waiter.phase == Phase::Asleep && waiter.list == List::Hosted;
        if O::NEVER_SPINS || !(is_asleep || waiter.phase == Phase::New) {
            return None;
        }
        let (runtime, shared) = (reactor::runtime_of_task()?, handle.driver().shared());
        let state = &mut *shared.lock_if_usable().ok()?;
        if !state.hosting.can_serve(runtime) {
            return None;
        }
        if is_asleep && !waiter.refresh(state, operation, handle, cx.waker()) {
            waiter.wake_up(shared, state, operation, handle);
            waiter.phase = Phase::New;
        }
        if waiter.phase == Phase::New {
            let has_turn = waiter.enter_queue(state, operation, handle);
            let output = has_turn.then(|| operation.attempt(handle, &mut state.source));
            if !operation.leaves_armed(&state.source) {
                shared.disarm(state);
                shared.wake_sleeping_leader(state);
                state.spin.restart();
            }
            if let Some(output) = output.flatten() {
                if !O::KEEPS_TURN {
                    waiter.leave_queue(state, operation, handle);
                }
                waiter.phase = Phase::Done;
                return Some(Poll::Ready(output));
            }
            waiter.hold_turn(state, operation, handle);
            waiter.sleep_on_signal(state, operation, handle, cx.waker());
            (waiter.list, waiter.is_on_descriptor) = (List::Hosted, false);
            state.hosting.waiters.add(waiter.ticket, cx.waker());
        }
        if let Some(generation) = state.hosting.engage(runtime) {
            shared.is_task_watching.store(false, Relaxed);
            let shared = Arc::downgrade(shared);
            after_unlock(move || reactor::spawn_driver_task(shared, generation));
        }
        waiter.is_undisturbed = true;
        Some(Poll::Pending)
    }

    /// A waiter on a [`Watch`](super::Watch) has come before any that the driver knows, and keeps that place.
    #[inline(always)]
    fn poll_watched(&mut self, cx: &mut Context<'_>) -> Option<Poll<O::Output>> {
        let may_watch = self.waiter.place.is_none_or(|place| place == Ticket::FIRST);
        if !(self.waiter.phase == Phase::New && may_watch && O::has_watch(&self.handle)) {
            return None;
        }
        let polled =
            (self.handle.driver()).directly(|| self.operation.poll_watched(&self.handle, cx))?;
        (self.waiter.phase, self.waiter.place) = match polled {
            Poll::Ready(_) => (Phase::Done, None),
            Poll::Pending => (Phase::New, Some(Ticket::FIRST)),
        };
        Some(polled)
    }

    #[inline(never)]
    fn poll_with_lock(&mut self, cx: &mut Context<'_>) -> Poll<O::Output> {
        if let Some(polled) = self.poll_hosted(cx) {
            return polled;
        }
        if self.waiter.phase == Phase::Asleep && self.stays_asleep(cx) {
            return Poll::Pending;
        }
        let (mut output, mut may_yield_core) = (None, true);
        loop {
            match self.step(&mut output, Runner::Task { may_yield_core }) {
                Step::Done => return output.map_or(Poll::Pending, Poll::Ready),
                Step::Yielded => may_yield_core = false,
                Step::Again => {
                    reactor::yield_task(cx);
                    return Poll::Pending;
                }
                Step::SpinExpired { is_leader } => return self.sleep_task(is_leader, cx),
            }
        }
    }
}

impl<O: Operation> Future for Wait<O> {
    type Output = O::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<O::Output> {
        let this = self.get_mut();
        this.waiter.is_undisturbed = false;
        let spin = if O::POLLS_ONCE {
            Duration::ZERO
        } else {
            DIRECT_SPIN_OF_FUTURE
        };
        reactor::cooperate(cx, |cx| {
            if let Some(polled) = this.poll_watched(cx) {
                return polled;
            }
            match this.attempt_directly(false, spin) {
                Some(output) => Poll::Ready(output),
                None => this.poll_with_lock(cx),
            }
        })
    }
}

impl<O: Operation> Drop for Wait<O> {
    #[inline]
    fn drop(&mut self) {
        if self.waiter.phase != Phase::Done || (O::KEEPS_TURN && self.waiter.place.is_some()) {
            self.abandon();
        }
    }
}

impl<O: Operation> std::fmt::Debug for Wait<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Wait")
            .field("done", &(self.waiter.phase == Phase::Done))
            .finish()
    }
}
