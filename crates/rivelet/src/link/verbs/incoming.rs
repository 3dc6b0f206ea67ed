//! Bodies that the peer has offered.

use std::collections::VecDeque;

use rivelet_core::Exposed;
use rivelet_verbs::{Registered, RemoteAddress, Work};
use slab::Slab;

use super::packet::{BodyId, Packet};
use super::rings::Rings;
use crate::proto::error::Error;
use crate::proto::port::{Body, MAX_BODY, Placement, Ticket};

/// The most that a peer can make us hold. It is far above what an honest one can.
const MAX_OFFERS: usize = 256;
/// Copying is cheaper than a read for each of many pieces that are smaller than this.
const MIN_READ: usize = 2048;
/// The token of a read that is not its body's last.
const NOT_LAST: u64 = u64::MAX;

struct Offer {
    body: BodyId,
    len: usize,
    window: Option<RemoteAddress>,
    /// Set once it has been placed.
    ticket: Option<Ticket>,
}

#[derive(Default)]
pub(super) struct Incoming {
    offers: Slab<Offer>,
    /// Reads that wait for room in the send queue, with their tokens.
    reads: VecDeque<(Registered, RemoteAddress, u64)>,
    /// Offers that were asked for, in the order in which their chunks come, and what is unfilled of each.
    asked: VecDeque<(usize, VecDeque<Exposed>)>,
    pub(super) answers: VecDeque<Packet>,
}

impl Incoming {
    pub(super) fn handle_offer(
        &mut self,
        body: BodyId,
        len: u32,
        window: Option<RemoteAddress>,
    ) -> Result<Body, Error> {
        let len = len as usize;
        if !(1..=MAX_BODY).contains(&len) || self.offers.len() + self.answers.len() >= MAX_OFFERS {
            return Err(Error::violation("it offered more than is allowed"));
        }
        Ok(Body {
            id: self.offers.insert(Offer {
                body,
                len,
                window,
                ticket: None,
            }),
            len,
        })
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.offers.is_empty()
    }

    pub(super) fn place(&mut self, Placement { body: key, target }: Placement, rings: &Rings) {
        let Some((ticket, targets)) = target else {
            return self
                .answers
                .push_back(Packet::Done(self.offers.remove(key).body));
        };
        let offer = &mut self.offers[key];
        offer.ticket = Some(ticket);
        let before = self.reads.len();
        let mut pin = |mut from: RemoteAddress| {
            for target in &targets {
                self.reads.push_back((
                    rings.queue.domain().register_cached(target.clone()).ok()?,
                    from,
                    NOT_LAST,
                ));
                from = from.offset(target.len() as u64);
            }
            self.reads.back_mut()?.2 = key as u64;
            Some(())
        };
        let window = offer
            .window
            .filter(|_| targets.len() <= offer.len.div_ceil(MIN_READ));
        if window.and_then(&mut pin).is_none() {
            self.reads.truncate(before);
            self.answers.push_back(Packet::Ask(offer.body));
            self.asked.push_back((key, targets.into()));
        }
    }

    pub(super) fn stage_reads(&mut self, rings: &mut Rings) -> Result<(), Error> {
        while rings.requests() > 0
            && let Some((target, from, token)) = self.reads.pop_front()
        {
            rings.pair().stage(
                Work::read(target, from)
                    .token(token)
                    .quiet(token == NOT_LAST),
            )?;
        }
        Ok(())
    }

    /// Returns the ticket of a body that is now whole. Reads end in order.
    pub(super) fn handle_read(&mut self, token: u64) -> Option<Ticket> {
        let offer = self.offers.try_remove(token.try_into().ok()?)?;
        self.answers.push_back(Packet::Done(offer.body));
        offer.ticket
    }

    /// Returns the ticket of a body that is now whole.
    pub(super) fn handle_chunk(
        &mut self,
        body: BodyId,
        mut bytes: &[u8],
    ) -> Result<Option<Ticket>, Error> {
        let unasked = || Error::violation("it sent a chunk that was not asked for");
        let (key, unfilled) = self
            .asked
            .front_mut()
            .filter(|(key, _)| self.offers[*key].body == body)
            .ok_or_else(unasked)?;
        while !bytes.is_empty() {
            let target = unfilled.pop_front().ok_or_else(unasked)?;
            let (part, rest) = bytes.split_at(target.len().min(bytes.len()));
            target.copy_in(0, part)?;
            if part.len() < target.len() {
                unfilled.push_front(target.slice(part.len()..));
            }
            bytes = rest;
        }
        if !unfilled.is_empty() {
            return Ok(None);
        }
        let offer = self.offers.remove(*key);
        self.asked.pop_front();
        Ok(offer.ticket)
    }
}
