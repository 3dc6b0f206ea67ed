//! The active-message handlers that are registered with UCX. They forward to the [`EventSink`].

use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::rc::Rc;
use std::{mem, slice};

use ucx1_sys::{
    size_t, ucp_am_handler_param_field, ucp_am_handler_param_t, ucp_am_recv_attr_t,
    ucp_am_recv_callback_t, ucp_am_recv_param_t, ucp_worker_h,
};

use super::event_sink::{EventSink, OpenOffer};
use super::{Event, Offer};
use crate::error::set_up;
use crate::sys::{self, Params};
use crate::{Error, Status};

/// The `arg` of the handler for one message id. UCX does not tell a handler the id.
struct HandlerArg {
    id: u16,
    sink: Rc<EventSink>,
}

/// A worker's handlers, one for each message id that it takes.
#[derive(Default)]
pub(super) struct AmHandlers {
    /// UCX has pointers to these. Moving a `Box` would invalidate them, and moving an `Rc` does not.
    args: Rc<[HandlerArg]>,
    has_cleared_ids: bool,
}

impl AmHandlers {
    pub(super) fn new(ids: RangeInclusive<u16>, sink: &Rc<EventSink>) -> Self {
        Self {
            args: ids
                .map(|id| HandlerArg {
                    id,
                    sink: sink.clone(),
                })
                .collect(),
            has_cleared_ids: false,
        }
    }

    /// Registers the handlers with UCX. Its table begins at id 0, and 1.12 leaves the entries that
    /// were not set uninitialised, so those are cleared.
    ///
    /// # Safety
    ///
    /// `worker` must be live, and be destroyed before `self` is dropped.
    pub(super) unsafe fn install(&self, worker: ucp_worker_h) -> Result<(), Error> {
        type Callback = unsafe extern "C" fn(
            *const HandlerArg,
            *const u8,
            size_t,
            *mut c_void,
            size_t,
            *const ucp_am_recv_param_t,
        ) -> Status;
        let mut params = empty_handler_params();
        // SAFETY: the two signatures differ only in pointer types and in how a status is spelt.
        params.cb = unsafe { mem::transmute::<Callback, ucp_am_recv_callback_t>(on_message) };
        for arg in self.args.iter().rev() {
            params.id = arg.id.into();
            params.arg = std::ptr::from_ref(arg).cast_mut().cast();
            // SAFETY: by the caller's promise, `arg` outlives the worker.
            set_up("take active messages", || unsafe {
                sys::ucp_worker_set_am_recv_handler(worker, &params)
            })?;
        }
        // SAFETY: the caller's promise.
        unsafe { clear(worker, 0..self.args.first().map_or(0, |arg| arg.id)) }
    }

    /// Makes UCX drop messages with any id but `ids`, which a peer that connects by socket does not know.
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
        // SAFETY: the caller's promise.
        unsafe { clear(worker, (0..=u16::MAX).rev().filter(|id| !ids.contains(id))) }?;
        self.has_cleared_ids = true;
        Ok(())
    }
}

/// # Safety
///
/// `worker` must be live.
unsafe fn clear(worker: ucp_worker_h, ids: impl Iterator<Item = u16>) -> Result<(), Error> {
    let mut params = empty_handler_params();
    for id in ids {
        params.id = id.into();
        // SAFETY: the caller's promise.
        unsafe { sys::ucp_worker_set_am_recv_handler(worker, &params) }
            .check("refuse active messages")?;
    }
    Ok(())
}

fn empty_handler_params() -> ucp_am_handler_param_t {
    use ucp_am_handler_param_field as Field;

    let mut params = ucp_am_handler_param_t::empty();
    params.field_mask = (Field::UCP_AM_HANDLER_PARAM_FIELD_ID
        | Field::UCP_AM_HANDLER_PARAM_FIELD_CB
        | Field::UCP_AM_HANDLER_PARAM_FIELD_ARG)
        .0
        .into();
    params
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
    arg: *const HandlerArg,
    header: *const u8,
    header_len: size_t,
    data: *mut c_void,
    len: size_t,
    params: *const ucp_am_recv_param_t,
) -> Status {
    // SAFETY: `arg` outlives the worker, and the rest is valid until this callback returns.
    let (HandlerArg { id, sink }, header, flags) =
        unsafe { (&*arg, bytes(header, header_len), (*params).recv_attr) };
    let wants_reply = flags & ucp_am_recv_attr_t::UCP_AM_RECV_ATTR_FIELD_REPLY_EP as u64 != 0;
    if wants_reply {
        // SAFETY: as above; the flag says that the field is set.
        sink.reply_endpoint
            .set(NonNull::new(unsafe { (*params).reply_ep }));
    }
    let is_rendezvous = flags & ucp_am_recv_attr_t::UCP_AM_RECV_ATTR_FLAG_RNDV as u64 != 0;
    // For a rendezvous, `data` is not the bytes but the descriptor to fetch them with.
    let descriptor = if is_rendezvous {
        NonNull::new(data)
    } else {
        None
    };
    let status = match descriptor {
        Some(_) if sink.rejects_offers.get() => Status::CANCELED,
        Some(descriptor) => {
            let len = len as usize;
            let key = sink
                .open_offers
                .borrow_mut()
                .insert(OpenOffer { descriptor, len });
            sink.deliver(Event::Offer {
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
            sink.deliver(Event::Message {
                id: *id,
                header,
                data,
            });
            Status::OK
        }
    };
    if wants_reply {
        sink.reply_endpoint.set(None);
    }
    status
}
