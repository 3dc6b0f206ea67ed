//! Tagged messages.

use std::ffi::c_void;
use std::ptr::NonNull;

use rivelet_core::{Buffer, Exposed};
use ucx1_sys::ucp_tag_recv_info_t;

use super::buffers::RequestBuffers;
use super::completion::RequestKind;
use super::{EndpointId, Key, Outcome, PostedRequest, RequestId, Worker};
use crate::Error;
use crate::context::Feature;
use crate::sys::Params;

/// A tagged message that a probe has taken, so that no other receive can match it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MatchId(pub(super) Key);

/// Whether a probe removes the message that it finds from UCX's queue.
#[derive(Clone, Copy, PartialEq)]
enum Probe {
    Peek,
    Remove,
}

impl Worker {
    /// The token of requests whose completion nobody waits for.
    const IGNORED_TOKEN: u64 = u64::MAX;

    pub(crate) fn send_tagged(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        parts: impl IntoIterator<Item = Buffer>,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        self.context.require(Feature::Tags)?;
        let raw = self.live_endpoint(endpoint)?.raw;
        self.requests.post(
            token,
            RequestKind::Send,
            RequestBuffers::gather(parts),
            |buffers, params| {
                let (start, count) = buffers.describe(params);
                // SAFETY: the endpoint is live, and the slot owns the data until the request ends.
                unsafe { ucx1_sys::ucp_tag_send_nbx(raw, start, count, tag, params) }
            },
        )
    }

    pub(crate) fn receive_tagged(
        &mut self,
        tag: u64,
        mask: u64,
        targets: Vec<Exposed>,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        self.context.require(Feature::Tags)?;
        let worker = self.raw;
        self.requests.post(
            token,
            RequestKind::ReceiveTagged,
            RequestBuffers::scatter(targets),
            |buffers, params| {
                let (start, count) = buffers.describe(params);
                // SAFETY: the worker is live, and the slot owns the targets until the request ends.
                unsafe { ucx1_sys::ucp_tag_recv_nbx(worker, start, count, tag, mask, params) }
            },
        )
    }

    /// Describes the first message that has arrived and matches.
    pub(crate) fn peek_tagged(&mut self, tag: u64, mask: u64) -> Result<Option<Outcome>, Error> {
        Ok(self.probe(tag, mask, Probe::Peek)?.map(|(found, _)| found))
    }

    /// Like [`Self::peek_tagged`], and takes the message out of UCX's queue.
    pub(crate) fn take_tagged(
        &mut self,
        tag: u64,
        mask: u64,
    ) -> Result<Option<(Outcome, MatchId)>, Error> {
        let taken = self.probe(tag, mask, Probe::Remove)?;
        Ok(taken.map(|(found, message)| (found, MatchId(self.claimed.insert(message)))))
    }

    fn probe(
        &mut self,
        tag: u64,
        mask: u64,
        probe: Probe,
    ) -> Result<Option<(Outcome, NonNull<c_void>)>, Error> {
        self.context.require(Feature::Tags)?;
        let remove = probe == Probe::Remove;
        let mut info = ucp_tag_recv_info_t::empty();
        // SAFETY: the worker is live, and has the feature.
        let message =
            unsafe { ucx1_sys::ucp_tag_probe_nb(self.raw, tag, mask, remove.into(), &mut info) };
        Ok(NonNull::new(message.cast()).map(|message| (info.into(), message)))
    }

    pub(crate) fn receive_match(
        &mut self,
        message: MatchId,
        targets: Vec<Exposed>,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        let message = self
            .claimed
            .remove(message.0)
            .ok_or(Error::Stale("tagged message"))?;
        let (worker, message) = (self.raw, message.as_ptr().cast());
        self.requests.post(
            token,
            RequestKind::ReceiveTagged,
            RequestBuffers::scatter(targets),
            |buffers, params| {
                let (start, count) = buffers.describe(params);
                // SAFETY: the message is used once, and the slot owns the targets until the request ends.
                unsafe { ucx1_sys::ucp_tag_msg_recv_nbx(worker, start, count, message, params) }
            },
        )
    }

    /// Drops a message's data, and lets its sender finish.
    pub(crate) fn discard(&mut self, message: MatchId) {
        // UCX frees a message only when it is received, so receive it into no buffer and ignore the
        // truncation.
        let _ = self.receive_match(message, Vec::new(), Self::IGNORED_TOKEN);
    }

    /// Ends a tagged receive that no message has matched. It does nothing to any other request.
    pub(crate) fn cancel(&mut self, request: RequestId) {
        // SAFETY: the worker is live, and these are its requests.
        unsafe { self.requests.cancel(self.raw, request) };
    }
}
