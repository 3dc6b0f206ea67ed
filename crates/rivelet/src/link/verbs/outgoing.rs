//! Bodies that this side has offered.

use std::collections::VecDeque;

use rivelet_core::Frozen;
use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, OutgoingBody};
use rivelet_verbs::{Access, OpenRegion, RemoteKey};
use slab::Slab;

use super::link_error;
use super::packet::{MAX_CHUNK, OfferId, Packet, Way};
use super::pinning::Source;
use super::rings::Rings;
use super::unlocked::Unlocked;

struct Offered {
    id: BodyId,
    /// What has not been sent in chunks.
    bytes: Frozen,
    key: Key,
    stage: Stage,
}

/// What lets the peer read a body.
enum Key {
    None,
    Window(RemoteKey),
    Region(OpenRegion),
    /// The device has not said yet that it has ended.
    Ending,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unanswered,
    Chunked,
    /// The peer needs nothing more of it.
    Done,
}

#[derive(Default)]
pub(super) struct Outgoing {
    bodies: Slab<Offered>,
    /// Windows that are to be closed, and the bodies whose regions are being closed.
    revoking: VecDeque<RemoteKey>,
    closing: VecDeque<(usize, Unlocked<()>)>,
    chunked: VecDeque<OfferId>,
    /// Those of which no view is left.
    pub(super) finished: Vec<BodyId>,
}

impl Outgoing {
    /// Stages the frame, with a key to the body if that is pinned. There must be room.
    pub(super) fn offer(
        &mut self,
        frame: &[u8],
        OutgoingBody { id, bytes }: OutgoingBody,
        source: Source,
        rings: &mut Rings,
    ) -> Result<(), Error> {
        let (body, len) = (self.bodies.vacant_key() as OfferId, bytes.len() as u32);
        let keyed = match source {
            Source::Copied => None,
            Source::Registered(view) => (rings.pair().grant(view, Access::READ, body.into()).ok())
                .map(|at| (Way::Window(at), Key::Window(at.key))),
            Source::Open(region) => Some((Way::Direct(region.remote()), Key::Region(region))),
        };
        let stage = if keyed.is_some() {
            Stage::Unanswered
        } else {
            Stage::Chunked
        };
        self.chunked.extend(keyed.is_none().then_some(body));
        let (way, key) = keyed.unwrap_or((Way::Chunks, Key::None));
        self.bodies.insert(Offered {
            id,
            bytes,
            key,
            stage,
        });
        rings.stage(Packet::Offer { body, len, way }, frame)
    }

    /// The peer has read the body, or `asks` for it in chunks. Either way its key ends.
    pub(super) fn handle_answer(&mut self, body: OfferId, asks: bool) -> Result<(), Error> {
        let offered = self
            .bodies
            .get_mut(body.into())
            .filter(|offered| offered.stage == Stage::Unanswered);
        let offered =
            offered.ok_or_else(|| Error::violation("it answered a body that was not on offer"))?;
        offered.stage = if asks { Stage::Chunked } else { Stage::Done };
        self.chunked.extend(asks.then_some(body));
        match std::mem::replace(&mut offered.key, Key::Ending) {
            Key::Window(key) => self.revoking.push_back(key),
            Key::Region(region) => {
                (self.closing).push_back((body.into(), Unlocked::start(move || drop(region))));
            }
            Key::None | Key::Ending => unreachable!("a body awaits an answer only with a key"),
        }
        Ok(())
    }

    pub(super) fn handle_key_ended(&mut self, body: usize) {
        self.bodies[body].key = Key::None;
        self.finish_if_done(body);
    }

    fn finish_if_done(&mut self, body: usize) {
        if matches!(
            self.bodies[body],
            Offered {
                key: Key::None,
                stage: Stage::Done,
                ..
            }
        ) {
            self.finished.push(self.bodies.remove(body).id);
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.bodies.is_empty() && self.finished.is_empty()
    }

    /// While a region is being closed: whether that has finished.
    #[inline]
    pub(super) fn job(&self) -> Option<bool> {
        self.closing.front().map(|(_, job)| job.is_done())
    }

    /// Closes every region, and waits until no job has a view of any body.
    pub(super) fn finish_jobs(self) {
        self.closing.into_iter().for_each(|(_, job)| job.wait());
    }

    pub(super) fn end_keys(&mut self, rings: &mut Rings) -> Result<(), Error> {
        while let Some((body, _)) = self.closing.pop_front_if(|(_, job)| job.is_done()) {
            self.handle_key_ended(body);
        }
        while rings.requests() > 0
            && let Some(key) = self.revoking.pop_front()
        {
            rings.pair().revoke(key).map_err(link_error)?;
        }
        Ok(())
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
