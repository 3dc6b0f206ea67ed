//! Replying to an active message from inside its handler.

use std::collections::HashMap;
use std::ptr::NonNull;

use rivelet_core::Buffer;
use ucx1_sys::{ucp_ep, ucp_ep_h};

use super::request::Requests;
use super::{EndpointId, PostedRequest, Protocol};
use crate::Error;

/// UCX's `reply_ep`: the endpoint that leads back to the sender of a message that asked for a reply.
pub(crate) struct ReplyEndpoint<'a> {
    pub(super) raw: NonNull<ucp_ep>,
    pub(super) requests: &'a mut Requests,
    pub(super) endpoint_ids: &'a HashMap<ucp_ep_h, EndpointId>,
    pub(super) max_header: usize,
}

impl ReplyEndpoint<'_> {
    /// `None` if UCX made the endpoint, because this side never connected to the sender.
    pub(crate) fn id(&self) -> Option<EndpointId> {
        self.endpoint_ids.get(&self.raw.as_ptr()).copied()
    }

    /// Sends an eager message that is only a header. The peer must take messages with `id`.
    pub(crate) fn reply(
        &mut self,
        id: u16,
        header: Buffer,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        Error::check_header(&header, self.max_header)?;
        let (raw, eager) = (self.raw.as_ptr(), Protocol::Eager.flags());
        // SAFETY: `self` exists only inside its message's handler, where the endpoint is live.
        unsafe {
            self.requests
                .send_message(raw, id, header, Buffer::new(), eager, token)
        }
    }
}
