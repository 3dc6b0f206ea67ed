use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::backing::Backing;
use super::pool::Shared;

/// The whole region that a piece is part of, for a fabric that registers a region once.
///
/// It keeps the region alive, and gives no right to touch its bytes.
pub struct Allocation(pub(super) Arc<Backing>);

impl Allocation {
    /// The region's address range.
    pub fn as_raw(&self) -> NonNull<[u8]> {
        self.0.storage().extent.as_raw()
    }

    /// Whether its pages can be written at all.
    pub fn is_writable(&self) -> bool {
        self.0.storage().writable
    }

    /// Whether it is a `Vec` or a pool's block. Any other owner may be a mapping, whose pages cannot
    /// always be pinned for writing, and which can be unmapped behind the C library's back.
    pub fn is_on_heap(&self) -> bool {
        self.0.is_owned_by::<Vec<u8>>() || self.0.is_owned_by::<Shared>()
    }

    /// Counts `len` bytes that a fabric would copy. Returns true each time that they add up to `cost`,
    /// which is when registering the region would have been as cheap.
    pub fn count_copy(&self, len: usize, cost: usize) -> bool {
        let before = self.0.storage().copied.fetch_add(len, Relaxed);
        before % cost + len >= cost
    }

    /// The attached value that `is_wanted`. It never waits, so it finds none while one is being made.
    pub fn find_attachment<T: Any + Clone>(&self, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let attachments = self.0.storage().attachments.try_lock()?;
        let mut known = attachments.iter().filter_map(|any| any.downcast_ref::<T>());
        known.find(|value| is_wanted(value)).cloned()
    }

    /// The attached value that `is_wanted`, or else a new one from `make`.
    ///
    /// An attachment is dropped just before the region is freed or given back to its owner. A
    /// pool's block keeps its attachments while it is reused.
    ///
    /// # Errors
    ///
    /// That of `make`, after which nothing is attached.
    pub fn attachment<T: Any + Clone + Send, E>(
        &self,
        is_wanted: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut attachments = self.0.storage().attachments.lock();
        let mut known = attachments.iter().filter_map(|any| any.downcast_ref::<T>());
        if let Some(found) = known.find(|value| is_wanted(value)) {
            return Ok(found.clone());
        }
        let made = make()?;
        attachments.push(Box::new(made.clone()));
        Ok(made)
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocation({} bytes)", self.as_raw().len())
    }
}
