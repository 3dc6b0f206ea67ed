//! Put, get, atomic operations, and what orders and completes them.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::rc::Rc;

use rivelet_core::{Buffer, Exposed};
pub(crate) use ucx1_sys::ucp_atomic_op_t as Opcode;
use ucx1_sys::{ucp_ep_h, ucp_op_attr_t, ucp_request_param_t, ucp_rkey_h};

use super::buffers::RequestBuffers;
use super::completion::RequestKind;
use super::{EndpointId, Key, PostedRequest, Worker};
use crate::context::Feature;
use crate::error::set_up;
use crate::{Error, ErrorHandling, MemoryKey, Version, sys};

/// Names a remote key that has been unpacked on one endpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyId(Key);

/// A remote key, `ucp_rkey_h`. The worker's table and the requests that use it share it, and all drop
/// their references before the worker is destroyed.
pub(super) struct UnpackedKey {
    raw: ucp_rkey_h,
    endpoint: EndpointId,
    packed: Rc<MemoryKey>,
}

impl Drop for UnpackedKey {
    fn drop(&mut self) {
        if let Some(_exit_guard) = sys::block_exit() {
            // SAFETY: the worker is live, and no request is left that uses the key.
            unsafe { ucx1_sys::ucp_rkey_destroy(self.raw) };
        }
    }
}

/// An atomic operation, with its words laid out as [`RequestBuffers::Atomic`] has them.
pub(crate) struct AtomicOp {
    pub(crate) opcode: Opcode,
    pub(crate) width: usize,
    /// For a compare-and-swap, the value that is expected.
    pub(crate) operand: u64,
    /// For a compare-and-swap, the new value.
    pub(crate) swap: u64,
}

fn check_atomic(error_handling: ErrorHandling, address: u64, width: usize) -> Result<(), Error> {
    if !address.is_multiple_of(width as u64) {
        return Err(Error::Misaligned { address, width });
    }
    // The protocols of UCX 1.16 and later have no atomics with peer error handling, and UCX would fail
    // the whole endpoint.
    let version = Version::current();
    if error_handling == ErrorHandling::Peer && version.has_new_protocols() {
        return Err(Error::NoAtomics(version));
    }
    Ok(())
}

impl Worker {
    pub(crate) fn unpack(&mut self, endpoint: EndpointId, key: &MemoryKey) -> Result<KeyId, Error> {
        self.context.require(Feature::RemoteMemory)?;
        key.version.check_peer()?;
        let key = self.unpack_checked(endpoint, Rc::new(key.clone()))?;
        if let Some(endpoint) = self.endpoints.get_mut(endpoint.0) {
            endpoint.has_unpacked_key = true;
        }
        Ok(KeyId(self.keys.insert(key)))
    }

    fn unpack_checked(
        &self,
        endpoint: EndpointId,
        packed: Rc<MemoryKey>,
    ) -> Result<Rc<UnpackedKey>, Error> {
        let (peer, mut raw) = (self.live_endpoint(endpoint)?.raw, null_mut());
        // SAFETY: the endpoint is live, and the key passed its checksum and version check.
        set_up("unpack a key", || unsafe {
            sys::ucp_ep_rkey_unpack(peer, packed.as_raw().as_ptr().cast(), &mut raw)
        })?;
        Ok(Rc::new(UnpackedKey {
            raw,
            endpoint,
            packed,
        }))
    }

    /// Destroys a key, once the requests that use it have ended.
    pub(crate) fn forget_key(&mut self, key: KeyId) {
        self.keys.remove(key.0);
    }

    /// Checks a range, and posts `call` with the endpoint, the remote address and the key.
    fn access(
        &mut self,
        (key, offset): (KeyId, usize),
        len: usize,
        token: u64,
        kind: RequestKind,
        buffers: RequestBuffers,
        call: impl FnOnce(
            &RequestBuffers,
            &mut ucp_request_param_t,
            ucp_ep_h,
            u64,
            ucp_rkey_h,
        ) -> *mut c_void,
    ) -> Result<PostedRequest, Error> {
        let mut key = self.keys.get(key.0).ok_or(Error::Stale("key"))?.clone();
        Error::check_range(offset, len, key.packed.size())?;
        let address = key.packed.address() + offset as u64;
        let endpoint = self.live_endpoint(key.endpoint)?;
        if kind == RequestKind::Atomic {
            check_atomic(endpoint.error_handling, address, len)?;
        }
        if endpoint.needs_fresh_keys {
            key = self.unpack_checked(key.endpoint, key.packed.clone())?;
        }
        let endpoint = endpoint.raw;
        let posted = self
            .requests
            .post(token, kind, buffers, |buffers, params| {
                call(buffers, params, endpoint, address, key.raw)
            })?;
        self.requests.keep_key(posted, key);
        Ok(posted)
    }

