//! The buffers of requests that UCX has not finished with.

use std::ffi::c_void;
use std::mem;
use std::ptr::NonNull;

use rivelet_core::{Buffer, Exposed};
use ucx1_sys::{size_t, ucp_dt_iov_t, ucp_op_attr_t, ucp_request_param_t};

use super::inbox::{Inbox, Notice};
use crate::sys::{self, Params};
use crate::{Error, Status};

/// How a request began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It is already complete, and no event follows.
    Done,
    /// An [`Event::Completed`](crate::Event::Completed) follows.
    Pending,
}

/// The buffers of sends that did not finish, from [`Worker::destroy`](crate::Worker::destroy).
#[derive(Debug, Default)]
pub struct Parked(Vec<Buffer>);

impl Parked {
    /// How many bytes are held.
    pub fn size(&self) -> usize {
        self.0.iter().map(|buffer| buffer.len()).sum()
    }
}

/// What a request must keep alive.
#[derive(Default)]
pub(super) enum Held {
    #[default]
    Nothing,
    Send {
        header: Buffer,
        data: Buffer,
    },
    Receive {
        targets: Vec<Exposed>,
        vector: Vec<ucp_dt_iov_t>,
    },
}

/// One request's state. It stays at one address, because inline buffers live in it and UCX's
/// callback is given a pointer to it.
struct Slot {
    /// What the callback reads. It is never changed.
    callback: (*const Inbox, usize),
    request: Option<NonNull<c_void>>,
    token: u64,
    held: Held,
}

#[derive(Default)]
pub(super) struct Requests {
    /// Raw, because a `Box` would claim sole access while UCX holds pointers into it.
    slots: Vec<NonNull<Slot>>,
    free: Vec<usize>,
    /// The buffers of failed requests. Failing does not end a peer's access to them, so only
    /// `take_parked` frees them.
    parked: mem::ManuallyDrop<Vec<Held>>,
}

impl Requests {
    pub(super) fn is_empty(&self) -> bool {
        self.free.len() == self.slots.len()
    }

    /// Starts a request. `call` gets `held` at its final address, and parameters that it may add to.
    #[inline]
    pub(super) fn post(
        &mut self,
        inbox: *const Inbox,
        token: u64,
        held: Held,
        call: impl FnOnce(&Held, &mut ucp_request_param_t) -> *mut c_void,
    ) -> Result<Posted, Error> {
        let index = self.free.pop().unwrap_or_else(|| self.grow(inbox));
        let slot = self.slots[index].as_ptr();
        let mut params = ucp_request_param_t::empty();
        params.op_attr_mask = ucp_op_attr_t::UCP_OP_ATTR_FIELD_CALLBACK as u32
            | ucp_op_attr_t::UCP_OP_ATTR_FIELD_USER_DATA as u32;
        // SAFETY: the slot was free, so nothing else refers to it. The callback, which may run
        // inside `call`, reads only the field that it is given.
        unsafe {
            (*slot).token = token;
            (*slot).held = held;
            params.user_data = (&raw mut (*slot).callback).cast();
            match sys::classify(call(
                &(*slot).held,
                set_callback(&(*slot).held, &mut params),
            )) {
                Ok(Some(request)) => {
                    (*slot).request = Some(request);
                    Ok(Posted::Pending)
                }
                Ok(None) => self.complete(index, Status::OK).1.map(|()| Posted::Done),
                Err(status) => self.complete(index, status).1.map(|()| Posted::Done),
            }
        }
    }

    #[cold]
    fn grow(&mut self, inbox: *const Inbox) -> usize {
        let index = self.slots.len();
        let slot = Slot {
            callback: (inbox, index),
            request: None,
            token: 0,
            held: Held::Nothing,
        };
        self.slots.push(Box::leak(Box::new(slot)).into());
        index
    }

    /// Frees the slot of a request that UCX has finished with.
    pub(super) fn complete(&mut self, index: usize, status: Status) -> (u64, Result<(), Error>) {
        // SAFETY: UCX has finished with the request, so nothing else refers to the slot.
        let slot = unsafe { self.slots[index].as_mut() };
        let (token, held) = (slot.token, mem::take(&mut slot.held));
        let doing = if matches!(held, Held::Receive { .. }) {
            "receive"
        } else {
            "send"
        };
        self.free.push(index);
        if let Some(request) = slot.request.take() {
            // SAFETY: the request is complete, and this was the only pointer to it.
            unsafe { ucx1_sys::ucp_request_free(request.as_ptr()) };
            if status != Status::OK {
                self.parked.push(held);
            }
        }
        (token, status.check(doing))
    }

    /// Tells UCX to call back for no request that is left. Their buffers stay where they are.
    pub(super) fn abandon(&mut self) {
        for slot in &self.slots {
            // SAFETY: the slot is live, and UCX has no pointer to this field.
            if let Some(request) = unsafe { (*slot.as_ptr()).request.take() } {
                // SAFETY: freeing an unfinished request only cancels its callback.
                unsafe { ucx1_sys::ucp_request_free(request.as_ptr()) };
            }
        }
    }

    /// Empties every slot. The worker must have been destroyed.
    pub(super) fn take_parked(&mut self, peers_write: bool) -> Parked {
        self.free.clear();
        // SAFETY: each slot came from a box, and with the worker gone nothing else refers to it.
        let unfinished = self
            .slots
            .drain(..)
            .map(|slot| unsafe { Box::from_raw(slot.as_ptr()) }.held);
        let mut parked = Parked::default();
        for held in mem::take(&mut *self.parked).into_iter().chain(unfinished) {
            match held {
                Held::Send { data, .. } => parked.0.push(data),
                // Nothing tells us when the peer has stopped, so the memory is never used again.
                Held::Receive { targets, .. } if peers_write => mem::forget(targets),
                Held::Receive { .. } | Held::Nothing => {}
            }
        }
        parked
    }
}

fn set_callback<'a>(
    held: &Held,
    params: &'a mut ucp_request_param_t,
) -> &'a mut ucp_request_param_t {
    type Sent = unsafe extern "C" fn(*mut c_void, Status, *const (*const Inbox, usize));
    type Received = unsafe extern "C" fn(*mut c_void, Status, size_t, *const (*const Inbox, usize));
    // SAFETY: each pair of signatures differs only in pointer types and in how a status is spelt.
    unsafe {
        if matches!(held, Held::Receive { .. }) {
            params.cb.recv_am =
                mem::transmute::<Received, ucx1_sys::ucp_am_recv_data_nbx_callback_t>(on_received);
        } else {
            params.cb.send = mem::transmute::<Sent, ucx1_sys::ucp_send_nbx_callback_t>(on_sent);
        }
    }
    params
}

unsafe extern "C" fn on_sent(
    _request: *mut c_void,
    status: Status,
    callback: *const (*const Inbox, usize),
) {
    // SAFETY: the slot and the inbox both outlive the worker that makes this call.
    let (inbox, slot) = unsafe { (&*(*callback).0, (*callback).1) };
    inbox.push(Notice::Completed { slot, status });
}

unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: Status,
    _len: size_t,
    callback: *const (*const Inbox, usize),
) {
    // SAFETY: the same contract.
    unsafe { on_sent(request, status, callback) };
}
