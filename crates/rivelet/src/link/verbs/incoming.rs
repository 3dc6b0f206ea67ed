//! Bodies that the peer has offered.

use std::collections::VecDeque;

use rivelet_core::Exposed;
use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, MAX_BODY, OfferedBody, Placement};
use rivelet_verbs::{Registered, RemoteAddress, Work};
use slab::Slab;

use super::link_error;
use super::packet::{OfferId, Packet};
use super::pinning::Pinning;
use super::rings::Rings;

/// The most that a peer can make us hold. It is far above what an honest one can.
const MAX_OFFERS: usize = 256;
/// Copying is cheaper than a read for each of many pieces that are smaller than this.
const MIN_READ: usize = 2048;
/// The token of a read that is not its body's last.
const NOT_LAST: u64 = u64::MAX;

struct Offer {
    body: OfferId,
    len: usize,
    window: Option<RemoteAddress>,
    /// Set once it has been placed.
    id: Option<BodyId>,
}

/// An offer that has been placed, and whose targets are being pinned.
struct Placed {
    key: usize,
    targets: Vec<Exposed>,
    pinning: Pinning,
}

#[derive(Default)]
pub(super) struct Incoming {
    offers: Slab<Offer>,
    placed: VecDeque<Placed>,
    /// Reads that wait for room in the send queue, with their tokens.
    reads: VecDeque<(Registered, RemoteAddress, u64)>,
    /// Offers that were asked for, in the order in which their chunks come, and what is unfilled of each.
    asked: VecDeque<(usize, VecDeque<Exposed>)>,
    pub(super) answers: VecDeque<Packet>,
}

impl Incoming {
    pub(super) fn handle_offer(
        &mut self,
        body: OfferId,
        len: u32,
        window: Option<RemoteAddress>,
    ) -> Result<OfferedBody, Error> {
        let len = len as usize;
        if !(1..=MAX_BODY).contains(&len) || self.offers.len() + self.answers.len() >= MAX_OFFERS {
            return Err(Error::violation("it offered more than is allowed"));
        }
        Ok(OfferedBody {
            id: self.offers.insert(Offer {
                body,
                len,
                window,
                id: None,
            }),
            len,
        })
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.offers.is_empty()
    }

    pub(super) fn place(
        &mut self,
        Placement {
            body: key, target, ..
        }: Placement,
        rings: &Rings,
    ) {
        let Some((id, targets)) = target else {
            return self
                .answers
                .push_back(Packet::Done(self.offers.remove(key).body));
        };
        let offer = &mut self.offers[key];
        offer.id = Some(id);
        let is_worth_reading = targets.len() <= offer.len.div_ceil(MIN_READ);
        let pinning = if offer.window.is_some() && is_worth_reading {
            Pinning::of_targets(rings.queue.domain(), &targets)
        } else {
            Pinning::Failed
        };
        self.placed.push_back(Placed {
            key,
            targets,
            pinning,
        });
    }

    /// That of the oldest body that waits for one.
    pub(super) fn pinning(&self) -> Option<&Pinning> {
        self.placed.front().map(|placed| &placed.pinning)
    }

    pub(super) fn into_pinning(self) -> impl Iterator<Item = Pinning> {
        self.placed.into_iter().map(|placed| placed.pinning)
    }

    /// Queues the reads of bodies whose targets are pinned, and asks for chunks where that failed.
    pub(super) fn use_pinned(&mut self) {
        while let Some(placed) = self.placed.pop_front_if(|it| it.pinning.is_done()) {
            let (key, offer) = (placed.key, &self.offers[placed.key]);
            let (Some(pinned), Some(mut from)) = (placed.pinning.wait(), offer.window) else {
                self.answers.push_back(Packet::Ask(offer.body));
                self.asked.push_back((key, placed.targets.into()));
                continue;
            };
            for (index, (view, target)) in pinned.into_iter().zip(&placed.targets).enumerate() {
                let is_last = index + 1 == placed.targets.len();
                let token = if is_last { key as u64 } else { NOT_LAST };
                self.reads.push_back((view, from, token));
                from = from.offset(target.len() as u64);
            }
        }
    }

    pub(super) fn stage_reads(&mut self, rings: &mut Rings) -> Result<(), Error> {
        while rings.requests() > 0
            && let Some((target, from, token)) = self.reads.pop_front()
        {
            rings
                .pair()
                .stage(
                    Work::read(target, from)
                        .token(token)
                        .quiet(token == NOT_LAST),
                )
                .map_err(link_error)?;
        }
        Ok(())
    }

    /// Returns the id of a body that is now whole. Reads end in order.
    pub(super) fn handle_read(&mut self, token: u64) -> Option<BodyId> {
        let offer = self.offers.try_remove(token.try_into().ok()?)?;
        self.answers.push_back(Packet::Done(offer.body));
        offer.id
    }

    /// Returns the id of a body that is now whole.
    pub(super) fn handle_chunk(
        &mut self,
        body: OfferId,
        mut bytes: &[u8],
    ) -> Result<Option<BodyId>, Error> {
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
        Ok(offer.id)
    }
}
