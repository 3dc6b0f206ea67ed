//! Memory that peers can read and write.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, slice};

use parking_lot::Mutex;
use rivelet_core::{Exposed, Region};
use ucx1_sys::{
    ucp_mem_attr_field, ucp_mem_attr_t, ucp_mem_h, ucp_mem_map_params_field, ucp_mem_map_params_t,
};

use crate::context::Feature;
use crate::error::set_up;
use crate::sys::{self, Params};
use crate::{Context, Error, MemoryKey};

/// Memory that is registered with a context's devices, for peers to put, get and change atomically.
///
/// Nothing tells this side when a peer has finished, and on this host not even the end of the
/// context stops one. So once [`Self::key`] has been called, dropping this keeps the memory until
/// the process ends. Only [`Self::unmap`] frees it.
pub struct Memory(Arc<Mapping>);

struct Mapping {
    context: Context,
    raw: ucp_mem_h,
    bytes: Exposed,
}

// SAFETY: a memory handle is not tied to a thread, and is used only with its context locked.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// Keeps alive the mappings that a peer may have a remote key to, by their addresses.
static EXPORTED: Mutex<BTreeMap<usize, Arc<Mapping>>> = Mutex::new(BTreeMap::new());

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some(_exit_guard) = sys::block_exit() {
            // SAFETY: the context is locked, and no peer has a key that it may use.
            unsafe { sys::ucp_mem_unmap(self.context.0.raw.lock().0, self.raw) };
        }
    }
}

/// Bytes that UCX allocated. They are freed by unmapping, and no view of them leaves the [`Mapping`].
struct Allocated(NonNull<[u8]>);

// SAFETY: they are plain bytes.
unsafe impl Send for Allocated {}

impl AsMut<[u8]> for Allocated {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: a region asks once, while the bytes are newly zeroed and no peer has a key.
        unsafe { self.0.as_mut() }
    }
}

impl Context {
    /// Opens `bytes` to peers. The caller may keep other views of them.
    ///
    /// # Errors
    ///
    /// The context lacks [remote memory](crate::ContextBuilder::remote_memory), or UCX cannot
    /// register that much.
    pub fn map(&self, bytes: Exposed) -> Result<Memory, Error> {
        let raw = self.register(Some(bytes.as_raw().cast()), bytes.len())?;
        Ok(Memory::new(self, raw, bytes))
    }

    /// Allocates `len` zero bytes for peers. Unlike with [`Self::map`], a peer on this host can
    /// reach them as shared memory, with no work on this side.
    ///
    /// # Errors
    ///
    /// As [`Self::map`].
    pub fn allocate(&self, len: usize) -> Result<Memory, Error> {
        let raw = self.register(None, len)?;
        let mut found = ucp_mem_attr_t::empty();
        found.field_mask = ucp_mem_attr_field::UCP_MEM_ATTR_FIELD_ADDRESS.0.into();
        // SAFETY: the handle is live, and the query cannot fail.
        unsafe { sys::ucp_mem_query(raw, &mut found) };
        // There is no address only when there are no bytes.
        let start = NonNull::new(found.address.cast::<u8>()).unwrap_or(NonNull::dangling());
        // SAFETY: UCX has just allocated at least this much.
        unsafe { start.write_bytes(0, len) };
        let bytes = Region::new(Allocated(NonNull::slice_from_raw_parts(start, len)));
        Ok(Memory::new(self, raw, bytes.into_piece().expose()))
    }

    /// Without a `start`, UCX allocates.
    fn register(&self, start: Option<NonNull<c_void>>, len: usize) -> Result<ucp_mem_h, Error> {
        use ucp_mem_map_params_field as Field;

        self.require(Feature::RemoteMemory)?;
        // UCX rounds a length up without checking for overflow.
        Error::check_len(len, "the size of the address space", isize::MAX as usize)?;
        let mut params = ucp_mem_map_params_t::empty();
        params.field_mask = (Field::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | Field::UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | Field::UCP_MEM_MAP_PARAM_FIELD_FLAGS)
            .0
            .into();
        params.length = len as _;
        match start {
            Some(start) => params.address = start.as_ptr(),
            None => params.flags = ucx1_sys::UCP_MEM_MAP_ALLOCATE as u32,
        }
        let mut raw = null_mut();
        // SAFETY: the context is live and locked, and the mapping will own the bytes.
        set_up("map memory", || unsafe {
            sys::ucp_mem_map(self.0.raw.lock().0, &params, &mut raw)
        })?;
        Ok(raw)
    }
}

impl Memory {
    fn new(context: &Context, raw: ucp_mem_h, bytes: Exposed) -> Self {
        let context = context.clone();
        Self(Arc::new(Mapping {
            context,
            raw,
            bytes,
        }))
    }

    /// How many bytes it has.
    pub fn size(&self) -> usize {
        self.0.bytes.len()
    }

    /// Fills `target` from `offset` on. A copy made while a peer writes may mix old and new bytes.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] if the memory has too few bytes.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        Error::check_range(offset, target.len(), self.size())?;
        Ok(self.0.bytes.copy_out(offset, target)?)
    }

    /// Copies `source` to the bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] if they do not fit.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<(), Error> {
        Error::check_range(offset, source.len(), self.size())?;
        Ok(self.0.bytes.copy_in(offset, source)?)
    }

    /// Packs what a peer needs to reach the memory.
    ///
    /// # Errors
    ///
    /// UCX cannot pack it.
    pub fn key(&self) -> Result<MemoryKey, Error> {
        let Mapping {
            context,
            raw,
            bytes,
        } = &*self.0;
        let (mut start, mut len) = (null_mut(), 0);
        // SAFETY: the context is locked, and the handle is its own.
        set_up("pack a key", || unsafe {
            sys::ucp_rkey_pack(context.0.raw.lock().0, *raw, &mut start, &mut len)
        })?;
        EXPORTED
            .lock()
            .insert(Arc::as_ptr(&self.0).addr(), self.0.clone());
        context.0.has_packed_key.store(true, Relaxed);
        // SAFETY: UCX has just packed this many bytes, which are copied before they are released.
        // They are a whole key for this range.
        unsafe {
            let packed = slice::from_raw_parts(start.cast(), len as usize).to_vec();
            ucx1_sys::ucp_rkey_buffer_release(start);
            let address = bytes.as_raw().cast::<u8>().as_ptr().expose_provenance();
            Ok(MemoryKey::from_raw(address as u64, bytes.len(), packed))
        }
    }

    /// Ends the mapping now, and lets go of the bytes.
    ///
    /// # Safety
    ///
    /// Every peer that has the key must have flushed what it did with it, or be dead, and must not
    /// use it again.
    pub unsafe fn unmap(self) {
        EXPORTED.lock().remove(&Arc::as_ptr(&self.0).addr());
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.size())
    }
}
