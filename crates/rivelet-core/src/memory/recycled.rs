//! Small allocations that are reused without a lock.
//!
//! A thread shelves as many as it has taken. Any more that it drops were made by another thread, as
//! when the background thread receives for a caller, and go back through a depot that all share.

use std::cell::RefCell;

use crossbeam_channel::{Receiver, Sender};

use crate::fork::ProcessLocal;

const CAPACITIES: [usize; 4] = [128, 512, 2048, LARGEST];
pub(super) const LARGEST: usize = 8192;

/// How many bytes a thread keeps idle at each capacity, and how many the process does.
const SHELF_BYTES: usize = 512 << 10;
const DEPOT_BYTES: usize = 32 << 10;

#[derive(Default)]
struct Shelf {
    idle: Vec<Vec<u8>>,
    /// How many more this thread has taken than it has shelved.
    taken: usize,
}

thread_local! {
    static SHELVES: RefCell<[Shelf; CAPACITIES.len()]> = RefCell::default();
}

type Depot = (Sender<Vec<u8>>, Receiver<Vec<u8>>);

static DEPOTS: ProcessLocal<[Depot; CAPACITIES.len()]> =
    ProcessLocal::new(|| CAPACITIES.map(|size| crossbeam_channel::bounded(DEPOT_BYTES / size)));

/// Frees all but a few of this thread's idle allocations, which a burst may have left.
pub(crate) fn trim() {
    const KEPT: usize = 4;
    SHELVES.with_borrow_mut(|shelves| {
        for Shelf { idle, .. } in shelves.iter_mut().filter(|it| it.idle.len() > KEPT) {
            idle.truncate(KEPT);
            idle.shrink_to(2 * KEPT);
        }
    });
}

#[cold]
fn fetch(class: usize) -> Vec<u8> {
    let idle = DEPOTS.get()[class].1.try_recv();
    idle.unwrap_or_else(|_| Vec::with_capacity(CAPACITIES[class]))
}

#[cold]
fn give_away(class: usize, bytes: Vec<u8>) {
    // A full depot refuses them, and they are freed.
    let _ = DEPOTS.get()[class].0.try_send(bytes);
}

/// Bytes whose allocation is shelved when they are dropped.
pub(super) struct Recycled(pub(super) Vec<u8>);

impl Recycled {
    /// No bytes, and room for `len`, which is at most [`LARGEST`].
    #[inline]
    pub(super) fn with_room(len: usize) -> Self {
        let class = CAPACITIES
            .iter()
            .take_while(|&&capacity| capacity < len)
            .count();
        let idle = SHELVES.try_with(|shelves| {
            let shelf = &mut shelves.borrow_mut()[class];
            shelf.taken = shelf.taken.saturating_add(1);
            shelf.idle.pop()
        });
        Self(idle.ok().flatten().unwrap_or_else(|| fetch(class)))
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
        let Some(class) = CAPACITIES.iter().position(|&size| size == capacity) else {
            return;
        };
        let mut bytes = std::mem::take(&mut self.0);
        bytes.clear();
        // A thread that is ending has no shelves, and the bytes are simply freed.
        let _ = SHELVES.try_with(|shelves| {
            let shelf = &mut shelves.borrow_mut()[class];
            if shelf.taken > 0 && shelf.idle.len() * capacity < SHELF_BYTES {
                shelf.taken -= 1;
                shelf.idle.push(bytes);
            } else {
                give_away(class, bytes);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    /// The depots are shared, so each test keeps to a capacity of its own.
    #[test]
    fn allocation_that_another_thread_dropped_comes_back_empty() {
        let made = Recycled::copy_of(&[1; 1000]);
        let start = made.0.as_ptr();
        thread::spawn(|| drop(made)).join().unwrap();
        assert_eq!(DEPOTS.get()[2].1.len(), 1);
        let again = Recycled::with_room(1000);
        assert_eq!((again.0.as_ptr(), again.0.len()), (start, 0));
    }

    #[test]
    fn thread_that_only_drops_keeps_nothing_and_the_depot_is_bounded() {
        let made = thread::spawn(|| Vec::from_iter((0..100).map(|_| Recycled::with_room(LARGEST))));
        drop(made.join().unwrap());
        assert!(SHELVES.with_borrow(|shelves| shelves[3].idle.is_empty()));
        assert_eq!(DEPOTS.get()[3].1.len() * LARGEST, DEPOT_BYTES);
    }
}
