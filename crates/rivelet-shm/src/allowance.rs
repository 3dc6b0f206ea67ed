//! The bound on how far many channels' rings grow together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// One ring's share of a number of bytes.
#[derive(Debug)]
pub(crate) struct Allowance {
    spare: Arc<AtomicUsize>,
    held: usize,
}

impl Allowance {
    pub(crate) fn new(spare: Arc<AtomicUsize>) -> Self {
        Self { spare, held: 0 }
    }

    pub(crate) fn try_take(&mut self, bytes: usize) -> bool {
        let take = |spare: usize| spare.checked_sub(bytes);
        let is_taken = self.spare.try_update(Relaxed, Relaxed, take).is_ok();
        if is_taken {
            self.held += bytes;
        }
        is_taken
    }

    pub(crate) fn give_back(&mut self) {
        self.spare
            .fetch_add(std::mem::take(&mut self.held), Relaxed);
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.give_back();
    }
}
