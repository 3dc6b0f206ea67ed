//! The reading end of a ring. It reads each header once, and believes none of it unchecked.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Error;
use crate::layout::{Header, MAX_RECORD, MAX_RING, Side, footprint, payload_offset};
use crate::memory::Memory;

/// The reader's position is published at least this often, in bytes.
const PUBLISH_INTERVAL: u64 = 1024;

#[derive(Debug)]
pub(crate) struct Reader {
    ring: usize,
    consumed_word: usize,
    /// Where the next record is, which is below [`MAX_RING`], and its number.
    offset: usize,
    number: u32,
    consumed: u64,
    published: u64,
}

impl Reader {
    pub(crate) fn new(side: Side) -> Self {
        Self {
            ring: side.peer().ring(),
            consumed_word: side.consumed_word(),
            offset: 0,
            number: 0,
            consumed: 0,
            published: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn has_record(&self, memory: &impl Memory) -> bool {
        Header(memory.load(self.ring + self.offset, Relaxed)).is_numbered(self.number)
    }

    /// The next record's header. Its payload lies inside the ring's space.
    #[inline(always)]
    pub(crate) fn peek(&self, memory: &impl Memory) -> Result<Option<Header>, Error> {
        let header = Header(memory.load(self.ring + self.offset, Acquire));
        if !header.is_numbered(self.number) {
            return Ok(None);
        }
        let end = self.offset + footprint(header.len());
        if header.len() > MAX_RECORD || (end >= MAX_RING && !header.wraps()) {
            return Err(Error::Violation(
                "wrote a record that does not fit its ring",
            ));
        }
        Ok(Some(header))
    }

    #[inline(always)]
    pub(crate) fn payload_at(&self, header: Header) -> usize {
        self.ring + self.offset + payload_offset(header.len())
    }

    /// Moves past a record, and returns whether it is time to publish that. It always is at the end
    /// of a lap, which is the only thing that a writer can be left waiting for.
    #[inline(always)]
    pub(crate) fn consume(&mut self, header: Header) -> bool {
        let footprint = footprint(header.len());
        self.number = self.number.wrapping_add(1);
        self.consumed += footprint as u64;
        self.offset = if header.wraps() {
            0
        } else {
            self.offset + footprint
        };
        header.wraps() || self.consumed - self.published >= PUBLISH_INTERVAL
    }

    /// Returns whether that was news.
    #[inline]
    pub(crate) fn publish(&mut self, memory: &impl Memory) -> bool {
        let is_news = self.published != self.consumed;
        if is_news {
            memory.store(self.consumed_word, self.consumed, Release);
            self.published = self.consumed;
        }
        is_news
    }
}
