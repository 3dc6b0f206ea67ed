//! CUBIC's growth of the window between two congestion events (RFC 9438 §4).

use std::time::{Duration, Instant};

/// The share of the window that a congestion event leaves (§4.6).
pub(super) const BETA: f64 = 0.7;
/// The curve's scale, in datagrams and seconds (§5.1).
const C: f64 = 0.4;
/// The datagrams a round trip that match Reno's throughput, given `BETA` (§4.3).
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

/// One stage of congestion avoidance. Windows are in bytes, and times in seconds.
pub(super) struct Cubic {
    /// The window at which the curve levels off, W_max, and when it gets there, K.
    plateau: f64,
    plateau_time: f64,
    /// The window that Reno would have, W_est.
    reno: f64,
    elapsed: f64,
    last_growth: Instant,
}

impl Cubic {
    pub(super) fn new(now: Instant, window: f64, plateau: f64, datagram: f64) -> Self {
        let plateau = plateau.max(window);
        Self {
            plateau,
            plateau_time: ((plateau - window) / datagram / C).cbrt(),
            reno: window,
            elapsed: 0.0,
            last_growth: now,
        }
    }

    /// How much `window` grows for `acked` bytes.
    pub(super) fn growth(
        &mut self,
        now: Instant,
        rtt: Duration,
        window: f64,
        acked: f64,
        datagram: f64,
    ) -> f64 {
        // Time in which the window was not in use does not count (§5.8).
        self.elapsed += (now - self.last_growth).min(rtt).as_secs_f64();
        self.last_growth = now;

        let alpha = if self.reno < self.plateau { ALPHA } else { 1.0 };
        self.reno += alpha * datagram * acked / window;
        let time = self.elapsed + rtt.as_secs_f64() - self.plateau_time;
        let target = (C * time * time * time * datagram + self.plateau).clamp(window, 1.5 * window);
        ((target - window) * acked / window).max(self.reno - window)
    }
}