    pub(crate) fn put(
        &mut self,
        at: (KeyId, usize),
        data: Buffer,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        self.access(
            at,
            data.len(),
            token,
            RequestKind::Put,
            RequestBuffers::Data(data),
            |buffers, params, endpoint, address, key| {
                let (start, count) = buffers.describe(params);
                // SAFETY: the range is checked, and the slot owns the data and the key until the request ends.
                unsafe { ucx1_sys::ucp_put_nbx(endpoint, start, count, address, key, params) }
            },
        )
    }

    pub(crate) fn get(
        &mut self,
        at: (KeyId, usize),
        target: Exposed,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        self.access(
            at,
            target.len(),
            token,
            RequestKind::Get,
            RequestBuffers::scatter(vec![target]),
            |buffers, params, endpoint, address, key| {
                let (start, count) = buffers.describe(params);
                // SAFETY: the range is checked, and the slot owns the target and the key until the request ends.
                unsafe { ucx1_sys::ucp_get_nbx(endpoint, start, count, address, key, params) }
            },
        )
    }

    /// Always fetches the old value. UCX completes a non-fetching atomic while it still needs the key.
    pub(crate) fn atomic(
        &mut self,
        at: (KeyId, usize),
        op: &AtomicOp,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        let request_size = self.context.0.request_size;
        let buffers = RequestBuffers::Atomic {
            operand: op.operand,
            reply: Cell::new(op.swap),
            request: vec![Cell::new(0); request_size.div_ceil(size_of::<u64>())].into(),
        };
        self.access(
            at,
            op.width,
            token,
            RequestKind::Atomic,
            buffers,
            |buffers, params, endpoint, address, key| {
                let RequestBuffers::Atomic {
                    operand,
                    reply,
                    request,
                } = buffers
                else {
                    unreachable!("it was posted as an atomic operation")
                };
                params.op_attr_mask |= ucp_op_attr_t::UCP_OP_ATTR_FIELD_DATATYPE as u32
                    | ucp_op_attr_t::UCP_OP_ATTR_FIELD_REPLY_BUFFER as u32
                    | ucp_op_attr_t::UCP_OP_ATTR_FIELD_REQUEST as u32;
                params.request = request
                    .as_ptr()
                    .cast_mut()
                    .wrapping_byte_add(request_size)
                    .cast();
                params.datatype = ucx1_sys::ucp_dt_make_contig(op.width);
                params.reply_buffer = reply.as_ptr().cast();
                let operand = from_ref(operand).cast();
                // SAFETY: the range is checked, and the slot owns both words and the key until the request ends.
                unsafe {
                    ucx1_sys::ucp_atomic_op_nbx(
                        endpoint, op.opcode, operand, 1, address, key, params,
                    )
                }
            },
        )
    }

    pub(crate) fn fence(&mut self) -> Result<(), Error> {
        // SAFETY: the worker is live.
        unsafe { sys::ucp_worker_fence(self.raw) }.check("set a fence")
    }

    pub(crate) fn flush_endpoint(
        &mut self,
        endpoint: EndpointId,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        let raw = self.live_endpoint(endpoint)?.raw;
        // SAFETY: the endpoint is live.
        self.requests.post(
            token,
            RequestKind::Flush,
            RequestBuffers::Nothing,
            |_, params| unsafe { ucx1_sys::ucp_ep_flush_nbx(raw, params) },
        )
    }

    pub(crate) fn flush(&mut self, token: u64) -> Result<PostedRequest, Error> {
        let raw = self.raw;
        // SAFETY: the worker is live.
        self.requests.post(
            token,
            RequestKind::Flush,
            RequestBuffers::Nothing,
            |_, params| unsafe { ucx1_sys::ucp_worker_flush_nbx(raw, params) },
        )
    }
}
