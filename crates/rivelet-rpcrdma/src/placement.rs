//! Taking items out of an RPC message for direct placement, and putting them back (§3.4.4).
//!
//! An item is the bytes of an XDR `opaque<>` or `string<>`. Its length word stays in the message;
//! its bytes and their padding leave.

use std::ops::Range;

use crate::{Procedure, Segment, View, Violation};

/// Items that do not lie in a message as XDR items do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the item at {0} is unaligned, out of order or outside its RPC message")]
pub struct ItemError(usize);

/// Appends `message` to `out` without `items`, which are ranges of it in rising order. Each one's
/// start is its chunk's position.
///
/// # Errors
///
/// An item is unaligned, out of order, or with its padding outside the message. `out` is then as it
/// was.
pub fn cut(message: &[u8], items: &[Range<usize>], out: &mut Vec<u8>) -> Result<(), ItemError> {
    let (before, mut kept_from) = (out.len(), 0);
    for item in items {
        let end = item.end.checked_next_multiple_of(4).filter(|&end| {
            item.start % 4 == 0
                && (kept_from..=item.end).contains(&item.start)
                && end <= message.len()
        });
        let Some(end) = end else {
            out.truncate(before);
            return Err(ItemError(item.start));
        };
        out.extend_from_slice(&message[kept_from..item.start]);
        kept_from = end;
    }
    out.extend_from_slice(&message[kept_from..]);
    Ok(())
}

/// The reverse of [`cut`]. Each item is its position in the whole message, and its bytes with or
/// without their padding.
///
/// # Errors
///
/// A position is unaligned, out of order or past the end.
pub fn put_back(mut reduced: &[u8], items: &[(usize, &[u8])]) -> Result<Vec<u8>, ItemError> {
    let mut message = Vec::with_capacity(
        reduced.len() + items.iter().map(|item| item.1.len() + 3).sum::<usize>(),
    );
    for &(position, bytes) in items {
        let before = position
            .checked_sub(message.len())
            .filter(|_| position % 4 == 0)
            .and_then(|len| reduced.split_off(..len));
        message.extend_from_slice(before.ok_or(ItemError(position))?);
        message.extend_from_slice(bytes);
        message.resize(message.len().next_multiple_of(4), 0);
    }
    message.extend_from_slice(reduced);
    Ok(message)
}

/// The echo of a write chunk or a reply chunk into which `len` bytes go: its segments with the
/// lengths to write. `None` if they do not fit, which is ERR_CHUNK (§4.5.3).
///
/// An offer is only an upper bound, so allocate by `len` and never by the chunk.
pub fn fill(offered: impl IntoIterator<Item = Segment>, mut len: u64) -> Option<Vec<Segment>> {
    let echo = Vec::from_iter(offered.into_iter().map(|segment| {
        let length = len.min(segment.length.into());
        len -= length;
        Segment {
            length: length as u32,
            ..segment
        }
    }));
    (len == 0).then_some(echo)
}

/// Where each byte of a call's whole RPC message comes from. What no part covers is padding, and zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallPlan {
    size: u64,
    parts: Vec<Part>,
}

/// A run of a call's RPC message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// Its offset in the whole message.
    pub at: u64,
    /// Where its bytes are.
    pub source: Source,
}

/// Where a [`Part`]'s bytes are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// In this range of the payload.
    Inline(Range<usize>),
    /// With the requester, for an RDMA Read.
    Remote(Segment),
}

impl Source {
    fn len(&self) -> u64 {
        match self {
            Self::Inline(range) => range.len() as u64,
            Self::Remote(segment) => segment.length.into(),
        }
    }

    /// Takes the first `len` bytes away.
    fn split_to(&mut self, len: u64) -> Self {
        match self {
            Self::Inline(range) => {
                range.start += len as usize;
                Self::Inline(range.start - len as usize..range.start)
            }
            Self::Remote(segment) => {
                let front = Segment {
                    length: len as u32,
                    ..*segment
                };
                (segment.length, segment.offset) = (
                    segment.length - front.length,
                    segment.offset.wrapping_add(len),
                );
                Self::Remote(front)
            }
        }
    }
}

impl CallPlan {
    /// Lays a call out, and refuses it if it would be over `max_call` bytes. The plan itself is
    /// never much larger than the call's header.
    ///
    /// # Errors
    ///
    /// The rule that the call's read chunks break, or [`Violation::CallTooLarge`].
    pub fn new(call: &View<'_>, max_call: u64) -> Result<Self, Violation> {
        let mut reads = Vec::from_iter(call.reads());
        reads.sort_by_key(|read| read.position);
        let (long, items) = reads.split_at(reads.partition_point(|read| read.position == 0));
        // The stream that the items were cut from, last run first.
        let mut stream = match (call.procedure(), long) {
            (Procedure::Msg, []) => vec![Source::Inline(0..call.payload().len())],
            (Procedure::Msg, _) => return Err(Violation::PositionZeroBesidePayload),
            (_, []) => return Err(Violation::NoPositionZero),
            (_, long) => long
                .iter()
                .rev()
                .map(|read| Source::Remote(read.segment))
                .collect(),
        };

        let mut plan = Self {
            size: 0,
            parts: Vec::new(),
        };
        for chunk in items.chunk_by(|a, b| a.position == b.position) {
            let position = u64::from(chunk[0].position);
            if position % 4 != 0 {
                return Err(Violation::UnalignedPosition);
            }
            while plan.size < position
                && let Some(run) = stream.last_mut()
            {
                plan.push(run.split_to(run.len().min(position - plan.size)));
                stream.pop_if(|run| run.len() == 0);
            }
            if plan.size != position {
                return Err(Violation::MisplacedChunk);
            }
            chunk
                .iter()
                .for_each(|read| plan.push(Source::Remote(read.segment)));
            // The requester may or may not have included the padding (§3.4.5.2).
            plan.size = plan.size.next_multiple_of(4);
        }
        stream.into_iter().rev().for_each(|run| plan.push(run));
        if plan.size > max_call {
            Err(Violation::CallTooLarge)
        } else {
            Ok(plan)
        }
    }

    fn push(&mut self, source: Source) {
        let at = self.size;
        self.size += source.len();
        self.parts
            .extend((self.size > at).then_some(Part { at, source }));
    }

    /// The length of the whole RPC message.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Its runs, in order. None is empty.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }
}
