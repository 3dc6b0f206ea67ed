//! The allocation behind a region, and ranges of it.

use std::any::Any;
use std::ops::{Bound, RangeBounds};
use std::ptr::NonNull;
use std::sync::Weak;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;

use super::pool::Shared;
use crate::defer::{self, Job};

/// An address range. It says nothing of who may touch it.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
}

// SAFETY: an extent is two numbers. The types that hold one guard the memory behind it.
unsafe impl Send for Extent {}
// SAFETY: as above.
unsafe impl Sync for Extent {}

impl Extent {
    fn of(bytes: NonNull<[u8]>) -> Self {
        Self {
            start: bytes.cast(),
            len: bytes.len(),
        }
    }

    #[inline]
    #[track_caller]
    pub(super) fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        let len = self.len;
        assert!(
            start <= end && end <= len,
            "{start}..{end} is outside {len} bytes"
        );
        // SAFETY: the assertion keeps the new start inside the extent, or at its end.
        let first = unsafe { self.start.add(start) };
        Self {
            start: first,
            len: end - start,
        }
    }

    #[inline]
    pub(super) fn as_raw(self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }
}

/// An owner of bytes, which nothing moves or touches until it is dropped or given back.
pub(super) struct Storage {
    /// A raw pointer, since moving a `Box` would invalidate an extent that points into it.
    owner: NonNull<dyn Any + Send>,
    pub(super) extent: Extent,
    pub(super) writable: bool,
    /// What fabrics keep for this memory, such as its registration with a device.
    pub(super) attachments: Mutex<Vec<Box<dyn Any + Send>>>,
    /// How many of its bytes fabrics have copied for want of a registration.
    pub(super) copied: AtomicUsize,
}

// SAFETY: the owner is `Send`.
unsafe impl Send for Storage {}
// SAFETY: a shared reference gives no access to the owner.
unsafe impl Sync for Storage {}

impl Storage {
    pub(super) fn writable<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the box is ours alone, and this is the only borrow until `Drop`.
        let extent = Extent::of(unsafe { owner.as_mut() }.as_mut().into());
        Self {
            owner,
            extent,
            writable: true,
            attachments: Mutex::default(),
            copied: 0.into(),
        }
    }

    pub(super) fn read_only<T: AsRef<[u8]> + Send + 'static>(owner: T) -> Self {
        let owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the box is ours alone, and this is the only borrow until `Drop`.
        let extent = Extent::of(unsafe { owner.as_ref() }.as_ref().into());
        Self {
            owner,
            extent,
            writable: false,
            attachments: Mutex::default(),
            copied: 0.into(),
        }
    }

    pub(super) fn into_owner(mut self) -> Box<dyn Any + Send> {
        drop(std::mem::take(self.attachments.get_mut()));
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the pointer came from a box, and `ManuallyDrop` keeps `Drop` from using it again.
        unsafe { Box::from_raw(this.owner.as_ptr()) }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and every view holds the storage alive.
        let owner = unsafe { Box::from_raw(self.owner.as_ptr()) };
        let attachments = std::mem::take(self.attachments.get_mut());
        defer::run(Job::Call(Box::new(move || drop((attachments, owner)))));
    }
}

/// What the pieces of one region share. A pool's storage returns to the pool when the last one is dropped.
pub(super) struct Backing {
    storage: Option<Storage>,
    pool: Weak<Shared>,
    owner_type: std::any::TypeId,
}

impl Backing {
    /// `T` is the type that [`Self::into_owner`] will agree to return.
    pub(super) fn new<T: 'static>(storage: Storage, pool: Weak<Shared>) -> Self {
        Self {
            storage: Some(storage),
            pool,
            owner_type: std::any::TypeId::of::<T>(),
        }
    }

    pub(super) fn storage(&self) -> &Storage {
        self.storage
            .as_ref()
            .expect("storage leaves only as the backing ends")
    }

    pub(super) fn is_owned_by<T: 'static>(&self) -> bool {
        self.owner_type == std::any::TypeId::of::<T>()
    }

    pub(super) fn into_owner<T: 'static>(mut self) -> Option<T> {
        self.storage
            .take()?
            .into_owner()
            .downcast()
            .ok()
            .map(|owner| *owner)
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if let (Some(storage), Some(pool)) = (self.storage.take(), self.pool.upgrade()) {
            pool.recycle(storage);
        }
    }
}
