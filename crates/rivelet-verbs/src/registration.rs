//! Pinning memory for a device, within the locked-memory limit.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::libc::{EFAULT, EINVAL, ENOMEM, EOPNOTSUPP, EPERM};
use rdma_mummy_sys::{ibv_access_flags, ibv_mr, ibv_reg_mr_iova2};
use rivelet_core::{Exposed, memlock};

use crate::memory::DeviceUse;
use crate::unpinning::{self, MemoryRegion, pinned_bytes};
use crate::{Access, Domain, Error, Failure, Memory, Registered, RemoteAddress, RemoteKey};

const BIND: u32 = ibv_access_flags::IBV_ACCESS_MW_BIND.0;
const LOCAL_WRITE: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
const RELAXED: u32 = ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;

/// The part of the locked-memory limit that a registration must leave free: so many quarters of it,
/// up to so many bytes.
#[derive(Clone, Copy)]
pub(crate) struct Reserve {
    quarters: u64,
    max_bytes: u64,
}

impl Reserve {
    pub(crate) const NONE: Self = Self {
        quarters: 0,
        max_bytes: 0,
    };
    /// For the buffers of new connections.
    pub(crate) const BESIDE_RANGES: Self = Self {
        quarters: 2,
        max_bytes: 256 << 20,
    };
    /// For those and for ranges, since a region stays pinned while it is idle.
    pub(crate) const BESIDE_REGIONS: Self = Self {
        quarters: 3,
        max_bytes: 512 << 20,
    };

    fn ceiling(self, limit: u64) -> u64 {
        limit - (limit / 4 * self.quarters).min(self.max_bytes)
    }

    /// Fails if pinning `wanted` more bytes would eat into it.
    pub(crate) fn check(self, wanted: usize) -> Result<(), Error> {
        match (self.quarters > 0).then(memlock::limit).flatten() {
            Some(limit) if pinned_bytes() + wanted as u64 > self.ceiling(limit) => {
                Err(Error::MemlockLimit { wanted, limit })
            }
            _ => Ok(()),
        }
    }
}

/// What a registration is for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// This side's work, and grants if its pages allow those.
    Work,
    Grant,
    /// Peers, with these rights.
    Open(Access),
}

impl Purpose {
    /// Those to ask for first.
    fn access_flags(self, has_windows: bool, writable: bool) -> u32 {
        let flags = match self {
            // No completion tells of a peer's writes here, so their order is all that a reader has.
            Self::Open(rights) => rights.0,
            _ if has_windows => RELAXED | BIND,
            _ => RELAXED,
        };
        if writable { flags | LOCAL_WRITE } else { flags }
    }
}

/// One registration. Unless it gives peers rights it does not own the memory, which is harmless while
/// no work names it: the kernel keeps the pages until it ends. Dropping such a one ends it only after
/// unlocking.
#[derive(Debug)]
pub(crate) struct Pinned {
    /// Taken when it ends.
    region: Option<MemoryRegion>,
    pub(crate) local_key: u32,
    remote_key: RemoteKey,
    pub(crate) allows_windows: bool,
    pub(crate) domain: Domain,
    /// What peers can reach through it. That is freed only once it is known to have ended.
    opened: Option<Memory>,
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
    pub(crate) fn new(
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
        reserve.check(counted as usize)?;

        let mut access = purpose.access_flags(domain.limits().has_windows, writable);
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
                    Purpose::Grant => return Err(Error::ReadOnlyPages),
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
            opened: None,
        })
    }

    /// Gives the domain's peers `access` to `memory`.
    pub(crate) fn open(
        domain: &Domain,
        memory: Memory,
        access: Access,
        reserve: Reserve,
    ) -> Result<Self, Failure<Memory>> {
        let (range, writing) = (memory.extent(), access.changes_memory());
        let pinned = memory.allows(DeviceUse::for_peer(access)).and_then(|()| {
            Self::new_reclaiming(domain, range, writing, Purpose::Open(access), reserve)
        });
        match pinned {
            Ok(mut pinned) => {
                pinned.opened = Some(memory);
                Ok(pinned)
            }
            Err(error) => Err(Failure::new(error, memory)),
        }
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.opened.is_some()
    }

    /// Where peers find what is open.
    pub(crate) fn remote(&self) -> RemoteAddress {
        RemoteAddress {
            key: self.remote_key,
            address: self.opened.as_ref().map_or(0, Memory::address),
        }
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_mr {
        self.region
            .as_ref()
            .map_or(std::ptr::null_mut(), MemoryRegion::as_ptr)
    }

    /// Ends it at once, and returns what was open. If the device refuses, that is leaked.
    pub(crate) fn close(&mut self) -> Result<Option<Memory>, Error> {
        let ended = self.region.take().map_or(Ok(()), MemoryRegion::deregister);
        if ended.is_err() {
            std::mem::forget(self.opened.take());
        }
        ended.map(|()| self.opened.take())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.is_open() {
            // Peers must be shut out by the time that this returns, even under a driver's lock.
            let _ = self.close();
        } else if let Some(region) = self.region.take() {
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

    pub(crate) fn register_range(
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

    /// Registers bytes that a [read](crate::Work::read) is to fill, as [`Self::register_cached`] does.
    ///
    /// A device that [needs it](crate::Limits::needs_open_read_targets) lets this domain's peers write
    /// just these bytes until the result is dropped, so give each peer a domain of its own there.
    ///
    /// # Errors
    ///
    /// As [`Self::register`].
    pub fn register_read_target(&self, target: Exposed) -> Result<Registered, Failure<Memory>> {
        if !self.limits().needs_open_read_targets {
            return self.register_cached(target);
        }
        let (view, memory) = (target.clone().into(), Memory::from(target));
        let pinned = Pinned::open(self, view, Access::WRITE, Reserve::NONE)?;
        Ok(Registered::new(Arc::new(pinned), memory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordering_is_relaxed_only_where_completions_order_the_data() {
        let flags = |purpose: Purpose, has_windows| purpose.access_flags(has_windows, true);
        assert_eq!(flags(Purpose::Work, false), LOCAL_WRITE | RELAXED);
        assert_eq!(flags(Purpose::Grant, true), LOCAL_WRITE | RELAXED | BIND);
        assert_eq!(
            flags(Purpose::Open(Access::WRITE), true),
            LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0
        );
    }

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
