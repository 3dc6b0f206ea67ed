//! UCX's handlers for active messages, which lead to the inbox.

use std::ffi::c_void;
use std::ops::{Deref, RangeInclusive};
use std::ptr::NonNull;
use std::rc::Rc;
use std::{mem, slice};

use ucx1_sys::{
    size_t, ucp_am_handler_param_field, ucp_am_handler_param_t, ucp_am_recv_attr_t,
    ucp_am_recv_callback_t, ucp_am_recv_param_t, ucp_worker_h,
};

use super::inbox::Inbox;
use super::{Event, Offer};
use crate::error::set_up;
use crate::sys::{self, Params};
use crate::{Error, Status};

/// The argument of the callback for one message id.
struct Port {
    id: u16,
    inbox: Rc<Inbox>,
}

/// An inbox and its ports, at addresses that do not change.
pub(super) struct Pinned {
    inbox: Rc<Inbox>,
    ports: Rc<[Port]>,
    has_cleared_ids: bool,
}

impl Pinned {
    pub(super) fn new(ids: RangeInclusive<u16>) -> Self {
        let inbox = Rc::<Inbox>::default();
        Self {
            ports: ids
                .map(|id| Port {
                    id,
                    inbox: inbox.clone(),
                })
                .collect(),
            inbox,
            has_cleared_ids: false,
        }
    }

    /// # Safety
    ///
    /// `worker` must be live, and be destroyed before `self` is dropped.
    pub(super) unsafe fn listen(&self, worker: ucp_worker_h) -> Result<(), Error> {
        type Callback = unsafe extern "C" fn(
            *const Port,
            *const u8,
            size_t,
            *mut c_void,
            size_t,
            *const ucp_am_recv_param_t,
        ) -> Status;
        let mut params = no_handler();
        // SAFETY: the two signatures differ only in pointer types and in how a status is spelt.
        params.cb = unsafe { mem::transmute::<Callback, ucp_am_recv_callback_t>(on_message) };
        for port in self.ports.iter().rev() {
            params.id = port.id.into();
            params.arg = std::ptr::from_ref(port).cast_mut().cast();
            // SAFETY: by the caller's promise, the port outlives the worker.
            set_up("take active messages", || unsafe {
                sys::ucp_worker_set_am_recv_handler(worker, &params)
            })?;
        }
        Ok(())
    }

    /// Makes UCX drop messages with any id but `ids`. Its table of handlers in 1.12 is
    /// uninitialised between those that were set, and a peer that comes by socket knows no `ids`.
    ///
    /// # Safety
    ///
    /// `worker` must be live.
    pub(super) unsafe fn clear_other_ids(
        &mut self,
        worker: ucp_worker_h,
        ids: &RangeInclusive<u16>,
    ) -> Result<(), Error> {
        if self.has_cleared_ids {
            return Ok(());
        }
        let mut params = no_handler();
        for id in (0..=u16::MAX).rev().filter(|id| !ids.contains(id)) {
            params.id = id.into();
            // SAFETY: the caller's promise.
            unsafe { sys::ucp_worker_set_am_recv_handler(worker, &params) }
                .check("refuse active messages")?;
        }
        self.has_cleared_ids = true;
        Ok(())
    }

    pub(super) fn as_ptr(&self) -> *const Inbox {
        Rc::as_ptr(&self.inbox)
    }
}

fn no_handler() -> ucp_am_handler_param_t {
    use ucp_am_handler_param_field as Field;

    let mut params = ucp_am_handler_param_t::empty();
    params.field_mask = (Field::UCP_AM_HANDLER_PARAM_FIELD_ID
        | Field::UCP_AM_HANDLER_PARAM_FIELD_CB
        | Field::UCP_AM_HANDLER_PARAM_FIELD_ARG)
        .0
        .into();
    params
}

impl Deref for Pinned {
    type Target = Inbox;

    #[inline]
    fn deref(&self) -> &Inbox {
        &self.inbox
    }
}

/// # Safety
///
/// Unless `len` is 0, `start` must point to `len` bytes that outlive `'a`.
#[inline]
unsafe fn bytes<'a>(start: *const u8, len: size_t) -> &'a [u8] {
    // UCX passes null for no bytes.
    if len == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start, len as usize) }
}

unsafe extern "C" fn on_message(
    port: *const Port,
    header: *const u8,
    header_len: size_t,
    data: *mut c_void,
    len: size_t,
    params: *const ucp_am_recv_param_t,
) -> Status {
    // SAFETY: the port outlives the worker, and the rest is valid until this callback returns.
    let (Port { id, inbox }, header, flags) =
        unsafe { (&*port, bytes(header, header_len), (*params).recv_attr) };
    let wants_reply = flags & ucp_am_recv_attr_t::UCP_AM_RECV_ATTR_FIELD_REPLY_EP as u64 != 0;
    if wants_reply {
        // SAFETY: as above; the flag says that the field is set.
        inbox
            .sender
            .set(NonNull::new(unsafe { (*params).reply_ep }));
    }
    let is_rendezvous = flags & ucp_am_recv_attr_t::UCP_AM_RECV_ATTR_FLAG_RNDV as u64 != 0;
    let status = match NonNull::new(data).filter(|_| is_rendezvous) {
        Some(_) if inbox.refusing.get() => Status::CANCELED,
        Some(descriptor) => {
            let len = len as usize;
            let key = inbox.offered.borrow_mut().insert((descriptor, len));
            inbox.deliver(Event::Offer {
                id: *id,
                header,
                offer: Offer { key, len },
            });
            // This status keeps the descriptor alive until it is received or released.
            Status::IN_PROGRESS
        }
        None => {
            // SAFETY: an eager message's data is valid until this callback returns.
            let data = unsafe { bytes(data.cast(), len) };
            inbox.deliver(Event::Message {
                id: *id,
                header,
                data,
            });
            Status::OK
        }
    };
    if wants_reply {
        inbox.sender.set(None);
    }
    status
}
