//! A queue pair's memory windows, which are reused from grant to grant.

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;

use rdma_mummy_sys::{
    bind_mw_t, ibv_alloc_mw, ibv_dealloc_mw, ibv_mw, ibv_mw_bind_info, ibv_mw_type,
};

use crate::sys::is_destroyed;
use crate::{Access, Domain, Error, Registered, RemoteKey};

pub(super) struct Grant {
    pub(super) token: u64,
    pub(super) memory: Registered,
}

struct Window {
    raw: NonNull<ibv_mw>,
    /// The key of its grant, or of its last one.
    key: RemoteKey,
    grant: Option<Grant>,
}

pub(super) struct Windows {
    all: Vec<Window>,
    /// Longest idle first, so that a key comes round again as late as it can.
    idle: VecDeque<usize>,
    /// Grants that nobody has begun to end.
    open: HashMap<RemoteKey, usize>,
    limit: usize,
}

impl Windows {
    pub(super) fn new(limit: u32) -> Self {
        Self {
            all: Vec::new(),
            idle: VecDeque::new(),
            open: HashMap::new(),
            limit: limit as usize,
        }
    }

    /// Makes sure that a window is idle.
    pub(super) fn reserve(&mut self, domain: &Domain) -> Result<(), Error> {
        if !self.idle.is_empty() {
            return Ok(());
        } else if !domain.limits().has_windows {
            return Err(domain.unsupported("memory windows"));
        } else if self.all.len() == self.limit {
            return Err(Error::Full("table of grants"));
        }
        // SAFETY: the pair that keeps this also keeps the domain.
        let raw = unsafe { ibv_alloc_mw(domain.as_raw(), ibv_mw_type::IBV_MW_TYPE_2) };
        let raw = domain.device().made("make a memory window", raw)?;
        // SAFETY: it has just been made.
        let key = RemoteKey(unsafe { raw.as_ref() }.rkey);
        self.idle.push_back(self.all.len());
        self.all.push(Window {
            raw,
            key,
            grant: None,
        });
        Ok(())
    }

    /// Gives an idle window the grant, and returns the request that binds it.
    pub(super) fn begin(&mut self, grant: Grant, access: Access) -> bind_mw_t {
        let index = self.idle.pop_front().expect("a window was reserved");
        let window = &mut self.all[index];
        // SAFETY: the window is ours alone. A provider reads its last key from here.
        unsafe { window.raw.as_mut() }.rkey = window.key.0;
        // The low byte of a key is ours to change, and the rest names the window.
        window.key.0 = window.key.0 & !0xff | window.key.0.wrapping_add(1) & 0xff;
        self.open.insert(window.key, index);
        let memory = &window.grant.insert(grant).memory;
        bind_mw_t {
            mw: window.raw.as_ptr(),
            rkey: window.key.0,
            bind_info: ibv_mw_bind_info {
                mr: memory.pinned.as_ptr(),
                addr: memory.address(),
                length: memory.len() as u64,
                mw_access_flags: access.0,
            },
        }
    }

    /// Begins to end a grant, and returns its window's index.
    pub(super) fn close(&mut self, key: RemoteKey) -> Option<usize> {
        self.open.remove(&key)
    }

    /// The device has invalidated the window.
    pub(super) fn end(&mut self, index: usize) -> Option<Grant> {
        let grant = self.all.get_mut(index)?.grant.take()?;
        self.idle.push_back(index);
        Some(grant)
    }

    /// Destroys the windows, and returns their grants. One that the device keeps is leaked.
    pub(super) fn destroy(&mut self) -> Vec<Grant> {
        let mut grants = Vec::new();
        for window in std::mem::replace(self, Self::new(0)).all {
            // SAFETY: it is destroyed once, and the queue pair does no more work.
            if is_destroyed(unsafe { ibv_dealloc_mw(window.raw.as_ptr()) }) {
                grants.extend(window.grant);
            } else {
                std::mem::forget(window.grant);
            }
        }
        grants
    }
}
