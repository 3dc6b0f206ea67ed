//! The thread that drives when no caller does.

use std::io;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::parker::Wakeup;
use super::state::Shared;
use super::{Arm, Source};
use crate::defer;
use crate::memory::recycled;

/// How long callers may leave the source unpolled, and how long a stalled source is left alone.
const TICK: Duration = Duration::from_millis(1);

/// Tells the thread to drive now, without waiting for a tick to pass.
pub(super) struct TakeOver;

/// How callers reach the thread.
pub(super) struct Bell {
    commands: Sender<TakeOver>,
    /// Whether the thread is asleep on the source's descriptor, where no command reaches it.
    asleep: AtomicBool,
    wakeup: Wakeup,
    thread: OnceLock<Thread>,
}

impl Bell {
    pub(super) fn new() -> io::Result<(Self, Receiver<TakeOver>)> {
        let (commands, receiver) = crossbeam_channel::bounded(1);
        Ok((
            Self {
                commands,
                asleep: false.into(),
                wakeup: Wakeup::new()?,
                thread: OnceLock::new(),
            },
            receiver,
        ))
    }

    /// Makes the thread stand by, if it is asleep.
    #[cold]
    pub(super) fn rouse(&self) {
        if self.asleep.swap(false, SeqCst) {
            self.wakeup.ring();
        }
    }

    /// Makes a thread that is standing by drive.
    pub(super) fn summon(&self) {
        // A full channel already holds this command.
        let _ = self.commands.try_send(TakeOver);
        self.thread.get().inspect(|thread| thread.unpark());
    }
}

enum Next {
    Drive,
    StandBy,
    /// Stand by, because a caller was woken by the same event and will get there first.
    LeaveToWatcher,
    Exit,
}

pub(super) fn run<S: Source>(shared: &Shared<S>, commands: &Receiver<TakeOver>) {
    shared.bell.thread.get_or_init(thread::current);
    let mut next = Next::Drive;
    loop {
        next = match next {
            Next::Drive => drive(shared),
            Next::StandBy => {
                stand_by(shared, commands);
                Next::Drive
            }
            Next::LeaveToWatcher => {
                if !stand_by(shared, commands) {
                    // The watcher is a future that is no longer polled. Stop waiting for it.
                    let mut state = shared.lock();
                    if shared.watched.swap(false, Relaxed) {
                        state.seat = None;
                    }
                }
                Next::Drive
            }
            Next::Exit => return,
        };
    }
}

/// Waits for a command, or a whole tick in which no caller polls. Returns whether any caller did.
fn stand_by<S: Source>(shared: &Shared<S>, commands: &Receiver<TakeOver>) -> bool {
    let mut driven = false;
    loop {
        // A blocking receive would first yield several times, to a caller that spins on this core.
        thread::park_timeout(TICK);
        let summoned = commands.try_recv().is_ok();
        let polled = shared.polled.swap(false, Relaxed);
        driven |= polled;
        if summoned || !polled {
            return driven;
        }
    }
}

/// Polls while there is work, then sleeps once.
fn drive<S: Source>(shared: &Shared<S>) -> Next {
    let mut spinning_since = None;
    shared.lock().sweep_next();
    loop {
        let mut state = shared.lock();
        if shared.polled.load(Relaxed) {
            return Next::StandBy;
        }
        state.armed = false;
        let progress = state.turn(false, |_| false);
        if state.abandoned && state.source.is_settled() {
            return Next::Exit;
        }

        let now = Instant::now();
        let mut should_yield = state.end_turn(now);
        if progress {
            // A caller that was just woken needs the core more than a spinner does.
            spinning_since = (!defer::has_wakes()).then_some(now);
        } else if !spinning_since.is_some_and(|since| state.may_spin(since, now)) {
            match state.arm() {
                Arm::Ready => should_yield = true,
                Arm::Stalled => {
                    drop(state);
                    return sleep(shared, Some(now + TICK));
                }
                Arm::Sleep(deadline) => {
                    shared.bell.asleep.store(true, SeqCst);
                    drop(state);
                    return sleep(shared, deadline);
                }
            }
        }
        drop(state);
        if should_yield {
            shared.yield_core();
        }
    }
}

fn sleep<S: Source>(shared: &Shared<S>, deadline: Option<Instant>) -> Next {
    recycled::trim();
    let woken = shared.bell.wakeup.sleep(shared.fd.as_fd(), deadline);
    shared.bell.asleep.store(false, SeqCst);
    if woken.rung {
        Next::StandBy
    } else if woken.readable && shared.watched.load(Relaxed) {
        Next::LeaveToWatcher
    } else {
        Next::Drive
    }
}
