//! The buffers of requests that UCX has not finished with.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem;
use std::ptr::NonNull;
use std::rc::Rc;

use rivelet_core::Buffer;
use ucx1_sys::{ucp_request_param_t, ucp_worker_h};

use super::completion::{Origin, Outcome, Verb, calling_back};
use super::held::Held;
use super::inbox::Inbox;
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

/// Like [`Posted`], with what the rest of the crate also needs.
#[derive(Clone, Copy)]
pub(crate) enum Started {
    Done(Outcome),
    Pending(RequestId),
}

impl From<Started> for Posted {
    #[inline]
    fn from(started: Started) -> Self {
        match started {
            Started::Done(_) => Self::Done,
            Started::Pending(_) => Self::Pending,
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
}

/// One request's state. It stays at one address, because inline buffers live in it and UCX's
/// callback is given a pointer to it.
struct Slot {
    /// What the callback reads. It is never changed.
    origin: Origin,
    request: Option<NonNull<c_void>>,
    token: u64,
    verb: Verb,
    held: Held,
    key: Option<Rc<UnpackedKey>>,
}

pub(super) struct Requests {
    inbox: *const Inbox,
    /// Whether a peer may be asked to write a receive buffer itself.
    peers_write: bool,
    /// Raw, because a `Box` would claim sole access while UCX holds pointers into it.
    slots: Vec<NonNull<Slot>>,
    free: Vec<usize>,
    /// The buffers of failed requests, oldest first. Failing does not end a peer's access to them,
    /// so only `trim_parked` and `take_parked` free them.
    parked: mem::ManuallyDrop<VecDeque<Held>>,
    parked_size: usize,
}

impl Requests {
    pub(super) fn new(inbox: *const Inbox, peers_write: bool) -> Self {
        Self {
            inbox,
            peers_write,
            slots: Vec::new(),
            free: Vec::new(),
            parked: mem::ManuallyDrop::default(),
            parked_size: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.free.len() == self.slots.len()
    }

    /// Starts a request. `call` gets `held` at its final address, and parameters that it may add to.
    #[inline]
    pub(super) fn post(
        &mut self,
        token: u64,
        verb: Verb,
        held: Held,
        call: impl FnOnce(&Held, &mut ucp_request_param_t) -> *mut c_void,
    ) -> Result<Started, Error> {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = self.slots[index].as_ptr();
        let mut params = calling_back(verb);
        // SAFETY: the slot was free, so nothing else refers to it. The callback, which may run
        // inside `call`, reads only the field that it is given.
        let status = unsafe {
            (*slot).token = token;
            (*slot).verb = verb;
            (*slot).held = held;
            params.user_data = (&raw mut (*slot).origin).cast();
            match sys::classify(call(&(*slot).held, &mut params)) {
                Ok(Some(request)) => {
                    (*slot).request = Some(request);
                    return Ok(Started::Pending(RequestId(index)));
                }
                Ok(None) => Status::OK,
                Err(status) => status,
            }
        };
        let (_, result) = self.complete(index, status, Outcome::default());
        result.map(Started::Done)
    }

    /// Keeps `key` for as long as a request that has just started may use it.
    pub(super) fn keep_key(&mut self, started: Started, key: Rc<UnpackedKey>) {
        if let Started::Pending(RequestId(index)) = started {
            // SAFETY: the slot is live, and UCX has no pointer to this field.
            unsafe { (*self.slots[index].as_ptr()).key = Some(key) };
        }
    }

    #[cold]
    fn grow(&mut self) -> usize {
        let index = self.slots.len();
        let slot = Slot {
            origin: (self.inbox, index),
            request: None,
            token: 0,
            verb: Verb::Send,
            held: Held::Nothing,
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
        let held = mem::take(&mut slot.held);
        self.free.push(index);
        if let Held::Atomic { reply, .. } = &held {
            outcome.word = reply.get();
        }
        let result = match status {
            Status::OK => Ok(outcome),
            Status::TRUNCATED if slot.verb == Verb::ReceiveTagged => Err(Error::BufferSize {
                buffer: held.size(),
                data: outcome.len,
            }),
            _ => Err(status.into_error(slot.verb.doing())),
        };
        if let Some(request) = slot.request.take() {
            // SAFETY: the request is complete, and this was the only pointer to it.
            unsafe { free(request, slot.verb) };
            slot.key = None;
            // No peer is told of a buffer that is too short.
            if !matches!(status, Status::OK | Status::TRUNCATED) && held.size() > 0 {
                self.parked_size += held.size();
                self.parked.push_back(held);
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
            let (Verb::ReceiveTagged, Some(request)) = ((*slot).verb, (*slot).request) else {
                return;
            };
            let status = || sys::ucp_request_check_status(request.as_ptr());
            if status() == Status::IN_PROGRESS {
                ucx1_sys::ucp_request_cancel(worker, request.as_ptr());
                if status() == Status::CANCELED {
                    (*slot).held = Held::Nothing;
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
            && let Some(held) = self.parked.pop_front()
        {
            self.parked_size -= held.size();
            drop(held.into_sent(self.peers_write));
        }
    }

    /// Tells UCX to call back for no request that is left. Their buffers stay where they are.
    pub(super) fn abandon(&mut self) {
        for slot in self.slots.iter().map(|slot| slot.as_ptr()) {
            // SAFETY: the slot is live, and UCX has no pointer to these fields. Freeing an
            // unfinished request only cancels its callback, and the worker is not polled again.
            unsafe {
                if let Some(request) = (*slot).request.take() {
                    free(request, (*slot).verb);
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
            .map(|slot| unsafe { Box::from_raw(slot.as_ptr()) }.held);
        let all = mem::take(&mut *self.parked).into_iter().chain(unfinished);
        Parked(Vec::from_iter(
            all.flat_map(|held| held.into_sent(self.peers_write)),
        ))
    }
}

/// # Safety
///
/// `request` must be live, and is not to be used again.
#[inline]
unsafe fn free(request: NonNull<c_void>, verb: Verb) {
    // That of an atomic operation is in its slot's own memory.
    if verb != Verb::Atomic {
        // SAFETY: the caller's promise.
        unsafe { ucx1_sys::ucp_request_free(request.as_ptr()) };
    }
}
