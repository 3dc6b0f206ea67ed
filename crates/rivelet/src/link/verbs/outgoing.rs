//! Bodies that this side has offered.

use std::collections::VecDeque;

use rivelet_core::Frozen;
use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, OutgoingBody};
use rivelet_verbs::{Access, Registered, RemoteKey};
use slab::Slab;

use super::link_error;
use super::packet::{MAX_CHUNK, OfferId, Packet};
use super::rings::Rings;

struct Offered {
    id: BodyId,
    /// What has not been sent in chunks.
    bytes: Frozen,
    /// Its window, until the device has closed that.
    key: Option<RemoteKey>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unanswered,
    Asked,
    /// The peer needs nothing more of it.
    Done,
}

#[derive(Default)]
pub(super) struct Outgoing {
    bodies: Slab<Offered>,
    /// Those whose windows are to be closed, and those that go in chunks.
    revoking: VecDeque<RemoteKey>,
    asked: VecDeque<OfferId>,
    /// Those of which no view is left.
    pub(super) finished: Vec<BodyId>,
}

impl Outgoing {
    /// Opens a window on the body, if it is pinned, and stages the frame. There must be room.
    pub(super) fn offer(
        &mut self,
        frame: &[u8],
        OutgoingBody { id, bytes }: OutgoingBody,
        pinned: Option<Registered>,
        rings: &mut Rings,
    ) -> Result<(), Error> {
        let body = self.bodies.vacant_key();
        let window =
            pinned.and_then(|memory| rings.pair().grant(memory, Access::READ, body as u64).ok());
        rings.stage(
            Packet::Offer {
                body: body as OfferId,
                len: bytes.len() as u32,
                window,
            },
            frame,
        )?;
        self.bodies.insert(Offered {
            id,
            bytes,
            key: window.map(|at| at.key),
            stage: Stage::Unanswered,
        });
        Ok(())
    }

    /// The peer has read the body, or `asks` for it in chunks. Either way its window closes.
    pub(super) fn handle_answer(&mut self, body: OfferId, asks: bool) -> Result<(), Error> {
        let offered = self
            .bodies
            .get_mut(body.into())
            .filter(|offered| offered.stage == Stage::Unanswered);
        let offered =
            offered.ok_or_else(|| Error::violation("it answered a body that was not on offer"))?;
        offered.stage = if asks { Stage::Asked } else { Stage::Done };
        self.asked.extend(asks.then_some(body));
        self.revoking.extend(offered.key);
        self.finish_if_done(body.into());
        Ok(())
    }

    pub(super) fn handle_closed(&mut self, body: usize) {
        self.bodies[body].key = None;
        self.finish_if_done(body);
    }

    fn finish_if_done(&mut self, body: usize) {
        if matches!(
            self.bodies[body],
            Offered {
                key: None,
                stage: Stage::Done,
                ..
            }
        ) {
            self.finished.push(self.bodies.remove(body).id);
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bodies.is_empty()
    }

    pub(super) fn stage_revocations(&mut self, rings: &mut Rings) -> Result<(), Error> {
        while rings.requests() > 0
            && let Some(key) = self.revoking.pop_front()
        {
            rings.pair().revoke(key).map_err(link_error)?;
        }
        Ok(())
    }

    /// Stages one chunk, if any is wanted. There must be room.
    pub(super) fn stage_chunk(&mut self, rings: &mut Rings) -> Result<bool, Error> {
        let Some(&body) = self.asked.front() else {
            return Ok(false);
        };
        let offered = &mut self.bodies[body.into()];
        let len = offered.bytes.len().min(MAX_CHUNK);
        rings.stage(Packet::Chunk(body), &offered.bytes.bytes()?[..len])?;
        offered.bytes = offered.bytes.slice(len..);
        if offered.bytes.is_empty() {
            offered.stage = Stage::Done;
            self.asked.pop_front();
            self.finish_if_done(body.into());
        }
        Ok(true)
    }
}
