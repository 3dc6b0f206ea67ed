//! Streams.
//!
//! UCX cannot cancel a stream receive, and throws away unread bytes when the peer closes. So the
//! caller's buffers are never posted: a receive of our own always is, and queues what it gets.

use std::cell::{Cell, RefCell, RefMut, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem;
use std::rc::Rc;

use rivelet_core::Buffer;
use ucx1_sys::{
    size_t, ucp_ep_h, ucp_op_attr_t, ucp_request_param_t, ucp_stream_recv_nbx_callback_t,
};

use super::completion::Verb;
use super::held::Held;
use super::inbox::{Inbox, Notice};
use super::{EndpointId, Started, Worker};
use crate::context::Feature;
use crate::sys::{self, Params};
use crate::{Error, Status};

/// More than one of UCX's segments.
const SCRATCH: usize = 16 << 10;

/// The receiving end of a stream. The endpoint has one reference, and the posted receive another.
pub(super) struct Tap {
    raw: ucp_ep_h,
    id: EndpointId,
    inbox: *const Inbox,
    scratch: UnsafeCell<[u8; SCRATCH]>,
    unread: RefCell<VecDeque<u8>>,
    /// Whether a notice of new bytes has been left since the queue was last looked at.
    is_announced: Cell<bool>,
}

impl Tap {
    /// Keeps a receive posted, until the endpoint ends.
    ///
    /// # Safety
    ///
    /// The endpoint and its worker must be live, and the tap must have no receive posted.
    unsafe fn post(self: Rc<Self>) {
        type Callback = unsafe extern "C" fn(*mut c_void, Status, size_t, *const Tap);
        let mut params = ucp_request_param_t::empty();
        params.op_attr_mask = ucp_op_attr_t::UCP_OP_ATTR_FIELD_CALLBACK as u32
            | ucp_op_attr_t::UCP_OP_ATTR_FIELD_USER_DATA as u32;
        // SAFETY: the two signatures differ only in a pointer type and in how a status is spelt.
        params.cb.recv_stream =
            unsafe { mem::transmute::<Callback, ucp_stream_recv_nbx_callback_t>(on_bytes) };
        let (raw, scratch) = (self.raw, self.scratch.get().cast());
        let tap = Rc::into_raw(self);
        params.user_data = tap.cast_mut().cast();
        let mut len = 0;
        // SAFETY: the caller's promise. The reference goes to a request that is left pending, whose
        // callback UCX runs by the time that the endpoint is destroyed, or else is dropped here.
        unsafe {
            loop {
                match sys::classify(ucx1_sys::ucp_stream_recv_nbx(
                    raw,
                    scratch,
                    SCRATCH as _,
                    &mut len,
                    &params,
                )) {
                    Ok(None) => (*tap).keep(len),
                    Ok(Some(_)) => return,
                    Err(status) => {
                        (*(*tap).inbox).push(Notice::Failed { raw, status });
                        return drop(Rc::from_raw(tap));
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// The worker must be live, and a receive must just have completed with `len` bytes.
    unsafe fn keep(&self, len: size_t) {
        // SAFETY: the caller's promise, and the inbox outlives the worker.
        let (scratch, inbox) = unsafe { (&*self.scratch.get(), &*self.inbox) };
        self.unread.borrow_mut().extend(&scratch[..len as usize]);
        if !self.is_announced.replace(true) {
            inbox.push(Notice::Streamed { endpoint: self.id });
        }
    }
}

unsafe extern "C" fn on_bytes(request: *mut c_void, status: Status, len: size_t, tap: *const Tap) {
    // SAFETY: the request is complete, and had this reference. Only a live endpoint gives bytes.
    unsafe {
        ucx1_sys::ucp_request_free(request);
        let tap = Rc::from_raw(tap);
        if status == Status::OK {
            // Once the endpoint is closing, nobody can read them.
            if Rc::strong_count(&tap) > 1 {
                tap.keep(len);
            }
            tap.post();
        }
    }
}

impl Worker {
    pub(crate) fn send_stream(
        &mut self,
        endpoint: EndpointId,
        parts: impl IntoIterator<Item = Buffer>,
        token: u64,
    ) -> Result<Started, Error> {
        self.context.require(Feature::Streams)?;
        let raw = self.live(endpoint)?.raw;
        let held = Held::gather(parts);
        // UCX would pass an empty segment on, which its receiving side does not allow for.
        if held.size() == 0 {
            return Ok(Started::Done(Default::default()));
        }
        self.requests.post(token, Verb::Send, held, |held, params| {
            let (start, count) = held.describe(params);
            // SAFETY: the endpoint is live, and the slot owns the data until the request ends.
            unsafe { ucx1_sys::ucp_stream_send_nbx(raw, start, count, params) }
        })
    }

    /// Starts queueing a new endpoint's stream, if the context has streams.
    pub(crate) fn tap_stream(&mut self, id: EndpointId) {
        let (Ok(()), Some(endpoint)) = (
            self.context.require(Feature::Streams),
            self.endpoints.get_mut(id.0),
        ) else {
            return;
        };
        let tap = endpoint.tap.insert(Rc::new(Tap {
            raw: endpoint.raw,
            id,
            inbox: self.inbox.as_ptr(),
            scratch: [0; SCRATCH].into(),
            unread: RefCell::default(),
            is_announced: false.into(),
        }));
        // SAFETY: the endpoint is live, and the tap is new.
        unsafe { tap.clone().post() };
    }

    /// The bytes that have arrived on a tapped stream. They outlast the endpoint's failure.
    pub(crate) fn unread(
        &mut self,
        endpoint: EndpointId,
    ) -> Result<RefMut<'_, VecDeque<u8>>, Error> {
        self.context.require(Feature::Streams)?;
        let tap = self
            .endpoints
            .get(endpoint.0)
            .and_then(|endpoint| endpoint.tap.as_ref());
        let tap = tap.ok_or(Error::Stale("endpoint"))?;
        tap.is_announced.set(false);
        Ok(tap.unread.borrow_mut())
    }

    /// Discards the rest of a stream.
    pub(crate) fn untap_stream(&mut self, endpoint: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(endpoint.0) {
            endpoint.tap = None;
        }
    }
}
