//! Bodies that the peer has offered.

use std::collections::VecDeque;

use rivelet_core::Exposed;
use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, MAX_BODY, OfferedBody, Placement};
use rivelet_verbs::{Access, Work};
use slab::Slab;

use super::direct::Direct;
use super::keys::{Key, Revoker};
use super::packet::{MAX_TARGETS, OfferId, Packet, Target, Way};
use super::pinning::{Landing, open_targets, pin_targets};
use super::requests::Requests;
use super::rings::Rings;
use super::unlocked::Unlocked;

/// The most that a peer can make us hold. It is far above what an honest one can.
const MAX_OFFERS: usize = 256;
/// Copying is cheaper than a request for each of many pieces that are smaller than this.
const MIN_PIECE: usize = 2048;
/// Marks the tokens of this direction's windows.
pub(super) const INCOMING: u64 = 1 << 63;

struct Offer {
    body: OfferId,
    /// What has not come.
    len: usize,
    way: Way,
    /// Set once it has been placed, unless it is discarded.
    id: Option<BodyId>,
    /// The keys with which the peer may write it, and how many more are yet to end.
    keys: Vec<Key>,
    ending: usize,
}

/// An offer that has been placed, and whose targets are being pinned.
struct Placed {
    key: usize,
    targets: Vec<Exposed>,
    landing: Unlocked<Landing>,
}

#[derive(Default)]
pub(super) struct Incoming {
    offers: Slab<Offer>,
    placed: VecDeque<Placed>,
    reads: Requests,
    revoker: Revoker,
    /// Offers that come in chunks, and what is unfilled of each.
    chunked: VecDeque<(usize, VecDeque<Exposed>)>,
    answers: VecDeque<(Packet, Vec<u8>)>,
    /// Those that are whole, and of which no view is left.
    pub(super) finished: Vec<BodyId>,
}

impl Incoming {
    pub(super) fn handle_offer(
        &mut self,
        body: OfferId,
        len: u32,
        way: Way,
    ) -> Result<OfferedBody, Error> {
        let len = len as usize;
        if !(1..=MAX_BODY).contains(&len) || self.offers.len() + self.answers.len() >= MAX_OFFERS {
            return Err(Error::violation("it offered more than is allowed"));
        }
        let id = self.offers.insert(Offer {
            body,
            len,
            way,
            id: None,
            keys: Vec::new(),
            ending: 0,
        });
        Ok(OfferedBody { id, len })
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.offers.is_empty() && self.answers.is_empty() && self.finished.is_empty()
    }

    pub(super) fn place(
        &mut self,
        placement: Placement,
        rings: &mut Rings,
        direct: Option<Direct>,
    ) -> Result<(), Error> {
        let (key, (id, targets)) = (placement.body, placement.target.unzip());
        let offer = &mut self.offers[key];
        offer.id = id;
        if offer.way == Way::Chunks {
            self.chunked
                .push_back((key, targets.unwrap_or_default().into()));
            return Ok(());
        }
        let Some(targets) = targets else {
            self.answer_done(key);
            return Ok(());
        };
        let is_written = offer.way == Way::Write;
        // Nothing shows whether a write has covered its target, so the peer could leave old bytes there.
        if is_written && !placement.is_lent {
            return Err(Error::violation("it wants to write a body that is no push"));
        }
        let most =
            offer
                .len
                .div_ceil(MIN_PIECE)
                .min(if is_written { MAX_TARGETS } else { usize::MAX });
        let landing = match direct {
            _ if targets.len() > most => Unlocked::Done(Landing::Copied),
            _ if !is_written || rings.queue.domain().limits().has_windows => {
                pin_targets(rings.queue.domain(), &targets)
            }
            Some(direct) => open_targets(rings.pair_of(direct.serving).domain(), &targets),
            None => Unlocked::Done(Landing::Copied),
        };
        self.placed.push_back(Placed {
            key,
            targets,
            landing,
        });
        Ok(())
    }

    fn answer_done(&mut self, key: usize) {
        let offer = self.offers.remove(key);
        self.answers
            .push_back((Packet::Done(offer.body), Vec::new()));
        self.finished.extend(offer.id);
    }

    /// While a body waits for its targets to be pinned or closed: whether that has finished.
    #[inline]
    pub(super) fn job(&self, rings: &Rings) -> Option<bool> {
        let next = self
            .placed
            .front()
            .filter(|it| self.has_room_for(it, rings));
        next.map(|it| it.landing.is_done()).max(self.revoker.job())
    }

    /// Whether the send queue takes the windows that it may need.
    fn has_room_for(&self, placed: &Placed, rings: &Rings) -> bool {
        self.offers[placed.key].way != Way::Write || placed.targets.len() <= rings.known_requests()
    }

    /// Closes every region, and waits until no job has a view of any target.
    pub(super) fn finish_jobs(self) {
        (self.placed.into_iter()).for_each(|it| drop(it.landing.wait()));
        self.revoker.finish_jobs();
    }

