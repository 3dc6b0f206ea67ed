//! The completion callback for each kind of request.

use std::ffi::c_void;
use std::mem;

use ucx1_sys::{size_t, ucp_op_attr_t, ucp_request_param_t, ucp_tag_recv_info_t};

use super::event_sink::EventSink;
use super::events::{Completion, WorkerEvent};
use crate::Status;
use crate::sys::Params;

/// The values that a successful request yields. Most yield none, and leave these 0.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outcome {
    /// The length of a tagged message.
    pub(crate) len: usize,
    /// The tag of a tagged message, or the bytes that an atomic operation fetched.
    pub(crate) word: u64,
}

impl From<ucp_tag_recv_info_t> for Outcome {
    fn from(info: ucp_tag_recv_info_t) -> Self {
        Self {
            len: info.length as usize,
            word: info.sender_tag,
        }
    }
}

/// What a request does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RequestKind {
    Send,
    Receive,
    ReceiveTagged,
    Put,
    Get,
    Atomic,
    Flush,
    Close,
}

impl RequestKind {
    /// The words for an error message, as in "UCX could not send".
    pub(super) fn doing(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Receive | Self::ReceiveTagged => "receive",
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "do an atomic operation",
            Self::Flush => "flush",
            Self::Close => "close an endpoint",
        }
    }
}

/// The `user_data` of a completion callback: where to queue the event, and for which request.
pub(super) struct CallbackArg {
    pub(super) sink: *const EventSink,
    pub(super) slot: usize,
}

/// Parameters with the callback that suits `kind`. Their `user_data` must be set to a [`CallbackArg`].
#[inline]
pub(super) fn params_with_callback(kind: RequestKind) -> ucp_request_param_t {
    type Done = unsafe extern "C" fn(*mut c_void, Status, *const CallbackArg);
    type Received = unsafe extern "C" fn(*mut c_void, Status, size_t, *const CallbackArg);
    type Matched =
        unsafe extern "C" fn(*mut c_void, Status, *const ucp_tag_recv_info_t, *const CallbackArg);

    let mut params = ucp_request_param_t::empty();
    params.op_attr_mask = ucp_op_attr_t::UCP_OP_ATTR_FIELD_CALLBACK as u32
        | ucp_op_attr_t::UCP_OP_ATTR_FIELD_USER_DATA as u32;
    // SAFETY: each pair of signatures differs only in pointer types and in how a status is spelt.
    unsafe {
        match kind {
            RequestKind::Receive => {
                params.cb.recv_am = mem::transmute::<
                    Received,
                    ucx1_sys::ucp_am_recv_data_nbx_callback_t,
                >(on_received);
            }
            RequestKind::ReceiveTagged => {
                // Only the callback is told the tag and the length, so it must always run.
                params.op_attr_mask |= ucp_op_attr_t::UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32;
                params.cb.recv =
                    mem::transmute::<Matched, ucx1_sys::ucp_tag_recv_nbx_callback_t>(on_matched);
            }
            _ => {
                params.cb.send = mem::transmute::<Done, ucx1_sys::ucp_send_nbx_callback_t>(on_done);
            }
        }
    }
    params
}

/// # Safety
///
/// `arg` must be that of a slot whose worker is making the call. The slot and the sink both
/// outlive that worker.
unsafe fn queue_completion(arg: *const CallbackArg, status: Status, outcome: Outcome) {
    // SAFETY: the caller's promise.
    let (sink, slot) = unsafe { (&*(*arg).sink, (*arg).slot) };
    sink.push(WorkerEvent::Completed(Completion {
        slot,
        status,
        outcome,
    }));
}

unsafe extern "C" fn on_done(_: *mut c_void, status: Status, arg: *const CallbackArg) {
    // SAFETY: UCX passes back what `post` gave it.
    unsafe { queue_completion(arg, status, Outcome::default()) };
}

unsafe extern "C" fn on_received(
    _: *mut c_void,
    status: Status,
    _: size_t,
    arg: *const CallbackArg,
) {
    // SAFETY: UCX passes back what `post` gave it.
    unsafe { queue_completion(arg, status, Outcome::default()) };
}

unsafe extern "C" fn on_matched(
    _: *mut c_void,
    status: Status,
    info: *const ucp_tag_recv_info_t,
    arg: *const CallbackArg,
) {
    let mut outcome = Outcome::default();
    if matches!(status, Status::OK | Status::TRUNCATED) {
        // SAFETY: with these statuses a message was matched, and UCX has described it.
        outcome = unsafe { *info }.into();
    }
    // SAFETY: UCX passes back what `post` gave it.
    unsafe { queue_completion(arg, status, outcome) };
}
