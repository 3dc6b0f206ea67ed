//! One side's two rings, and how it sleeps on them.
//!
//! Sleeping is Dekker's protocol. The sleeper sets its word, fences, and looks at the rings again. Its
//! peer changes a ring, fences, and looks at the word. So at least one sees what the other did.

use std::sync::atomic::Ordering::Relaxed;

use crate::Error;
use crate::allowance::Allowance;
use crate::layout::{Header, Side, WANTS_RECORD, WANTS_ROOM};
use crate::memory::Memory;
use crate::reader::Reader;
use crate::writer::Writer;

/// Wakes the peer. A ring that comes before its sleep ends that sleep at once.
pub(crate) trait Bell {
    fn ring(&self);
}

#[derive(Debug)]
pub(crate) struct Duplex<M, B> {
    memory: M,
    bell: B,
    writer: Writer,
    reader: Reader,
    sleep_word: usize,
    peer_sleep_word: usize,
    is_armed: bool,
}

impl<M: Memory, B: Bell> Duplex<M, B> {
    pub(crate) fn new(memory: M, bell: B, side: Side, allowance: Allowance) -> Self {
        Self {
            memory,
            bell,
            writer: Writer::new(side, allowance),
            reader: Reader::new(side),
            sleep_word: side.sleep_word(),
            peer_sleep_word: side.peer().sleep_word(),
            is_armed: false,
        }
    }

    #[inline(always)]
    pub(crate) fn memory(&self) -> &M {
        &self.memory
    }

    pub(crate) fn bell(&self) -> &B {
        &self.bell
    }

    /// Returns whether there was room. It wakes nobody.
    #[inline(always)]
    pub(crate) fn write<const N: usize>(
        &mut self,
        tag: u8,
        parts: [&[u8]; N],
        len: usize,
    ) -> Result<bool, Error> {
        self.writer.write(&self.memory, tag, parts, len)
    }

    /// Wakes the peer if it sleeps until there is a record.
    #[inline(always)]
    pub(crate) fn announce(&self) {
        self.wake_if(WANTS_RECORD);
    }

    #[inline(always)]
    fn wake_if(&self, want: u64) {
        self.memory.fence();
        if self.memory.load(self.peer_sleep_word, Relaxed) & want != 0 {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        if self.memory.swap(self.peer_sleep_word, 0) != 0 {
            self.bell.ring();
        }
    }

    #[inline(always)]
    pub(crate) fn has_record(&self) -> bool {
        self.reader.has_record(&self.memory)
    }

    #[inline(always)]
    pub(crate) fn peek(&self) -> Result<Option<Header>, Error> {
        self.reader.peek(&self.memory)
    }

    #[inline(always)]
    pub(crate) fn payload_at(&self, header: Header) -> usize {
        self.reader.payload_at(header)
    }

    #[inline(always)]
    pub(crate) fn consume(&mut self, header: Header) {
        if self.reader.consume(header) {
            self.publish();
        }
    }

    #[inline(never)]
    fn publish(&mut self) {
        if self.reader.publish(&self.memory) {
            self.wake_if(WANTS_ROOM);
        }
    }

    /// Returns whether it may sleep until the bell rings.
    pub(crate) fn arm(&mut self) -> Result<bool, Error> {
        // A writer shrinks only a ring that it knows to be empty.
        self.publish();
        let wants_room = if self.writer.is_blocked() {
            WANTS_ROOM
        } else {
            0
        };
        self.memory.swap(self.sleep_word, WANTS_RECORD | wants_room);
        self.is_armed = true;
        self.memory.fence();
        Ok(!self.has_record() && !self.writer.is_unblocked(&self.memory)?)
    }

    /// Spares the peer a ring of the bell, while this side is awake.
    #[inline(always)]
    pub(crate) fn disarm(&mut self) {
        if self.is_armed {
            self.is_armed = false;
            self.memory.swap(self.sleep_word, 0);
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.writer.shrink(&self.memory);
    }
}
