//! Registrations that a region keeps until it is freed, and when one is worth making.

use std::convert::Infallible;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rivelet_core::Allocation;

use crate::registration::{Pinned, Purpose, Reserve};
use crate::{Domain, Error, Failure, Memory, Registered};

/// Copying this many bytes takes about as long as a registration and its end, which on mlx5 is 90 µs or more.
pub const COST_OF_PINNING: usize = 256 << 10;
/// A larger region is registered a segment at a time, so that no first use stalls for seconds.
const SEGMENT: usize = 64 << 20;
/// Each segment reaches this far into the next, so any view of up to this size lies inside one.
const OVERLAP: usize = 1 << 20;

/// The slot that covers the bytes `view` of a region of `len`, and the bytes that it covers. Slot 0 is
/// the whole region.
fn slot_for(view: Range<usize>, len: usize) -> (usize, Range<usize>) {
    let index = view.start / SEGMENT;
    let segment = index * SEGMENT..len.min((index + 1) * SEGMENT + OVERLAP);
    if len <= SEGMENT + OVERLAP || view.end > segment.end {
        (0, 0..len)
    } else {
        (index + 1, segment)
    }
}

/// Like [`slot_for`], with addresses.
fn locate(memory: &Memory, region: &Allocation) -> (usize, NonNull<[u8]>) {
    let (view, whole) = (memory.extent(), region.as_raw());
    let start = view.addr().get() - whole.addr().get();
    let (slot, covered) = slot_for(start..start + view.len(), whole.len());
    let first = (whole.cast::<u8>()).map_addr(|at| at.saturating_add(covered.start));
    (slot, NonNull::slice_from_raw_parts(first, covered.len()))
}

/// One region's registrations in one domain.
struct Slots {
    domain: u64,
    /// Each is locked while it is being registered.
    pinned: Box<[Mutex<Option<Arc<Pinned>>>]>,
    has_read_only_pages: AtomicBool,
}

impl Slots {
    fn find(&self, slot: usize) -> Option<Arc<Pinned>> {
        let find = |slot: usize| self.pinned.get(slot)?.try_lock()?.clone();
        find(slot).or_else(|| find(0))
    }
}

/// The regions that have registrations in one domain.
#[derive(Default)]
pub(crate) struct CachedRegions(Mutex<Vec<Weak<Slots>>>);

// A panic can leave only dead entries in the list, which it has anyway.
impl RefUnwindSafe for CachedRegions {}

impl CachedRegions {
    fn add(&self, slots: &Arc<Slots>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|it| it.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        all.push(Arc::downgrade(slots));
    }
}

impl Domain {
    /// Ends every [cached](Self::register_cached) registration, or those in use when that ends. They would
    /// keep a device that has been removed open, and their memory pinned.
    pub fn clear_cache(&self) {
        let all = self.cached_regions().0.lock().clone();
        for slots in all.iter().filter_map(Weak::upgrade) {
            slots.pinned.iter().for_each(|it| *it.lock() = None);
        }
    }

    /// Registers the region that the memory is part of, once: the region keeps the registration, and
    /// with it this domain, until it is freed. Later calls make no system call. Of a region over
    /// 65 MiB it registers only the 64 MiB around the memory, if that lies inside them.
    ///
    /// It never uses up the locked-memory limit. Once a quarter is pinned it registers only the
    /// bytes that it is given, and past a half it fails. Of a large limit it leaves just 512 and
    /// 256 MiB free.
    ///
    /// # Errors
    ///
    /// As [`Self::register`].
    pub fn register_cached(
        &self,
        memory: impl Into<Memory>,
    ) -> Result<Registered, Failure<Memory>> {
        let memory = memory.into();
        self.register_in(&self.slots_of(&memory), memory, Purpose::Work)
    }

