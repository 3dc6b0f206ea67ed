//! Protection domains and address handles.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::{fmt, io};

use parking_lot::Mutex;
use rdma_mummy_sys::{
    ibv_ah, ibv_alloc_mw, ibv_create_ah, ibv_dealloc_mw, ibv_destroy_ah, ibv_mw_type, ibv_pd,
};
use rivelet_core::fork::ProcessLocal;
use sideway::ibverbs::device_context::AllocateProtectionDomainErrorKind;
use sideway::ibverbs::protection_domain::ProtectionDomain;

use crate::cache::CachedRegions;
use crate::sys::next_serial;
use crate::{AddressAttributes, Device, Error, Limits};

/// A protection domain: memory that is registered in it can be used by its queue pairs and no
/// others. Clones are the same one, and it lives as long as anything that was made from it.
#[derive(Clone)]
pub struct Domain(Arc<Inner>);

struct Inner {
    raw: Arc<ProtectionDomain>,
    device: Device,
    limits: Limits,
    serial: u64,
    cached_regions: CachedRegions,
}

static SHARED: ProcessLocal<Mutex<Vec<Weak<Inner>>>> = ProcessLocal::new(Mutex::default);

fn allocate(device: &Device) -> Result<Arc<ProtectionDomain>, Error> {
    device.context.alloc_pd().map_err(|error| {
        let cause = match error.0 {
            AllocateProtectionDomainErrorKind::Ibverbs(cause) => cause,
            other => io::Error::other(other),
        };
        device.failure("make a protection domain", cause)
    })
}

/// Broadcom's driver reports windows, and has no call that makes one.
fn can_make_window(domain: &ProtectionDomain) -> bool {
    // SAFETY: the domain is alive, and the window is destroyed before anything could use it.
    unsafe {
        let window = ibv_alloc_mw(domain.pd().as_ptr(), ibv_mw_type::IBV_MW_TYPE_2);
        !window.is_null() && ibv_dealloc_mw(window) == 0
    }
}

impl Domain {
    /// A new domain.
    ///
    /// # Errors
    ///
    /// The device has been removed, or has no room for another.
    pub fn new(device: &Device) -> Result<Self, Error> {
        let (mut limits, raw) = (device.limits()?, allocate(device)?);
        limits.has_windows = limits.has_windows && can_make_window(&raw);
        Ok(Self::from_parts(raw, device, limits))
    }

    /// A new domain on the same open device, so that [one completion
    /// queue](crate::CompletionQueue::create_pair_in) can serve both.
    ///
    /// # Errors
    ///
    /// As [`Self::new`].
    pub fn sibling(&self) -> Result<Self, Error> {
        let Inner { device, limits, .. } = &*self.0;
        Ok(Self::from_parts(allocate(device)?, device, *limits))
    }

    fn from_parts(raw: Arc<ProtectionDomain>, device: &Device, limits: Limits) -> Self {
        Self(Arc::new(Inner {
            raw,
            device: device.clone(),
            limits,
            serial: next_serial(),
            cached_regions: CachedRegions::default(),
        }))
    }

    /// The one domain that this whole process shares on the device, so that a region is
    /// [registered once](Self::register_cached) however many connections use it.
    ///
    /// # Errors
    ///
    /// As [`Self::new`].
    pub fn shared(device: &Device) -> Result<Self, Error> {
        Self::shared_where(
            |it| it.identity() == device.identity(),
            || Ok(device.clone()),
        )
    }

    /// Like [`Self::shared`], and opens the device with this name only if that domain is not alive.
    ///
    /// # Errors
    ///
    /// As [`Device::open`] and [`Self::new`].
    pub fn shared_on(name: &str) -> Result<Self, Error> {
        Self::shared_where(|it| it.name() == name, || Device::open(name))
    }

    fn shared_where(
        is_wanted: impl Fn(&Device) -> bool,
        open: impl FnOnce() -> Result<Device, Error>,
    ) -> Result<Self, Error> {
        let mut shared = SHARED.get().lock();
        shared.retain(|domain| domain.strong_count() > 0);
        let live = shared.iter().filter_map(Weak::upgrade).map(Self);
        let (removed, present): (Vec<_>, Vec<_>) = live.partition(|it| it.device().is_removed());
        let domain = match present.iter().find(|it| is_wanted(it.device())) {
            Some(found) => Ok(found.clone()),
            None => (open().and_then(|device| Self::new(&device)))
                .inspect(|new| shared.push(Arc::downgrade(&new.0))),
        };
        // Deregistering is slow, and so is dropping what may be a domain's last clone.
        drop(shared);
        // Nothing else may be using one of those, and so notice.
        removed.iter().for_each(Self::clear_cache);
        domain
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn cached_regions(&self) -> &CachedRegions {
        &self.0.cached_regions
    }

    /// What its device can do.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// C's handle, which is valid for as long as any clone of this lives.
    #[inline]
    pub fn as_raw(&self) -> *mut ibv_pd {
        // SAFETY: only the pointer is handed on. Using it is the caller's own `unsafe`.
        unsafe { self.0.raw.pd() }.as_ptr()
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Names it without keeping it alive.
    pub(crate) fn serial(&self) -> u64 {
        self.0.serial
    }

    pub(crate) fn unsupported(&self, feature: &'static str) -> Error {
        Error::Unsupported(self.device().name().to_owned(), feature)
    }

    /// A destination for datagrams. [`Port::path_to`](crate::Port::path_to) gives the attributes.
    ///
    /// # Errors
    ///
    /// The device refuses the attributes, or on RoCE finds no route to the peer.
    pub fn address_handle(&self, attributes: AddressAttributes) -> Result<AddressHandle, Error> {
        // SAFETY: the domain is alive, and the call only reads the attributes.
        let raw = unsafe { ibv_create_ah(self.as_raw(), &mut attributes.as_raw()) };
        let raw = self.device().made("make an address handle", raw)?;
        Ok(AddressHandle(Arc::new(Handle {
            raw,
            domain: self.clone(),
        })))
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Domain({})", self.device().name())
    }
}

/// The way to one peer port, for datagrams. Work that uses it keeps it alive.
#[derive(Clone, Debug)]
pub struct AddressHandle(pub(crate) Arc<Handle>);

#[derive(Debug)]
pub(crate) struct Handle {
    pub(crate) raw: NonNull<ibv_ah>,
    pub(crate) domain: Domain,
}

// SAFETY: libibverbs' handles belong to no thread, and this one never changes.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: unfinished work holds the handle, so there is none.
        unsafe { ibv_destroy_ah(self.raw.as_ptr()) };
    }
}

const _: () = {
    const fn unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    unwind_safe::<(Domain, AddressHandle)>();
};
