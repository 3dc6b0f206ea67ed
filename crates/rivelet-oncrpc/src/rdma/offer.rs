//! The form that a call takes (§3.5), and putting its reply together again.

use rivelet_core::{Buffer, Exposed, Frozen, Piece, Pool};
use rivelet_rpcrdma::{Body, Chunks, Header, ReadSegment, Segment, View, cut};
use rivelet_verbs::Memory;

use crate::message::Locate;
use crate::xdr::{length_before, word_at};
use crate::{Error, Request, memory};

/// Room on each side of a lone result, in which the rest of its reply is put, so that it is not copied.
const MARGIN: usize = 1024;

/// The longest messages that go inline, headers included.
#[derive(Clone, Copy)]
pub(super) struct Thresholds {
    pub(super) call: usize,
    pub(super) reply: usize,
}

/// A call, with its memory laid out and not yet exposed.
pub(super) struct Offer {
    /// Each chunk has one segment, whose handle and offset are still to be filled in.
    pub(super) header: Header,
    pub(super) payload: Buffer,
    /// For each segment in the header's order: the reads, the writes, and the reply chunk.
    pub(super) memory: Vec<Memory>,
    pub(super) landing: Landing,
}

/// Where a reply's chunks arrive.
#[derive(Default)]
pub(super) struct Landing {
    /// With their margins.
    results: Vec<(Exposed, Locate)>,
    reply: Option<Exposed>,
}

/// What a reply's message says of its chunks.
pub(super) struct Echo {
    payload: Buffer,
    results: Vec<usize>,
    reply: usize,
}

impl Echo {
    pub(super) fn new(reply: &View<'_>) -> Result<Self, Error> {
        Ok(Self {
            payload: memory::copy(reply.payload())?,
            results: reply.writes().map(|chunk| chunk.total() as usize).collect(),
            reply: reply.reply().map_or(0, |chunk| chunk.total() as usize),
        })
    }
}

fn segment(len: usize) -> Segment {
    Segment {
        handle: 0,
        length: len as u32,
        offset: 0,
    }
}

fn header_len(chunks: &Chunks) -> usize {
    Header::new(0, 0, Body::Msg(chunks.clone())).encoded_len()
}

impl Offer {
    /// `limit` bounds each chunk for the reply, since what a call expects is only an upper bound.
    pub(super) fn new(
        xid: u32,
        credit: u32,
        request: &mut Request,
        inline: Thresholds,
        limit: usize,
        pool: &Pool,
    ) -> Result<Self, Error> {
        let (mut chunks, mut landing, mut writable) =
            (Chunks::default(), Landing::default(), Vec::new());
        let rest = request.max_reply.min(limit);
        let results = request
            .results
            .iter()
            .map(|&(most, locate)| (most.clamp(1, limit), locate));
        if header_len(&chunks) + rest + results.clone().map(|result| result.0 + 3).sum::<usize>()
            > inline.reply
        {
            for (most, locate) in results {
                let whole = pool.take(most + 2 * MARGIN)?.expose();
                chunks.writes.push(vec![segment(most)]);
                writable.push(whole.slice(MARGIN..MARGIN + most));
                landing.results.push((whole, locate));
            }
        }
        if header_len(&chunks) + rest > inline.reply {
            chunks.reply = Some(vec![segment(rest)]);
            writable.push(landing.reply.insert(pool.take(rest)?.expose()).clone());
        }

        let message = &mut request.message;
        let (mut readable, mut payload, mut is_long) = (Vec::new(), Vec::new(), false);
        if header_len(&chunks) + message.bytes.len() > inline.call {
            let mut items = Vec::from_iter(
                message
                    .items
                    .iter()
                    .filter(|item| !item.is_empty())
                    .cloned(),
            );
            let read = |item: &std::ops::Range<usize>| ReadSegment {
                position: item.start as u32,
                segment: segment(item.len()),
            };
            chunks.reads = items.iter().map(read).collect();
            let removed: usize = items
                .iter()
                .map(|item| item.len().next_multiple_of(4))
                .sum();
            is_long = header_len(&chunks) + message.bytes.len() - removed > inline.call;
            if is_long {
                items = Vec::from_iter(std::iter::once(0..message.bytes.len()));
                chunks.reads = vec![read(&items[0])];
            } else {
                cut(&message.bytes, &items, &mut payload).map_err(Error::invalid)?;
            }
            let whole = message.bytes.share();
            readable.extend(items.into_iter().map(|item| whole.slice(item)));
        }
        Ok(Self {
            payload: if readable.is_empty() {
                message.bytes.clone()
            } else {
                payload.into()
            },
            header: Header::new(
                xid,
                credit,
                if is_long {
                    Body::NoMsg(chunks)
                } else {
                    Body::Msg(chunks)
                },
            ),
            memory: readable
                .into_iter()
                .map(Memory::from)
                .chain(writable.into_iter().map(Memory::from))
                .collect(),
            landing,
        })
    }
}

fn seal(memory: Exposed) -> Piece {
    memory.seal().expect("every exposure has ended")
}

fn host(frozen: Frozen) -> Buffer {
    frozen.try_into().expect("a pool holds host memory")
}

impl Landing {
    /// `echo` has been checked against the offer, and the responder can no longer reach the memory.
    pub(super) fn assemble(self, xid: u32, echo: Echo) -> Result<Buffer, Error> {
        let mut reply = match self.reply {
            Some(chunk) if echo.reply > 0 => host(seal(chunk).freeze().slice(..echo.reply)),
            _ => echo.payload,
        };
        if word_at(&reply, 0) != Some(xid) {
            return Err(Error::protocol(rivelet_rpcrdma::Violation::XidMismatch));
        }
        for ((memory, locate), len) in self.results.into_iter().zip(echo.results) {
            let position = locate(&reply);
            // An offered chunk must be used, and only for its own result (§6.1).
            if position.map_or(Some(0), |at| length_before(&reply, at)) != Some(len) {
                return Err(Error::protocol(
                    "a result is not as long as what was written to its chunk (RFC 8166 §6.1)",
                ));
            }
            if let Some(position) = position.filter(|_| len > 0) {
                reply = insert(&reply, position, seal(memory), len)?;
            }
        }
        Ok(reply)
    }
}

/// Puts the `len` bytes that follow the margin of `result` into `reply`.
fn insert(reply: &[u8], position: usize, mut result: Piece, len: usize) -> Result<Buffer, Error> {
    let bytes = result.bytes_mut().expect("a pool holds host memory");
    let (before, after) = reply.split_at(position);
    if !position.is_multiple_of(4) {
        return Err(Error::protocol("a result is not aligned in its reply"));
    }
    if reply.len() + 3 > MARGIN {
        let padding = &[0; 3][..len.next_multiple_of(4) - len];
        return memory::concat(&[before, &bytes[MARGIN..][..len], padding, after]);
    }
    let (start, padded) = (MARGIN - before.len(), MARGIN + len.next_multiple_of(4));
    bytes[start..MARGIN].copy_from_slice(before);
    bytes[MARGIN + len..padded].fill(0);
    bytes[padded..][..after.len()].copy_from_slice(after);
    Ok(host(result.freeze().slice(start..padded + after.len())))
}
