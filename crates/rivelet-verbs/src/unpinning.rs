//! Ending registrations, and counting the bytes that are still pinned.
//!
//! `ibv_dereg_mr` is slow, so a registration that is dropped under a driver's lock ends after
//! unlocking. Until then it counts against the locked-memory limit, so it is also on a process-wide
//! list, which a thread that runs into the limit can [`flush`].

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rdma_mummy_sys::{ibv_dereg_mr, ibv_mr};
use rivelet_core::drive::after_unlock;
use rivelet_core::fork::ProcessLocal;
use slab::Slab;

use crate::sys::is_destroyed;
use crate::{Domain, Error};

static PINNED: AtomicU64 = AtomicU64::new(0);

/// The registrations that have been dropped and may not have ended yet.
static DEFERRED: ProcessLocal<Mutex<Slab<Arc<Deferred>>>> = ProcessLocal::new(Mutex::default);

/// The bytes that this crate has pinned in this process, counted in whole pages as the kernel does.
pub fn pinned_bytes() -> u64 {
    PINNED.load(Relaxed)
}

/// An `ibv_mr`. Dropping it leaks the registration.
#[derive(Debug)]
pub(crate) struct MemoryRegion {
    raw: NonNull<ibv_mr>,
    /// Its share of [`pinned_bytes`].
    counted: u64,
    /// A protection domain must outlive its memory regions.
    domain: Domain,
}

// SAFETY: libibverbs' handles belong to no thread, and only the owner can end this one.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// # Safety
    ///
    /// `raw` must be a live registration in `domain`, which nothing else will end.
    pub(crate) unsafe fn from_raw(raw: NonNull<ibv_mr>, counted: u64, domain: Domain) -> Self {
        PINNED.fetch_add(counted, Relaxed);
        Self {
            raw,
            counted,
            domain,
        }
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_mr {
        self.raw.as_ptr()
    }

    /// Succeeds if the device can no longer reach the memory through it.
    pub(crate) fn deregister(self) -> Result<(), Error> {
        // SAFETY: `self` is its sole owner, and keeps its domain. Work and windows hold the `Pinned`
        // that this was taken from, so none uses it.
        let code = unsafe { ibv_dereg_mr(self.raw.as_ptr()) };
        if !is_destroyed(code) {
            return self.domain.device().check("end a registration", code);
        }
        PINNED.fetch_sub(self.counted, Relaxed);
        Ok(())
    }

    /// Deregisters once this thread holds no driver's lock, which may be at once.
    ///
    /// The memory may be reused or freed first, so this is only for a registration that gives peers
    /// no rights.
    pub(crate) fn deregister_after_unlock(self) {
        let deferred = Arc::new(Deferred(Mutex::new(Some(self))));
        let key = DEFERRED.get().lock().insert(deferred.clone());
        after_unlock(move || {
            deferred.deregister();
            DEFERRED.get().lock().try_remove(key);
        });
    }
}

/// A dropped registration, for the first thread that reaches it to end.
struct Deferred(Mutex<Option<MemoryRegion>>);

impl Deferred {
    /// The lock is held throughout, so a second caller returns only once the pages are unpinned.
    fn deregister(&self) {
        let mut region = self.0.lock();
        if let Some(region) = region.take() {
            // One that the device will not end leaves some pages pinned, and does no other harm.
            let _ = region.deregister();
        }
    }
}

/// Ends now every registration that any thread has dropped.
pub(crate) fn flush() {
    let all = DEFERRED.get().lock().clone();
    for (_, deferred) in all {
        deferred.deregister();
    }
}
