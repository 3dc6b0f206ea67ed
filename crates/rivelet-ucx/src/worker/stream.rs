//! Streams.
//!
//! UCX cannot cancel a stream receive, and throws away unread bytes when the peer closes. So the
//! caller's buffers are never posted. Each endpoint keeps a receive posted into a bounce buffer, and
//! queues the bytes that it gets.

use std::cell::{Cell, RefCell, RefMut, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem;
use std::rc::Rc;

use rivelet_core::Buffer;
use ucx1_sys::{
    size_t, ucp_ep_h, ucp_op_attr_t, ucp_request_param_t, ucp_stream_recv_nbx_callback_t,
};

use super::buffers::RequestBuffers;
use super::completion::RequestKind;
use super::event_sink::EventSink;
use super::events::{EndpointFailure, WorkerEvent};
use super::{EndpointId, PostedRequest, Worker};
use crate::context::Feature;
use crate::sys::{self, Params};
use crate::{Error, Status};

/// The size of the bounce buffer, which is more than one of UCX's segments.
const BOUNCE_SIZE: usize = 16 << 10;

/// The receiving end of a stream. The endpoint has one reference, and the posted receive another.
pub(super) struct StreamReceiver {
    raw: ucp_ep_h,
    id: EndpointId,
    sink: *const EventSink,
    bounce: UnsafeCell<[u8; BOUNCE_SIZE]>,
    unread: RefCell<VecDeque<u8>>,
    /// Whether a `StreamReadable` event has been queued since `unread` was last looked at.
    has_queued_event: Cell<bool>,
}

impl StreamReceiver {
    /// Keeps a receive posted, until the endpoint ends.
    ///
    /// # Safety
    ///
    /// The endpoint and its worker must be live, and the receiver must have no receive posted.
    unsafe fn post(self: Rc<Self>) {
        type Callback = unsafe extern "C" fn(*mut c_void, Status, size_t, *const StreamReceiver);
        let mut params = ucp_request_param_t::empty();
        params.op_attr_mask = ucp_op_attr_t::UCP_OP_ATTR_FIELD_CALLBACK as u32
            | ucp_op_attr_t::UCP_OP_ATTR_FIELD_USER_DATA as u32;
        // SAFETY: the two signatures differ only in a pointer type and in how a status is spelt.
        params.cb.recv_stream =
            unsafe { mem::transmute::<Callback, ucp_stream_recv_nbx_callback_t>(on_bytes) };
        let (raw, bounce) = (self.raw, self.bounce.get().cast());
        let receiver = Rc::into_raw(self);
        params.user_data = receiver.cast_mut().cast();
        let mut len = 0;
        // SAFETY: the caller's promise. The reference goes to a request that is left pending, whose
        // callback UCX runs by the time that the endpoint is destroyed, or else is dropped here.
        unsafe {
            loop {
                match sys::classify(ucx1_sys::ucp_stream_recv_nbx(
                    raw,
                    bounce,
                    BOUNCE_SIZE as _,
                    &mut len,
                    &params,
                )) {
                    Ok(None) => (*receiver).queue_received(len),
                    Ok(Some(_)) => return,
                    Err(status) => {
                        (*(*receiver).sink)
                            .push(WorkerEvent::Failed(EndpointFailure { raw, status }));
                        drop(Rc::from_raw(receiver));
                        return;
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// The worker must be live, and a receive must just have completed with `len` bytes.
    unsafe fn queue_received(&self, len: size_t) {
        // SAFETY: the caller's promise, and the sink outlives the worker.
        let (bounce, sink) = unsafe { (&*self.bounce.get(), &*self.sink) };
        self.unread.borrow_mut().extend(&bounce[..len as usize]);
        if !self.has_queued_event.replace(true) {
            sink.push(WorkerEvent::StreamReadable { endpoint: self.id });
        }
    }
}

unsafe extern "C" fn on_bytes(
    request: *mut c_void,
    status: Status,
    len: size_t,
    receiver: *const StreamReceiver,
) {
    // SAFETY: the request is complete, and had this reference. Only a live endpoint gives bytes.
    unsafe {
        ucx1_sys::ucp_request_free(request);
        let receiver = Rc::from_raw(receiver);
        if status == Status::OK {
            // A closing endpoint has dropped its reference, and then nobody can read the bytes.
            if Rc::strong_count(&receiver) > 1 {
                receiver.queue_received(len);
            }
            receiver.post();
        }
    }
}

impl Worker {
    pub(crate) fn send_stream(
        &mut self,
        endpoint: EndpointId,
        parts: impl IntoIterator<Item = Buffer>,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        self.context.require(Feature::Streams)?;
        let raw = self.live_endpoint(endpoint)?.raw;
        let buffers = RequestBuffers::gather(parts);
        // UCX would pass an empty segment on, which its receiving side does not allow for.
        if buffers.size() == 0 {
            return Ok(PostedRequest::Done(Default::default()));
        }
        self.requests
            .post(token, RequestKind::Send, buffers, |buffers, params| {
                let (start, count) = buffers.describe(params);
                // SAFETY: the endpoint is live, and the slot owns the data until the request ends.
                unsafe { ucx1_sys::ucp_stream_send_nbx(raw, start, count, params) }
            })
    }

    /// Starts queueing a new endpoint's stream, if the context has streams.
    pub(crate) fn start_stream(&mut self, id: EndpointId) {
        if self.context.require(Feature::Streams).is_err() {
            return;
        }
        let Some(endpoint) = self.endpoints.get_mut(id.0) else {
            return;
        };
        let receiver = endpoint.stream.insert(Rc::new(StreamReceiver {
            raw: endpoint.raw,
            id,
            sink: Rc::as_ptr(&self.sink),
            bounce: [0; BOUNCE_SIZE].into(),
            unread: RefCell::default(),
            has_queued_event: false.into(),
        }));
        // SAFETY: the endpoint is live, and the receiver is new.
        unsafe { receiver.clone().post() };
    }

    /// The bytes that have arrived on an endpoint's stream. They outlast the endpoint's failure.
    pub(crate) fn unread(
        &mut self,
        endpoint: EndpointId,
    ) -> Result<RefMut<'_, VecDeque<u8>>, Error> {
        self.context.require(Feature::Streams)?;
        let receiver = self
            .endpoints
            .get(endpoint.0)
            .and_then(|endpoint| endpoint.stream.as_ref());
        let receiver = receiver.ok_or(Error::Stale("endpoint"))?;
        receiver.has_queued_event.set(false);
        Ok(receiver.unread.borrow_mut())
    }

    /// Discards the rest of a stream.
    pub(crate) fn discard_stream(&mut self, endpoint: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(endpoint.0) {
            endpoint.stream = None;
        }
    }
}
