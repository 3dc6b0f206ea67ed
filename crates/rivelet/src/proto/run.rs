//! Pieces of memory seen as one run of bytes.

use std::ops::Range;

use rivelet_core::{Exposed, Frozen};

/// A range of a transfer: where it is in the lease, where in local memory, and how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(crate) remote: u64,
    pub(crate) local: u64,
    pub(crate) len: u64,
}

impl Span {
    /// `len` bytes, at offset `remote` of the lease and offset `local` of the local memory.
    pub const fn new(remote: u64, local: u64, len: u64) -> Self {
        Self { remote, local, len }
    }
}

/// From the remote offset, the local offset and the length.
impl From<(u64, u64, u64)> for Span {
    fn from((remote, local, len): (u64, u64, u64)) -> Self {
        Self { remote, local, len }
    }
}

pub(crate) fn fits(offset: u64, len: u64, size: u64) -> bool {
    offset.checked_add(len).is_some_and(|end| end <= size)
}

pub(crate) trait View: Sized {
    fn size(&self) -> usize;
    fn view(&self, range: Range<usize>) -> Self;
}

impl View for Frozen {
    fn size(&self) -> usize {
        self.len()
    }

    fn view(&self, range: Range<usize>) -> Self {
        self.slice(range)
    }
}

impl View for Exposed {
    fn size(&self) -> usize {
        self.len()
    }

    fn view(&self, range: Range<usize>) -> Self {
        self.slice(range)
    }
}

pub(crate) struct Run<P> {
    pieces: Vec<P>,
    /// The offset at which each piece ends.
    ends: Vec<u64>,
}

impl<P: View> Run<P> {
    pub(crate) fn new(pieces: Vec<P>) -> Self {
        let mut end = 0;
        let ends = pieces.iter().map(|piece| {
            end += piece.size() as u64;
            end
        });
        Self {
            ends: ends.collect(),
            pieces,
        }
    }

    pub(crate) fn len(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The contiguous bytes at `offset`, which must be inside the run, up to `most` of them.
    pub(crate) fn contiguous(&self, offset: u64, most: u64) -> P {
        let index = self.ends.partition_point(|&end| end <= offset);
        let (piece, left) = (&self.pieces[index], self.ends[index] - offset);
        let start = piece.size() - left as usize;
        piece.view(start..start + left.min(most) as usize)
    }

    /// The contiguous views that cover a range, which must be inside the run.
    pub(crate) fn cover(&self, mut offset: u64, len: u64) -> impl Iterator<Item = P> {
        let end = offset + len;
        std::iter::from_fn(move || {
            let view = (offset < end).then(|| self.contiguous(offset, end - offset))?;
            offset += view.size() as u64;
            Some(view)
        })
    }

    pub(crate) fn into_pieces(self) -> Vec<P> {
        self.pieces
    }
}

/// Memory that a lease or a transfer holds.
pub(crate) enum Held {
    ReadOnly(Run<Frozen>),
    Writable(Run<Exposed>),
}

impl Held {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::ReadOnly(run) => run.len(),
            Self::Writable(run) => run.len(),
        }
    }
}
