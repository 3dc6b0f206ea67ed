use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::backing::{Backing, Storage};
use super::{BufferMut, Exposed, OutOfMemory, Piece, try_zeroed};
use crate::fork::Process;

const SMALLEST_BLOCK: usize = 4096;

/// Large blocks that are reused, most recent first, so that they are still in the cache.
///
/// Past its cap it hands out ordinary allocations, which are freed when they are dropped, so
/// holding on to blocks stalls nobody. Clones share one pool.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

pub(super) struct Shared {
    cap: usize,
    /// A forked child leaves the free lists alone, since they may have been locked at the fork.
    process: Process,
    free_lists: Mutex<FreeLists>,
}

struct FreeLists {
    /// The bytes of all the pool's blocks, idle or in use.
    total: usize,
    /// Idle blocks, by the logarithm of their size.
    idle: [Vec<Storage>; usize::BITS as usize],
}

impl Shared {
    pub(super) fn recycle(&self, block: Storage) {
        if self.process.check().is_ok() {
            self.free_lists.lock().idle[block.extent.len.ilog2() as usize].push(block);
        }
    }
}

impl Pool {
    /// A pool whose blocks add up to at most `cap` bytes.
    pub fn new(cap: usize) -> Self {
        let free_lists = FreeLists {
            total: 0,
            idle: std::array::from_fn(|_| Vec::new()),
        };
        Self(Arc::new(Shared {
            cap,
            process: Process::current(),
            free_lists: Mutex::new(free_lists),
        }))
    }

    /// A piece of `len` zero bytes.
    ///
    /// # Errors
    ///
    /// The system refused the memory.
    pub fn take(&self, len: usize) -> Result<Piece, OutOfMemory> {
        let (mut piece, reused) = self.block(len)?;
        if reused {
            piece.bytes_mut().expect("a pool holds host memory").fill(0);
        }
        Ok(piece)
    }

    /// `len` bytes for a fabric to fill.
    ///
    /// They are not cleared, which would double the cost of receiving them. Until they are written
    /// they hold what an earlier user of this pool left, so show nobody a part that was not.
    ///
    /// # Errors
    ///
    /// The system refused the memory.
    pub fn take_uncleared(&self, len: usize) -> Result<Exposed, OutOfMemory> {
        Ok(self.block(len)?.0.expose())
    }

    /// Like [`Self::take_uncleared`], but gives nothing past the cap, which then bounds its users' memory.
    pub fn take_uncleared_within_cap(&self, len: usize) -> Option<Exposed> {
        Some(self.pooled_block(len)?.0.expose())
    }

    /// The bytes of all the pool's blocks, idle or in use.
    pub fn size(&self) -> usize {
        self.0
            .process
            .check()
            .map_or(0, |()| self.0.free_lists.lock().total)
    }

    /// An empty buffer with room for at least `capacity` bytes, which grows within this pool.
    #[inline]
    pub fn buffer(&self, capacity: usize) -> BufferMut {
        BufferMut::new(self.clone(), capacity)
    }

    /// A piece of `len` bytes, and whether they are an earlier user's.
    pub(super) fn block(&self, len: usize) -> Result<(Piece, bool), OutOfMemory> {
        match self.pooled_block(len) {
            Some(block) => Ok(block),
            None => {
                let storage = Storage::writable(try_zeroed(len)?);
                Ok((piece_of(storage, Weak::new(), len), false))
            }
        }
    }

    fn pooled_block(&self, len: usize) -> Option<(Piece, bool)> {
        let size = len.max(SMALLEST_BLOCK).checked_next_power_of_two()?;
        self.0.process.check().ok()?;
        let pool = Arc::downgrade(&self.0);
        let mut free_lists = self.0.free_lists.lock();
        if let Some(idle) = free_lists.idle[size.ilog2() as usize].pop() {
            return Some((piece_of(idle, pool, len), true));
        }
        if !free_lists.make_room(size, self.0.cap) {
            return None;
        }
        drop(free_lists);
        let Ok(bytes) = try_zeroed(size) else {
            self.0.free_lists.lock().total -= size;
            return None;
        };
        Some((piece_of(Storage::writable(bytes), pool, len), false))
    }
}

fn piece_of(storage: Storage, pool: Weak<Shared>, len: usize) -> Piece {
    // Nobody can name `Shared`, so nobody can take a block's `Vec` out of the pool.
    let mut piece = Piece::whole(Backing::new::<Shared>(storage, pool));
    piece.extent = piece.extent.slice(..len);
    piece
}

impl FreeLists {
    /// Counts a new block in, freeing idle ones of other sizes if it would not fit.
    fn make_room(&mut self, size: usize, cap: usize) -> bool {
        while size <= cap && self.total > cap - size {
            let Some(block) = self.idle.iter_mut().rev().find_map(Vec::pop) else {
                return false;
            };
            self.total -= block.extent.len;
        }
        if size <= cap {
            self.total += size;
        }
        size <= cap
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pool({} of {} bytes)", self.size(), self.0.cap)
    }
}
