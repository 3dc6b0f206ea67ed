//! The slots that own the buffers of requests in flight.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem;
use std::ptr::NonNull;
use std::rc::Rc;

use rivelet_core::Buffer;
use ucx1_sys::{ucp_request_param_t, ucp_worker_h};

use super::buffers::RequestBuffers;
use super::completion::{CallbackArg, Outcome, RequestKind, params_with_callback};
use super::event_sink::EventSink;
use super::remote::UnpackedKey;
use crate::sys;
use crate::{Error, Status};

/// How a request began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It is already complete, and no event follows.
    Done,
    /// An [`Event::Completed`](crate::Event::Completed) follows.
    Pending,
}

/// [`Posted`] with the values that its public variants cannot carry: the outcome of a request that
/// completed at once, or the id with which to cancel one that is pending.
#[derive(Clone, Copy)]
pub(crate) enum PostedRequest {
    Done(Outcome),
    Pending(RequestId),
}

impl From<PostedRequest> for Posted {
    #[inline]
    fn from(posted: PostedRequest) -> Self {
        match posted {
            PostedRequest::Done(_) => Self::Done,
            PostedRequest::Pending(_) => Self::Pending,
        }
    }
}

/// Names a request until its completion is reported.
#[derive(Clone, Copy)]
pub(crate) struct RequestId(usize);

/// The buffers of sends that did not finish, from [`Worker::destroy`](crate::Worker::destroy).
#[derive(Debug, Default)]
pub struct Parked(Vec<Buffer>);

impl Parked {
    /// How many bytes are held.
    pub fn size(&self) -> usize {
        self.0.iter().map(|buffer| buffer.len()).sum()
    }

    /// The buffers that are held.
    pub fn buffers(&self) -> &[Buffer] {
        &self.0
    }
}

/// One request's state. It stays at one address, because inline buffers live in it and UCX's
/// callback is given a pointer to it.
struct Slot {
    /// What the callback reads. It is never changed.
    callback_arg: CallbackArg,
    /// UCX's request, while it is pending.
    request: Option<NonNull<c_void>>,
    token: u64,
    kind: RequestKind,
    buffers: RequestBuffers,
    /// The remote key of a put, a get or an atomic operation.
    key: Option<Rc<UnpackedKey>>,
}

pub(super) struct Requests {
    sink: *const EventSink,
    /// Whether a peer may be asked to write a receive buffer itself.
    peers_may_write: bool,
    /// Raw, because a `Box` would claim sole access while UCX holds pointers into it.
    slots: Vec<NonNull<Slot>>,
    free: Vec<usize>,
    /// The buffers of failed requests, oldest first. Failing does not end a peer's access to them,
    /// so only `trim_parked` and `take_parked` free them.
    parked: mem::ManuallyDrop<VecDeque<RequestBuffers>>,
    parked_size: usize,
}

