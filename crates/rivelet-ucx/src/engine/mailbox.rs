//! Active messages that have arrived and not been received.

use std::collections::{HashMap, VecDeque};
use std::mem;

use rivelet_core::Buffer;
use rivelet_core::drive::after_unlock;
use slab::Slab;

use super::flights::{Flight, MAX_FLIGHTS, Report};
use super::links::Link;
use super::{Engine, Owner, Topic, UserData};
use crate::worker::{Happening, Sender, Started};
use crate::{EndpointId, Event, Offer};

pub(crate) struct Arrival {
    pub(crate) id: u16,
    pub(crate) header: Buffer,
    pub(crate) payload: Payload,
    pub(crate) sender: Option<UserData>,
}

pub(crate) enum Payload {
    Eager(Buffer),
    Offer(Offer),
}

impl Arrival {
    /// What it counts for against the queue limit.
    fn size(&self) -> usize {
        let data = match &self.payload {
            Payload::Eager(data) => data.len(),
            Payload::Offer(_) => 0,
        };
        size_of::<Self>() + self.header.len() + data
    }
}

/// Judges each message as it arrives. That is the only moment at which a peer that this side has
/// no endpoint to can be answered.
pub(crate) type Screen = Box<dyn FnMut(&Event<'_>) -> Verdict + Send>;

pub(crate) enum Verdict {
    Keep,
    Discard,
    /// Discard it, and answer with this id and header if its sender asked for a reply.
    Reply(u16, Buffer),
}

pub(crate) struct Mailbox {
    pub(crate) topic: Topic,
    pub(super) size: usize,
    queue: VecDeque<Arrival>,
    screen: Option<Screen>,
    has_news: bool,
    /// Offers to decline once UCX has returned.
    unwanted: Vec<Offer>,
}

impl Mailbox {
    pub(super) fn new(topic: Topic, screen: Option<Screen>) -> Self {
        Self {
            topic,
            size: 0,
            queue: VecDeque::new(),
            screen,
            has_news: false,
            unwanted: Vec::new(),
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Arrival> {
        self.queue
            .pop_front()
            .inspect(|arrival| self.size -= arrival.size())
    }

    fn take_in(
        &mut self,
        event: Event<'_>,
        sender: Option<Sender<'_>>,
        links: &HashMap<EndpointId, Link>,
        flights: &mut Slab<Flight>,
    ) {
        let verdict = self
            .screen
            .as_mut()
            .map_or(Verdict::Keep, |screen| screen(&event));
        let (id, header, payload) = match (event, verdict) {
            (Event::Message { id, header, data }, Verdict::Keep) => {
                (id, header, Payload::Eager(data.into()))
            }
            (Event::Offer { id, header, offer }, Verdict::Keep) => {
                (id, header, Payload::Offer(offer))
            }
            (Event::Offer { offer, .. }, _) => return self.unwanted.push(offer),
            (_, Verdict::Reply(id, header)) => return reply(sender, id, header, flights),
            _ => return,
        };
        let link = sender.and_then(|sender| links.get(&sender.endpoint()?));
        let arrival = Arrival {
            id,
            header: header.into(),
            payload,
            sender: link.map(|link| link.data.clone()),
        };
        self.size += arrival.size();
        self.queue.push_back(arrival);
        self.has_news = true;
    }
}

fn reply(sender: Option<Sender<'_>>, id: u16, header: Buffer, flights: &mut Slab<Flight>) {
    // A peer that never reads its replies must not leave the caller without room for requests.
    let Some(mut sender) = sender.filter(|_| flights.len() < MAX_FLIGHTS / 2) else {
        return tracing::debug!(id, "a reply has no way back, or no room");
    };
    match sender.reply(id, header, flights.vacant_key() as u64) {
        Ok(Started::Done(_)) => {}
        Ok(Started::Pending(request)) => {
            _ = flights.insert(Flight {
                request,
                owner: Owner::Nobody,
                report: Report::Nowhere,
            })
        }
        Err(error) => tracing::debug!(id, %error, "a reply was not sent"),
    }
}

impl Engine {
    /// Polls the worker, and returns whether it did anything.
    pub(super) fn collect_messages(&mut self) -> bool {
        self.worker.advance(|event, sender| {
            self.mailbox
                .take_in(event, sender, &self.links, &mut self.flights)
        })
    }

    pub(super) fn next_happening(&mut self) -> Option<Happening> {
        self.worker.next_happening(&mut |event| {
            self.mailbox
                .take_in(event, None, &self.links, &mut self.flights)
        })
    }

    /// Does what had to wait until UCX returned.
    pub(super) fn sort_mail(&mut self) {
        for offer in self.mailbox.unwanted.drain(..) {
            self.worker.decline(offer);
        }
        if mem::take(&mut self.mailbox.has_news) {
            self.board.notify(self.mailbox.topic);
            if self.mailbox.size >= self.queue_limit {
                self.set_paused(true);
            }
        }
    }

    /// Discards every message, now and later.
    pub(super) fn close_mailbox(&mut self) {
        let discard: Screen = Box::new(|_| Verdict::Discard);
        let closed = Mailbox::new(self.mailbox.topic, Some(discard));
        let Mailbox { topic, queue, .. } = mem::replace(&mut self.mailbox, closed);
        self.board.close(topic);
        for arrival in &queue {
            if let Payload::Offer(offer) = arrival.payload {
                self.worker.decline(offer);
            }
        }
        after_unlock(move || drop(queue));
    }
}
