//! Spreading a window's packets over the round trip (RFC 9002 §7.7), with a token bucket.

use std::time::{Duration, Instant};

/// No burst is longer than this at the pacing rate, and a timer that is this late costs no throughput.
const LONGEST_BURST: Duration = Duration::from_millis(2);
/// A burst is this part of the window, so that a queue of a tenth of the round trip holds it.
const BURSTS_IN_WINDOW: usize = 16;
/// In datagrams. A smaller window is spread well enough by its acknowledgements.
const LEAST_BURST: usize = 6;
/// On a path that has lost nothing for `CAUTION`, a batch of segmentation offload may leave at once.
const BATCH: usize = 64 << 10;
const CAUTION: Duration = Duration::from_secs(1);
/// On such a path that is also shorter than this, the longest burst may. Its round trip is mostly the
/// hosts' scheduling, which says little about the rate that it takes.
const SHORT_PATH: Duration = Duration::from_micros(100);

/// What the pacing rate follows from: `gain` times the window in each round trip.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) window: usize,
    pub(super) gain: f32,
    pub(super) rtt: Duration,
    pub(super) least_rtt: Duration,
    pub(super) datagram: usize,
}

impl Pace {
    fn nanos_for(self, bytes: usize) -> i64 {
        (nanos(self.rtt) as f32 * bytes as f32 / (self.gain * self.window as f32)) as i64
    }
}

fn nanos(time: Duration) -> i64 {
    time.as_nanos() as i64
}

pub(super) struct Pacer {
    /// The nanoseconds of sending that were saved up at `updated`. A packet may leave unless it is negative.
    tokens: i64,
    updated: Instant,
    /// When to send again, if a packet is being held back.
    resume_at: Option<Instant>,
    cautious_until: Instant,
}

impl Pacer {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            tokens: 0,
            updated: now,
            resume_at: None,
            cautious_until: now,
        }
    }

    /// When the next packet may leave, which may be in the past.
    pub(super) fn next_departure(&self) -> Instant {
        self.resume_at.unwrap_or(self.updated)
    }

    fn burst(&self, now: Instant, pace: Pace) -> i64 {
        let least = if now < self.cautious_until {
            LEAST_BURST * pace.datagram
        } else if pace.least_rtt < SHORT_PATH {
            return nanos(LONGEST_BURST);
        } else {
            BATCH
        };
        let bytes = least.max(pace.window / BURSTS_IN_WINDOW);
        pace.nanos_for(bytes).min(nanos(LONGEST_BURST))
    }

    /// Whether a packet that is ready may leave now.
    pub(super) fn admits(&mut self, now: Instant, pace: Pace) -> bool {
        if self.resume_at.is_some_and(|at| at > now) {
            return false;
        }
        if now > self.updated {
            let most = match self.resume_at.take() {
                Some(_) => nanos(LONGEST_BURST),
                None => self.burst(now, pace).max(self.tokens),
            };
            self.tokens = self
                .tokens
                .saturating_add(nanos(now - self.updated))
                .min(most);
            self.updated = now;
        }
        if self.tokens < 0 {
            // Waiting for half a burst keeps batches whole and wake-ups few.
            let wait = self.burst(now, pace) / 2 - self.tokens;
            self.resume_at = Some(now + Duration::from_nanos(wait as u64));
        }
        self.tokens >= 0
    }

    pub(super) fn handle_sent(&mut self, bytes: usize, pace: Pace) {
        self.tokens = self.tokens.saturating_sub(pace.nanos_for(bytes));
    }

    pub(super) fn handle_lost(&mut self, now: Instant) {
        self.cautious_until = now + CAUTION;
        // The smaller window now holds packets back, which must not pass for a late timer.
        (self.tokens, self.resume_at) = (self.tokens.min(0), None);
    }
}
