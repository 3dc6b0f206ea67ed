//! The counters of a connection that its session cannot keep, having no clock and no link.

use std::time::{Duration, Instant};

use rivelet_proto::Traffic;

use crate::link::LinkStats;

#[derive(Default)]
pub(super) struct Meter {
    /// How long senders have waited for credit, apart from the present wait.
    stalled: Duration,
    stalled_since: Option<Instant>,
    resent_bytes: u64,
    copied_bytes: u64,
    failovers: u64,
    rtt: Option<Duration>,
}

impl Meter {
    pub(super) fn begin_stall(&mut self) {
        self.stalled_since.get_or_insert_with(Instant::now);
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.stalled_since.is_some()
    }

    pub(super) fn end_stall(&mut self) {
        if let Some(since) = self.stalled_since.take() {
            self.stalled += since.elapsed();
        }
    }

    pub(super) fn note_rtt(&mut self, rtt: Duration) {
        self.rtt = Some(rtt);
    }

    pub(super) fn note_failover(&mut self) {
        self.failovers += 1;
    }

    pub(super) fn note_link(&mut self, stats: LinkStats) {
        self.resent_bytes = stats.resent_bytes;
        self.copied_bytes = stats.copied_bytes;
        self.rtt = stats.rtt.or(self.rtt);
    }

    pub(super) fn rtt(&self) -> Option<Duration> {
        self.rtt
    }

    /// Adds its counters to the session's.
    pub(super) fn complete(&self, mut traffic: Traffic) -> Traffic {
        let present_wait = self.stalled_since.map(|since| since.elapsed());
        traffic.stalled = self.stalled + present_wait.unwrap_or_default();
        traffic.resent_bytes = self.resent_bytes;
        traffic.copied_bytes = self.copied_bytes;
        traffic.failovers = self.failovers;
        traffic
    }
}
