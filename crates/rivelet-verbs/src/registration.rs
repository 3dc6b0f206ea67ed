//! Pinning memory for a device, within the locked-memory limit.

use std::convert::Infallible;
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::libc::{EFAULT, EINVAL, ENOMEM, EOPNOTSUPP, EPERM};
use rdma_mummy_sys::{ibv_access_flags, ibv_mr, ibv_reg_mr_iova2};
use rivelet_core::memlock;

use crate::memory::DeviceUse;
use crate::unpinning::{self, MemoryRegion, pinned_bytes};
use crate::{Access, Domain, Error, Failure, Memory, Registered, RemoteAddress, RemoteKey};

/// The part of the locked-memory limit that a registration must leave free: so many quarters of it,
/// up to so many bytes.
#[derive(Clone, Copy)]
struct Reserve {
    quarters: u64,
    max_bytes: u64,
}

impl Reserve {
    const NONE: Self = Self {
        quarters: 0,
        max_bytes: 0,
    };
    /// For the buffers of new connections.
    const BESIDE_RANGES: Self = Self {
        quarters: 2,
        max_bytes: 256 << 20,
    };
    /// For those and for ranges, since a region stays pinned while it is idle.
    const BESIDE_REGIONS: Self = Self {
        quarters: 3,
        max_bytes: 512 << 20,
    };

    fn ceiling(self, limit: u64) -> u64 {
        limit - (limit / 4 * self.quarters).min(self.max_bytes)
    }
}

/// What a registration is for.
#[derive(Clone, Copy)]
enum Purpose {
    /// This side's work, and grants if its pages allow those.
    Work,
    Grant,
    /// Peers, with these rights.
    Open(Access),
}

/// Marks a region whose pages cannot be written. Linux counts the right to bind a window as writing.
#[derive(Clone)]
struct ReadOnlyPages;

pub(crate) const CANNOT_GRANT: Error = Error::Invalid(
    "pages that are mapped read-only cannot have a window; open them with `Domain::open`",
);

/// One registration. It does not own the memory, which is harmless so long as it has no remote
/// rights and no work names it: the kernel keeps the pages until it ends.
///
/// Dropping it ends it only after unlocking. So the one holder that gives remote rights,
/// [`OpenRegion`], calls [`Self::end`] itself.
#[derive(Debug)]
pub(crate) struct Pinned {
    /// Taken when it ends.
    region: Option<MemoryRegion>,
    pub(crate) local_key: u32,
    remote_key: RemoteKey,
    pub(crate) allows_windows: bool,
    pub(crate) domain: Domain,
}

impl Pinned {
    /// Like [`Self::new`], but at the locked-memory limit it ends the registrations that are waiting
    /// to be ended, and tries again.
    fn new_reclaiming(
        domain: &Domain,
        range: NonNull<[u8]>,
        writable: bool,
        purpose: Purpose,
        reserve: Reserve,
    ) -> Result<Self, Error> {
        match Self::new(domain, range, writable, purpose, reserve) {
            Err(Error::MemlockLimit { .. }) => {
                unpinning::flush();
                Self::new(domain, range, writable, purpose, reserve)
            }
            other => other,
        }
    }