    /// Like [`Self::register_cached`], for memory that is of use only if it can be
    /// [granted](crate::QueuePair::grant).
    ///
    /// # Errors
    ///
    /// As [`Self::register`]; [`Error::Unsupported`] on a device without windows; and
    /// [`Error::ReadOnlyPages`], which the region then remembers.
    pub fn register_for_grant(
        &self,
        memory: impl Into<Memory>,
    ) -> Result<Registered, Failure<Memory>> {
        let memory = memory.into();
        if !self.limits().has_windows {
            return Err(Failure::new(self.unsupported("memory windows"), memory));
        }
        let slots = self.slots_of(&memory);
        if slots.has_read_only_pages.load(Relaxed) {
            return Err(Failure::new(Error::ReadOnlyPages, memory));
        }
        let memory = match self.register_in(&slots, memory, Purpose::Grant) {
            Ok(registered) if !registered.can_be_granted() => registered.into_memory(),
            Err(failure) if matches!(failure.error(), Error::ReadOnlyPages) => failure.into_inner(),
            other => return other,
        };
        slots.has_read_only_pages.store(true, Relaxed);
        Err(Failure::new(Error::ReadOnlyPages, memory))
    }

    /// What [`Self::register_cached`] gives, if that needs no pinning and no waiting.
    ///
    /// # Errors
    ///
    /// Otherwise it gives the memory back.
    pub fn find_cached(&self, memory: impl Into<Memory>) -> Result<Registered, Memory> {
        let memory = memory.into();
        let region = memory.allocation();
        let slots = region.find_attachment(|slots: &Arc<Slots>| slots.domain == self.serial());
        match slots.and_then(|slots| slots.find(locate(&memory, &region).0)) {
            Some(pinned) => Ok(Registered::new(pinned, memory)),
            None => Err(memory),
        }
    }

    /// Whether registering memory that is [not cached](Self::find_cached) is cheaper than copying it. It is
    /// for [`COST_OF_PINNING`] bytes or more. For fewer it is once this call has been asked about that
    /// many of the same region, if the locked-memory limit lets the region keep its registration.
    pub fn is_worth_pinning(&self, memory: &Memory) -> bool {
        let (len, region) = (memory.extent().len(), memory.allocation());
        len >= COST_OF_PINNING
            || (region.count_copy(len, COST_OF_PINNING)
                && (Reserve::BESIDE_REGIONS.check(locate(memory, &region).1.len())).is_ok())
    }

    /// Fails if the locked-memory limit would keep [`Self::register_cached`] from `len` more bytes.
    ///
    /// # Errors
    ///
    /// [`Error::MemlockLimit`].
    pub fn check_room(&self, len: usize) -> Result<(), Error> {
        Reserve::BESIDE_RANGES.check(len)
    }

    fn slots_of(&self, memory: &Memory) -> Arc<Slots> {
        let region = memory.allocation();
        let make = || {
            let segments = region.as_raw().len() / SEGMENT + 1;
            let slots = Arc::new(Slots {
                domain: self.serial(),
                pinned: (0..=segments).map(|_| Mutex::default()).collect(),
                has_read_only_pages: false.into(),
            });
            self.cached_regions().add(&slots);
            Ok::<_, Infallible>(slots)
        };
        let Ok(slots) = region.attachment(|slots: &Arc<Slots>| slots.domain == self.serial(), make);
        slots
    }

    fn register_in(
        &self,
        slots: &Slots,
        memory: Memory,
        purpose: Purpose,
    ) -> Result<Registered, Failure<Memory>> {
        let region = memory.allocation();
        let (slot, range) = locate(&memory, &region);
        let kept = slots.find(slot).or_else(|| {
            let mut kept = slots.pinned[slot].lock();
            if kept.is_none() {
                // This reclaims nothing, since a large region fails every time and has a fallback.
                let reserve = Reserve::BESIDE_REGIONS;
                let pinned = Pinned::new(self, range, region.is_writable(), purpose, reserve);
                *kept = pinned.ok().map(Arc::new);
            }
            kept.clone()
        });
        match kept {
            Some(pinned) => Ok(Registered::new(pinned, memory)),
            None => self.register_range(memory, purpose, Reserve::BESIDE_RANGES),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn view_has_the_segment_that_holds_it_or_else_the_whole_region() {
        const MIB: usize = 1 << 20;
        let slot = |view: Range<usize>, len| {
            let (slot, covered) = slot_for(view.start * MIB..view.end * MIB, len * MIB);
            (slot, covered.start / MIB..covered.end / MIB)
        };
        assert_eq!(slot(3..4, 65), (0, 0..65));
        assert_eq!(slot(63..65, 200), (1, 0..65));
        assert_eq!(slot(199..200, 200), (4, 192..200));
        assert_eq!(slot(63..66, 200), (0, 0..200));
    }
}
