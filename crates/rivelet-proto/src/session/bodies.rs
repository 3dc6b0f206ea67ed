//! The account of the bodies that are under way.

use std::collections::VecDeque;
use std::time::Instant;

use rivelet_blob::LeaseId;
use rivelet_core::{Exposed, Frozen};
use slab::Slab;

use super::transfers::TransferId;
use crate::error::Error;
use crate::link_io::{BodyId, MAX_BODIES_PER_LINK, OfferedBody, OutgoingBody, Placement, scatter};

/// The most bodies that a side has out at once on rails, which keep each until it is acknowledged.
const MAX_OUTGOING_ON_RAILS: usize = 1024;
/// The most that a peer can make us hold. It is far above what an honest one can.
const MAX_BODIES: usize = 4096;

/// What a body is part of.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    MessageOut,
    /// Of the message with this number.
    MessageIn(u64),
    PushOut(Holder),
    PullIn {
        request: u16,
        holder: Holder,
    },
    PullOut(Holder),
    PushIn {
        request: u16,
        holder: Holder,
    },
}

/// Whose memory the body of a pull or a push keeps in use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Transfer(TransferId),
    Lease(LeaseId),
    /// The link has let go of that. It sends a copy, or discards what comes.
    Nobody,
}

impl Holder {
    pub(super) fn lease(self) -> Option<LeaseId> {
        match self {
            Self::Lease(lease) => Some(lease),
            _ => None,
        }
    }
}

impl Purpose {
    fn is_outgoing(self) -> bool {
        matches!(self, Self::MessageOut | Self::PushOut(_) | Self::PullOut(_))
    }

    fn holder_mut(&mut self) -> Option<&mut Holder> {
        match self {
            Self::MessageOut | Self::MessageIn(_) => None,
            Self::PushOut(holder)
            | Self::PullOut(holder)
            | Self::PullIn { holder, .. }
            | Self::PushIn { holder, .. } => Some(holder),
        }
    }

    pub(super) fn holder(mut self) -> Holder {
        self.holder_mut().map_or(Holder::Nobody, |holder| *holder)
    }
}

#[derive(Default)]
pub(super) struct Bodies {
    purposes: Slab<Purpose>,
    outgoing: usize,
    /// Whether a bond takes the outgoing ones. It queues more than a link, and flushes them itself.
    pub(super) is_on_rails: bool,
    pub(super) placements: VecDeque<Placement>,
    /// Those whose memory is wanted back before they are finished, and for a lease's, since when.
    recalled: Vec<(BodyId, Option<Instant>)>,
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

    pub(super) fn can_send(&self) -> bool {
        self.outgoing < MAX_BODIES_PER_LINK
            || (self.is_on_rails && self.outgoing < MAX_OUTGOING_ON_RAILS)
    }

    pub(super) fn is_full(&self) -> bool {
        self.purposes.len() + self.placements.len() >= MAX_BODIES
    }

    pub(super) fn send(&mut self, bytes: Frozen, purpose: Purpose) -> OutgoingBody {
        self.outgoing += 1;
        OutgoingBody {
            id: BodyId(self.purposes.insert(purpose)),
            bytes,
            is_push: matches!(purpose, Purpose::PushOut(_)),
        }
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
                    is_lent: matches!(purpose, Purpose::PushIn { .. }),
                });
                Ok(false)
            }
        }
    }

    pub(super) fn discard(&mut self, data: Arrival<'_>) {
        if let Arrival::Body(body) = data {
            self.placements.push_back(Placement::discarding(body));
        }
    }

    pub(super) fn complete(&mut self, id: BodyId) -> Option<Purpose> {
        let purpose = self.purposes.try_remove(id.0)?;
        self.outgoing -= usize::from(purpose.is_outgoing());
        self.recalled.retain(|it| it.0 != id);
        Some(purpose)
    }

    /// Wants back the memory of each holder that `is_wanted`.
    pub(super) fn recall(&mut self, since: Option<Instant>, is_wanted: impl Fn(Holder) -> bool) {
        for (key, purpose) in &self.purposes {
            if is_wanted(purpose.holder()) && self.recalled.iter().all(|it| it.0 != BodyId(key)) {
                self.recalled.push((BodyId(key), since));
            }
        }
    }

    #[inline]
    pub(super) fn has_recalled(&self) -> bool {
        !self.recalled.is_empty()
    }

    /// Since when the link has kept a lease's memory that is wanted back.
    pub(super) fn oldest_recall(&self) -> Option<Instant> {
        self.recalled.iter().find_map(|it| it.1)
    }

    /// Asks the link to `let_go` of each recalled body's memory. Returns the holder of each that it has.
    pub(super) fn take_back(&mut self, mut let_go: impl FnMut(BodyId) -> bool) -> Vec<Holder> {
        let freed = self.recalled.extract_if(.., |it| let_go(it.0));
        let mut holders = Vec::new();
        for (id, _) in freed {
            holders.extend(
                self.purposes[id.0]
                    .holder_mut()
                    .map(|it| std::mem::replace(it, Holder::Nobody)),
            );
        }
        holders
    }

    pub(super) fn shrink(&mut self) {
        self.purposes.shrink_to_fit();
        self.placements.shrink_to(4);
        self.recalled.shrink_to_fit();
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Purpose> {
        self.outgoing = 0;
        self.recalled.clear();
        self.purposes.drain()
    }
}
