//! Active messages.

use rivelet_core::{Buffer, Exposed};
use ucx1_sys::{ucp_ep_h, ucp_op_attr_t, ucp_request_param_t, ucp_send_am_flags};

use super::buffers::RequestBuffers;
use super::completion::RequestKind;
use super::event_sink::OpenOffer;
use super::request::Requests;
use super::table::Key;
use super::{EndpointId, Outcome, Posted, PostedRequest, Worker};
use crate::sys::{self, Params};
use crate::{Error, Status};

/// How an active message's data travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// UCX chooses by size.
    #[default]
    Auto,
    /// With the header. It arrives as [`Event::Message`](crate::Event::Message).
    Eager,
    /// When the receiver has named a buffer, straight into it. It arrives as
    /// [`Event::Offer`](crate::Event::Offer).
    Rendezvous,
}

impl Protocol {
    #[inline]
    pub(super) fn flags(self) -> u32 {
        match self {
            Self::Auto => 0,
            Self::Eager => ucp_send_am_flags::UCP_AM_SEND_FLAG_EAGER.0,
            Self::Rendezvous => ucp_send_am_flags::UCP_AM_SEND_FLAG_RNDV.0,
        }
    }
}

/// An active message to send.
#[derive(Clone, Debug)]
pub struct Outgoing {
    id: u16,
    header: Buffer,
    data: Buffer,
    protocol: Protocol,
    wants_reply: bool,
}

impl Outgoing {
    /// A message for the peer's handler of `id`.
    pub fn new(id: u16, header: impl Into<Buffer>, data: impl Into<Buffer>) -> Self {
        Self {
            id,
            header: header.into(),
            data: data.into(),
            protocol: Protocol::Auto,
            wants_reply: false,
        }
    }

    /// Chooses how the data travels.
    #[must_use]
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// Sets UCX's reply flag, which tells the receiver which of its endpoints leads back here.
    #[must_use]
    pub fn wants_reply(self, wants_reply: bool) -> Self {
        Self {
            wants_reply,
            ..self
        }
    }
}

/// The data of a rendezvous message, which is still with its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Offer {
    pub(super) key: Key,
    pub(super) len: usize,
}

