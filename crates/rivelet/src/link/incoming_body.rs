//! A body that follows its frame in a stream, and so arrives a part at a time.

use std::collections::VecDeque;

use rivelet_core::Exposed;
use rivelet_proto::link_io::{BodyId, Placement};

#[derive(Debug)]
pub(super) struct IncomingBody {
    left: usize,
    whole_len: u64,
    /// Nothing, for a body that is discarded.
    id: Option<BodyId>,
    targets: VecDeque<Exposed>,
    /// How much of the first target is filled.
    filled: usize,
}

impl IncomingBody {
    pub(super) fn new(len: usize, placement: Placement) -> Self {
        let (id, targets) = placement.target.unzip();
        Self {
            left: len,
            whole_len: placement.whole_len,
            id,
            targets: targets.unwrap_or_default().into(),
            filled: 0,
        }
    }

    /// One that never ends, and that nobody wants.
    pub(super) fn endless() -> Self {
        Self {
            left: usize::MAX,
            whole_len: 0,
            id: None,
            targets: VecDeque::new(),
            filled: 0,
        }
    }

    /// As [`Placement::whole_len`].
    pub(super) fn whole_len(&self) -> u64 {
        self.whole_len
    }

    /// How many bytes have not arrived.
    pub(super) fn left(&self) -> usize {
        self.left
    }

    /// Where the next bytes go, and at what offset. They are discarded if there is no such place.
    pub(super) fn target(&self) -> Option<(&Exposed, usize)> {
        Some((self.targets.front()?, self.filled))
    }

    /// `len` more bytes have arrived, which fit the target.
    pub(super) fn advance(&mut self, len: usize) {
        self.left -= len;
        self.filled += len;
        let is_full = |target: &mut Exposed| target.len() == self.filled;
        if self.targets.pop_front_if(is_full).is_some() {
            self.filled = 0;
        }
    }

    /// Discards the rest if it is this body, and returns whether it is.
    pub(super) fn let_go(&mut self, id: BodyId) -> bool {
        if self.id == Some(id) {
            self.targets.clear();
        }
        self.id == Some(id)
    }

    /// Lets go of the memory of a body that is whole, and returns what to report as completed.
    pub(super) fn finish(self) -> Option<BodyId> {
        self.id
    }
}
