//! Making, describing and closing endpoints.

use std::mem;
use std::ops::RangeInclusive;
use std::ptr::null_mut;

use ucx1_sys::{
    ucp_ep_close_flags_t, ucp_ep_h, ucp_ep_params_field, ucp_ep_params_t, ucp_err_handler_cb_t,
    ucp_err_handling_mode_t, ucp_op_attr_t, ucp_request_param_t,
};

use super::Worker;
use super::inbox::{Inbox, Notice};
use super::table::Key;
use crate::error::set_up;
use crate::sys::{self, Params};
use crate::{Error, Lane, Status, Version, WorkerAddress};

/// A worker's connection to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(pub(super) Key);

pub(super) struct Endpoint {
    pub(super) raw: ucp_ep_h,
    /// The message ids that the peer takes. UCX 1.12 reads out of bounds on receiving another.
    pub(super) ids: RangeInclusive<u16>,
    pub(super) failure: Option<Status>,
}

impl Worker {
    /// Connects to another worker. The peer's failure is reported as [`Event::Failed`](crate::Event::Failed),
    /// though on shared memory only after many seconds.
    pub fn connect(&mut self, address: &WorkerAddress) -> Result<EndpointId, Error> {
        use ucp_ep_params_field as Field;

        let ours = Version::current();
        if !ours.can_talk_to(address.version) {
            return Err(Error::Version {
                ours,
                theirs: address.version,
            });
        }
        type Callback = unsafe extern "C" fn(*const Inbox, ucp_ep_h, Status);
        let mut params = ucp_ep_params_t::empty();
        params.field_mask = (Field::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | Field::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | Field::UCP_EP_PARAM_FIELD_ERR_HANDLER)
            .0
            .into();
        params.address = address.packed.as_ptr().cast();
        params.err_mode = ucp_err_handling_mode_t::UCP_ERR_HANDLING_MODE_PEER;
        // SAFETY: the two signatures differ only in a pointer type and in how a status is spelt.
        params.err_handler.cb =
            unsafe { mem::transmute::<Callback, ucp_err_handler_cb_t>(on_failure) };
        params.err_handler.arg = self.inbox.as_ptr().cast_mut().cast();
        let mut raw = null_mut();
        // SAFETY: the address passed its checksum and version check, and the inbox outlives the worker.
        set_up("connect", || unsafe {
            sys::ucp_ep_create(self.raw, &params, &mut raw)
        })?;
        Ok(EndpointId(self.endpoints.insert(Endpoint {
            raw,
            ids: address.ids.clone(),
            failure: None,
        })))
    }

    /// Closes an endpoint at once. Its unfinished requests fail. Closing it again does nothing.
    pub fn close(&mut self, endpoint: EndpointId) {
        let Some(endpoint) = self.endpoints.remove(endpoint.0) else {
            return;
        };
        let Some(_running) = sys::hold_exit() else {
            return;
        };
        self.inbox.forget_failures_of(endpoint.raw);
        let mut params = ucp_request_param_t::empty();
        params.op_attr_mask = ucp_op_attr_t::UCP_OP_ATTR_FIELD_FLAGS as u32;
        params.flags = ucp_ep_close_flags_t::UCP_EP_CLOSE_FLAG_FORCE.0;
        // SAFETY: the endpoint is live, and has left the table so that it is not used again.
        let closing = unsafe { ucx1_sys::ucp_ep_close_nbx(endpoint.raw, &params) };
        if let Ok(Some(request)) = sys::classify(closing) {
            // SAFETY: the request holds no buffer, so it can finish unobserved.
            unsafe { ucx1_sys::ucp_request_free(request.as_ptr()) };
        }
    }

    /// The lanes that UCX really chose for an endpoint.
    pub fn lanes(&self, endpoint: EndpointId) -> Result<Vec<Lane>, Error> {
        let raw = self.live(endpoint)?.raw;
        // SAFETY: the endpoint is live, and the stream is open.
        Ok(Lane::from_report("lane[", |stream| unsafe {
            ucx1_sys::ucp_ep_print_info(raw, stream)
        }))
    }

    #[inline]
    pub(super) fn live(&self, endpoint: EndpointId) -> Result<&Endpoint, Error> {
        match self.endpoints.get(endpoint.0) {
            Some(endpoint @ Endpoint { failure: None, .. }) => Ok(endpoint),
            Some(Endpoint {
                failure: Some(status),
                ..
            }) => Err(status.into_error("reach the peer")),
            None => Err(Error::Stale("endpoint")),
        }
    }

    pub(super) fn mark_failed(&mut self, raw: ucp_ep_h, status: Status) -> Option<EndpointId> {
        let (key, endpoint) = self
            .endpoints
            .iter_mut()
            .find(|(_, endpoint)| endpoint.raw == raw)?;
        endpoint.failure = Some(status);
        Some(EndpointId(key))
    }
}

unsafe extern "C" fn on_failure(inbox: *const Inbox, raw: ucp_ep_h, status: Status) {
    // SAFETY: the inbox outlives the worker that makes this call.
    unsafe { &*inbox }.push(Notice::Failed { raw, status });
}
