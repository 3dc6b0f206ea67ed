//! The thread that drives when no caller does.

use std::io;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::parker::EventFd;
use super::state::{Round, Shared, State};
use super::{Arm, Source};
use crate::defer;
use crate::memory::recycled;

/// How long callers may leave the source unpolled, and how long a stalled source is left alone.
const TICK: Duration = Duration::from_millis(1);

/// How callers reach the thread.
pub(super) struct BackgroundWaker {
    /// Whether it should drive now, without waiting for a tick in which no caller polls.
    must_take_over: AtomicBool,
    /// Whether it is asleep on the source's descriptor, where only `event` reaches it.
    is_asleep: AtomicBool,
    event: EventFd,
    thread: OnceLock<Thread>,
}

impl BackgroundWaker {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            must_take_over: false.into(),
            is_asleep: false.into(),
            event: EventFd::new()?,
            thread: OnceLock::new(),
        })
    }

    /// Makes the thread stand by, if it is asleep.
    #[cold]
    pub(super) fn stand_by(&self) {
        if self.is_asleep.swap(false, SeqCst) {
            self.event.signal();
        }
    }

    /// Makes a thread that is standing by drive.
    pub(super) fn take_over(&self) {
        self.must_take_over.store(true, SeqCst);
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }
}

enum Next {
    Drive,
    StandBy,
    /// Stand by, because the leader was woken by the same event and will get there first.
    LeaveToLeader,
    Exit,
}

pub(super) fn run<S: Source>(shared: &Shared<S>) {
    shared.background.thread.get_or_init(thread::current);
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
        thread::park_timeout(TICK);
        let must_take_over = shared.background.must_take_over.swap(false, SeqCst);
        let polled = shared.has_caller_polled.swap(false, Relaxed);
        driven |= polled;
        if must_take_over || !polled {
            return driven;
        }
    }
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
    let mut spinning_since = None;
    shared.lock().sweep_next();
    loop {
        let mut state = shared.lock();
        // It is caught under the lock, so that no caller meets a source that is half changed.
        let round = AssertUnwindSafe(|| poll_round(shared, &mut state, &mut spinning_since));
        let after = catch_unwind(round).unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            state.handle_panic(
                text.or(payload.downcast_ref().copied())
                    .unwrap_or("no message"),
            );
            AfterRound::Leave(Next::Exit)
        });
        drop(state);
        match after {
            AfterRound::PollAgain => {}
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
) -> AfterRound {
    if shared.has_caller_polled.load(Relaxed) {
        return AfterRound::Leave(Next::StandBy);
    }
    state.is_armed = false;
    let progress = state.poll_round(Round::Full, |_| false);
    if state.has_no_handles && state.source.is_settled() {
        return AfterRound::Leave(Next::Exit);
    }

    let now = Instant::now();
    let should_yield = state.end_round(now);
    if progress {
        // A caller that was just woken needs the core more than a spinner does.
        *spinning_since = (!defer::has_wakes()).then_some(now);
    } else if !spinning_since.is_some_and(|since| state.may_spin(since, now)) {
        return match state.arm() {
            Arm::Ready => AfterRound::Yield,
            Arm::Stalled => AfterRound::Sleep(Some(now + TICK)),
            Arm::Sleep(deadline) => {
                shared.background.is_asleep.store(true, SeqCst);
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
    let woken = shared.background.event.sleep(shared.fd.as_fd(), deadline);
    shared.background.is_asleep.store(false, SeqCst);
    if woken.was_signalled {
        Next::StandBy
    } else if woken.readable && shared.is_leader_asleep.load(Relaxed) {
        Next::LeaveToLeader
    } else {
        Next::Drive
    }
}
