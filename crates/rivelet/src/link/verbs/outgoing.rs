//! Bodies that this side has offered.

use std::collections::VecDeque;

use rivelet_core::Frozen;
use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, OutgoingBody, replace_with_copy};
use rivelet_verbs::{Access, PairId, Registered, Work};
use slab::Slab;

use super::keys::{Key, Revoker};
use super::packet::{MAX_CHUNK, OfferId, Packet, Target, Way};
use super::pinning::Source;
use super::requests::Requests;
use super::rings::Rings;

struct Offered {
    id: BodyId,
    /// What has not been sent in chunks.
    bytes: Frozen,
    stage: Stage,
    /// Whether the device is yet to say that its key has ended.
    is_key_ending: bool,
}

enum Stage {
    /// The peer may read it.
    Keyed(Key),
    /// It is a push. Once that has been given up, nothing is written.
    AwaitingTargets(Option<Registered>),
    Writing,
    Chunked,
    /// The peer needs nothing more of it.
    Done,
}

#[derive(Default)]
pub(super) struct Outgoing {
    bodies: Slab<Offered>,
    revoker: Revoker,
    writes: Requests,
    /// Pushes of which the peer is yet to be told that they are written.
    written: VecDeque<OfferId>,
    chunked: VecDeque<OfferId>,
    /// Those of which no view is left.
    pub(super) finished: Vec<BodyId>,
}

fn not_on_offer() -> Error {
    Error::violation("it answered a body that was not on offer")
}

impl Outgoing {
    /// Stages the frame, with a key to the body if the peer is to read that. There must be room.
    pub(super) fn offer(
        &mut self,
        frame: &[u8],
        OutgoingBody { id, bytes, .. }: OutgoingBody,
        source: Source,
        rings: &mut Rings,
    ) -> Result<(), Error> {
        let (body, len) = (self.bodies.vacant_key() as OfferId, bytes.len() as u32);
        let in_place = match source {
            Source::Copied => None,
            Source::Registered(view) => (rings.pair().grant(view, Access::READ, body.into()).ok())
                .map(|at| (Way::Window(at), Stage::Keyed(Key::Window(at.key)))),
            Source::Open(region) => Some((
                Way::Direct(region.remote()),
                Stage::Keyed(Key::Region(region)),
            )),
            Source::ToWrite(view) => Some((Way::Write, Stage::AwaitingTargets(Some(view)))),
        };
        self.chunked.extend(in_place.is_none().then_some(body));
        let (way, stage) = in_place.unwrap_or((Way::Chunks, Stage::Chunked));
        self.bodies.insert(Offered {
            id,
            bytes,
            stage,
            is_key_ending: false,
        });
        rings.stage(Packet::Offer { body, len, way }, frame)
    }

    /// The peer has read the body or does not want it, or `asks` for it in chunks. Either way its key ends.
    pub(super) fn handle_answer(&mut self, body: OfferId, asks: bool) -> Result<(), Error> {
        let offered = (self.bodies.get_mut(body.into()))
            .filter(|it| matches!(it.stage, Stage::Keyed(_) | Stage::AwaitingTargets(_)))
            .ok_or_else(not_on_offer)?;
        let next = if asks { Stage::Chunked } else { Stage::Done };
        if let Stage::Keyed(key) = std::mem::replace(&mut offered.stage, next) {
            offered.is_key_ending = true;
            self.revoker.end(key, body.into());
        }
        self.chunked.extend(asks.then_some(body));
        self.finish_if_done(body.into());
        Ok(())
    }

    pub(super) fn handle_targets(
        &mut self,
        body: OfferId,
        is_direct: bool,
        list: &[u8],
    ) -> Result<(), Error> {
        let offered = self.bodies.get_mut(body.into()).ok_or_else(not_on_offer)?;
        let Stage::AwaitingTargets(source) = &mut offered.stage else {
            return Err(not_on_offer());
        };
        let targets = Target::read_all(list, offered.bytes.len())
            .ok_or_else(|| Error::violation("its targets do not fit their body"))?;
        if let Some(mut source) = source.take() {
            offered.stage = Stage::Writing;
            let parts = (targets.into_iter()).map(|Target(at, len)| (source.split_to(len), at));
            self.writes
                .push((body.into(), is_direct), parts, Work::write);
        } else {
            self.handle_written(body.into());
        }
        Ok(())
    }

    /// It keeps its number until the peer has been told.
    pub(super) fn handle_written(&mut self, body: usize) {
        let offered = &mut self.bodies[body];
        (offered.stage, offered.bytes) = (Stage::Done, Vec::new().into());
        self.finished.push(offered.id);
        self.written.push_back(body as OfferId);
    }

    pub(super) fn handle_key_ended(&mut self, body: usize) {
        self.bodies[body].is_key_ending = false;
        self.finish_if_done(body);
    }

    fn finish_if_done(&mut self, body: usize) {
        let offered = &self.bodies[body];
        if matches!(offered.stage, Stage::Done) && !offered.is_key_ending {
            self.finished.push(self.bodies.remove(body).id);
        }
    }

    /// It cannot while the device or the peer can reach the body.
    pub(super) fn let_go(&mut self, id: BodyId) -> bool {
        let is_wanted = |it: &&mut Offered| it.id == id && !matches!(it.stage, Stage::Done);
        let Some(offered) = self.bodies.iter_mut().map(|it| it.1).find(is_wanted) else {
            return false;
        };
        match &mut offered.stage {
            Stage::AwaitingTargets(source) => {
                *source = None;
                replace_with_copy(&mut offered.bytes)
            }
            Stage::Chunked => !offered.is_key_ending && replace_with_copy(&mut offered.bytes),
            Stage::Keyed(_) | Stage::Writing | Stage::Done => false,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.bodies.is_empty() && self.finished.is_empty()
    }

    /// While a region is being closed: whether that has finished.
    #[inline]
    pub(super) fn job(&self) -> Option<bool> {
        self.revoker.job()
    }

    /// Closes every region, and waits until no job has a view of any body.
    pub(super) fn finish_jobs(self) {
        self.revoker.finish_jobs();
    }

    /// Stages all but chunks, as far as there is room.
    pub(super) fn stage(
        &mut self,
        rings: &mut Rings,
        requesting: Option<PairId>,
    ) -> Result<(), Error> {
        while let Some(body) = self.revoker.next_closed() {
            self.handle_key_ended(body);
        }
        self.revoker.stage(rings)?;
        while rings.packets() > 0
            && let Some(body) = self.written.pop_front()
        {
            self.bodies.remove(body.into());
            rings.stage(Packet::Written(body), &[])?;
        }
        self.writes.stage(rings, requesting)
    }

    /// Stages one chunk, if any is wanted. There must be room.
    pub(super) fn stage_chunk(&mut self, rings: &mut Rings) -> Result<bool, Error> {
        let Some(&body) = self.chunked.front() else {
            return Ok(false);
        };
        let offered = &mut self.bodies[body.into()];
        let len = offered.bytes.len().min(MAX_CHUNK);
        rings.stage(Packet::Chunk(body), &offered.bytes.bytes()?[..len])?;
        offered.bytes = offered.bytes.slice(len..);
        if offered.bytes.is_empty() {
            offered.stage = Stage::Done;
            self.chunked.pop_front();
            self.finish_if_done(body.into());
        }
        Ok(true)
    }
}
