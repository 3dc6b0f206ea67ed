//! Scatter-gather lists: pieces of memory seen as one sequence of bytes.

use std::ops::Range;
use std::ptr::NonNull;

use rivelet_core::{Exposed, Frozen};

pub fn fits(offset: u64, len: u64, size: u64) -> bool {
    offset.checked_add(len).is_some_and(|end| end <= size)
}

pub trait View: Sized {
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

pub struct Segments<P> {
    pieces: Vec<P>,
    /// The offset at which each piece ends.
    ends: Vec<u64>,
}

impl<P: View> Segments<P> {
    pub fn new(pieces: Vec<P>) -> Self {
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

    pub fn len(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The contiguous bytes at `offset`, which must be inside the segments, up to `most` of them.
    pub fn contiguous(&self, offset: u64, most: u64) -> P {
        let index = self.ends.partition_point(|&end| end <= offset);
        let (piece, left) = (&self.pieces[index], self.ends[index] - offset);
        let start = piece.size() - left as usize;
        piece.view(start..start + left.min(most) as usize)
    }

    /// The contiguous views that cover a range, which must be inside the segments.
    pub fn cover(&self, mut offset: u64, len: u64) -> impl Iterator<Item = P> {
        let end = offset + len;
        std::iter::from_fn(move || {
            let view = (offset < end).then(|| self.contiguous(offset, end - offset))?;
            offset += view.size() as u64;
            Some(view)
        })
    }

    pub fn into_pieces(self) -> Vec<P> {
        self.pieces
    }
}

/// Memory that a lease or a transfer holds.
pub enum TransferMemory {
    ReadOnly(Segments<Frozen>),
    Writable(Segments<Exposed>),
}

impl TransferMemory {
    pub fn len(&self) -> u64 {
        match self {
            Self::ReadOnly(segments) => segments.len(),
            Self::Writable(segments) => segments.len(),
        }
    }

    /// The address ranges of the whole pieces that it keeps from being reused.
    pub fn piece_ranges(&self) -> Vec<NonNull<[u8]>> {
        match self {
            Self::ReadOnly(all) => all.pieces.iter().map(Frozen::piece_range).collect(),
            Self::Writable(all) => all.pieces.iter().map(Exposed::piece_range).collect(),
        }
    }
}
