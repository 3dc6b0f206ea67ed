//! The receive queue of active messages, and the filter in front of it.

use std::collections::{HashMap, VecDeque};
use std::mem;

use rivelet_core::drive::after_unlock;
use rivelet_core::{Buffer, log};
use slab::Slab;

use super::endpoints::EndpointState;
use super::in_flight::{InFlight, MAX_IN_FLIGHT, ResultTarget};
use super::{Engine, Owner, UserData, WaitKey};
use crate::worker::{PostedRequest, ReplyEndpoint};
use crate::{EndpointId, Event, Offer};

/// An active message that has arrived and not been received.
pub(crate) struct QueuedMessage {
    pub(crate) id: u16,
    pub(crate) header: Buffer,
    pub(crate) payload: Payload,
    /// The user data of this side's endpoint to the sender.
    pub(crate) sender: Option<UserData>,
}

pub(crate) enum Payload {
    Eager(Buffer),
    Rendezvous(Offer),
}

impl QueuedMessage {
    /// How many bytes it counts for against the queue limit.
    fn size(&self) -> usize {
        let data = match &self.payload {
            Payload::Eager(data) => data.len(),
            Payload::Rendezvous(_) => 0,
        };
        size_of::<Self>() + self.header.len() + data
    }
}

/// Decides what becomes of each message. It runs inside the active-message handler, because only
/// there can we reply to a peer that this side has no endpoint to.
pub(crate) type MessageFilter = Box<dyn FnMut(&Event<'_>) -> FilterAction + Send>;

pub(crate) enum FilterAction {
    Keep,
    Discard,
    /// Discard the message, and send this id and header back if its sender asked for a reply.
    Reply(u16, Buffer),
}

pub(crate) struct MessageQueue {
    wait_key: WaitKey,
    queue: VecDeque<QueuedMessage>,
    /// The sum of the queued messages' sizes.
    size: usize,
    filter: Option<MessageFilter>,
    /// Whether a message has been queued since the waiters were last notified.
    has_new: bool,
    /// Rendezvous offers that the filter discarded. They are declined once the handler has returned.
    to_decline: Vec<Offer>,
}

impl MessageQueue {
    pub(super) fn new(wait_key: WaitKey, filter: Option<MessageFilter>) -> Self {
        Self {
            wait_key,
            queue: VecDeque::new(),
            size: 0,
            filter,
            has_new: false,
            to_decline: Vec::new(),
        }
    }

    /// The wait queue that is notified of new messages.
    pub(crate) fn wait_key(&self) -> WaitKey {
        self.wait_key
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn pop(&mut self) -> Option<QueuedMessage> {
        let message = self.queue.pop_front()?;
        self.size -= message.size();
        Some(message)
    }

    /// Filters a message, and queues a copy if it is kept.
    pub(super) fn handle_message(
        &mut self,
        event: Event<'_>,
        reply_endpoint: Option<ReplyEndpoint<'_>>,
        endpoints: &HashMap<EndpointId, EndpointState>,
        in_flight: &mut Slab<InFlight>,
    ) {
        let action = match &mut self.filter {
            Some(filter) => filter(&event),
            None => FilterAction::Keep,
        };
        let (id, header, payload) = match (event, action) {
            (Event::Message { id, header, data }, FilterAction::Keep) => {
                (id, header, Payload::Eager(data.into()))
            }
            (Event::Offer { id, header, offer }, FilterAction::Keep) => {
                (id, header, Payload::Rendezvous(offer))
            }
            (Event::Offer { offer, .. }, _) => {
                self.to_decline.push(offer);
                return;
            }
            (_, FilterAction::Reply(id, header)) => {
                reply(reply_endpoint, id, header, in_flight);
                return;
            }
            _ => return,
        };
        let sender = reply_endpoint.and_then(|endpoint| endpoints.get(&endpoint.id()?));
        let message = QueuedMessage {
            id,
            header: header.into(),
            payload,
            sender: sender.map(|state| state.data.clone()),
        };
        self.size += message.size();
        self.queue.push_back(message);
        self.has_new = true;
    }
}

fn reply(
    endpoint: Option<ReplyEndpoint<'_>>,
    message_id: u16,
    header: Buffer,
    in_flight: &mut Slab<InFlight>,
) {
    let Some(mut endpoint) = endpoint else {
        log!(
            DEBUG,
            "reply {message_id} was not sent: the sender asked for none"
        );
        return;
    };
    // A peer that never reads its replies must not use up the caller's limit on requests.
    if in_flight.len() >= MAX_IN_FLIGHT / 2 {
        log!(
            DEBUG,
            "reply {message_id} was not sent: too many requests are in flight"
        );
        return;
    }
    match endpoint.reply(message_id, header, in_flight.vacant_key() as u64) {
        Ok(PostedRequest::Done(_)) => {}
        Ok(PostedRequest::Pending(id)) => {
            in_flight.insert(InFlight {
                id,
                owner: Owner::Nobody,
                target: ResultTarget::Discard,
            });
        }
        Err(error) => log!(DEBUG, "reply {message_id} was not sent: {error}"),
    }
}

impl Engine {
    /// Polls the worker and queues its messages. Returns whether it made progress.
    pub(super) fn poll_messages(&mut self) -> bool {
        self.worker.progress_messages(|event, reply_endpoint| {
            self.messages.handle_message(
                event,
                reply_endpoint,
                &self.endpoints,
                &mut self.in_flight,
            )
        })
    }

    /// Does what the active-message handler had to put off: declining offers, waking receivers and
    /// applying backpressure.
    pub(super) fn finish_messages(&mut self) {
        for offer in self.messages.to_decline.drain(..) {
            self.worker.decline(offer);
        }
        if mem::take(&mut self.messages.has_new) {
            self.waiters.notify(self.messages.wait_key);
            if self.messages.size >= self.queue_limit {
                self.pause();
            }
        }
    }

    /// Discards every message, now and later.
    pub(super) fn close_message_queue(&mut self) {
        let wait_key = self.messages.wait_key;
        let discard: MessageFilter = Box::new(|_| FilterAction::Discard);
        let closed = MessageQueue::new(wait_key, Some(discard));
        let MessageQueue { queue, .. } = mem::replace(&mut self.messages, closed);
        self.waiters.close(wait_key);
        for message in &queue {
            if let Payload::Rendezvous(offer) = message.payload {
                self.worker.decline(offer);
            }
        }
        after_unlock(move || drop(queue));
    }
}
