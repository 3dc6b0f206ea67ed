use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::backing::{Backing, Storage};
use super::{BufferMut, Exposed, Piece};

const SMALLEST_BLOCK: usize = 4096;

/// Large blocks that are reused, most recent first, so that they are still in the cache.
///
/// A pool never refuses. Past its cap it hands out ordinary allocations, which are freed when they
/// are dropped, so holding on to blocks stalls nobody. Clones share one pool.
#[derive(Clone)]
pub struct Pool(Arc<Shelves>);

pub(super) struct Shelves {
    cap: usize,
    stock: Mutex<Stock>,
}

struct Stock {
    /// The bytes of all the pool's blocks, idle or in use.
    total: usize,
    /// Idle blocks, by the logarithm of their size.
    idle: [Vec<Storage>; usize::BITS as usize],
}

impl Shelves {
    pub(super) fn put_back(&self, block: Storage) {
        self.stock.lock().idle[block.extent.len.ilog2() as usize].push(block);
    }
}

impl Pool {
    /// A pool whose blocks add up to at most `cap` bytes.
    pub fn new(cap: usize) -> Self {
        let stock = Stock {
            total: 0,
            idle: std::array::from_fn(|_| Vec::new()),
        };
        Self(Arc::new(Shelves {
            cap,
            stock: Mutex::new(stock),
        }))
    }

    /// A piece of `len` zero bytes.
    pub fn take(&self, len: usize) -> Piece {
        let (mut piece, reused) = self.block(len);
        if reused {
            piece.bytes_mut().expect("a pool holds host memory").fill(0);
        }
        piece
    }

    /// `len` bytes for a fabric to fill.
    ///
    /// They are not cleared, which would double the cost of receiving them. Until they are written
    /// they hold what an earlier user of this pool left, so show nobody a part that was not.
    pub fn landing(&self, len: usize) -> Exposed {
        self.block(len).0.expose()
    }

    /// The bytes of all the pool's blocks, idle or in use.
    pub fn size(&self) -> usize {
        self.0.stock.lock().total
    }

    /// An empty buffer with room for at least `capacity` bytes, which grows within this pool.
    #[inline]
    pub fn buffer(&self, capacity: usize) -> BufferMut {
        BufferMut::new(self.clone(), capacity)
    }

    /// A piece of `len` bytes, and whether they are an earlier user's.
    pub(super) fn block(&self, len: usize) -> (Piece, bool) {
        let size = len
            .max(SMALLEST_BLOCK)
            .checked_next_power_of_two()
            .unwrap_or(usize::MAX);
        let mut stock = self.0.stock.lock();
        let reused = stock.idle[size.ilog2() as usize].pop();
        let pooled = reused.is_some() || stock.make_room(size, self.0.cap);
        drop(stock);

        let (size, home) = if pooled {
            (size, Arc::downgrade(&self.0))
        } else {
            (len, Weak::new())
        };
        let was_reused = reused.is_some();
        let storage = reused.unwrap_or_else(|| Storage::writable(vec![0u8; size]));
        // Nobody can name `Shelves`, so nobody can take a block's `Vec` out of the pool.
        let mut piece = Piece::whole(Backing::new::<Shelves>(storage, home));
        piece.extent = piece.extent.slice(..len);
        (piece, was_reused)
    }
}

impl Stock {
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