    /// This uses the raw calls, because sideway's does not say whether a registration ended, which
    /// decides whether memory can be freed.
    fn new(
        domain: &Domain,
        range: NonNull<[u8]>,
        writable: bool,
        purpose: Purpose,
        reserve: Reserve,
    ) -> Result<Self, Error> {
        let (start, wanted) = (range.cast::<u8>().as_ptr(), range.len());
        if wanted == 0 {
            return Err(Error::Invalid("memory of no bytes cannot be registered"));
        }
        let page = rustix::param::page_size();
        let counted = (start.addr() % page + wanted).next_multiple_of(page) as u64;
        if reserve.quarters > 0
            && let Some(limit) = memlock::limit()
            && pinned_bytes() + counted > reserve.ceiling(limit)
        {
            return Err(Error::MemlockLimit { wanted, limit });
        }

        const BIND: u32 = ibv_access_flags::IBV_ACCESS_MW_BIND.0;
        const RELAXED: u32 = ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
        let mut access = match purpose {
            // No completion tells of a peer's writes here, so their order is all that a reader has.
            Purpose::Open(rights) => rights.0,
            _ if domain.limits().has_windows => RELAXED | BIND,
            _ => RELAXED,
        };
        if writable {
            access |= ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        }
        let raw = loop {
            let address = start.addr() as u64;
            // SAFETY: the domain is alive. The call touches no byte of the range.
            let raw =
                unsafe { ibv_reg_mr_iova2(domain.as_raw(), start.cast(), wanted, address, access) };
            if let Some(raw) = NonNull::new(raw) {
                break raw;
            }
            let cause = io::Error::last_os_error();
            match (cause.raw_os_error(), memlock::limit()) {
                (Some(EFAULT), _) if !writable && access & BIND != 0 => match purpose {
                    Purpose::Grant => return Err(CANNOT_GRANT),
                    _ => access &= !BIND,
                },
                // The flag is optional, but some releases of Soft-RoCE refuse it.
                (Some(EOPNOTSUPP | EINVAL), _) if access & RELAXED != 0 => access &= !RELAXED,
                (Some(ENOMEM | EPERM), Some(limit)) => {
                    return Err(Error::MemlockLimit { wanted, limit });
                }
                _ => {
                    return Err(domain
                        .device()
                        .failure(&format!("register {wanted} bytes"), cause));
                }
            }
        };

        // SAFETY: it has just been made.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        // SAFETY: it has just been made in this domain, and has no other owner.
        let region = unsafe { MemoryRegion::from_raw(raw, counted, domain.clone()) };
        Ok(Self {
            region: Some(region),
            local_key: lkey,
            remote_key: RemoteKey(rkey),
            allows_windows: access & BIND != 0,
            domain: domain.clone(),
        })
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_mr {
        self.region
            .as_ref()
            .map_or(std::ptr::null_mut(), MemoryRegion::as_ptr)
    }

    /// Ends it at once. Succeeds if the device can no longer reach the memory through it.
    fn end(&mut self) -> Result<(), Error> {
        match self.region.take() {
            Some(region) => region.deregister(),
            None => Ok(()),
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            region.deregister_after_unlock();
        }
    }
}

impl Domain {
    /// Registers just these bytes, until the result and all its parts are dropped.
    ///
    /// # Errors
    ///
    /// Gives the memory back with [`Error::MemlockLimit`], or with the device's refusal.
    pub fn register(&self, memory: impl Into<Memory>) -> Result<Registered, Failure<Memory>> {
        self.register_range(memory.into(), Purpose::Work, Reserve::NONE)
    }

    fn register_range(
        &self,
        memory: Memory,
        purpose: Purpose,
        reserve: Reserve,
    ) -> Result<Registered, Failure<Memory>> {
        match Pinned::new_reclaiming(
            self,
            memory.extent(),
            memory.is_writable(),
            purpose,
            reserve,
        ) {
            Ok(pinned) => Ok(Registered::new(Arc::new(pinned), memory)),
            Err(error) => Err(Failure::new(error, memory)),
        }
    }

    /// Registers the whole region that the memory is part of, once: the region keeps the
    /// registration, and with it this domain, until it is freed. Later calls make no system call.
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
        self.register_region(memory.into(), Purpose::Work)
    }

    /// Like [`Self::register_cached`], for memory that is of use only if it can be
    /// [granted](crate::QueuePair::grant).
    ///
    /// # Errors
    ///
    /// As [`Self::register`]; [`Error::Unsupported`] on a device without windows; and [`Error::Invalid`]
    /// for pages that are mapped read-only, which the region then remembers.
    pub fn register_for_grant(
        &self,
        memory: impl Into<Memory>,
    ) -> Result<Registered, Failure<Memory>> {
        let memory = memory.into();
        let region = memory.allocation();
        if !self.limits().has_windows {
            return Err(Failure::new(self.unsupported("memory windows"), memory));
        } else if region.find_attachment(|_: &ReadOnlyPages| true).is_some() {
            return Err(Failure::new(CANNOT_GRANT, memory));
        }
        let is_empty = memory.extent().is_empty();
        self.register_region(memory, Purpose::Grant)
            .inspect_err(|failure| {
                if matches!(failure.error(), Error::Invalid(_)) && !is_empty {
                    let Ok(_) = region.attachment(|_| true, || Ok::<_, Infallible>(ReadOnlyPages));
                }
            })
    }

