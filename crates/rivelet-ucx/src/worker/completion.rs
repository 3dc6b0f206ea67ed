//! How UCX reports the end of each kind of request.

use std::ffi::c_void;
use std::mem;

use ucx1_sys::{size_t, ucp_op_attr_t, ucp_request_param_t, ucp_tag_recv_info_t};

use super::inbox::{Inbox, Notice};
use crate::Status;
use crate::sys::Params;

/// What a request found.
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
pub(super) enum Verb {
    Send,
    Receive,
    ReceiveTagged,
    Put,
    Get,
    Atomic,
    Flush,
    Close,
}

impl Verb {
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

/// What a completion callback is given: where to report, and for which slot.
pub(super) type Origin = (*const Inbox, usize);

/// Parameters with the callback that suits `verb`. Their user data must be set to an [`Origin`].
#[inline]
pub(super) fn calling_back(verb: Verb) -> ucp_request_param_t {
    type Done = unsafe extern "C" fn(*mut c_void, Status, *const Origin);
    type Received = unsafe extern "C" fn(*mut c_void, Status, size_t, *const Origin);
    type Matched =
        unsafe extern "C" fn(*mut c_void, Status, *const ucp_tag_recv_info_t, *const Origin);

    let mut params = ucp_request_param_t::empty();
    params.op_attr_mask = ucp_op_attr_t::UCP_OP_ATTR_FIELD_CALLBACK as u32
        | ucp_op_attr_t::UCP_OP_ATTR_FIELD_USER_DATA as u32;
    // SAFETY: each pair of signatures differs only in pointer types and in how a status is spelt.
    unsafe {
        match verb {
            Verb::Receive => {
                params.cb.recv_am = mem::transmute::<
                    Received,
                    ucx1_sys::ucp_am_recv_data_nbx_callback_t,
                >(on_received);
            }
            Verb::ReceiveTagged => {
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
/// `origin` must be that of a slot whose worker is making the call. The slot and the inbox both
/// outlive that worker.
unsafe fn report(origin: *const Origin, status: Status, outcome: Outcome) {
    // SAFETY: the caller's promise.
    let (inbox, slot) = unsafe { (&*(*origin).0, (*origin).1) };
    inbox.push(Notice::Completed {
        slot,
        status,
        outcome,
    });
}

unsafe extern "C" fn on_done(_: *mut c_void, status: Status, origin: *const Origin) {
    // SAFETY: UCX passes back what `post` gave it.
    unsafe { report(origin, status, Outcome::default()) };
}

unsafe extern "C" fn on_received(_: *mut c_void, status: Status, _: size_t, origin: *const Origin) {
    // SAFETY: UCX passes back what `post` gave it.
    unsafe { report(origin, status, Outcome::default()) };
}

unsafe extern "C" fn on_matched(
    _: *mut c_void,
    status: Status,
    info: *const ucp_tag_recv_info_t,
    origin: *const Origin,
) {
    let mut outcome = Outcome::default();
    if matches!(status, Status::OK | Status::TRUNCATED) {
        // SAFETY: with these statuses a message was matched, and UCX has described it.
        outcome = unsafe { *info }.into();
    }
    // SAFETY: UCX passes back what `post` gave it.
    unsafe { report(origin, status, outcome) };
}
