//! NewReno in bytes (RFC 9002 §7), and pacing.

use std::time::{Duration, Instant};

use crate::packet::BASE_DATAGRAM;

const FIRST_DATAGRAMS: usize = 10;
const LEAST_DATAGRAMS: usize = 2;
/// What may leave at once. It must cover a timer that fires late, or the rate is never reached.
const BURST: Duration = Duration::from_millis(2);

/// Bytes in a microsecond at 100 Gbit/s. More than a round trip's worth at that rate only queues in
/// the receiver's socket, where a small message must wait behind it.
const FASTEST: usize = 12_500;
const LEAST_USEFUL: usize = 512 << 10;

pub(super) struct Congestion {
    pub(super) window: usize,
    pub(super) in_flight: usize,
    threshold: usize,
    /// Acknowledged bytes that have not yet grown the window.
    credit: usize,
    /// Losses of transmissions before this one belong to an event that was already answered.
    recovery: u64,
    /// The most that was in flight lately. An unused window does not grow (§7.8).
    peak: usize,
    /// When the last packet would have finished leaving at the pacing rate.
    paced_until: Instant,
}

impl Congestion {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            window: FIRST_DATAGRAMS * BASE_DATAGRAM,
            in_flight: 0,
            threshold: usize::MAX,
            credit: 0,
            recovery: 0,
            peak: 0,
            paced_until: now,
        }
    }

    /// A full window still lets two datagrams out, so that an acknowledgement is not held back.
    pub(super) fn has_room(&self, datagram: usize, least_rtt: Duration) -> bool {
        let useful = (least_rtt.as_micros() as usize)
            .saturating_mul(FASTEST)
            .max(LEAST_USEFUL);
        self.in_flight < self.window.min(useful).max(datagram + 1)
    }

    /// When the next packet may leave, which may be in the past.
    pub(super) fn next_departure(&self) -> Instant {
        self.paced_until
            .checked_sub(BURST)
            .unwrap_or(self.paced_until)
    }

    pub(super) fn handle_sent(&mut self, now: Instant, bytes: usize, rtt: Option<Duration>) {
        self.in_flight += bytes;
        self.peak = self.peak.max(self.in_flight);
        let gain = if self.window < self.threshold {
            2.0
        } else {
            1.25
        };
        let share = bytes as f32 / (gain * self.window as f32);
        self.paced_until = self.paced_until.max(now)
            + Duration::from_nanos((rtt.unwrap_or_default().as_nanos() as f32 * share) as u64);
    }

    /// `order` is the transmission's place among all of them.
    pub(super) fn handle_acked(&mut self, bytes: usize, order: u64, datagram: usize) {
        self.in_flight -= bytes;
        if order < self.recovery || self.window > 2 * self.peak {
            return;
        }
        if self.window < self.threshold {
            self.window += bytes;
        } else {
            self.credit += bytes;
            if self.credit >= self.window {
                self.credit -= self.window;
                self.window += datagram;
            }
        }
    }

    pub(super) fn handle_lost(
        &mut self,
        bytes: usize,
        order: u64,
        next_order: u64,
        datagram: usize,
    ) {
        self.in_flight -= bytes;
        if order >= self.recovery {
            self.recovery = next_order;
            self.window = (self.window / 2).max(LEAST_DATAGRAMS * datagram);
            (self.threshold, self.credit, self.peak) = (self.window, 0, self.in_flight);
        }
    }

    /// Nothing has got through for several timeouts (§7.6).
    pub(super) fn collapse(&mut self, datagram: usize) {
        self.threshold = self.threshold.min(self.window);
        self.window = LEAST_DATAGRAMS * datagram;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_path_holds_little_however_large_the_window() {
        let mut congestion = Congestion::new(Instant::now());
        (congestion.window, congestion.in_flight) = (8 << 20, 512 << 10);
        assert!(!congestion.has_room(1200, Duration::from_micros(10)));
        assert!(congestion.has_room(1200, Duration::from_micros(100)));
    }
}
