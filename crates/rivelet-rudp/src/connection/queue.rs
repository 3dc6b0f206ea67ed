//! Messages that are not yet acknowledged whole, and cutting them into packets.

use std::collections::VecDeque;

use crate::SendError;

/// What a message counts as beyond its bytes, so that empty ones are bounded too.
const OVERHEAD: usize = 64;

/// Buffers that are kept for reuse while traffic flows.
#[derive(Default)]
pub(super) struct Spares(Vec<Vec<u8>>);

impl Spares {
    pub(super) const MOST: usize = 64;

    pub(super) fn take(&mut self) -> Vec<u8> {
        self.0.pop().unwrap_or_default()
    }

    pub(super) fn put(&mut self, mut buffer: Vec<u8>) {
        if self.0.len() < Self::MOST && buffer.capacity() <= 128 << 10 {
            buffer.clear();
            self.0.push(buffer);
        }
    }
}

/// One packet's part of a message.
#[derive(Clone, Copy)]
pub(super) struct Slice {
    /// Messages are counted from 0.
    pub(super) message: u64,
    pub(super) offset: u32,
    pub(super) len: u16,
    pub(super) last: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    messages: VecDeque<Vec<u8>>,
    /// The number of the front message.
    first: u64,
    /// The message that is next to be cut, and the offset in it.
    cursor: (u64, usize),
    /// What is held, and what of that has never been sent.
    pub(super) held: usize,
    pub(super) unsent: usize,
    spares: Spares,
}

impl Queue {
    pub(super) fn push(&mut self, parts: &[&[u8]]) -> Result<(), SendError> {
        let mut message = self.spares.take();
        let size = parts.iter().map(|part| part.len()).sum();
        message
            .try_reserve(size)
            .map_err(|_| SendError::OutOfMemory(size))?;
        parts
            .iter()
            .for_each(|part| message.extend_from_slice(part));
        self.held += message.len() + OVERHEAD;
        self.unsent += message.len() + OVERHEAD;
        self.messages.push_back(message);
        Ok(())
    }

    pub(super) fn longest(&self) -> usize {
        self.messages.iter().map(Vec::len).max().unwrap_or(0)
    }

    pub(super) fn cut(&mut self, most: usize) -> Option<Slice> {
        let (message, offset) = self.cursor;
        let left = self.messages.get((message - self.first) as usize)?.len() - offset;
        let (len, last) = (left.min(most), left <= most);
        self.cursor = if last {
            (message + 1, 0)
        } else {
            (message, offset + len)
        };
        self.unsent -= len + if last { OVERHEAD } else { 0 };
        Some(Slice {
            message,
            offset: offset as u32,
            len: len as u16,
            last,
        })
    }

    pub(super) fn bytes(&self, slice: Slice) -> &[u8] {
        &self.messages[(slice.message - self.first) as usize][slice.offset as usize..]
            [..slice.len.into()]
    }

    /// The front message has been acknowledged whole.
    pub(super) fn pop(&mut self) {
        if let Some(message) = self.messages.pop_front() {
            self.first += 1;
            self.held -= message.len() + OVERHEAD;
            self.spares.put(message);
        }
    }

    pub(super) fn shrink(&mut self) {
        self.spares = Spares::default();
        self.messages.shrink_to(4);
    }
}
