//! Whether a flush should wait for more messages.
//!
//! A framework flushes whenever it has nothing to write at that instant, and on a socket each flush is
//! a system call. After a batch of requests more answers are about to follow, from tasks that are ready
//! to run. The same goes for the requests that follow a batch of answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use rivelet_core::drive::{Backoff, yield_to_other_tasks};

/// A flush waits no longer once this has passed.
const MAX_DELAY: Duration = Duration::from_micros(100);

/// Wakes a task, and tells that wake-up from its others.
#[derive(Debug)]
struct Reminder {
    task: Waker,
    has_fired: AtomicBool,
}

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        self.has_fired.store(true, Relaxed);
        self.task.wake_by_ref();
    }
}

#[derive(Debug, Default)]
pub(super) struct Coalescing {
    /// How many more messages have been received than sent, lately.
    expected: u32,
    /// Since when the flush has waited, and how many messages have come since.
    waiting: Option<(Instant, u32)>,
    /// It fires when the worker has run its other tasks.
    reminder: Option<Arc<Reminder>>,
    backoff: Backoff,
}

impl Coalescing {
    #[inline]
    pub(super) fn handle_received(&mut self) {
        self.expected = self.expected.saturating_add(1);
    }

    #[inline]
    pub(super) fn handle_sent(&mut self) {
        self.expected = self.expected.saturating_sub(1);
        if let Some((_, gained)) = &mut self.waiting {
            *gained += 1;
        }
    }

    /// After true, the task is sure to be polled again.
    #[inline]
    pub(super) fn should_wait(&mut self, cx: &Context<'_>) -> bool {
        match self.waiting {
            Some((since, gained)) => self.keeps_waiting(cx, since, gained),
            None => self.expected > 0 && self.begin_waiting(cx),
        }
    }

    fn begin_waiting(&mut self, cx: &Context<'_>) -> bool {
        if !self.backoff.is_worth_trying() {
            self.backoff.handle_miss();
            return false;
        }
        self.reminder.take_if(|it| !it.task.will_wake(cx.waker()));
        let reminder = self.reminder.get_or_insert_with(|| {
            let (task, has_fired) = (cx.waker().clone(), false.into());
            Arc::new(Reminder { task, has_fired })
        });
        reminder.has_fired.store(false, Relaxed);
        let has_yielded = yield_to_other_tasks(&mut Context::from_waker(&reminder.clone().into()));
        self.waiting = has_yielded.then(|| (Instant::now(), 0));
        has_yielded
    }

    fn keeps_waiting(&mut self, cx: &Context<'_>, since: Instant, gained: u32) -> bool {
        let is_pending =
            |it: &Arc<Reminder>| !it.has_fired.load(Relaxed) && it.task.will_wake(cx.waker());
        let is_in_time = since.elapsed() < MAX_DELAY;
        if is_in_time && self.expected > 0 && self.reminder.as_ref().is_some_and(is_pending) {
            return true;
        }
        self.waiting = None;
        // One message that came late was worth less than the time that the first waited for it.
        if gained > u32::from(!is_in_time) {
            self.backoff.handle_hit();
        } else {
            self.backoff.handle_miss();
            self.expected = 0;
        }
        false
    }
}
