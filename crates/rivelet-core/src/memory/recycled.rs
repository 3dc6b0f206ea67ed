//! Small allocations that each thread reuses without a lock.

use std::cell::RefCell;

const CAPACITIES: [usize; 4] = [128, 512, 2048, LARGEST];
pub(super) const LARGEST: usize = 8192;

/// How many bytes a thread keeps idle at each capacity.
const SHELF_BYTES: usize = 512 << 10;

thread_local! {
    static SHELVES: RefCell<[Vec<Vec<u8>>; CAPACITIES.len()]> = RefCell::default();
}

/// Frees all but a few of this thread's idle allocations. A thread that drops what others made would
/// otherwise fill its shelves, and never take from them.
pub(crate) fn trim() {
    const KEPT: usize = 4;
    SHELVES.with_borrow_mut(|shelves| {
        for shelf in shelves.iter_mut().filter(|shelf| shelf.len() > KEPT) {
            shelf.truncate(KEPT);
            shelf.shrink_to(2 * KEPT);
        }
    });
}

/// Bytes whose allocation is shelved when they are dropped.
pub(super) struct Recycled(pub(super) Vec<u8>);

impl Recycled {
    /// No bytes, and room for `len`, which is at most [`LARGEST`].
    #[inline]
    pub(super) fn with_room(len: usize) -> Self {
        let shelf = CAPACITIES
            .iter()
            .take_while(|&&capacity| capacity < len)
            .count();
        let idle = SHELVES.try_with(|shelves| shelves.borrow_mut()[shelf].pop());
        Self(
            idle.ok()
                .flatten()
                .unwrap_or_else(|| Vec::with_capacity(CAPACITIES[shelf])),
        )
    }

    /// `bytes` has at most [`LARGEST`] bytes.
    pub(super) fn copy_of(bytes: &[u8]) -> Self {
        let mut copy = Self::with_room(bytes.len());
        copy.0.extend_from_slice(bytes);
        copy
    }
}

impl Clone for Recycled {
    fn clone(&self) -> Self {
        Self::copy_of(&self.0)
    }
}

impl Drop for Recycled {
    fn drop(&mut self) {
        let capacity = self.0.capacity();
        let Some(shelf) = CAPACITIES.iter().position(|&size| size == capacity) else {
            return;
        };
        // A thread that is ending has no shelves, and the bytes are simply freed.
        let _ = SHELVES.try_with(|shelves| {
            let shelf = &mut shelves.borrow_mut()[shelf];
            if shelf.len() * capacity < SHELF_BYTES {
                self.0.clear();
                shelf.push(std::mem::take(&mut self.0));
            }
        });
    }
}
