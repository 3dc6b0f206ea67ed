//! Heartbeats and pings. Arrivals only set a flag, so that the hot path reads no clock.

use std::time::{Duration, Instant};

use super::packer::Packer;
use crate::error::{Error, ErrorKind};
use crate::frame::Record;
use crate::handshake::Negotiated;

/// How many heartbeats fit in the shorter of the two sides' timeouts.
const BEATS: u32 = 5;
/// An endpoint's heartbeats leave together, at this many moments in an interval. Fewer would wake an
/// idle endpoint less often, and hold up a busy one for longer.
const MOMENTS: u32 = 16;

pub(super) struct Liveness {
    timeout: Duration,
    interval: Duration,
    pub(super) heard: bool,
    /// The peer was heard at this time or later.
    last_heard: Instant,
    next_beat: Instant,
    /// What the moments are counted from.
    epoch: Instant,
    pings: Counter,
    pongs: Counter,
    /// The last of our pings that was answered.
    pub(super) answered: u64,
}

/// A number to send. Only the latest matters, so any count of pings takes no queue.
#[derive(Default)]
struct Counter {
    latest: u64,
    sent: u64,
}

impl Counter {
    #[inline]
    fn take_due(&mut self) -> Option<u64> {
        (std::mem::replace(&mut self.sent, self.latest) != self.latest).then_some(self.latest)
    }
}

impl Liveness {
    pub(super) fn new(now: Instant, negotiated: &Negotiated) -> Self {
        let interval = negotiated.liveness.min(negotiated.peer_liveness) / BEATS;
        Self {
            timeout: negotiated.liveness,
            interval,
            heard: false,
            last_heard: now,
            next_beat: now + interval,
            epoch: now,
            pings: Counter::default(),
            pongs: Counter::default(),
            answered: 0,
        }
    }

    pub(super) fn beat_from(&mut self, epoch: Instant) {
        self.epoch = epoch;
        self.next_beat = self.moment_before(self.next_beat);
    }

    fn moment_before(&self, time: Instant) -> Instant {
        let late = (time - self.epoch).as_nanos() % (self.interval / MOMENTS).as_nanos().max(1);
        time - Duration::from_nanos(late as u64)
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn deadline(&self) -> Instant {
        self.next_beat.min(self.last_heard + self.timeout)
    }

    /// Returns whether a heartbeat is due.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> Result<bool, Error> {
        if std::mem::take(&mut self.heard) {
            // Not the previous beat's time: this process may have been stopped since then.
            self.last_heard = now.checked_sub(self.interval).unwrap_or(now);
        }
        if now >= self.last_heard + self.timeout {
            let text = format!(
                "the peer has been silent for {:?}: it has stopped, or the network is cut",
                self.timeout
            );
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        let due = now >= self.next_beat;
        if due {
            self.next_beat = self.moment_before(now + self.interval);
        }
        Ok(due)
    }

    pub(super) fn ping(&mut self) -> u64 {
        self.pings.latest += 1;
        self.pings.latest
    }

    pub(super) fn awaits_pong(&self) -> bool {
        self.answered < self.pings.latest
    }

    pub(super) fn handle_ping(&mut self, number: u64) {
        self.pongs.latest = number;
    }

    pub(super) fn handle_pong(&mut self, number: u64) {
        self.answered = number.clamp(self.answered, self.pings.sent);
    }

    #[inline]
    pub(super) fn pack(&mut self, packer: &mut Packer<'_>) {
        if let Some(number) = self.pongs.take_due() {
            packer.put(Record::Pong(number));
        }
        if let Some(number) = self.pings.take_due() {
            packer.put(Record::Ping(number));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn many_connections_beat_at_few_moments_and_never_late() {
        let (epoch, liveness) = (Instant::now(), Duration::from_secs(10));
        let negotiated = Negotiated::symmetric(Default::default(), liveness);
        let first_beat = |opened| {
            let mut liveness = Liveness::new(epoch + Duration::from_millis(opened), &negotiated);
            liveness.beat_from(epoch);
            let first = liveness.deadline();
            assert!(liveness.handle_timeout(first).unwrap());
            let gap = liveness.deadline() - first;
            assert_eq!(gap.as_millis(), 2000);
            first
        };
        assert_eq!(BTreeSet::from_iter((0..2000).map(first_beat)).len(), 16);
    }
}
