//! Finding the largest datagram that the path carries, and noticing when it no longer does, with
//! padded pings (RFC 8899).

use std::time::{Duration, Instant};

use crate::Config;
use crate::packet::{BASE_DATAGRAM, MIN_DATAGRAM};

/// After the base, what fits, over IPv6, in a common tunnel, an Ethernet frame and a jumbo frame.
const LADDER: [usize; 4] = [BASE_DATAGRAM, 1372, 1452, Config::MAX_DATAGRAM];
/// Unanswered probes that end a search, and those that confirm a black hole. Random loss should
/// seldom pass for the second.
const SEARCH_PROBES: u8 = 3;
const BLACK_HOLE_PROBES: u8 = 4;
/// The wait before another search doubles between these. The second is PMTU_RAISE_TIMER (§5.1.1).
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// Marks the token of a probe, whose other bits are its size.
const PROBE: u64 = 1 << 63;

#[derive(Clone, Copy)]
enum State {
    /// The first full packet after `until` starts a search. Small messages never do.
    Resting {
        until: Instant,
    },
    Searching {
        due: Instant,
        probes: u8,
    },
    /// Packets of `size` keep getting lost. A probe counts against that size only if the peer is
    /// `heard` meanwhile, since an outage loses packets of every size (§4.3).
    Confirming {
        size: usize,
        due: Instant,
        probes: u8,
        heard: bool,
    },
}

pub(super) struct Mtu {
    pub(super) current: usize,
    limit: usize,
    state: State,
    pause: Duration,
}

impl Mtu {
    pub(super) fn new(now: Instant, limit: usize) -> Self {
        Self {
            current: BASE_DATAGRAM,
            limit,
            state: State::Resting { until: now },
            pause: FIRST_PAUSE,
        }
    }

    fn next_size(&self) -> Option<usize> {
        LADDER
            .into_iter()
            .map(|size| size.min(self.limit))
            .find(|&size| size > self.current)
    }

    fn search(&mut self, now: Instant) {
        self.state = match self.next_size() {
            Some(_) => State::Searching {
                due: now,
                probes: 0,
            },
            None => State::Resting {
                until: now + LONGEST_PAUSE,
            },
        };
    }

    fn rest(&mut self, now: Instant) {
        self.state = State::Resting {
            until: now + self.pause,
        };
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
    }

    /// Falls below `size`, and searches upwards from there.
    fn fall_below(&mut self, now: Instant, size: usize) {
        self.current = if size > BASE_DATAGRAM {
            BASE_DATAGRAM
        } else {
            MIN_DATAGRAM
        };
        self.pause = FIRST_PAUSE;
        self.search(now);
    }

    pub(super) fn handle_sent(&mut self, now: Instant, size: usize) {
        if size == self.current && matches!(self.state, State::Resting { until } if until <= now) {
            self.search(now);
        }
    }

    /// A packet of `size` is lost again and again.
    pub(super) fn suspect(&mut self, now: Instant, size: usize) {
        let is_confirming = matches!(self.state, State::Confirming { .. });
        if size > MIN_DATAGRAM && size <= self.current && !is_confirming {
            self.state = State::Confirming {
                size,
                due: now,
                probes: 0,
                heard: false,
            };
        }
    }

    /// The peer has been heard, and has acknowledged a datagram of `acked` bytes, which may be 0.
    pub(super) fn handle_heard(&mut self, now: Instant, acked: usize) {
        if let State::Confirming { size, heard, .. } = &mut self.state {
            *heard = true;
            if acked >= *size {
                self.state = State::Resting {
                    until: now + self.pause,
                };
            }
        }
    }

    pub(super) fn handle_pong(&mut self, now: Instant, token: u64) {
        let Ok(size) = usize::try_from(token ^ PROBE) else {
            return;
        };
        if size <= self.current {
            self.handle_heard(now, size);
        } else if size <= self.limit {
            self.current = size;
            self.search(now);
        }
    }

    /// The host has refused a datagram of `size`. Returns whether the current size fell.
    pub(super) fn handle_too_large(&mut self, now: Instant, size: usize) -> bool {
        let falls = size > MIN_DATAGRAM && size <= self.current;
        if falls {
            self.fall_below(now, size);
        } else if matches!(self.state, State::Searching { .. }) && self.next_size() == Some(size) {
            self.rest(now);
        }
        falls
    }

    /// Whether a small ping should go before the next probe, to show that the peer can be heard.
    pub(super) fn wants_ping(&self, now: Instant, last_ping: Instant) -> bool {
        matches!(self.state, State::Confirming { due, heard: true, .. } if last_ping < due && due <= now)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Resting { .. } => None,
            State::Searching { due, .. } => Some(due),
            State::Confirming { due, heard, .. } => heard.then_some(due),
        }
    }

    /// Returns whether a black hole has been confirmed, so that the current size fell.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> bool {
        if self.deadline().is_none_or(|due| due > now) {
            return false;
        }
        match self.state {
            State::Searching {
                probes: SEARCH_PROBES,
                ..
            } => self.rest(now),
            State::Confirming {
                size,
                probes: BLACK_HOLE_PROBES,
                ..
            } => {
                self.fall_below(now, size);
                return true;
            }
            _ => {}
        }
        false
    }

    /// The size and token of a probe to send now. Its loss is no sign of congestion.
    pub(super) fn poll_probe(
        &mut self,
        now: Instant,
        timeout: impl FnOnce() -> Duration,
    ) -> Option<(usize, u64)> {
        self.deadline().filter(|&due| due <= now)?;
        let next_size = self.next_size();
        let size = match &mut self.state {
            State::Searching { due, probes } if *probes < SEARCH_PROBES => {
                (*due, *probes) = (now + timeout(), *probes + 1);
                next_size?
            }
            State::Confirming {
                size,
                due,
                probes,
                heard,
            } if *probes < BLACK_HOLE_PROBES => {
                (*due, *probes, *heard) = (now + timeout(), *probes + 1, false);
                *size
            }
            _ => return None,
        };
        Some((size, PROBE | size as u64))
    }
}