    /// Reads a body, or lets the peer write it, or else asks for it in chunks.
    fn use_landing(&mut self, placed: Placed, rings: &mut Rings) {
        let Placed {
            key,
            targets,
            landing,
        } = placed;
        let Offer { body, way, .. } = self.offers[key];
        let is_in_place = match (landing.wait(), way) {
            (Landing::Copied, _) => false,
            (Landing::Registered(views), Way::Window(mut from) | Way::Direct(mut from)) => {
                let parts = views.into_iter().map(|view| {
                    let next = from.offset(view.len() as u64);
                    (view, std::mem::replace(&mut from, next))
                });
                (self.reads).push((key, matches!(way, Way::Direct(_))), parts, Work::read);
                true
            }
            (landing, _) => self.open_to_writes(key, landing, &targets, rings),
        };
        if !is_in_place {
            self.answers.push_back((Packet::Ask(body), Vec::new()));
            self.chunked.push_back((key, targets.into()));
        }
    }

    /// Returns whether every target has a key.
    fn open_to_writes(
        &mut self,
        key: usize,
        landing: Landing,
        targets: &[Exposed],
        rings: &mut Rings,
    ) -> bool {
        let is_direct = matches!(landing, Landing::Open(_));
        let keyed = match landing {
            Landing::Copied => Vec::new(),
            Landing::Registered(views) => Vec::from_iter(views.into_iter().map_while(|view| {
                let at = (rings
                    .pair()
                    .grant(view, Access::WRITE, INCOMING | key as u64))
                .ok()?;
                Some((at, Key::Window(at.key)))
            })),
            Landing::Open(regions) => {
                Vec::from_iter(regions.into_iter().map(|it| (it.remote(), Key::Region(it))))
            }
        };
        let (offer, mut list) = (&mut self.offers[key], Vec::new());
        for ((at, given), target) in keyed.into_iter().zip(targets) {
            Target(at, target.len()).write(&mut list);
            offer.keys.push(given);
        }
        if offer.keys.len() < targets.len() {
            self.end_keys(key);
            return false;
        }
        let body = offer.body;
        (self.answers).push_back((Packet::Targets { body, is_direct }, list));
        true
    }

    fn end_keys(&mut self, key: usize) {
        let offer = &mut self.offers[key];
        offer.ending = offer.keys.len();
        (offer.keys.drain(..)).for_each(|given| self.revoker.end(given, key));
    }

    /// Stages all that its bodies need, as far as there is room.
    pub(super) fn stage(&mut self, rings: &mut Rings, direct: Option<Direct>) -> Result<(), Error> {
        while let Some(key) = self.revoker.next_closed() {
            self.handle_key_ended(key);
        }
        self.revoker.stage(rings)?;
        while (self.placed.front())
            .is_some_and(|it| it.landing.is_done() && self.has_room_for(it, rings))
            && let Some(placed) = self.placed.pop_front()
        {
            self.use_landing(placed, rings);
            rings.requests();
        }
        self.reads.stage(rings, direct.map(|it| it.requesting))?;
        while rings.packets() > 0
            && let Some((answer, rest)) = self.answers.pop_front()
        {
            rings.stage(answer, &rest)?;
        }
        Ok(())
    }

    pub(super) fn handle_read(&mut self, key: usize) {
        self.answer_done(key);
    }

    pub(super) fn handle_written(&mut self, body: OfferId) -> Result<(), Error> {
        let (key, offer) = (self.offers.iter_mut())
            .find(|(_, it)| it.body == body && !it.keys.is_empty())
            .ok_or_else(|| Error::violation("it wrote a body that had no targets"))?;
        offer.len = 0;
        self.end_keys(key);
        Ok(())
    }

    pub(super) fn handle_key_ended(&mut self, key: usize) {
        self.offers[key].ending -= 1;
        self.finish_if_whole(key);
    }

    fn finish_if_whole(&mut self, key: usize) {
        if self.offers[key].len == 0 && self.offers[key].ending == 0 {
            self.finished.extend(self.offers.remove(key).id);
        }
    }

    pub(super) fn handle_chunk(&mut self, body: OfferId, mut bytes: &[u8]) -> Result<(), Error> {
        let unasked = || Error::violation("it sent a chunk that was not asked for");
        let place = (self.chunked.iter())
            .position(|(key, _)| self.offers[*key].body == body)
            .ok_or_else(unasked)?;
        let (key, unfilled) = &mut self.chunked[place];
        let (key, offer) = (*key, &mut self.offers[*key]);
        offer.len = offer.len.checked_sub(bytes.len()).ok_or_else(unasked)?;
        while !bytes.is_empty()
            && let Some(target) = unfilled.pop_front()
        {
            let (part, rest) = bytes.split_at(target.len().min(bytes.len()));
            target.copy_in(0, part)?;
            if part.len() < target.len() {
                unfilled.push_front(target.slice(part.len()..));
            }
            bytes = rest;
        }
        if offer.len == 0 {
            self.chunked.remove(place);
            self.finish_if_whole(key);
        }
        Ok(())
    }

    /// It cannot while the device or the peer can reach the body.
    pub(super) fn let_go(&mut self, id: BodyId) -> bool {
        let is_it = |offer: &Offer| offer.id == Some(id) && offer.ending == 0;
        let found = (self.chunked.iter_mut()).find(|(key, _)| is_it(&self.offers[*key]));
        found.map(|(_, unfilled)| unfilled.clear()).is_some()
    }
}
