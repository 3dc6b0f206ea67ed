//! How callers and the background thread pass the source between them.
//!
//! It is generic over its primitives so that `loom` can check it.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

use super::parker::EventFd;

pub(super) trait Flag: Default {
    fn load(&self, order: Ordering) -> bool;

    fn swap(&self, value: bool, order: Ordering) -> bool;
}

impl Flag for AtomicBool {
    #[inline]
    fn load(&self, order: Ordering) -> bool {
        self.load(order)
    }

    #[inline]
    fn swap(&self, value: bool, order: Ordering) -> bool {
        self.swap(value, order)
    }
}

/// The thread's two ways of waiting. Either ends at once if it was ended before it began.
pub(super) trait Alarms {
    /// Ends a sleep on the descriptor.
    fn end_sleep(&self);

    fn tick(&self, length: Duration);

    fn end_tick(&self);
}

pub(super) struct SystemAlarms {
    pub(super) event: EventFd,
    pub(super) thread: OnceLock<Thread>,
}

impl SystemAlarms {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            event: EventFd::new()?,
            thread: OnceLock::new(),
        })
    }
}

impl Alarms for SystemAlarms {
    fn end_sleep(&self) {
        self.event.signal();
    }

    fn tick(&self, length: Duration) {
        thread::park_timeout(length);
    }

    fn end_tick(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }
}

pub(super) struct Handover<F = AtomicBool, A = SystemAlarms> {
    /// Whether the thread should drive now, without waiting for a tick in which no caller polls.
    must_take_over: F,
    /// Whether it is asleep on the source's descriptor.
    is_asleep: F,
    /// Set by callers when they poll, and cleared at each tick.
    has_caller_polled: F,
    pub(super) alarms: A,
}

/// What happened during a tick.
pub(super) struct Tick {
    pub(super) must_take_over: bool,
    pub(super) has_caller_polled: bool,
}

impl<F: Flag, A: Alarms> Handover<F, A> {
    pub(super) fn new(alarms: A) -> Self {
        Self {
            must_take_over: F::default(),
            is_asleep: F::default(),
            has_caller_polled: F::default(),
            alarms,
        }
    }

    /// Makes the thread stand by, if it is asleep. Whoever finds the source armed calls it, under the lock.
    #[cold]
    pub(super) fn stand_by(&self) {
        if self.is_asleep.swap(false, SeqCst) {
            self.alarms.end_sleep();
        }
    }

    /// Makes a thread that is standing by drive.
    pub(super) fn take_over(&self) {
        self.must_take_over.swap(true, SeqCst);
        self.look_again();
    }

    /// Ends the tick of a thread that is standing by.
    pub(super) fn look_again(&self) {
        self.alarms.end_tick();
    }

    /// Records that a caller is driving, and returns whether it is the first to since the last tick.
    #[inline]
    pub(super) fn note_poll(&self) -> bool {
        !self.has_caller_polled() && !self.has_caller_polled.swap(true, Relaxed)
    }

    #[inline]
    pub(super) fn has_caller_polled(&self) -> bool {
        self.has_caller_polled.load(Relaxed)
    }

    /// The thread calls it under the lock with which it armed the source.
    pub(super) fn begin_sleep(&self) {
        self.is_asleep.swap(true, SeqCst);
    }

    pub(super) fn end_sleep(&self) {
        self.is_asleep.swap(false, SeqCst);
    }

    pub(super) fn tick(&self, length: Duration) -> Tick {
        self.alarms.tick(length);
        // In this order, a poll that came before a request to take over cannot outlive it.
        Tick {
            must_take_over: self.must_take_over.swap(false, SeqCst),
            has_caller_polled: self.has_caller_polled.swap(false, Relaxed),
        }
    }
}

/// No tick of the model ever runs out, so a request that is lost shows as a deadlock.
#[cfg(test)]
mod model {
    use std::sync::Arc;

    use loom::sync::atomic::AtomicBool;
    use loom::sync::{Condvar, Mutex};

    use super::*;

    impl Flag for AtomicBool {
        fn load(&self, order: Ordering) -> bool {
            self.load(order)
        }

        fn swap(&self, value: bool, order: Ordering) -> bool {
            self.swap(value, order)
        }
    }

    #[derive(Default)]
    struct Event(Mutex<bool>, Condvar);

    impl Event {
        fn set(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }

        fn wait(&self) {
            let mut is_set = self.0.lock().unwrap();
            while !std::mem::take(&mut *is_set) {
                is_set = self.1.wait(is_set).unwrap();
            }
        }
    }

    #[derive(Default)]
    struct ModelAlarms {
        sleep: Event,
        tick: Event,
    }

    impl Alarms for ModelAlarms {
        fn end_sleep(&self) {
            self.sleep.set();
        }

        fn tick(&self, _: Duration) {
            self.tick.wait();
        }

        fn end_tick(&self) {
            self.tick.set();
        }
    }

    #[derive(Default)]
    struct State {
        is_armed: bool,
        /// What waiters have left, and what of that the background thread has done.
        left: usize,
        done: usize,
    }

    struct Model {
        handover: Handover<AtomicBool, ModelAlarms>,
        state: Mutex<State>,
        progress: Event,
    }

    impl Model {
        /// It polls in vain, leaves work that no descriptor will announce, and hands over.
        fn wait(&self) {
            let mut state = self.state.lock().unwrap();
            if std::mem::take(&mut state.is_armed) {
                self.handover.stand_by();
            }
            self.handover.note_poll();
            state.left += 1;
            self.handover.take_over();
        }

        fn stand_by(&self) {
            loop {
                let tick = self.handover.tick(Duration::MAX);
                if tick.must_take_over || !tick.has_caller_polled {
                    return;
                }
            }
        }

        fn run_background(&self, total: usize) {
            loop {
                let mut state = self.state.lock().unwrap();
                if !self.handover.has_caller_polled() {
                    if state.done < state.left {
                        self.progress.set();
                    }
                    (state.done, state.is_armed) = (state.left, true);
                    if state.done == total {
                        return;
                    }
                    self.handover.begin_sleep();
                    drop(state);
                    self.handover.alarms.sleep.wait();
                    self.handover.end_sleep();
                } else {
                    drop(state);
                }
                self.stand_by();
            }
        }
    }

    fn check(waiters: fn(&Arc<Model>)) {
        let mut checker = loom::model::Builder::new();
        checker.preemption_bound = Some(3);
        checker.check(move || {
            let model = Arc::new(Model {
                handover: Handover::new(ModelAlarms::default()),
                state: Mutex::default(),
                progress: Event::default(),
            });
            let driven = model.clone();
            let background = loom::thread::spawn(move || driven.run_background(2));
            waiters(&model);
            background.join().unwrap();
            assert_eq!(model.state.lock().unwrap().done, 2);
        });
    }

    #[test]
    fn background_thread_takes_over_again_as_it_falls_asleep() {
        check(|model| {
            model.wait();
            model.progress.wait();
            model.wait();
        });
    }

    #[test]
    fn background_thread_takes_over_from_two_waiters_at_once() {
        check(|model| {
            let other = model.clone();
            let other = loom::thread::spawn(move || other.wait());
            model.wait();
            other.join().unwrap();
        });
    }
}
