//! Round-trip estimation (RFC 9002 §5.3) and the times that follow from it.

use std::time::Duration;

use crate::ACK_TIMEOUT;

/// The longest that a receiver holds an acknowledgement back, and the finest timer that is assumed.
pub(super) const ACK_DELAY: Duration = Duration::from_millis(1);
const FIRST_TIMEOUT: Duration = Duration::from_millis(100);
/// The probe timeout backs off to this, or to four times its base if that is more. A path that
/// comes back is then in use again well within a liveness timeout.
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// A smaller rise in the round trip can be the scheduler's doing.
const NOISE: Duration = Duration::from_millis(4);
/// A smaller delay can be the hosts' own.
const SHORTEST_QUEUE: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Rtt {
    pub(super) smoothed: Option<Duration>,
    variation: Duration,
    latest: Duration,
    /// The least sample since the path last grew longer.
    pub(super) least: Duration,
    /// The least sample of the last whole round, which no single late acknowledgement can raise.
    pub(super) recent: Duration,
    /// A decaying maximum of `recent`, which remembers a queue that has just drained.
    highest: Duration,
    least_in_round: Option<Duration>,
}

impl Rtt {
    pub(super) fn sample(&mut self, rtt: Duration) {
        self.latest = rtt;
        self.least_in_round = Some(self.least_in_round.map_or(rtt, |least| least.min(rtt)));
        let Some(smoothed) = &mut self.smoothed else {
            (self.smoothed, self.variation) = (Some(rtt), rtt / 2);
            (self.least, self.recent, self.highest) = (rtt, rtt, rtt);
            return;
        };
        self.variation = (self.variation * 3 + smoothed.abs_diff(rtt)) / 4;
        *smoothed = (*smoothed * 7 + rtt) / 8;
        self.least = self.least.min(rtt);
    }

    /// A packet sent after the last round ended has been acknowledged. Returns whether the round trip
    /// is over twice what it has lately been, which this flow's own queue does not explain.
    pub(super) fn end_round(&mut self) -> bool {
        let Some(least) = self.least_in_round.take() else {
            return false;
        };
        let has_jumped = least > 2 * self.highest + NOISE;
        self.highest = least.max(self.highest - self.highest / 8);
        self.recent = least;
        if has_jumped {
            self.least = least;
        }
        has_jumped
    }

    /// Whether packets wait in a queue somewhere on the path.
    pub(super) fn shows_queue(&self) -> bool {
        self.recent > self.least + self.least / 8 + SHORTEST_QUEUE
    }

    /// The probe timeout after `expiries` in a row (RFC 9002 §6.2).
    pub(super) fn timeout(&self, expiries: u32) -> Duration {
        let base = match self.smoothed {
            Some(smoothed) => smoothed + (self.variation * 4).max(ACK_DELAY) + ACK_DELAY,
            None => FIRST_TIMEOUT,
        }
        .max(ACK_TIMEOUT);
        if expiries == 0 {
            return base;
        }
        (base * (1 << expiries.min(8))).min(LONGEST_BACKOFF.max(4 * base))
    }

    /// How long a packet may lag behind a later one before it is overdue (RFC 9002 §6.1.2).
    pub(super) fn reordering_window(&self) -> Duration {
        self.smoothed.unwrap_or(FIRST_TIMEOUT).max(self.latest) * 9 / 8
    }

    /// How long before it counts as lost.
    pub(super) fn loss_delay(&self) -> Duration {
        self.reordering_window().max(ACK_DELAY)
    }
}
