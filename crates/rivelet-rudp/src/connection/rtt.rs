//! Round-trip estimation (RFC 9002 §5.3) and the times that follow from it.

use std::time::Duration;

use crate::ACK_TIMEOUT;

/// The longest that a receiver holds an acknowledgement back, and the finest timer that is assumed.
pub(super) const ACK_DELAY: Duration = Duration::from_millis(1);
/// No timer backs off further, so that a dead peer's host is soon made to say so.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const FIRST_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Rtt {
    pub(super) smoothed: Option<Duration>,
    variation: Duration,
    latest: Duration,
    pub(super) least: Duration,
}

impl Rtt {
    pub(super) fn sample(&mut self, rtt: Duration) {
        self.latest = rtt;
        let Some(smoothed) = &mut self.smoothed else {
            (self.smoothed, self.variation, self.least) = (Some(rtt), rtt / 2, rtt);
            return;
        };
        self.variation = (self.variation * 3 + smoothed.abs_diff(rtt)) / 4;
        *smoothed = (*smoothed * 7 + rtt) / 8;
        self.least = self.least.min(rtt);
    }

    /// How long to wait for an answer after `expiries` waits in vain (RFC 9002 §6.2).
    pub(super) fn timeout(&self, expiries: u32) -> Duration {
        let timeout = self
            .smoothed
            .map_or(FIRST_TIMEOUT, |smoothed| {
                smoothed + (self.variation * 4).max(ACK_DELAY) + ACK_DELAY
            })
            .max(ACK_TIMEOUT);
        // Until the path's length is known, the cap could be shorter than any answer takes.
        let cap = if self.smoothed.is_some() {
            PROBE_INTERVAL
        } else {
            4 * PROBE_INTERVAL
        };
        (timeout * (1 << expiries.min(8))).min(timeout.max(cap))
    }

    /// How long a packet may lag behind a later one before it counts as lost (RFC 9002 §6.1.2).
    pub(super) fn loss_delay(&self) -> Duration {
        (self.smoothed.unwrap_or(FIRST_TIMEOUT).max(self.latest) * 9 / 8).max(ACK_DELAY)
    }
}