impl Offer {
    /// How many bytes are offered. The peer chose this, so check it before allocating.
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Worker {
    /// The longest header of an active message.
    pub fn max_header(&self) -> usize {
        self.max_header
    }

    /// Checks that the endpoint can take such a message, and returns its handle.
    #[inline]
    fn check_message(
        &self,
        endpoint: EndpointId,
        id: u16,
        header: &[u8],
    ) -> Result<ucp_ep_h, Error> {
        let endpoint = self.live_endpoint(endpoint)?;
        if !endpoint.ids.contains(&id) {
            return Err(Error::MessageId(id));
        }
        Error::check_header(header, self.max_header)?;
        Ok(endpoint.raw)
    }

    /// Sends an eager message from borrowed bytes, if the transport can take them at once.
    ///
    /// Returns false, having sent nothing, if the transport is full or the message is too long for
    /// that: about 100 bytes on shared memory. Then use [`Self::send`].
    ///
    /// # Errors
    ///
    /// As [`Self::send`].
    #[inline]
    pub fn try_send(
        &mut self,
        endpoint: EndpointId,
        id: u16,
        header: &[u8],
        data: &[u8],
    ) -> Result<bool, Error> {
        let raw = self.check_message(endpoint, id, header)?;
        let _exit_guard = sys::block_exit().ok_or_else(|| Status::CANCELED.into_error("send"))?;
        let mut params = ucp_request_param_t::empty();
        params.op_attr_mask = ucp_op_attr_t::UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32;
        // SAFETY: the endpoint is live, and with this flag UCX keeps no pointer after the call.
        match sys::classify(unsafe { send(raw, id, header, data, &params) }) {
            Ok(_) => Ok(true),
            Err(Status::NO_RESOURCE) => Ok(false),
            Err(status) => Err(status.into_error("send")),
        }
    }

    /// Sends an active message. It cannot be cancelled, and the worker owns its buffers until it
    /// is complete. Completion means that they are free, not that the peer has the message.
    ///
    /// # Errors
    ///
    /// The endpoint is closed or has failed, the peer does not take `id`, or the header is over
    /// [`Self::max_header`].
    pub fn send(
        &mut self,
        endpoint: EndpointId,
        id: u16,
        header: Buffer,
        data: Buffer,
        protocol: Protocol,
        token: u64,
    ) -> Result<Posted, Error> {
        let raw = self.check_message(endpoint, id, &header)?;
        // SAFETY: the endpoint is live.
        unsafe {
            self.requests
                .send_message(raw, id, header, data, protocol.flags(), token)
        }
        .map(Posted::from)
    }

    /// Like [`Self::send`], and can set UCX's reply flag.
    pub(crate) fn send_message(
        &mut self,
        endpoint: EndpointId,
        message: Outgoing,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        let Outgoing {
            id,
            header,
            data,
            protocol,
            wants_reply,
        } = message;
        let raw = self.check_message(endpoint, id, &header)?;
        let mut flags = protocol.flags();
        if wants_reply {
            flags |= ucp_send_am_flags::UCP_AM_SEND_FLAG_REPLY.0;
        }
        // SAFETY: the endpoint is live.
        unsafe {
            self.requests
                .send_message(raw, id, header, data, flags, token)
        }
    }

    /// Fetches an offer's data into `targets`, which must add up to its size. One target is filled
    /// without a copy where the transport can do that.
    ///
    /// # Errors
    ///
    /// [`Error::BufferSize`], after which the offer stands, or [`Error::Stale`] for an offer that
    /// was already taken.
    pub fn receive(
        &mut self,
        offer: Offer,
        targets: Vec<Exposed>,
        token: u64,
    ) -> Result<Posted, Error> {
        self.receive_offer(offer, targets, token).map(Posted::from)
    }

    /// Like [`Self::receive`], and names the request.
    pub(crate) fn receive_offer(
        &mut self,
        offer: Offer,
        targets: Vec<Exposed>,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        sys::check_process()?;
        let OpenOffer { descriptor, len } = *self
            .sink
            .open_offers
            .borrow()
            .get(offer.key)
            .ok_or(Error::Stale("offer"))?;
        let buffer = targets
            .iter()
            .map(Exposed::len)
            .fold(0, usize::saturating_add);
        if buffer != len {
            return Err(Error::BufferSize { buffer, data: len });
        }
        if len == 0 {
            self.decline(offer);
            return Ok(PostedRequest::Done(Outcome::default()));
        }
        self.sink.open_offers.borrow_mut().remove(offer.key);

        let worker = self.raw;
        self.requests.post(
            token,
            RequestKind::Receive,
            RequestBuffers::scatter(targets),
            |buffers, params| {
                let (start, count) = buffers.describe(params);
                // SAFETY: the descriptor is used once, and the slot owns the targets until the request ends.
                unsafe {
                    ucx1_sys::ucp_am_recv_data_nbx(
                        worker,
                        descriptor.as_ptr(),
                        start,
                        count,
                        params,
                    )
                }
            },
        )
    }

    /// Lets an offer's sender finish, without fetching the data. Declining again does nothing.
    pub fn decline(&mut self, offer: Offer) {
        let removed = self.sink.open_offers.borrow_mut().remove(offer.key);
        if let Some(OpenOffer { descriptor, .. }) = removed
            && sys::check_process().is_ok()
        {
            // SAFETY: the descriptor is this worker's, and has left the table so that it is used once.
            unsafe { ucx1_sys::ucp_am_data_release(self.raw, descriptor.as_ptr()) };
        }
    }
}

impl Requests {
    /// # Safety
    ///
    /// `endpoint` must be a live endpoint of this worker.
    #[inline]
    pub(super) unsafe fn send_message(
        &mut self,
        endpoint: ucp_ep_h,
        id: u16,
        header: Buffer,
        mut data: Buffer,
        flags: u32,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        if flags & Protocol::Rendezvous.flags() != 0 {
            // The peer is told the bytes' address, and inline bytes would move when they are parked.
            data.share();
        }
        self.post(
            token,
            RequestKind::Send,
            RequestBuffers::Message { header, data },
            |buffers, params| {
                let RequestBuffers::Message { header, data } = buffers else {
                    unreachable!("it was posted as a message")
                };
                params.op_attr_mask |= ucp_op_attr_t::UCP_OP_ATTR_FIELD_FLAGS as u32;
                params.flags = flags;
                // SAFETY: the endpoint is live, and the slot owns both buffers until the request ends.
                unsafe { send(endpoint, id, header, data, params) }
            },
        )
    }
}

/// # Safety
///
/// `endpoint` must be live, and both slices must stay valid for as long as `params` lets UCX use them.
#[inline]
unsafe fn send(
    endpoint: ucp_ep_h,
    id: u16,
    header: &[u8],
    data: &[u8],
    params: &ucp_request_param_t,
) -> *mut std::ffi::c_void {
    let (header, header_len) = (header.as_ptr().cast(), header.len() as _);
    // SAFETY: the caller's promise.
    unsafe {
        ucx1_sys::ucp_am_send_nbx(
            endpoint,
            id.into(),
            header,
            header_len,
            data.as_ptr().cast(),
            data.len() as _,
            params,
        )
    }
}
