//! Where things are in the memory. `docs/protocol.md` specifies it.

/// Records begin on cache lines, so that a short one and its header reach the reader together.
pub(crate) const LINE: usize = 64;
pub(crate) const WORD: usize = size_of::<u64>();

/// The most bytes in a record.
pub const MAX_RECORD: usize = 64 << 10;
/// A longer payload begins on a line of its own, where it is faster to copy.
const MAX_UNALIGNED: usize = 1024;

/// The least and the most offset at which a writer wraps.
pub(crate) const MIN_RING: usize = 8 << 10;
pub(crate) const MAX_RING: usize = 512 << 10;
/// The last record of a lap can overhang. The sum is a multiple of every page size.
pub(crate) const RING_SPACE: usize = MAX_RING + 2 * MAX_RECORD;

/// Processors fetch lines in pairs, so each control word has two to itself.
const CONTROL_WORD: usize = 2 * LINE;
const CONTROL: usize = 4096;
pub(crate) const SIZE: usize = CONTROL + 2 * RING_SPACE;

/// The bits of a side's sleep word.
pub(crate) const WANTS_RECORD: u64 = 1;
pub(crate) const WANTS_ROOM: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// The side that connected, and made the memory.
    Maker,
    Acceptor,
}

impl Side {
    pub(crate) fn peer(self) -> Self {
        match self {
            Self::Maker => Self::Acceptor,
            Self::Acceptor => Self::Maker,
        }
    }

    /// What it wants to be woken for.
    pub(crate) fn sleep_word(self) -> usize {
        self as usize * CONTROL_WORD
    }

    /// How many bytes of the peer's ring it has consumed.
    pub(crate) fn consumed_word(self) -> usize {
        (2 + self as usize) * CONTROL_WORD
    }

    /// The ring that it writes.
    pub(crate) fn ring(self) -> usize {
        CONTROL + self as usize * RING_SPACE
    }
}

/// A record's first word, which is written last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header(pub(crate) u64);

impl Header {
    const LEN_BITS: u32 = 22;
    const TAG_SHIFT: u32 = Self::LEN_BITS;
    const WRAPS: u64 = 1 << 30;
    /// Tells the record numbered 0 from memory that was never written.
    const PRESENT: u64 = 1 << 31;

    #[inline]
    pub(crate) fn new(number: u32, tag: u8, len: usize, wraps: bool) -> Self {
        let wraps = if wraps { Self::WRAPS } else { 0 };
        let tag = u64::from(tag) << Self::TAG_SHIFT;
        Self(u64::from(number) << 32 | Self::PRESENT | wraps | tag | len as u64)
    }

    #[inline]
    pub(crate) fn is_numbered(self, number: u32) -> bool {
        self.0 >> 31 == u64::from(number) << 1 | 1
    }

    /// Whether the next record is at the ring's start.
    #[inline]
    pub(crate) fn wraps(self) -> bool {
        self.0 & Self::WRAPS != 0
    }

    #[inline]
    pub(crate) fn tag(self) -> u8 {
        (self.0 >> Self::TAG_SHIFT) as u8
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        (self.0 % (1 << Self::LEN_BITS)) as usize
    }
}

/// Where a payload of `len` bytes begins in its record.
#[inline]
pub(crate) fn payload_offset(len: usize) -> usize {
    if len > MAX_UNALIGNED { LINE } else { WORD }
}

/// How much of the ring its record takes.
#[inline]
pub(crate) fn footprint(len: usize) -> usize {
    (payload_offset(len) + len + LINE - 1) & !(LINE - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_has_the_specified_bits() {
        let header = Header(0x0000_0009_c1c0_0100);
        assert_eq!(Header::new(9, 7, 256, true), header);
        assert_eq!((header.tag(), header.len(), header.wraps()), (7, 256, true));
        assert!(header.is_numbered(9) && !header.is_numbered(8) && !Header(0).is_numbered(0));
    }

    #[test]
    fn record_takes_whole_lines() {
        let lens = [0, 56, 57, 1024, 1025, MAX_RECORD];
        assert_eq!(lens.map(footprint), [64, 64, 128, 1088, 1152, 65_600]);
    }
}
