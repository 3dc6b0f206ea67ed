//! The congestion window: slow start, then CUBIC, with one reduction for each round trip with loss.

use std::time::{Duration, Instant};

use super::cubic::{BETA, Cubic};
use super::pacer::Pace;
use super::pause::Pause;
use super::rtt::Rtt;
use crate::packet::BASE_DATAGRAM;

const FIRST_DATAGRAMS: usize = 10;
const LEAST_DATAGRAMS: usize = 2;
const STARVED_DATAGRAMS: usize = 20;
/// A shallow queue, or one that other flows have filled, ends slow start long before this flow has its
/// share. So until the next loss the window grows by at least this part in each round trip.
const SETTLING_GROWTH: f64 = 1.0 / 16.0;
/// CUBIC grows by the clock, so behind seconds of queue it would overshoot by half a window. While a
/// queue stands, a round trip adds at most this share, or one datagram if that is more.
const QUEUED_GROWTH: f64 = 1.0 / 16.0;

/// Bytes in a microsecond at 100 Gbit/s. More than a round trip's worth at that rate only queues in
/// the receiver's socket, where a small message must wait behind it.
const FASTEST: usize = 12_500;
const LEAST_USEFUL: usize = 512 << 10;
/// A socket drains faster than this, so a longer round trip is the path's or other flows' doing.
const LONGEST_SOCKET_QUEUE: Duration = Duration::from_millis(4);

pub(super) struct Congestion {
    pub(super) window: usize,
    pub(super) in_flight: usize,
    /// Slow start ends at this window.
    threshold: usize,
    /// The window that the path was last found to hold.
    plateau: usize,
    cubic: Option<Cubic>,
    /// Whether the window is still looking for its size after slow start.
    is_settling: bool,
    pause: Pause,
    /// Growth of less than a byte, which is kept for the next acknowledgement.
    credit: f64,
    /// Losses of transmissions before this one belong to an event that was already answered.
    recovery: u64,
    /// The most that was in flight lately. An unused window does not grow (RFC 9002 §7.8).
    peak: usize,
}

impl Congestion {
    pub(super) fn new() -> Self {
        Self {
            window: FIRST_DATAGRAMS * BASE_DATAGRAM,
            in_flight: 0,
            threshold: usize::MAX,
            plateau: 0,
            cubic: None,
            is_settling: false,
            pause: Pause::default(),
            credit: 0.0,
            recovery: 0,
            peak: 0,
        }
    }

    /// A full window still lets two datagrams out, so that an acknowledgement is not held back.
    pub(super) fn has_room(&self, datagram: usize, rtt: &Rtt) -> bool {
        if self.in_flight >= LEAST_USEFUL && rtt.recent < LONGEST_SOCKET_QUEUE {
            let useful = (rtt.least.as_micros() as usize).saturating_mul(FASTEST);
            return self.in_flight < self.window.min(useful);
        }
        self.in_flight < self.window.max(datagram + 1)
    }

    /// Whether random loss, which comes with no queue, has left so few packets in flight that the next
    /// loss may well take a timeout to find.
    pub(super) fn is_starved(&self, datagram: usize, rtt: &Rtt) -> bool {
        self.window < STARVED_DATAGRAMS * datagram && !rtt.shows_queue()
    }

    pub(super) fn pace(&self, datagram: usize, rtt: &Rtt) -> Pace {
        Pace {
            window: self.window,
            gain: if self.window < self.threshold {
                2.0
            } else {
                1.25
            },
            rtt: rtt.smoothed.unwrap_or_default(),
            least_rtt: rtt.least,
            datagram,
        }
    }

    pub(super) fn handle_sent(&mut self, bytes: usize) {
        self.in_flight += bytes;
        self.peak = self.peak.max(self.in_flight);
    }

    /// Returns whether the packet may grow the window. `order` is its place among all transmissions.
    pub(super) fn handle_acked(&mut self, bytes: usize, order: u64) -> bool {
        self.in_flight -= bytes;
        order >= self.recovery
    }

    pub(super) fn grow(&mut self, now: Instant, acked: usize, datagram: usize, rtt: &Rtt) {
        if acked == 0 || self.window > 2 * self.peak {
            return;
        }
        if self.window < self.threshold {
            self.window += acked;
            return;
        }
        if !self.pause.handle_acked(acked) {
            return;
        }
        let (window, acked, datagram) = (self.window as f64, acked as f64, datagram as f64);
        let cubic = self
            .cubic
            .get_or_insert_with(|| Cubic::new(now, window, self.plateau as f64, datagram));
        let mut growth = cubic.growth(
            now,
            rtt.smoothed.unwrap_or_default(),
            window,
            acked,
            datagram,
        );
        if rtt.shows_queue() {
            growth = growth.min(acked * QUEUED_GROWTH.max(datagram / window));
        }
        if self.is_settling {
            growth = growth.max(acked * SETTLING_GROWTH);
        }
        self.credit += growth;
        self.window += self.credit as usize;
        self.credit = self.credit.fract();
    }

    pub(super) fn handle_lost(
        &mut self,
        bytes: usize,
        order: u64,
        next_order: u64,
        datagram: usize,
        rtt: &Rtt,
    ) {
        self.in_flight -= bytes;
        if order < self.recovery {
            return;
        }
        let window = self.window as f64;
        let ends_slow_start = self.threshold == usize::MAX;
        // A loss before the window has regrown is the overshoot's aftermath, and says nothing new.
        let has_regrown = self.window - self.window / 8 > self.threshold;
        self.is_settling = ends_slow_start || (self.is_settling && !has_regrown);
        self.pause
            .handle_congestion(self.window, datagram, rtt.shows_queue());
        // Slow start has doubled the window in the round trip that the loss took to show.
        let (kept, plateau) = if ends_slow_start {
            (0.5, 0.5)
        } else if self.window < self.plateau {
            // Fast convergence makes room for a new flow (RFC 9438 §4.7).
            (BETA, (1.0 + BETA) / 2.0)
        } else {
            (BETA, 1.0)
        };
        self.plateau = (window * plateau) as usize;
        self.window = ((window * kept) as usize).max(LEAST_DATAGRAMS * datagram);
        (self.threshold, self.cubic) = (self.window, None);
        (self.recovery, self.peak) = (next_order, self.in_flight);
    }

    /// Persistent congestion: nothing got through for several timeouts (RFC 9002 §7.6).
    pub(super) fn collapse(&mut self, datagram: usize) {
        (self.window, self.cubic) = (LEAST_DATAGRAMS * datagram, None);
    }

    /// The path has changed, and how much it holds must be found anew.
    pub(super) fn restart_slow_start(&mut self) {
        (self.threshold, self.cubic) = (usize::MAX, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_path_holds_little_however_large_the_window() {
        let mut congestion = Congestion::new();
        (congestion.window, congestion.in_flight) = (8 << 20, 512 << 10);
        let has_room = |rounds: &[u64]| {
            let mut rtt = Rtt::default();
            for &micros in rounds {
                rtt.sample(Duration::from_micros(micros));
                rtt.end_round();
            }
            congestion.has_room(1200, &rtt)
        };
        assert!(!has_room(&[10]) && !has_room(&[10, 500]));
        assert!(has_room(&[100]));
        assert!(has_room(&[10, 3000, 6000]), "another flow fills a queue");
    }
}
