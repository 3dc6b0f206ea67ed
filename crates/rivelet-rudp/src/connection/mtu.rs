//! Finding the largest datagram that the path carries, with padded pings (RFC 8899).

use std::time::{Duration, Instant};

use crate::Config;
use crate::packet::BASE_DATAGRAM;

/// What fits, over IPv6, in a common tunnel, an Ethernet frame and a jumbo frame.
const LADDER: [usize; 3] = [1372, 1452, Config::MAX_DATAGRAM];
const TRIES: u8 = 3;
/// Marks the token of a probe, whose other bits are its size.
const PROBE: u64 = 1 << 63;

pub(super) struct Mtu {
    pub(super) current: usize,
    limit: usize,
    tries_left: u8,
    /// Nothing is probed until a message needs more than one packet.
    due: Option<Instant>,
}

impl Mtu {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            current: BASE_DATAGRAM,
            limit,
            tries_left: TRIES,
            due: None,
        }
    }

    fn next_size(&self) -> Option<usize> {
        LADDER
            .into_iter()
            .map(|size| size.min(self.limit))
            .find(|&size| size > self.current && self.tries_left > 0)
    }

    pub(super) fn start(&mut self, now: Instant) {
        self.due.get_or_insert(now);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due.filter(|_| self.next_size().is_some())
    }

    /// The size and token of a probe to send now. Its loss is no sign of congestion.
    pub(super) fn poll_probe(
        &mut self,
        now: Instant,
        timeout: impl FnOnce() -> Duration,
    ) -> Option<(usize, u64)> {
        let size = self
            .next_size()
            .filter(|_| self.due.is_some_and(|due| due <= now))?;
        self.tries_left -= 1;
        self.due = Some(now + timeout());
        Some((size, PROBE | size as u64))
    }

    pub(super) fn handle_pong(&mut self, now: Instant, token: u64) {
        let size = (token ^ PROBE) as usize;
        if token & PROBE != 0 && (self.current + 1..=self.limit).contains(&size) {
            *self = Self {
                current: size,
                due: Some(now),
                ..Self::new(self.limit)
            };
        }
    }
}
