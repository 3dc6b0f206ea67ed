//! Progress as the rest of the crate sees it, which is in more detail than an [`Event`] has.

use std::collections::HashMap;
use std::ptr::NonNull;

use rivelet_core::Buffer;
use ucx1_sys::{ucp_ep, ucp_ep_h};

use super::inbox::Notice;
use super::request::Requests;
use super::{EndpointId, Event, Outcome, Protocol, Started, Worker};
use crate::Error;

/// Anything but a message.
pub(crate) enum Happening {
    Completed {
        token: u64,
        result: Result<Outcome, Error>,
    },
    Failed {
        endpoint: EndpointId,
        error: Error,
    },
    /// An endpoint's stream has new bytes.
    Streamed {
        endpoint: EndpointId,
    },
    /// A listener has a new connection request.
    Dialled {
        token: u64,
    },
}

/// The way back to the sender of a message that asked for a reply.
pub(crate) struct Sender<'a> {
    raw: NonNull<ucp_ep>,
    requests: &'a mut Requests,
    endpoint_ids: &'a HashMap<ucp_ep_h, EndpointId>,
    max_header: usize,
}

impl Sender<'_> {
    /// `None` if this side never made an endpoint to the sender.
    pub(crate) fn endpoint(&self) -> Option<EndpointId> {
        self.endpoint_ids.get(&self.raw.as_ptr()).copied()
    }

    /// Sends an eager message that is only a header. The sender must take messages with `id`.
    pub(crate) fn reply(&mut self, id: u16, header: Buffer, token: u64) -> Result<Started, Error> {
        Error::check_header(&header, self.max_header)?;
        let (raw, eager) = (self.raw.as_ptr(), Protocol::Eager.flags());
        // SAFETY: a sender exists only inside its message's callback, where the endpoint is live.
        unsafe {
            self.requests
                .send_message(raw, id, header, Buffer::new(), eager, token)
        }
    }
}

impl Worker {
    /// Polls once, and gives `handle` the messages. The rest waits for [`Self::next_happening`].
    pub(crate) fn advance(
        &mut self,
        mut handle: impl FnMut(Event<'_>, Option<Sender<'_>>),
    ) -> bool {
        let mut handle = |event: Event<'_>| {
            let sender = self.inbox.sender.get().map(|raw| Sender {
                raw,
                requests: &mut self.requests,
                endpoint_ids: &self.endpoint_ids,
                max_header: self.max_header,
            });
            handle(event, sender);
        };
        // SAFETY: the worker is live, and `&mut self` keeps other threads out.
        let happened = unsafe { self.inbox.progress(self.raw, 1, &mut handle) };
        self.note_progress(happened)
    }

    /// Whether [`Self::next_happening`] may have something. Any call on the worker can cause that.
    pub(crate) fn has_notices(&self) -> bool {
        self.inbox.has_notices()
    }

    /// Messages that came while there was no handler go to `handle`.
    #[inline]
    pub(crate) fn next_happening(
        &mut self,
        handle: &mut dyn FnMut(Event<'_>),
    ) -> Option<Happening> {
        loop {
            match self.inbox.next_notice()? {
                Notice::Message { id, header, data } => handle(Event::Message {
                    id,
                    header: &header,
                    data: &data,
                }),
                Notice::Offer { id, header, offer } => handle(Event::Offer {
                    id,
                    header: &header,
                    offer,
                }),
                Notice::Completed {
                    slot,
                    status,
                    outcome,
                } => {
                    let (token, result) = self.requests.complete(slot, status, outcome);
                    return Some(Happening::Completed { token, result });
                }
                Notice::Streamed { endpoint } => return Some(Happening::Streamed { endpoint }),
                Notice::Dialled { token } => {
                    self.trim_backlogs();
                    return Some(Happening::Dialled { token });
                }
                Notice::Failed { raw, status } => {
                    if let Some(endpoint) = self.mark_failed(raw, status) {
                        let error = status.into_error("reach the peer");
                        return Some(Happening::Failed { endpoint, error });
                    }
                }
            }
        }
    }
}
