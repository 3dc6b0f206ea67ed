//! What the lock guards, and the rules that every holder of it follows.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::background::Bell;
use super::queue::TurnTimers;
use super::reactor::Reactor;
use super::sleepers::{Sleepers, Ticket};
use super::spin::Spin;
use super::{Arm, Source, Sweep};
use crate::defer;
use crate::fork::Process;

/// Armed links are looked at after this long, or this many turns, of polling busy ones.
const SWEEP_INTERVAL: Duration = Duration::from_micros(25);
const SWEEP_TURNS: u32 = 128;

pub(super) struct Shared<S> {
    /// No other process may take the lock.
    pub(super) process: Process,
    pub(super) state: Mutex<State<S>>,
    pub(super) fd: OwnedFd,
    pub(super) bell: Bell,
    pub(super) reactor: Reactor,
    /// Set by callers when they poll, and cleared by the background thread when it looks.
    pub(super) polled: AtomicBool,
    /// Whether the caller in the seat is asleep on the descriptor.
    pub(super) watched: AtomicBool,
}

pub(super) struct State<S> {
    pub(super) source: S,
    pub(super) spin: Spin,
    pub(super) armed: bool,
    pub(super) abandoned: bool,
    /// The waiter that began to drive last. It alone may sleep on the descriptor. The seat gives no
    /// right to poll, so a future that is never polled again blocks nobody by keeping it.
    pub(super) seat: Option<Ticket>,
    /// Sleeping waiters that would drive if nobody else did.
    pub(super) heirs: Sleepers,
    /// Whether an heir was woken for nothing since the background thread last looked.
    pub(super) heirs_needless: bool,
    pub(super) tickets: Ticket,
    pub(super) turn_timers: TurnTimers,
    turns_to_sweep: u32,
    last_sweep: Instant,
}

impl<S: Source> State<S> {
    pub(super) fn new(source: S, spin: Duration) -> Self {
        let now = Instant::now();
        Self {
            source,
            spin: Spin::new(spin, now),
            armed: false,
            abandoned: false,
            seat: None,
            heirs: Sleepers::default(),
            heirs_needless: false,
            tickets: Ticket::default(),
            turn_timers: TurnTimers::default(),
            turns_to_sweep: 0,
            last_sweep: now,
        }
    }

    pub(super) fn sweep_next(&mut self) {
        self.turns_to_sweep = 0;
    }

    /// Polls a few times, or glances once if `is_hurried` or the core is shared, until `finish`
    /// succeeds after a poll that did something. Returns whether any poll did something.
    #[inline]
    pub(super) fn turn(
        &mut self,
        is_hurried: bool,
        mut finish: impl FnMut(&mut S) -> bool,
    ) -> bool {
        let (polls, mut sweep) = match is_hurried || self.spin.shares_core() {
            true => (1, Sweep::Glance),
            false => (self.source.polls_per_turn(), Sweep::Hot),
        };
        if self.turns_to_sweep == 0 {
            sweep = Sweep::All;
            self.turns_to_sweep = SWEEP_TURNS;
            self.last_sweep = Instant::now();
            self.turn_timers.handle_timeout(self.last_sweep);
        }
        self.turns_to_sweep -= 1;

        let mut progress = false;
        for _ in 0..polls {
            if self.source.poll(std::mem::replace(&mut sweep, Sweep::Hot)) {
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

    /// Ends a turn that finished nothing. Returns whether the spinner should yield its core.
    pub(super) fn end_turn(&mut self, now: Instant) -> bool {
        if now - self.last_sweep >= SWEEP_INTERVAL {
            self.sweep_next();
        }
        self.spin.handle_idle(now)
    }

    pub(super) fn may_spin(&self, since: Instant, now: Instant) -> bool {
        self.spin.allows(since, now, self.source.is_transferring())
    }

    pub(super) fn arm(&mut self) -> Arm {
        let mut arm = self.source.arm();
        if let Arm::Sleep(deadline) = &mut arm {
            *deadline = (deadline
                .iter()
                .copied()
                .chain(self.turn_timers.poll_timeout()))
            .min();
        }
        self.armed = matches!(arm, Arm::Sleep(_));
        self.spin.handle_sleep();
        self.sweep_next();
        arm
    }
}

impl<S: Source> Shared<S> {
    #[inline]
    pub(super) fn lock(&self) -> Locked<'_, S> {
        let scope = defer::Scope::enter();
        Locked {
            state: self.state.lock(),
            _scope: scope,
        }
    }

    /// Locks for a caller, who may leave the source unarmed or move a deadline. The background
    /// thread must then be counting milliseconds, not sleeping on the descriptor.
    #[inline]
    pub(super) fn enter(&self) -> Locked<'_, S> {
        let mut state = self.lock();
        if state.armed {
            state.armed = false;
            self.bell.rouse();
        }
        state
    }

    /// Records that a caller is driving.
    #[inline]
    pub(super) fn note_poll(&self, state: &mut State<S>) {
        if !self.polled.load(Relaxed) {
            self.polled.store(true, Relaxed);
            state.heirs_needless = false;
            state.sweep_next();
        }
    }

    /// Ends a visit by a caller that will not drive. Whoever sleeps on the descriptor trusts an
    /// arming that the visit may have undone, so it is woken to arm again.
    #[inline]
    pub(super) fn wake_watcher(&self, state: &mut State<S>) {
        if self.watched.load(Relaxed) {
            self.watched.store(false, Relaxed);
            state.seat = None;
            state.heirs.wake_latest();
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
