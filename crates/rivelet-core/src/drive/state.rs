//! What the lock guards, and the rules that every holder of it follows.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::handover::Handover;
use super::hosting::{Hosting, Rest};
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
/// About two microseconds.
const HANDOVER_SPINS: u32 = 100;

pub(super) struct Shared<S> {
    /// No other process may take the lock.
    pub(super) process: Process,
    pub(super) state: Mutex<State<S>>,
    /// How many threads have found it locked, and wait.
    pub(super) contenders: AtomicU32,
    /// The message with which the background thread panicked.
    pub(super) panic: OnceLock<Arc<str>>,
    /// The setting.
    pub(super) spin: Duration,
    pub(super) fd: OwnedFd,
    pub(super) background: Handover,
    pub(super) reactor: Reactor,
    /// Whether the leader is asleep on the descriptor.
    pub(super) is_leader_asleep: AtomicBool,
    /// Whether the driver task is.
    pub(super) is_task_watching: AtomicBool,
}

pub(super) struct State<S> {
    pub(super) source: S,
    pub(super) spin: Spin,
    pub(super) is_armed: bool,
    /// Whether the last `Driver` has been dropped.
    pub(super) has_no_handles: bool,
    pub(super) hosting: Hosting,
    /// When the source's next timer is due, if it is armed.
    pub(super) deadline: Option<Instant>,
    /// When the background thread will next look, while it takes long ticks.
    pub(super) long_tick_ends: Option<Instant>,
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
            hosting: Hosting::default(),
            deadline: None,
            long_tick_ends: None,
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
                if finish(&mut self.source) || defer::wakes() > 0 {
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
        self.spin.allows(since, now, false)
            || self
                .spin
                .allows_for_peers(since, now, self.source.arming_cost())
            || (self.spin.allows(since, now, true) && self.source.is_transferring())
    }

    pub(super) fn arm(&mut self) -> Arm {
        let arm = self.source.arm();
        let arm = arm.and(Arm::Sleep(self.turn_timers.poll_timeout()));
        self.is_armed = matches!(arm, Arm::Sleep(_));
        if let Arm::Sleep(deadline) = arm {
            self.deadline = deadline;
        }
        self.spin.handle_sleep();
        self.sweep_next();
        arm
    }

    pub(super) fn wake_everyone(&mut self) {
        self.hosting.waiters.wake_all();
        self.hosting.dismiss();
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
            state: self
                .state
                .try_lock()
                .unwrap_or_else(|| self.lock_contended()),
            _scope: scope,
        }
    }

    #[cold]
    fn lock_contended(&self) -> MutexGuard<'_, State<S>> {
        self.contenders.fetch_add(1, Relaxed);
        let state = self.state.lock();
        self.contenders.fetch_sub(1, Relaxed);
        state
    }

    /// A spinner calls this between rounds. It would otherwise lock again before anyone else could.
    #[inline]
    pub(super) fn let_others_lock(&self) {
        for _ in 0..HANDOVER_SPINS {
            if self.contenders.load(Relaxed) == 0 {
                return;
            }
            std::hint::spin_loop();
        }
        std::thread::yield_now();
    }

    #[inline(always)]
    pub(super) fn is_usable(&self) -> bool {
        self.process.check().is_ok() && self.panic.get().is_none()
    }

    /// Locks for a caller that changes nothing of the source.
    #[inline]
    pub(super) fn lock_if_usable(&self) -> Result<Locked<'_, S>, Unusable> {
        self.process.check()?;
        let state = self.lock();
        if let Some(message) = self.panic.get() {
            std::hint::cold_path();
            return Err(Unusable::Panicked(message.clone()));
        }
        Ok(state)
    }

    /// Locks for a caller, who may leave the source unarmed or move a deadline (invariant 2).
    #[inline]
    pub(super) fn enter(&self) -> Result<Locked<'_, S>, Unusable> {
        let mut state = self.lock_if_usable()?;
        self.disarm(&mut state);
        Ok(state)
    }

    #[inline]
    pub(super) fn disarm(&self, state: &mut State<S>) {
        if state.is_armed {
            state.is_armed = false;
            self.background.stand_by();
        }
    }

    /// Records that a caller is driving.
    #[inline]
    pub(super) fn note_poll(&self, state: &mut State<S>) {
        if self.background.note_poll() {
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
        self.wake_watching_task(state);
    }

    #[inline]
    pub(super) fn wake_watching_task(&self, state: &mut State<S>) {
        if state.hosting.is_watching() {
            self.is_task_watching.store(false, Relaxed);
            state.hosting.wake();
        }
    }

    /// Records how the driver task rests, or that it runs.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "there is no task"))]
    pub(super) fn set_rest(&self, state: &mut State<S>, rest: Option<(Rest, &Waker)>) {
        if matches!(rest, Some((Rest::Idle, _))) && state.long_tick_ends.take().is_some() {
            self.background.look_again();
        }
        state.hosting.set_rest(rest);
        (self.is_task_watching).store(state.hosting.is_watching(), Relaxed);
    }

    /// The driver task has no timer, so the background thread must be awake by `deadline`.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "there is no task"))]
    pub(super) fn leave_deadline(&self, state: &mut State<S>, deadline: Option<Instant>) {
        let is_too_late = |ends: &mut Instant| deadline.is_some_and(|at| at < *ends);
        if state.long_tick_ends.take_if(is_too_late).is_some() {
            self.background.look_again();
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
