//! Whether a rail still works. Traffic only sets flags, and a tick reads them.
//!
//! A rail that was busy and falls quiet is probed. Its silence alone proves nothing, since the peer may
//! have stalled. So it is dead only after another rail has been heard throughout its patience.

use std::time::{Duration, Instant};

pub(super) struct Health {
    patience: Duration,
    pub(super) is_heard: bool,
    was_heard_since_beat: bool,
    /// Whether more than a heartbeat has passed since the last probe.
    pub(super) is_busy: bool,
    is_probe_due: bool,
    /// The last probe that was sent, and the last that was answered.
    asked: u32,
    answered: u32,
    silent_since: Option<Instant>,
    /// When another rail was first heard during that silence.
    witnessed_since: Option<Instant>,
}

impl Health {
    pub(super) fn new(patience: Duration) -> Self {
        Self {
            patience,
            is_heard: false,
            was_heard_since_beat: true,
            is_busy: false,
            is_probe_due: false,
            asked: 0,
            answered: 0,
            silent_since: None,
            witnessed_since: None,
        }
    }

    /// Returns the number of a probe that is yet to be sent.
    pub(super) fn probe(&mut self) -> u32 {
        self.is_probe_due = true;
        self.asked.wrapping_add(1)
    }

    #[inline]
    pub(super) fn is_probing(&self) -> bool {
        self.asked != self.answered
    }

    pub(super) fn probe_unless_probing(&mut self) {
        self.is_probe_due |= !self.is_probing();
    }

    #[inline]
    pub(super) fn is_probe_due(&self) -> bool {
        self.is_probe_due
    }

    pub(super) fn take_probe(&mut self) -> u32 {
        (self.is_probe_due, self.is_busy) = (false, false);
        self.asked = self.asked.wrapping_add(1);
        self.asked
    }

    /// Returns whether such a probe can have been answered.
    pub(super) fn handle_answer(&mut self, probe: u32) -> bool {
        let open = self.asked.wrapping_sub(self.answered);
        probe.wrapping_sub(std::mem::replace(&mut self.answered, probe)) <= open
    }

    pub(super) fn has_answered(&self, probe: u32) -> bool {
        self.answered.wrapping_sub(probe) as i32 >= 0
    }

    pub(super) fn needs_watching(&self) -> bool {
        self.is_busy || self.is_probe_due || self.is_probing()
    }

    /// Returns whether it has been heard since the last tick.
    pub(super) fn tick(&mut self, now: Instant) -> bool {
        let is_heard = std::mem::take(&mut self.is_heard);
        if is_heard {
            self.was_heard_since_beat = true;
            (self.silent_since, self.witnessed_since) = (None, None);
        } else if self.needs_watching() {
            self.silent_since.get_or_insert(now);
            self.probe_unless_probing();
        }
        is_heard
    }

    pub(super) fn handle_heartbeat(&mut self) {
        let was_heard = std::mem::take(&mut self.was_heard_since_beat);
        if std::mem::take(&mut self.is_heard) {
            (self.silent_since, self.witnessed_since) = (None, None);
        } else {
            self.is_busy |= !was_heard;
        }
    }

    pub(super) fn silence(&self, now: Instant) -> Duration {
        self.silent_since.map_or(Duration::ZERO, |it| now - it)
    }

    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        self.silence(now) >= self.patience
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.witnessed_since.is_some() && !self.is_heard
    }

    /// Another rail has been heard. Returns whether that shows this one to be dead, which takes its
    /// patience, and `at_least`.
    pub(super) fn handle_witness(&mut self, now: Instant, at_least: Duration) -> bool {
        !self.silence(now).is_zero()
            && now - *self.witnessed_since.get_or_insert(now) >= self.patience.max(at_least)
    }
}
