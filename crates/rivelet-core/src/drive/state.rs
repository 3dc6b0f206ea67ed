//! What the lock guards, and the rules that every holder of it follows.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::background::BackgroundWaker;
use super::queue::TurnTimers;
use super::reactor::Reactor;
use super::sleepers::{Sleepers, Ticket};
use super::spin::Spin;
use super::{Arm, Source, Sweep, Unusable};
use crate::defer;
use crate::fork::Process;

/// What is armed is looked at after this long, or this many rounds, of polling what is busy.
const SWEEP_INTERVAL: Duration = Duration::from_micros(25);
const SWEEP_ROUNDS: u32 = 128;

pub(super) struct Shared<S> {
    /// No other process may take the lock.
    pub(super) process: Process,
    pub(super) state: Mutex<State<S>>,
    pub(super) fd: OwnedFd,
    pub(super) background: BackgroundWaker,
    pub(super) reactor: Reactor,
    /// Set by callers when they poll. The background thread clears it at each tick.
    pub(super) has_caller_polled: AtomicBool,
    /// Whether the leader is asleep on the descriptor.
    pub(super) is_leader_asleep: AtomicBool,
}

pub(super) struct State<S> {
    pub(super) source: S,
    pub(super) spin: Spin,
    pub(super) is_armed: bool,
    /// Whether the last `Driver` has been dropped.
    pub(super) has_no_handles: bool,
    /// The message with which the background thread panicked.
    panic: Option<Arc<str>>,
    pub(super) leader: Option<Ticket>,
    /// Sleeping waiters that would lead if nobody else did.
    pub(super) followers: Sleepers,
    /// The other sleeping waiters, which only a panic wakes from here.
    pub(super) bystanders: Sleepers,
    /// Set when a follower is promoted and finds another waiter driving, so that no more are woken
    /// for nothing. It is cleared at the first poll after each tick of the background thread.
    pub(super) is_promotion_futile: bool,
    pub(super) tickets: Ticket,
    pub(super) turn_timers: TurnTimers,
    rounds_to_sweep: u32,
    last_sweep: Instant,
}

/// How many polls a round has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Round {
    OnePoll,
    /// As many as take about a microsecond, unless the core is shared.
    Full,
}

impl<S: Source> State<S> {
    pub(super) fn new(source: S, spin: Duration) -> Self {
        let now = Instant::now();
        Self {
            source,
            spin: Spin::new(spin, now),
            is_armed: false,
            has_no_handles: false,
            panic: None,
            leader: None,
            followers: Sleepers::default(),
            bystanders: Sleepers::default(),
            is_promotion_futile: false,
            tickets: Ticket::default(),
            turn_timers: TurnTimers::default(),
            rounds_to_sweep: 0,
            last_sweep: now,
        }
    }

    pub(super) fn sweep_next(&mut self) {
        self.rounds_to_sweep = 0;
    }

    /// Polls for one round, or until `finish` succeeds after a poll that did something. Returns
    /// whether any poll did something.
    #[inline]
    pub(super) fn poll_round(
        &mut self,
        round: Round,
        mut finish: impl FnMut(&mut S) -> bool,
    ) -> bool {
        let (polls, mut sweep) = if round == Round::OnePoll || self.spin.shares_core() {
            (1, Sweep::Once)
        } else {
            (self.source.polls_per_round(), Sweep::Active)
        };
        if self.rounds_to_sweep == 0 {
            sweep = Sweep::All;
            self.rounds_to_sweep = SWEEP_ROUNDS;
            self.last_sweep = Instant::now();
            self.turn_timers.handle_timeout(self.last_sweep);
        }
        self.rounds_to_sweep -= 1;

        let mut progress = false;
        for _ in 0..polls {
            if self
                .source
                .poll(std::mem::replace(&mut sweep, Sweep::Active))
            {
                progress = true;
                self.spin.handle_progress(Instant::now);
                if finish(&mut self.source) || defer::has_wakes() {
                    self.spin.handle_interest();
                    break;
                }
            }
        }
        progress
    }

    /// Ends a round that finished nothing. Returns whether the spinner should yield its core.
    pub(super) fn end_round(&mut self, now: Instant) -> bool {
        if now - self.last_sweep >= SWEEP_INTERVAL {
            self.sweep_next();
        }
        self.spin.handle_idle(now)
    }

    pub(super) fn may_spin(&self, since: Instant, now: Instant) -> bool {
        self.spin.allows(since, now, self.source.is_transferring())
    }

    pub(super) fn arm(&mut self) -> Arm {
        let arm = self.source.arm();
        let arm = arm.and(Arm::Sleep(self.turn_timers.poll_timeout()));
        self.is_armed = matches!(arm, Arm::Sleep(_));
        self.spin.handle_sleep();
        self.sweep_next();
        arm
    }

    /// Makes every call fail from now on, and wakes those that wait.
    pub(super) fn handle_panic(&mut self, message: &str) {
        self.panic = Some(message.into());
        self.followers.wake_all();
        self.bystanders.wake_all();
    }
}

impl<S: Source> Shared<S> {
    /// Locks without any check. It is for the background thread, and for what spares the source.
    #[inline]
    pub(super) fn lock(&self) -> Locked<'_, S> {
        let scope = defer::Scope::enter();
        Locked {
            state: self.state.lock(),
            _scope: scope,
        }
    }

    /// Locks for a caller that changes nothing of the source.
    #[inline]
    pub(super) fn lock_if_usable(&self) -> Result<Locked<'_, S>, Unusable> {
        self.process.check()?;
        let state = self.lock();
        if let Some(message) = &state.panic {
            std::hint::cold_path();
            return Err(Unusable::Panicked(message.clone()));
        }
        Ok(state)
    }

    /// Locks for a caller, who may leave the source unarmed or move a deadline (invariant 2).
    #[inline]
    pub(super) fn enter(&self) -> Result<Locked<'_, S>, Unusable> {
        let mut state = self.lock_if_usable()?;
        if state.is_armed {
            state.is_armed = false;
            self.background.stand_by();
        }
        Ok(state)
    }

    /// Records that a caller is driving.
    #[inline]
    pub(super) fn note_poll(&self, state: &mut State<S>) {
        if !self.has_caller_polled.load(Relaxed) {
            self.has_caller_polled.store(true, Relaxed);
            state.is_promotion_futile = false;
            state.sweep_next();
        }
    }

    /// Ends a visit by a caller that will not drive. The visit may have undone the arming that a
    /// sleeping leader trusts, so a waiter is woken to arm again (invariant 3).
    #[inline]
    pub(super) fn wake_sleeping_leader(&self, state: &mut State<S>) {
        if self.is_leader_asleep.load(Relaxed) {
            self.is_leader_asleep.store(false, Relaxed);
            state.leader = None;
            state.followers.wake_latest();
        }
    }

    pub(super) fn yield_core(&self) {
        let before = Instant::now();
        std::thread::yield_now();
        let now = Instant::now();
        self.lock().spin.handle_yield(before, now);
    }
}

/// The lock. Its fields drop in order, so deferred jobs run after it is released.
pub(super) struct Locked<'a, S> {
    state: MutexGuard<'a, State<S>>,
    _scope: defer::Scope,
}

impl<S> Deref for Locked<'_, S> {
    type Target = State<S>;

    #[inline]
    fn deref(&self) -> &State<S> {
        &self.state
    }
}

impl<S> DerefMut for Locked<'_, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State<S> {
        &mut self.state
    }
}
