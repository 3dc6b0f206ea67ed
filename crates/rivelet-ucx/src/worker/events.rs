//! The events that UCX's callbacks queue, and how the rest of the crate takes them.

use ucx1_sys::ucp_ep_h;

use super::{EndpointId, Event, Offer, Outcome, ReplyEndpoint, Worker};
use crate::{Error, Status};

/// What a UCX callback queues, to be handled once UCX has returned.
///
/// The public [`Event`] is made from these. It differs in borrowing a message from UCX, so that the
/// hot path copies nothing, and in leaving out what only an `AsyncWorker` needs.
pub(crate) enum WorkerEvent {
    Message(CopiedMessage),
    /// To be given to [`Worker::complete`].
    Completed(Completion),
    /// To be given to [`Worker::mark_failed`], before any other call on the worker.
    Failed(EndpointFailure),
    /// An endpoint's stream has new bytes.
    StreamReadable {
        endpoint: EndpointId,
    },
    /// The listener with this token has a new connection request.
    ConnRequested {
        token: u64,
    },
}

/// An active message that arrived while no handler was set, which the `self` transport can cause.
pub(crate) enum CopiedMessage {
    Eager {
        id: u16,
        header: Vec<u8>,
        data: Vec<u8>,
    },
    Rendezvous {
        id: u16,
        header: Vec<u8>,
        offer: Offer,
    },
}

impl CopiedMessage {
    pub(crate) fn as_event(&self) -> Event<'_> {
        match self {
            Self::Eager { id, header, data } => Event::Message {
                id: *id,
                header,
                data,
            },
            Self::Rendezvous { id, header, offer } => Event::Offer {
                id: *id,
                header,
                offer: *offer,
            },
        }
    }
}

/// The arguments of a completion callback. It cannot be cloned, so each slot is freed once.
pub(crate) struct Completion {
    pub(super) slot: usize,
    pub(super) status: Status,
    pub(super) outcome: Outcome,
}

/// The arguments of an endpoint's error handler.
pub(crate) struct EndpointFailure {
    pub(super) raw: ucp_ep_h,
    pub(super) status: Status,
}

impl Worker {
    /// Polls once, and gives `handle` the active messages. Everything else is queued for
    /// [`Self::next_event`].
    pub(crate) fn progress_messages(
        &mut self,
        mut handle: impl FnMut(Event<'_>, Option<ReplyEndpoint<'_>>),
    ) -> bool {
        let mut handle = |event: Event<'_>| {
            let reply_endpoint = self.sink.reply_endpoint.get().map(|raw| ReplyEndpoint {
                raw,
                requests: &mut self.requests,
                endpoint_ids: &self.endpoint_ids,
                max_header: self.max_header,
            });
            handle(event, reply_endpoint);
        };
        // SAFETY: the worker is live, and `&mut self` keeps other threads out.
        let happened = unsafe { self.sink.progress(self.raw, 1, &mut handle) };
        self.note_progress(happened)
    }

    /// Whether [`Self::next_event`] may have something. Any call on the worker can queue an event.
    pub(crate) fn has_events(&self) -> bool {
        self.sink.has_events()
    }

    #[inline]
    pub(crate) fn next_event(&mut self) -> Option<WorkerEvent> {
        let event = self.sink.pop()?;
        if let WorkerEvent::ConnRequested { .. } = event {
            self.trim_backlogs();
        }
        Some(event)
    }

    /// Frees a completed request, and returns its token and its result.
    #[inline]
    pub(crate) fn complete(&mut self, completion: Completion) -> (u64, Result<Outcome, Error>) {
        self.requests
            .complete(completion.slot, completion.status, completion.outcome)
    }

    /// Records an endpoint's failure, and returns the endpoint with its error. Gives `None` for one
    /// that has been closed.
    pub(crate) fn mark_failed(&mut self, failure: EndpointFailure) -> Option<(EndpointId, Error)> {
        let id = *self.endpoint_ids.get(&failure.raw)?;
        self.endpoints.get_mut(id.0)?.failure = Some(failure.status);
        Some((id, failure.status.into_error("reach the peer")))
    }
}