impl Requests {
    pub(super) fn new(sink: *const EventSink, peers_may_write: bool) -> Self {
        Self {
            sink,
            peers_may_write,
            slots: Vec::new(),
            free: Vec::new(),
            parked: mem::ManuallyDrop::default(),
            parked_size: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.free.len() == self.slots.len()
    }

    /// Starts a request. `call` gets `buffers` at its final address, and parameters that it may add to.
    #[inline]
    pub(super) fn post(
        &mut self,
        token: u64,
        kind: RequestKind,
        buffers: RequestBuffers,
        call: impl FnOnce(&RequestBuffers, &mut ucp_request_param_t) -> *mut c_void,
    ) -> Result<PostedRequest, Error> {
        let _exit_guard =
            sys::block_exit().ok_or_else(|| Status::CANCELED.into_error("post a request"))?;
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = self.slots[index].as_ptr();
        let mut params = params_with_callback(kind);
        // SAFETY: the slot was free, so nothing else refers to it. The callback, which may run
        // inside `call`, reads only the field that it is given.
        let status = unsafe {
            (*slot).token = token;
            (*slot).kind = kind;
            (*slot).buffers = buffers;
            params.user_data = (&raw mut (*slot).callback_arg).cast();
            match sys::classify(call(&(*slot).buffers, &mut params)) {
                Ok(Some(request)) => {
                    (*slot).request = Some(request);
                    return Ok(PostedRequest::Pending(RequestId(index)));
                }
                Ok(None) => Status::OK,
                Err(status) => status,
            }
        };
        let (_, result) = self.complete(index, status, Outcome::default());
        result.map(PostedRequest::Done)
    }

    /// Keeps `key` for as long as a request that has just started may use it.
    pub(super) fn keep_key(&mut self, posted: PostedRequest, key: Rc<UnpackedKey>) {
        if let PostedRequest::Pending(RequestId(index)) = posted {
            // SAFETY: the slot is live, and UCX has no pointer to this field.
            unsafe { (*self.slots[index].as_ptr()).key = Some(key) };
        }
    }

    #[cold]
    fn grow(&mut self) -> usize {
        let index = self.slots.len();
        let slot = Slot {
            callback_arg: CallbackArg {
                sink: self.sink,
                slot: index,
            },
            request: None,
            token: 0,
            kind: RequestKind::Send,
            buffers: RequestBuffers::Nothing,
            key: None,
        };
        self.slots.push(Box::leak(Box::new(slot)).into());
        index
    }

    /// Frees the slot of a request that UCX has finished with.
    pub(super) fn complete(
        &mut self,
        index: usize,
        status: Status,
        mut outcome: Outcome,
    ) -> (u64, Result<Outcome, Error>) {
        // SAFETY: UCX has finished with the request, so nothing else refers to the slot.
        let slot = unsafe { self.slots[index].as_mut() };
        let buffers = mem::take(&mut slot.buffers);
        self.free.push(index);
        if let RequestBuffers::Atomic { reply, .. } = &buffers {
            outcome.word = reply.get();
        }
        let result = match status {
            Status::OK => Ok(outcome),
            Status::TRUNCATED if slot.kind == RequestKind::ReceiveTagged => {
                Err(Error::BufferSize {
                    buffer: buffers.size(),
                    data: outcome.len,
                })
            }
            _ => Err(status.into_error(slot.kind.doing())),
        };
        if let Some(request) = slot.request.take() {
            // SAFETY: the request is complete, and this was the only pointer to it.
            unsafe { free(request, slot.kind) };
            slot.key = None;
            // A peer may still access the buffers of a failed request, so they are parked. Truncation is
            // the exception: UCX never shows a peer a buffer that is too short.
            if !matches!(status, Status::OK | Status::TRUNCATED) && buffers.size() > 0 {
                self.parked_size += buffers.size();
                self.parked.push_back(buffers);
            }
        }
        (slot.token, result)
    }

    /// Cancels a tagged receive that no message has matched. UCX can cancel nothing else.
    ///
    /// # Safety
    ///
    /// `worker` must be the live worker of these requests.
    pub(super) unsafe fn cancel(&mut self, worker: ucp_worker_h, RequestId(index): RequestId) {
        let slot = self.slots[index].as_ptr();
        // SAFETY: the slot and its request are live. A request that this call completes was never
        // matched, so neither UCX nor a peer has any more use for its buffers.
        unsafe {
            let (RequestKind::ReceiveTagged, Some(request)) = ((*slot).kind, (*slot).request)
            else {
                return;
            };
            let status = || sys::ucp_request_check_status(request.as_ptr());
            if status() == Status::IN_PROGRESS {
                ucx1_sys::ucp_request_cancel(worker, request.as_ptr());
                if status() == Status::CANCELED {
                    (*slot).buffers = RequestBuffers::Nothing;
                }
            }
        }
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = RequestId> + use<> {
        (0..self.slots.len()).map(RequestId)
    }

    /// Frees the buffers that were parked first, until at most `limit` bytes are left.
    pub(super) fn trim_parked(&mut self, limit: usize) {
        while self.parked_size > limit
            && let Some(buffers) = self.parked.pop_front()
        {
            self.parked_size -= buffers.size();
            drop(buffers.into_send_buffers(self.peers_may_write));
        }
    }

    /// Releases every unfinished request, so that UCX never calls back for it. The slots keep
    /// their buffers.
    pub(super) fn abandon(&mut self) {
        for slot in self.slots.iter().map(|slot| slot.as_ptr()) {
            // SAFETY: the slot is live, and UCX has no pointer to these fields. Freeing an
            // unfinished request only cancels its callback, and the worker is not polled again.
            unsafe {
                if let Some(request) = (*slot).request.take() {
                    free(request, (*slot).kind);
                }
                (*slot).key = None;
            }
        }
    }

    /// Empties every slot. The worker must have been destroyed.
    pub(super) fn take_parked(&mut self) -> Parked {
        self.free.clear();
        // SAFETY: each slot came from a box, and with the worker gone nothing else refers to it.
        let unfinished = self
            .slots
            .drain(..)
            .map(|slot| unsafe { Box::from_raw(slot.as_ptr()) }.buffers);
        let all = mem::take(&mut *self.parked).into_iter().chain(unfinished);
        Parked(Vec::from_iter(all.flat_map(|buffers| {
            buffers.into_send_buffers(self.peers_may_write)
        })))
    }
}

/// # Safety
///
/// `request` must be live, and is not to be used again.
#[inline]
unsafe fn free(request: NonNull<c_void>, kind: RequestKind) {
    // An atomic operation's request is in its slot's memory, and not from UCX's pool.
    if kind != RequestKind::Atomic {
        // SAFETY: the caller's promise.
        unsafe { ucx1_sys::ucp_request_free(request.as_ptr()) };
    }
}
