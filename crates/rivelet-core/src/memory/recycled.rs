//! Small allocations that are reused without a lock.
//!
//! A thread caches as many as it has taken. Any more that it drops were made by another thread, as
//! when the background thread receives for a caller, and go back through a depot that all share.

use std::cell::RefCell;

use crossbeam_channel::{Receiver, Sender};

use crate::fork::ProcessLocal;

const CAPACITIES: [usize; 4] = [128, 512, 2048, LARGEST];
pub(super) const LARGEST: usize = 8192;

/// How many bytes a thread keeps idle at each capacity, and how many the process does.
const CACHE_BYTES: usize = 512 << 10;
const DEPOT_BYTES: usize = 32 << 10;

#[derive(Default)]
struct ThreadCache {
    idle: Vec<Vec<u8>>,
    /// How many more this thread has taken than it has cached.
    taken: usize,
}

thread_local! {
    static CACHES: RefCell<[ThreadCache; CAPACITIES.len()]> = RefCell::default();
}

type Depot = (Sender<Vec<u8>>, Receiver<Vec<u8>>);

static DEPOTS: ProcessLocal<[Depot; CAPACITIES.len()]> =
    ProcessLocal::new(|| CAPACITIES.map(|size| crossbeam_channel::bounded(DEPOT_BYTES / size)));

/// Frees all but a few of this thread's idle allocations, which a burst may have left.
pub(crate) fn trim() {
    const KEPT: usize = 4;
    CACHES.with_borrow_mut(|caches| {
        for ThreadCache { idle, .. } in caches.iter_mut().filter(|it| it.idle.len() > KEPT) {
            idle.truncate(KEPT);
            idle.shrink_to(2 * KEPT);
        }
    });
}

#[cold]
fn take_from_depot(class: usize) -> Vec<u8> {
    let idle = DEPOTS.get()[class].1.try_recv();
    idle.unwrap_or_else(|_| Vec::with_capacity(CAPACITIES[class]))
}

#[cold]
fn return_to_depot(class: usize, bytes: Vec<u8>) {
    // A full depot refuses them, and they are freed.
    let _ = DEPOTS.get()[class].0.try_send(bytes);
}

/// Bytes whose allocation is cached when they are dropped.
pub(super) struct Recycled(pub(super) Vec<u8>);

impl Recycled {
    /// No bytes, and room for `len`, which is at most [`LARGEST`].
    #[inline]
    pub(super) fn with_room(len: usize) -> Self {
        let class = CAPACITIES
            .iter()
            .take_while(|&&capacity| capacity < len)
            .count();
        let idle = CACHES.try_with(|caches| {
            let cache = &mut caches.borrow_mut()[class];
            cache.taken = cache.taken.saturating_add(1);
            cache.idle.pop()
        });
        Self(
            idle.ok()
                .flatten()
                .unwrap_or_else(|| take_from_depot(class)),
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
        let Some(class) = CAPACITIES.iter().position(|&size| size == capacity) else {
            return;
        };
        let mut bytes = std::mem::take(&mut self.0);
        bytes.clear();
        // A thread that is ending has no caches, and the bytes are simply freed.
        let _ = CACHES.try_with(|caches| {
            let cache = &mut caches.borrow_mut()[class];
            if cache.taken > 0 && cache.idle.len() * capacity < CACHE_BYTES {
                cache.taken -= 1;
                cache.idle.push(bytes);
            } else {
                return_to_depot(class, bytes);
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
        assert!(CACHES.with_borrow(|caches| caches[3].idle.is_empty()));
        assert_eq!(DEPOTS.get()[3].1.len() * LARGEST, DEPOT_BYTES);
    }
}
