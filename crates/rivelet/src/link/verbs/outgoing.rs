//! Bodies that this side has offered.

use std::collections::VecDeque;

use rivelet_core::Frozen;
use rivelet_verbs::{Access, RemoteKey};
use slab::Slab;

use super::packet::{BodyId, MAX_CHUNK, Packet};
use super::rings::Rings;
use crate::proto::error::Error;
use crate::proto::port::{Cargo, Ticket};

struct Offered {
    ticket: Ticket,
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
    asked: VecDeque<BodyId>,
    /// Those of which no view is left.
    pub(super) finished: Vec<Ticket>,
}

impl Outgoing {
    /// Opens a window on the body, if it can be pinned, and stages the frame. There must be room.
    pub(super) fn offer(
        &mut self,
        frame: &[u8],
        Cargo { ticket, bytes }: Cargo,
        rings: &mut Rings,
    ) -> Result<(), Error> {
        let (body, domain) = (self.bodies.vacant_key(), rings.queue.domain());
        let pinned = domain
            .limits()
            .has_windows
            .then(|| domain.register_cached(bytes.clone()).ok());
        let window = pinned
            .flatten()
            .and_then(|memory| rings.pair().grant(memory, Access::READ, body as u64).ok());
        rings.stage(
            Packet::Offer {
                body: body as BodyId,
                len: bytes.len() as u32,
                window,
            },
            frame,
        )?;
        self.bodies.insert(Offered {
            ticket,
            bytes,
            key: window.map(|at| at.key),
            stage: Stage::Unanswered,
        });
        Ok(())
    }

    /// The peer has read the body, or `asks` for it in chunks. Either way its window closes.
    pub(super) fn handle_answer(&mut self, body: BodyId, asks: bool) -> Result<(), Error> {
        let offered = self
            .bodies
            .get_mut(body.into())
            .filter(|offered| offered.stage == Stage::Unanswered);
        let offered =
            offered.ok_or_else(|| Error::violation("it answered a body that was not on offer"))?;
        offered.stage = if asks { Stage::Asked } else { Stage::Done };
        self.asked.extend(asks.then_some(body));
        self.revoking.extend(offered.key);
        self.settle(body.into());
        Ok(())
    }

    pub(super) fn handle_closed(&mut self, body: usize) {
        self.bodies[body].key = None;
        self.settle(body);
    }

    fn settle(&mut self, body: usize) {
        if matches!(
            self.bodies[body],
            Offered {
                key: None,
                stage: Stage::Done,
                ..
            }
        ) {
            self.finished.push(self.bodies.remove(body).ticket);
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
            rings.pair().revoke(key)?;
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
            self.settle(body.into());
        }
        Ok(true)
    }
}
