//! Fills one outgoing frame, and keeps account of the bodies that are under way.

use rivelet_blob::LeaseId;
use rivelet_core::{Exposed, Frozen};
use slab::Slab;
use std::collections::VecDeque;

use super::transfers::TransferId;
use crate::error::Error;
use crate::frame::{Data, RECORD_HEAD, Record};
use crate::link_io::{
    BodyId, LinkProfile, MAX_FRAME, OfferedBody, OutgoingBody, Placement, scatter,
};

/// The most bodies that a side has out at once.
const MAX_OUTGOING: usize = 64;
/// The most that a peer can make us hold. It is far above what an honest one can.
const MAX_BODIES: usize = 4096;
/// Data is not cut into a sliver to use up the end of a frame.
const MIN_SLICE: usize = 256;

/// What a body is part of.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    MessageOut,
    /// Of the message with this number.
    MessageIn(u64),
    PushOut(TransferId),
    PullIn {
        request: u16,
    },
    PullOut(LeaseId),
    PushIn {
        request: u16,
        lease: LeaseId,
    },
}

impl Purpose {
    fn is_outgoing(self) -> bool {
        matches!(self, Self::MessageOut | Self::PushOut(_) | Self::PullOut(_))
    }
}

#[derive(Default)]
pub(super) struct Bodies {
    purposes: Slab<Purpose>,
    outgoing: usize,
    pub(super) placements: VecDeque<Placement>,
    /// The bytes of pulls and pushes so far, in bodies or not.
    pub(super) transferred_in: u64,
    pub(super) transferred_out: u64,
}

/// Data that has arrived in a frame, or waits to be fetched.
#[derive(Clone, Copy)]
pub(super) enum Arrival<'a> {
    Inline(&'a [u8]),
    Body(OfferedBody),
}

impl Arrival<'_> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Body(body) => body.len,
        }
    }
}

impl Bodies {
    pub(super) fn is_empty(&self) -> bool {
        self.purposes.is_empty()
    }

    pub(super) fn has_outgoing(&self) -> bool {
        self.outgoing > 0
    }

    pub(super) fn is_full(&self) -> bool {
        self.purposes.len() + self.placements.len() >= MAX_BODIES
    }

    /// Puts data into `targets`. Returns true if it is there now, and false if a completion follows.
    pub(super) fn land(
        &mut self,
        data: Arrival<'_>,
        targets: impl IntoIterator<Item = Exposed>,
        purpose: Purpose,
        whole_len: u64,
    ) -> Result<bool, Error> {
        if !matches!(purpose, Purpose::MessageIn(_)) {
            self.transferred_in += data.len() as u64;
        }
        match data {
            Arrival::Inline(bytes) => Ok(scatter(bytes, targets).map(|()| true)?),
            Arrival::Body(body) => {
                let target = Some((
                    BodyId(self.purposes.insert(purpose)),
                    targets.into_iter().collect(),
                ));
                self.placements.push_back(Placement {
                    body: body.id,
                    target,
                    whole_len,
                });
                Ok(false)
            }
        }
    }

    pub(super) fn discard(&mut self, data: Arrival<'_>) {
        if let Arrival::Body(body) = data {
            self.placements.push_back(Placement {
                body: body.id,
                target: None,
                whole_len: 0,
            });
        }
    }

    pub(super) fn complete(&mut self, id: BodyId) -> Option<Purpose> {
        let purpose = self.purposes.try_remove(id.0)?;
        self.outgoing -= usize::from(purpose.is_outgoing());
        Some(purpose)
    }

    pub(super) fn shrink(&mut self) {
        self.purposes.shrink_to_fit();
        self.placements.shrink_to(4);
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Purpose> {
        self.outgoing = 0;
        self.purposes.drain()
    }
}

pub(super) struct Packer<'a> {
    pub(super) frame: &'a mut Vec<u8>,
    pub(super) body: Option<OutgoingBody>,
    pub(super) profile: LinkProfile,
    pub(super) bodies: &'a mut Bodies,
}

impl Packer<'_> {
    /// The bytes that are left. A body ends its frame.
    #[inline]
    pub(super) fn room(&self) -> usize {
        if self.body.is_some() {
            0
        } else {
            MAX_FRAME - self.frame.len()
        }
    }

    pub(super) fn fits_record(&self) -> bool {
        self.room() >= RECORD_HEAD
    }

    pub(super) fn put(&mut self, record: Record<'_>) {
        record.write(self.frame);
    }

    /// How much of a contiguous run of `len` bytes can go now, and whether as the body.
    pub(super) fn plan(&self, len: usize) -> Option<(usize, bool)> {
        if len < self.profile.min_body {
            return Some((self.plan_inline(len)?, false));
        }
        let fits = self.body.is_none()
            && self.frame.len() + RECORD_HEAD <= self.profile.max_frame_with_body;
        (fits && self.bodies.outgoing < MAX_OUTGOING)
            .then_some((len.min(self.profile.max_body), true))
    }

    /// How much of `len` bytes can go in this frame itself.
    pub(super) fn plan_inline(&self, len: usize) -> Option<usize> {
        let room = self.room().checked_sub(RECORD_HEAD)?;
        (room >= len.min(MIN_SLICE)).then_some(len.min(room))
    }

    /// Writes a record that carries `bytes`, whose length and way of travel came from [`Self::plan`].
    pub(super) fn put_data(
        &mut self,
        bytes: Frozen,
        as_body: bool,
        purpose: Purpose,
        record: impl for<'d> FnOnce(Data<'d>) -> Record<'d>,
    ) -> Result<(), Error> {
        if !matches!(purpose, Purpose::MessageOut) {
            self.bodies.transferred_out += bytes.len() as u64;
        }
        if as_body {
            self.put(record(Data::Body(bytes.len())));
            self.bodies.outgoing += 1;
            self.body = Some(OutgoingBody {
                id: BodyId(self.bodies.purposes.insert(purpose)),
                bytes,
            });
        } else {
            self.put(record(Data::Inline(bytes.bytes()?)));
        }
        Ok(())
    }
}