    fn register_region(
        &self,
        memory: Memory,
        purpose: Purpose,
    ) -> Result<Registered, Failure<Memory>> {
        let (region, needs_windows) = (memory.allocation(), matches!(purpose, Purpose::Grant));
        // This reclaims nothing, since a large region fails every time and has a fallback.
        let whole = region.attachment(
            |pinned: &Arc<Pinned>| {
                pinned.domain.is(self) && (pinned.allows_windows || !needs_windows)
            },
            || {
                let (range, writable) = (region.as_raw(), region.is_writable());
                Pinned::new(self, range, writable, purpose, Reserve::BESIDE_REGIONS).map(Arc::new)
            },
        );
        match whole {
            Ok(pinned) => Ok(Registered::new(pinned, memory)),
            Err(_) => self.register_range(memory, purpose, Reserve::BESIDE_RANGES),
        }
    }

    /// What [`Self::register_cached`] gives, if that needs no pinning and no waiting.
    ///
    /// # Errors
    ///
    /// Otherwise it gives the memory back.
    pub fn find_cached(&self, memory: impl Into<Memory>) -> Result<Registered, Memory> {
        let memory = memory.into();
        let is_ours = |pinned: &Arc<Pinned>| pinned.domain.is(self);
        match memory.allocation().find_attachment(is_ours) {
            Some(pinned) => Ok(Registered::new(pinned, memory)),
            None => Err(memory),
        }
    }

    /// Opens memory to every peer of this domain's queue pairs that knows the key.
    ///
    /// Where the device has windows, a [grant](crate::QueuePair::grant) is cheaper, and serves one peer only.
    ///
    /// # Errors
    ///
    /// As [`Self::register`], and if `access` would change read-only memory.
    pub fn open(
        &self,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<OpenRegion, Failure<Memory>> {
        let (memory, writing) = (memory.into(), access.changes_memory());
        if let Err(error) = memory.allows(DeviceUse::for_peer(access)) {
            return Err(Failure::new(error, memory));
        }
        match Pinned::new_reclaiming(
            self,
            memory.extent(),
            writing,
            Purpose::Open(access),
            Reserve::NONE,
        ) {
            Ok(pinned) => Ok(OpenRegion {
                pinned,
                memory: Some(ManuallyDrop::new(memory)),
            }),
            Err(error) => Err(Failure::new(error, memory)),
        }
    }
}

/// Memory that peers can reach, until this is closed or dropped.
#[derive(Debug)]
pub struct OpenRegion {
    pinned: Pinned,
    /// Freed only once the registration is known to have ended.
    memory: Option<ManuallyDrop<Memory>>,
}

impl OpenRegion {
    /// What a peer needs to reach its first byte.
    pub fn remote(&self) -> RemoteAddress {
        let start = self.memory.as_ref().map_or(0, |memory| memory.address());
        RemoteAddress {
            key: self.pinned.remote_key,
            address: start,
        }
    }

    /// Shuts peers out and gives the memory back.
    ///
    /// # Errors
    ///
    /// The device refuses, and the memory is then leaked.
    pub fn close(mut self) -> Result<Memory, Error> {
        let memory = self
            .memory
            .take()
            .expect("only closing or dropping takes the memory");
        self.pinned.end()?;
        Ok(ManuallyDrop::into_inner(memory))
    }
}

/// Peers must be shut out by the time that this returns, so it unpins even under a driver's lock.
impl Drop for OpenRegion {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take()
            && self.pinned.end().is_ok()
        {
            drop(ManuallyDrop::into_inner(memory));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_registrations_leave_room_under_any_limit() {
        let ceilings = |limit| {
            [
                Reserve::BESIDE_REGIONS,
                Reserve::BESIDE_RANGES,
                Reserve::NONE,
            ]
            .map(|reserve| reserve.ceiling(limit) >> 20)
        };
        assert_eq!(ceilings(8 << 20), [2, 4, 8]);
        assert_eq!(ceilings(64 << 30), [65_024, 65_280, 65_536]);
        assert_eq!(ceilings(0), [0; 3]);
    }
}
