//! The writing end of a ring.
//!
//! The writer alone decides where a lap ends, and marks its last record. So it can keep a ring short,
//! and in the cache, until the reader lags.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Error;
use crate::allowance::Allowance;
use crate::layout::{
    Header, MAX_RING, MIN_RING, RING_SPACE, Side, WORD, footprint, payload_offset,
};
use crate::memory::Memory;

/// Positions that are `u64` count bytes since the start. Those that are `usize` are offsets in the ring.
#[derive(Debug)]
pub(crate) struct Writer {
    ring: usize,
    consumed_word: usize,
    /// Where the next record goes, and its number.
    offset: usize,
    number: u32,
    /// A record that ends below this offset needs no other check.
    clear_until: usize,
    /// The record that reaches this offset ends its lap.
    size: usize,
    /// Pages back every offset below this.
    backed: usize,
    /// Whether the ring may have pages beyond [`MIN_RING`].
    is_enlarged: bool,
    lap_start: u64,
    last_lap_start: u64,
    /// The last that was read of the reader's position.
    consumed: u64,
    /// The length of a record that did not fit, until one does.
    blocked_len: Option<usize>,
    has_been_full: bool,
    written_at_shrink: u64,
    allowance: Allowance,
}

impl Writer {
    /// Pages must back the ring up to [`MIN_RING`].
    pub(crate) fn new(side: Side, allowance: Allowance) -> Self {
        Self {
            ring: side.ring(),
            consumed_word: side.peer().consumed_word(),
            offset: 0,
            number: 0,
            clear_until: 0,
            size: MIN_RING,
            backed: MIN_RING,
            is_enlarged: false,
            lap_start: 0,
            last_lap_start: 0,
            consumed: 0,
            blocked_len: None,
            has_been_full: false,
            written_at_shrink: 0,
            allowance,
        }
    }

    fn written(&self) -> u64 {
        self.lap_start + self.offset as u64
    }

    /// Returns whether there was room. `len` is the sum of the parts, and at most a record's limit.
    #[inline(always)]
    pub(crate) fn write<const N: usize>(
        &mut self,
        memory: &impl Memory,
        tag: u8,
        parts: [&[u8]; N],
        len: usize,
    ) -> Result<bool, Error> {
        let end = self.offset + footprint(len);
        if end >= self.clear_until && !self.make_room(memory, len)? {
            return Ok(false);
        }
        let (start, wraps) = (self.ring + self.offset, end >= self.size);
        let mut at = start + payload_offset(len);
        for part in parts {
            memory.write(at, part);
            at += part.len();
        }
        let header = Header::new(self.number, tag, len, wraps);
        self.number = self.number.wrapping_add(1);
        if wraps {
            self.begin_lap(end);
        } else {
            // The reader looks there next, and must not take an old payload for a header. Clearing
            // the word every time would move a second line between the cores.
            if Header(memory.load(self.ring + end, Relaxed)).is_numbered(self.number) {
                memory.store(self.ring + end, 0, Relaxed);
            }
            self.offset = end;
        }
        memory.store(start, header.0, Release);
        Ok(true)
    }

    fn begin_lap(&mut self, end: usize) {
        self.last_lap_start = self.lap_start;
        self.lap_start += end as u64;
        (self.offset, self.clear_until) = (0, 0);
    }

    fn refresh(&mut self, memory: &impl Memory) -> Result<(), Error> {
        let consumed = memory.load(self.consumed_word, Acquire);
        if !(self.consumed..=self.written()).contains(&consumed) {
            return Err(Error::Violation("claims to have read what was not written"));
        }
        self.consumed = consumed;
        Ok(())
    }

    /// The offset that a record must end below, while the reader is still in the last lap. A lap
    /// cannot end before the reader has entered it.
    fn limit(&self) -> Option<usize> {
        let reader = (self.consumed - self.last_lap_start) as usize;
        (self.consumed < self.lap_start).then(|| reader.min(self.size))
    }

    fn fits(&self, len: usize) -> bool {
        (self.limit()).is_none_or(|limit| self.offset + footprint(len) < limit)
    }

    #[inline(never)]
    fn make_room(&mut self, memory: &impl Memory, len: usize) -> Result<bool, Error> {
        self.refresh(memory)?;
        if !self.fits(len) {
            (self.blocked_len, self.has_been_full, self.clear_until) = (Some(len), true, 0);
            return Ok(false);
        }
        self.blocked_len = None;
        let end = self.offset + footprint(len);
        if end >= self.size {
            self.grow_if_lagging(end);
        }
        let needed = if end < self.size { self.size } else { end };
        if needed > self.backed {
            self.back(memory, needed)?;
        }
        self.clear_until = self.limit().unwrap_or(self.size);
        Ok(true)
    }

    fn grow_if_lagging(&mut self, end: usize) {
        let unread = (self.lap_start + end as u64 - self.consumed) as usize;
        let mut wanted = (2 * unread).next_power_of_two();
        if std::mem::take(&mut self.has_been_full) {
            wanted = wanted.max(2 * self.size);
        }
        let wanted = wanted.min(MAX_RING);
        if wanted > self.size && self.allowance.try_take(wanted - self.size) {
            self.size = wanted;
        }
    }

    /// Touching a page that the system cannot supply would be a signal, where this is an error.
    #[cold]
    fn back(&mut self, memory: &impl Memory, end: usize) -> Result<(), Error> {
        self.is_enlarged = true;
        // After a shrink the writer can be far beyond the ring's size, for one last record.
        let is_stray = self.offset > self.backed && end > self.size;
        let start = if is_stray { self.offset } else { self.backed };
        memory
            .populate(self.ring + start..self.ring + end)
            .map_err(Error::io("allocate shared memory"))?;
        if !is_stray {
            self.backed = end;
        }
        Ok(())
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.blocked_len.is_some()
    }

    /// Whether the record that did not fit would now.
    pub(crate) fn is_unblocked(&mut self, memory: &impl Memory) -> Result<bool, Error> {
        let Some(len) = self.blocked_len else {
            return Ok(false);
        };
        self.refresh(memory)?;
        Ok(self.fits(len))
    }

    /// Frees the pages of a ring that is empty, and has carried little since the last call.
    pub(crate) fn shrink(&mut self, memory: &impl Memory) {
        let written = self.written();
        let lately = written - std::mem::replace(&mut self.written_at_shrink, written);
        let is_quiet = self.is_enlarged && lately < MIN_RING as u64;
        // The next write reports a reader that lies.
        if !is_quiet || self.refresh(memory).is_err() || self.consumed < written {
            return;
        }
        (self.size, self.backed, self.clear_until) = (MIN_RING, MIN_RING, 0);
        self.has_been_full = false;
        self.allowance.give_back();
        // The page that the reader polls stays, until a later call finds it back at the start.
        self.is_enlarged = self.offset >= MIN_RING;
        let polled = self.ring + self.offset.max(MIN_RING - WORD);
        memory.release(self.ring + MIN_RING..polled.max(self.ring + MIN_RING));
        memory.release(polled + WORD..self.ring + RING_SPACE);
    }
}
