//! The thread that drives when no caller does.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::state::{Round, Shared, State};
use super::{Arm, Source};
use crate::defer;
use crate::memory::recycled;

/// How long callers may leave the source unpolled, and how long a stalled source is left alone.
const TICK: Duration = Duration::from_millis(1);

/// The tick while the driver task watches the descriptor. It bounds how long a runtime that is blocked
/// can hold the source up. A shorter one would cost a quiet server more than its calls do.
const LONG_TICK: Duration = Duration::from_millis(32);

/// A source that is ready so many times, and gives no work, is in the hands of a caller. If that has lost its
/// core to this thread, yielding does not always give it back, so the thread naps.
const FRUITLESS_ARMINGS: u32 = 2;

enum Next {
    Drive,
    StandBy,
    /// Stand by, because the leader was woken by the same event and will get there first.
    LeaveToLeader,
    Exit,
}

pub(super) fn run<S: Source>(shared: &Shared<S>) {
    shared.background.alarms.thread.get_or_init(thread::current);
    let mut next = Next::Drive;
    loop {
        next = match next {
            Next::Drive => drive(shared),
            Next::StandBy => {
                stand_by(shared);
                Next::Drive
            }
            Next::LeaveToLeader => {
                if !stand_by(shared) {
                    // The leader is a future that is no longer polled. Stop waiting for it.
                    let mut state = shared.lock();
                    if shared.is_leader_asleep.swap(false, Relaxed) {
                        state.leader = None;
                    }
                    shared.wake_watching_task(&mut state);
                }
                Next::Drive
            }
            Next::Exit => return,
        };
    }
}

/// Waits to be told to take over, or for a whole tick in which no caller polls. Returns whether any caller did.
fn stand_by<S: Source>(shared: &Shared<S>) -> bool {
    let mut driven = false;
    loop {
        let long_tick = begin_long_tick(shared);
        let tick = shared.background.tick(long_tick.unwrap_or(TICK));
        let polled = tick.has_caller_polled;
        driven |= polled;
        let must_drive = if long_tick.is_some() {
            end_long_tick(shared, polled)
        } else {
            !(polled || (driven && shared.is_task_watching.load(Relaxed)))
        };
        if tick.must_take_over || must_drive {
            return driven;
        }
    }
}

/// How long the source can be left to the driver task, if that watches it.
fn begin_long_tick<S: Source>(shared: &Shared<S>) -> Option<Duration> {
    if !shared.is_task_watching.load(Relaxed) {
        return None;
    }
    let (mut state, now) = (shared.lock(), Instant::now());
    let ends = (state.deadline).map_or(now + LONG_TICK, |at| at.min(now + LONG_TICK));
    state.long_tick_ends = Some(ends);
    Some(ends.saturating_duration_since(now))
}

/// Returns whether to drive: a timer is due, or a whole tick has passed in which nobody polled.
fn end_long_tick<S: Source>(shared: &Shared<S>, polled: bool) -> bool {
    let (mut state, now) = (shared.lock(), Instant::now());
    let is_over = state.long_tick_ends.take().is_some_and(|at| at <= now);
    (is_over && !polled) || (state.is_armed && state.deadline.is_some_and(|at| at <= now))
}

/// What follows one round of polling.
enum AfterRound {
    PollAgain,
    Yield,
    Sleep(Option<Instant>),
    Leave(Next),
}

/// Polls while there is work, then sleeps once.
fn drive<S: Source>(shared: &Shared<S>) -> Next {
    let (mut spinning_since, mut fruitless) = (None, 0);
    shared.lock().sweep_next();
    loop {
        let mut state = shared.lock();
        // It is caught under the lock, so that no caller meets a source that is half changed.
        let round = AssertUnwindSafe(|| {
            poll_round(shared, &mut state, &mut spinning_since, &mut fruitless)
        });
        let after = catch_unwind(round).unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref().copied());
            shared
                .panic
                .get_or_init(|| text.unwrap_or("no message").into());
            state.wake_everyone();
            AfterRound::Leave(Next::Exit)
        });
        drop(state);
        match after {
            AfterRound::PollAgain => shared.let_others_lock(),
            AfterRound::Yield => shared.yield_core(),
            AfterRound::Sleep(deadline) => return sleep(shared, deadline),
            AfterRound::Leave(next) => return next,
        }
    }
}

fn poll_round<S: Source>(
    shared: &Shared<S>,
    state: &mut State<S>,
    spinning_since: &mut Option<Instant>,
    fruitless: &mut u32,
) -> AfterRound {
    if shared.background.has_caller_polled() {
        return AfterRound::Leave(Next::StandBy);
    }
    state.is_armed = false;
    let progress = state.poll_round(Round::Full, |_| false);
    let is_finished = |state: &State<S>| state.has_no_handles && state.source.is_settled();
    if is_finished(state) {
        return AfterRound::Leave(Next::Exit);
    }

    let now = Instant::now();
    let should_yield = state.end_round(now);
    if progress {
        *fruitless = 0;
        // A caller that was just woken needs the core more than a spinner does.
        // So do the workers of a runtime whose driver task is only late.
        let is_needed = state.hosting.waiters.is_empty() || state.source.is_transferring();
        *spinning_since = (defer::wakes() == 0 && is_needed).then_some(now);
    } else if !spinning_since.is_some_and(|since| state.may_spin(since, now)) {
        return match state.arm() {
            // Arming may have done the last of the work, and then nothing would end the sleep.
            _ if is_finished(state) => AfterRound::Leave(Next::Exit),
            Arm::Ready if *fruitless < FRUITLESS_ARMINGS => {
                *fruitless += 1;
                AfterRound::Yield
            }
            Arm::Ready | Arm::Stalled => AfterRound::Sleep(Some(now + TICK)),
            Arm::Sleep(deadline) => {
                shared.background.begin_sleep();
                AfterRound::Sleep(deadline)
            }
        };
    }
    if should_yield {
        AfterRound::Yield
    } else {
        AfterRound::PollAgain
    }
}

fn sleep<S: Source>(shared: &Shared<S>, deadline: Option<Instant>) -> Next {
    recycled::trim();
    let woken = shared
        .background
        .alarms
        .event
        .sleep(shared.fd.as_fd(), deadline);
    shared.background.end_sleep();
    if woken.was_signalled {
        Next::StandBy
    } else if woken.readable
        && (shared.is_leader_asleep.load(Relaxed) || shared.is_task_watching.load(Relaxed))
    {
        Next::LeaveToLeader
    } else {
        Next::Drive
    }
}
