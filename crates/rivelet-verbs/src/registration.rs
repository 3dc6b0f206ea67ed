//! Pinning memory for a device, within the locked-memory limit.

use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};

use nix::libc::{ENOMEM, EPERM};
use rdma_mummy_sys::{ibv_access_flags, ibv_mr, ibv_reg_mr};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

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

/// The limit, unless this thread is exempt. The root of a user namespace only seems to be.
fn memlock_limit() -> Option<u64> {
    static IS_OUTERMOST: LazyLock<bool> = LazyLock::new(|| {
        std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    });
    let limit = getrlimit(Resource::Memlock).current?;
    let has_capability =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if has_capability && *IS_OUTERMOST {
        return None;
    }
    Some(limit)
}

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
    pub(crate) domain: Domain,
}

impl Pinned {
    /// Like [`Self::new`], but at the locked-memory limit it ends the registrations that are waiting
    /// to be ended, and tries again.
    fn new_reclaiming(
        domain: &Domain,
        range: NonNull<[u8]>,
        writable: bool,
        remote: u32,
        reserve: Reserve,
    ) -> Result<Self, Error> {
        match Self::new(domain, range, writable, remote, reserve) {
            Err(Error::MemlockLimit { .. }) => {
                unpinning::flush();
                Self::new(domain, range, writable, remote, reserve)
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
        remote: u32,
        reserve: Reserve,
    ) -> Result<Self, Error> {
        let (start, wanted) = (range.cast::<u8>().as_ptr(), range.len());
        if wanted == 0 {
            return Err(Error::Invalid("memory of no bytes cannot be registered"));
        }
        let page = rustix::param::page_size();
        let counted = (start.addr() % page + wanted).next_multiple_of(page) as u64;
        if reserve.quarters > 0
            && let Some(limit) = memlock_limit()
            && pinned_bytes() + counted > reserve.ceiling(limit)
        {
            return Err(Error::MemlockLimit { wanted, limit });
        }

        let mut access = remote;
        if writable {
            access |= ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        }
        if domain.limits().has_windows {
            access |= ibv_access_flags::IBV_ACCESS_MW_BIND.0;
        }
        // SAFETY: the domain is alive. The call touches no byte of the range.
        let raw = unsafe { ibv_reg_mr(domain.as_raw(), start.cast(), wanted, access as i32) };
        let Some(raw) = NonNull::new(raw) else {
            let cause = io::Error::last_os_error();
            return Err(match (cause.raw_os_error(), memlock_limit()) {
                (Some(ENOMEM | EPERM), Some(limit)) => Error::MemlockLimit { wanted, limit },
                _ => domain
                    .device()
                    .failure(&format!("register {wanted} bytes"), cause),
            });
        };

        // SAFETY: it has just been made.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        // SAFETY: it has just been made in this domain, and has no other owner.
        let region = unsafe { MemoryRegion::from_raw(raw, counted, domain.clone()) };
        Ok(Self {
            region: Some(region),
            local_key: lkey,
            remote_key: RemoteKey(rkey),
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
        self.register_range(memory.into(), Reserve::NONE)
    }

    fn register_range(
        &self,
        memory: Memory,
        reserve: Reserve,
    ) -> Result<Registered, Failure<Memory>> {
        match Pinned::new_reclaiming(self, memory.extent(), memory.is_writable(), 0, reserve) {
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
        let memory = memory.into();
        let region = memory.allocation();
        // This reclaims nothing, since a large region fails every time and has a fallback.
        let whole = region.attachment(
            |pinned: &Arc<Pinned>| pinned.domain.is(self),
            || {
                Pinned::new(
                    self,
                    region.as_raw(),
                    region.is_writable(),
                    0,
                    Reserve::BESIDE_REGIONS,
                )
                .map(Arc::new)
            },
        );
        match whole {
            Ok(pinned) => Ok(Registered::new(pinned, memory)),
            Err(_) => self.register_range(memory, Reserve::BESIDE_RANGES),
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
        match Pinned::new_reclaiming(self, memory.extent(), writing, access.0, Reserve::NONE) {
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
