//! One rail's counts, and the signals that it owes.

use std::collections::VecDeque;
use std::time::Duration;

use super::health::Health;
use super::rate::Rate;
use super::signal::Signal;
use crate::link_io::LinkProfile;

/// Frames are acknowledged beside other traffic once they count for this much, and at once at that.
const ACK_IN_PASSING: usize = 32 << 10;
const ACK_AT_ONCE: usize = 1 << 20;

/// What both sides call a rail. The dialler never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RailId(pub u32);

/// What a rail may carry. Only the rails of the best tier that has any carry the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// It is on the transport that the handshake chose.
    Best,
    Fallback,
    /// Its transport is not allowed, so it carries only signals and the last notice.
    Signalling,
}

pub struct RailSpec {
    pub id: RailId,
    /// For the log.
    pub name: String,
    pub tier: Tier,
    /// Whether it ends when the peer's process does.
    pub is_socket: bool,
    /// How long its handshake took, which tells how slow the path and the hosts are.
    pub setup_time: Duration,
    pub profile: LinkProfile,
}

/// The bytes of the session's frames and their bodies, counting those that went again.
#[derive(Clone, Copy, Debug, Default)]
pub struct RailCounters {
    pub sent: u64,
    pub received: u64,
}

pub(super) struct Rail {
    pub(super) spec: RailSpec,
    pub(super) health: Health,
    pub(super) rate: Rate,
    pub(super) counters: RailCounters,
    /// The numbers of the frames that it has been given, from the `acknowledged`-th on.
    pub(super) in_flight: VecDeque<u64>,
    pub(super) acknowledged: u64,
    /// How many outgoing bodies its link has.
    pub(super) bodies_out: usize,
    /// How many of the last frames in flight, and which bytes of bodies, no probe follows.
    pub(super) unprobed: (usize, usize),
    /// The probe whose answer shows that the rail has outlived the last loss of another.
    pub(super) proof: Option<u32>,
    pub(super) drops: VecDeque<Signal>,
    pub(super) acks: Acks,
}

impl Rail {
    pub(super) fn new(spec: RailSpec, patience: Duration) -> Self {
        Self {
            spec,
            health: Health::new(patience),
            rate: Rate::default(),
            counters: RailCounters::default(),
            in_flight: VecDeque::new(),
            acknowledged: 0,
            bodies_out: 0,
            unprobed: (0, 0),
            proof: None,
            drops: VecDeque::new(),
            acks: Acks::default(),
        }
    }

    #[inline]
    pub(super) fn has_signal(&self, oldest_fetch: impl FnOnce() -> Option<u64>) -> bool {
        self.health.is_probe_due() || !self.drops.is_empty() || self.acks.is_due(oldest_fetch)
    }

    /// There must [be one](Self::has_signal).
    pub(super) fn take_signal(&mut self, oldest_fetch: Option<u64>) -> Signal {
        if let Some(drop) = self.drops.pop_front() {
            drop
        } else if self.acks.is_due(|| oldest_fetch) {
            self.acks.report(oldest_fetch)
        } else {
            self.unprobed = (0, 0);
            Signal::Probe(self.health.take_probe())
        }
    }
}

/// What a rail has brought, and how much of that the peer has been told.
#[derive(Default)]
pub(super) struct Acks {
    seen: u64,
    reported: u64,
    /// How many had come when the last probe did.
    wanted: u64,
    probe: u32,
    /// The size of what has come since the last report.
    owed: usize,
    is_urgent: bool,
}

impl Acks {
    /// Returns how many came before it.
    #[inline]
    pub(super) fn handle_frame(&mut self, size: usize) -> u64 {
        self.owed += size;
        self.seen += 1;
        self.seen - 1
    }

    pub(super) fn handle_probe(&mut self, probe: u32) {
        (self.probe, self.wanted, self.is_urgent) = (probe, self.seen, true);
    }

    pub(super) fn hasten(&mut self) {
        self.is_urgent = true;
    }

    /// Another frame is leaving anyway.
    #[inline]
    pub(super) fn handle_traffic(&mut self) {
        self.is_urgent |= self.owed >= ACK_IN_PASSING;
    }

    #[inline]
    fn is_due(&self, oldest_fetch: impl FnOnce() -> Option<u64>) -> bool {
        self.is_urgent
            || ((self.reported < self.wanted || self.owed >= ACK_AT_ONCE)
                && self.reported < oldest_fetch().unwrap_or(self.seen))
    }

    fn report(&mut self, oldest_fetch: Option<u64>) -> Signal {
        (self.reported, self.is_urgent) = (oldest_fetch.unwrap_or(self.seen), false);
        // What is still arriving stays owed, or the peer could fill its window and wait for good.
        if std::mem::take(&mut self.owed) >= ACK_AT_ONCE {
            self.wanted = self.seen;
        }
        Signal::Ack {
            frames: self.reported,
            probe: self.probe,
        }
    }
}
