//! Bodies that the peer has offered.

use std::collections::VecDeque;

use rivelet_core::Exposed;
use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, MAX_BODY, OfferedBody, Placement};
use rivelet_verbs::{PairId, QueuePair, Registered, RemoteAddress, Work};
use slab::Slab;

use super::link_error;
use super::packet::{OfferId, Packet, Way};
use super::pinning::pin_targets;
use super::rings::Rings;
use super::unlocked::Unlocked;

/// The most that a peer can make us hold. It is far above what an honest one can.
const MAX_OFFERS: usize = 256;
/// Copying is cheaper than a read for each of many pieces that are smaller than this.
const MIN_READ: usize = 2048;
/// The token of a read that is not its body's last.
const NOT_LAST: u64 = u64::MAX;

struct Offer {
    body: OfferId,
    /// What has not come in chunks.
    len: usize,
    way: Way,
    /// Set once it has been placed, unless it is discarded.
    id: Option<BodyId>,
}

/// An offer that has been placed, and whose targets are being pinned.
struct Placed {
    key: usize,
    targets: Vec<Exposed>,
    pinned: Unlocked<Option<Vec<Registered>>>,
}

/// Reads that wait for room in a send queue, with their tokens.
type Reads = VecDeque<(Registered, RemoteAddress, u64)>;

#[derive(Default)]
pub(super) struct Incoming {
    offers: Slab<Offer>,
    placed: VecDeque<Placed>,
    through_windows: Reads,
    direct: Reads,
    /// Offers that come in chunks, and what is unfilled of each.
    chunked: VecDeque<(usize, VecDeque<Exposed>)>,
    pub(super) answers: VecDeque<Packet>,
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
        Ok(OfferedBody {
            id: self.offers.insert(Offer {
                body,
                len,
                way,
                id: None,
            }),
            len,
        })
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.offers.is_empty() && self.answers.is_empty()
    }

    pub(super) fn place(&mut self, placement: Placement, rings: &Rings) {
        let (key, (id, targets)) = (placement.body, placement.target.unzip());
        let offer = &mut self.offers[key];
        offer.id = id;
        match targets {
            _ if offer.way == Way::Chunks => {
                self.chunked
                    .push_back((key, targets.unwrap_or_default().into()));
            }
            None => (self.answers).push_back(Packet::Done(self.offers.remove(key).body)),
            Some(targets) => self.placed.push_back(Placed {
                key,
                pinned: match targets.len() <= offer.len.div_ceil(MIN_READ) {
                    true => pin_targets(rings.queue.domain(), &targets),
                    false => Unlocked::Done(None),
                },
                targets,
            }),
        }
    }

    /// While a body waits for its targets to be pinned: whether that has finished.
    #[inline]
    pub(super) fn job(&self) -> Option<bool> {
        self.placed.front().map(|it| it.pinned.is_done())
    }

    /// Waits until no job has a view of any target.
    pub(super) fn finish_jobs(self) {
        self.placed
            .into_iter()
            .for_each(|it| drop(it.pinned.wait()));
    }

    /// Queues the reads of bodies whose targets are pinned, and asks for the others in chunks.
    fn use_pinned(&mut self) {
        while let Some(placed) = self.placed.pop_front_if(|it| it.pinned.is_done()) {
            let (key, offer) = (placed.key, &self.offers[placed.key]);
            let (pinned, mut from, reads) = match (placed.pinned.wait(), offer.way) {
                (Some(pinned), Way::Window(from)) => (pinned, from, &mut self.through_windows),
                (Some(pinned), Way::Direct(from)) => (pinned, from, &mut self.direct),
                _ => {
                    self.answers.push_back(Packet::Ask(offer.body));
                    self.chunked.push_back((key, placed.targets.into()));
                    continue;
                }
            };
            for (index, view) in pinned.into_iter().enumerate() {
                let is_last = index + 1 == placed.targets.len();
                let (token, len) = (if is_last { key as u64 } else { NOT_LAST }, view.len());
                reads.push_back((view, from, token));
                from = from.offset(len as u64);
            }
        }
    }

    /// `reading` is the pair for direct reads, if there is one.
    pub(super) fn stage_reads(
        &mut self,
        rings: &mut Rings,
        reading: Option<PairId>,
    ) -> Result<(), Error> {
        self.use_pinned();
        stage(
            &mut self.through_windows,
            rings.requests(),
            &mut rings.pair(),
        )?;
        if !self.direct.is_empty() {
            let lacking = || Error::violation("it offered a read on a queue pair that it lacks");
            let mut pair = rings.pair_of(reading.ok_or_else(lacking)?);
            stage(&mut self.direct, pair.send_room(), &mut pair)?;
            pair.submit();
        }
        Ok(())
    }

    /// Returns the id of a body that is now whole. A pair's reads end in order.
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
        let place = (self.chunked.iter())
            .position(|(key, _)| self.offers[*key].body == body)
            .ok_or_else(unasked)?;
        let (key, unfilled) = &mut self.chunked[place];
        let offer = &mut self.offers[*key];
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
        if offer.len > 0 {
            return Ok(None);
        }
        let offer = self.offers.remove(*key);
        self.chunked.remove(place);
        Ok(offer.id)
    }
}

fn stage(reads: &mut Reads, room: usize, pair: &mut QueuePair<'_>) -> Result<(), Error> {
    for (target, from, token) in reads.drain(..room.min(reads.len())) {
        let read = Work::read(target, from).token(token);
        pair.stage(read.quiet(token == NOT_LAST))
            .map_err(link_error)?;
    }
    Ok(())
}
