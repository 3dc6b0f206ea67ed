//! The bytes that a responder may hold of calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The bytes that are free. It and its grants are used only under the responder's lock.
pub(crate) struct Budget(Arc<AtomicUsize>);

/// A share of a [`Budget`], which gets it back when this is dropped.
pub(crate) struct Grant {
    len: usize,
    free: Arc<AtomicUsize>,
}

impl Budget {
    pub(crate) fn new(len: usize) -> Self {
        Self(Arc::new(len.into()))
    }

    pub(crate) fn try_grant(&mut self, len: usize) -> Option<Grant> {
        if self.0.load(Relaxed) < len {
            return None;
        }
        self.0.fetch_sub(len, Relaxed);
        Some(Grant {
            len,
            free: self.0.clone(),
        })
    }
}

impl Grant {
    /// Gives back what it has beyond `len`.
    pub(crate) fn shrink_to(&mut self, len: usize) {
        let spare = self.len.saturating_sub(len);
        self.len -= spare;
        self.free.fetch_add(spare, Relaxed);
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
