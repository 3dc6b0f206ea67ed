//! How many buffers a link has: a few for good, and more only while it is busy.

use std::time::{Duration, Instant};

use rivelet_core::Region;
use rivelet_verbs::{Domain, Registered};

use super::credit::{FEWEST_RECEIVES, MOST_RECEIVES};
use super::packet::MAX_PACKET;
use super::unlocked::Unlocked;

const FEWEST_SENDS: usize = 2;
const MOST_SENDS: usize = 16;
const FEWEST: usize = FEWEST_SENDS + FEWEST_RECEIVES as usize;
const FURTHER: usize = MOST_SENDS + MOST_RECEIVES as usize - FEWEST;
/// Buffers begin on cache lines.
const STRIDE: usize = MAX_PACKET.next_multiple_of(64);
const _: () = assert!(
    FEWEST * STRIDE <= 60 << 10,
    "however it is aligned, it pins 64 KiB at most"
);

/// A link is busy after this many packets between two looks, and idle with fewer than that.
const BUSY: u32 = 32;
const IDLE: u32 = 8;
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

/// Registered buffers that have no work yet.
pub(super) struct Batch {
    pub(super) sends: Vec<Registered>,
    pub(super) receives: Vec<Registered>,
}

impl Batch {
    pub(super) fn first(domain: &Domain) -> Result<Self, rivelet_verbs::Error> {
        let memory = domain.register(Region::zeroed(FEWEST * STRIDE))?;
        Ok(Self::cut(memory, FEWEST_SENDS))
    }

    /// Like a transfer, it leaves room under the locked-memory limit for new connections.
    fn further(domain: &Domain) -> Option<Self> {
        domain.check_room(FURTHER * STRIDE).ok()?;
        let memory = domain
            .register(Region::try_zeroed(FURTHER * STRIDE).ok()?)
            .ok()?;
        Some(Self::cut(memory, MOST_SENDS - FEWEST_SENDS))
    }

    fn cut(memory: Registered, sends: usize) -> Self {
        let mut all = memory.split(STRIDE);
        Self {
            receives: all.split_off(sends),
            sends: all,
        }
    }
}

enum Size {
    Small,
    Growing(Unlocked<Option<Batch>>),
    Large,
    /// So many of the further buffers are still to be dropped.
    Shrinking(usize),
}

pub(super) struct Sizing {
    size: Size,
    packets: u32,
    last_look: Instant,
}

impl Sizing {
    pub(super) fn new() -> Self {
        Self {
            size: Size::Small,
            packets: 0,
            last_look: Instant::now(),
        }
    }

    /// Counts a packet that carries something, either way.
    #[inline]
    pub(super) fn count(&mut self, domain: &Domain) {
        self.packets = self.packets.saturating_add(1);
        if self.packets == BUSY {
            self.grow(domain);
        }
    }

    #[cold]
    fn grow(&mut self, domain: &Domain) {
        if matches!(self.size, Size::Small) {
            let domain = domain.clone();
            self.size = Size::Growing(Unlocked::start(move || Batch::further(&domain)));
        }
    }

    /// While further buffers are being pinned: whether that has finished.
    #[inline]
    pub(super) fn job(&self) -> Option<bool> {
        match &self.size {
            Size::Growing(job) => Some(job.is_done()),
            _ => None,
        }
    }

    /// Its job must have finished. If that failed, the link stays small until the next look.
    #[cold]
    pub(super) fn take_further(&mut self) -> Option<Batch> {
        let Size::Growing(job) = std::mem::replace(&mut self.size, Size::Small) else {
            unreachable!("it has a job")
        };
        job.wait().inspect(|_| self.size = Size::Large)
    }

    #[inline]
    pub(super) fn is_large(&self) -> bool {
        matches!(self.size, Size::Large)
    }

    /// Returns whether it begins to shrink, which it does only if it `may`.
    pub(super) fn look(&mut self, may: bool) -> bool {
        if self.last_look.elapsed() < BETWEEN_LOOKS {
            return false;
        }
        self.last_look = Instant::now();
        let shrinks = std::mem::take(&mut self.packets) < IDLE && self.is_large() && may;
        if shrinks {
            self.size = Size::Shrinking(FURTHER);
        }
        shrinks
    }

    /// Whether a further buffer that has come back is to be dropped.
    #[inline]
    pub(super) fn retires(&mut self) -> bool {
        match &mut self.size {
            Size::Shrinking(1) => (self.size, self.packets) = (Size::Small, 0),
            Size::Shrinking(left) => *left -= 1,
            _ => return false,
        }
        true
    }
}
