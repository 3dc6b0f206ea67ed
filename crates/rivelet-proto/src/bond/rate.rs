//! How fast a rail moves bodies, from the acknowledgements that come while it has some.

use std::time::{Duration, Instant};

/// Older samples count for half after this much sending.
const HALF_LIFE: Duration = Duration::from_millis(50);
/// A rail that has been passed over for this long is measured again.
const STALE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Rate {
    /// The bytes of its bodies that are not acknowledged.
    backlog: usize,
    bytes: f64,
    seconds: f64,
    /// When the present sample began, or the last ended.
    mark: Option<Instant>,
}

impl Rate {
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.backlog
    }

    fn is_stale(&self, now: Instant) -> bool {
        self.backlog == 0 && self.mark.is_none_or(|mark| now - mark > STALE)
    }

    /// `now` is missing while there is no rail to compare with.
    #[inline]
    pub(super) fn handle_sent(&mut self, now: Option<Instant>, len: usize) {
        if now.is_some_and(|now| self.is_stale(now)) {
            (self.bytes, self.seconds) = (0.0, 0.0);
        }
        if self.backlog == 0 {
            self.mark = now;
        }
        self.backlog += len;
    }

    pub(super) fn handle_acknowledged(&mut self, now: Option<Instant>, len: usize) {
        self.backlog -= len;
        if let Some((now, mark)) = now.zip(std::mem::replace(&mut self.mark, now)) {
            let seconds = (now - mark).as_secs_f64();
            let weight = 0.5f64.powf(seconds / HALF_LIFE.as_secs_f64());
            self.bytes = self.bytes * weight + len as f64;
            self.seconds = self.seconds * weight + seconds;
        }
    }

    /// The seconds until `len` more bytes would have arrived. A rail of unknown speed gets one body at a time.
    pub(super) fn finish_time(&self, now: Instant, len: usize) -> f64 {
        if self.bytes == 0.0 || self.is_stale(now) {
            return self.backlog as f64;
        }
        (self.backlog + len) as f64 * self.seconds / self.bytes
    }
}
