use std::ops::{Deref, DerefMut};
use std::{fmt, io, mem};

use bytes::BufMut;
use bytes::buf::UninitSlice;

use super::recycled::{self, Recycled};
use super::{Buffer, Piece, Pool};

const HOST: &str = "a pool holds host memory";

/// Reused memory to serialise into, through [`io::Write`] or [`BufMut`]. It becomes a [`Buffer`]
/// without a copy, and goes back for reuse when that is dropped.
///
/// It grows as a `Vec` does, by moving, so ask for enough room where the size is known. It shows
/// only the bytes that were written to it.
pub struct BufferMut {
    store: Store,
    pool: Pool,
}

enum Store {
    Small(Recycled),
    /// Past `len`, the block holds what an earlier user left.
    Large {
        block: Piece,
        len: usize,
    },
}

impl Store {
    #[inline]
    fn with_room(pool: &Pool, room: usize) -> Self {
        match room {
            ..=recycled::LARGEST => Self::Small(Recycled::with_room(room)),
            _ => match pool.block(room.checked_next_power_of_two().unwrap_or(room)) {
                Ok((block, _)) => Self::Large { block, len: 0 },
                // The size is the caller's own, as that of a `Vec` is.
                Err(error) => panic!("{error}"),
            },
        }
    }

    /// There must be room.
    #[inline]
    fn append(&mut self, bytes: &[u8]) {
        match self {
            Self::Small(small) => small.0.extend_from_slice(bytes),
            Self::Large { block, len } => {
                block.bytes_mut().expect(HOST)[*len..][..bytes.len()].copy_from_slice(bytes);
                *len += bytes.len();
            }
        }
    }
}

impl BufferMut {
    #[inline]
    pub(super) fn new(pool: Pool, capacity: usize) -> Self {
        Self {
            store: Store::with_room(&pool, capacity),
            pool,
        }
    }

    /// How many bytes it can hold without moving.
    #[inline]
    pub fn capacity(&self) -> usize {
        match &self.store {
            Store::Small(small) => small.0.capacity(),
            Store::Large { block, .. } => block.len(),
        }
    }

    /// Makes room for `more` bytes.
    #[inline]
    pub fn reserve(&mut self, more: usize) {
        if more > self.capacity() - self.len() {
            self.grow(more);
        }
    }

    /// Each size of store is at least twice the one before.
    #[cold]
    fn grow(&mut self, more: usize) {
        let mut larger = Store::with_room(&self.pool, self.len().saturating_add(more));
        larger.append(self);
        self.store = larger;
    }

    /// Adds `bytes` at the end.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        self.store.append(bytes);
    }
}

impl Deref for BufferMut {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.store {
            Store::Small(small) => &small.0,
            Store::Large { block, len } => &block.bytes().expect(HOST)[..*len],
        }
    }
}

impl DerefMut for BufferMut {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.store {
            Store::Small(small) => &mut small.0,
            Store::Large { block, len } => &mut block.bytes_mut().expect(HOST)[..*len],
        }
    }
}

impl io::Write for BufferMut {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

// SAFETY: `chunk_mut` gives the room after the last byte and is never empty, and `advance_mut`
// moves over that same room.
unsafe impl BufMut for BufferMut {
    #[inline]
    fn remaining_mut(&self) -> usize {
        isize::MAX as usize - self.len()
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.reserve(1);
        match &mut self.store {
            Store::Small(small) => small.0.chunk_mut(),
            Store::Large { block, len } => (&mut block.bytes_mut().expect(HOST)[*len..]).into(),
        }
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        match &mut self.store {
            // SAFETY: the caller has written `count` bytes of the chunk, which was this `Vec`'s.
            Store::Small(small) => unsafe { small.0.advance_mut(count) },
            Store::Large { len, .. } => *len += count,
        }
    }

    #[inline]
    fn put_slice(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

impl From<BufferMut> for Buffer {
    #[inline]
    fn from(buffer: BufferMut) -> Self {
        match buffer.store {
            Store::Small(mut small) => mem::take(&mut small.0).into(),
            Store::Large { mut block, len } => block.split_to(len).freeze().try_into().expect(HOST),
        }
    }
}

impl fmt::Debug for BufferMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferMut({} of {} bytes)", self.len(), self.capacity())
    }
}
