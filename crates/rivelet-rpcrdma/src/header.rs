//! The owned header, and its encoding (§4.1.2, §4.7).

use std::fmt;

use crate::{MIN_HEADER_LEN, VERSION};

pub(crate) const SEGMENT_LEN: usize = 16;
/// A presence word, a position and a segment.
pub(crate) const READ_ENTRY_LEN: usize = 8 + SEGMENT_LEN;

pub(crate) const ERR_VERS: u32 = 1;
pub(crate) const ERR_CHUNK: u32 = 2;

/// A range of the requester's memory. The format is fixed, so its fields are public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The remote key.
    pub handle: u32,
    /// Its length in bytes.
    pub length: u32,
    /// Its address.
    pub offset: u64,
}

/// A segment of a read chunk. All segments with one position make one chunk (§3.4.5).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadSegment {
    /// Where the chunk belongs, counted from the XID of the unreduced RPC message.
    pub position: u32,
    /// The memory.
    pub segment: Segment,
}

/// The three lists of a header.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunks {
    /// Arguments for the responder to read.
    pub reads: Vec<ReadSegment>,
    /// Room for results, a chunk for each.
    pub writes: Vec<Vec<Segment>>,
    /// Room for a reply that is too long to go inline.
    pub reply: Option<Vec<Segment>>,
}

/// What a responder says in place of a reply (§4.5).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransportError {
    /// ERR_VERS.
    #[error("ERR_VERS: the responder speaks only versions {low} to {high} of RPC-over-RDMA")]
    Version {
        /// Its lowest version.
        low: u32,
        /// Its highest.
        high: u32,
    },
    /// ERR_CHUNK.
    #[error("ERR_CHUNK: the responder could not use the call's header or chunks")]
    Chunk,
}

/// The kinds of message that are still in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Procedure {
    /// RDMA_MSG: an RPC message follows the header.
    Msg = 0,
    /// RDMA_NOMSG: a chunk holds the RPC message.
    NoMsg = 1,
    /// RDMA_ERROR.
    Error = 4,
}

/// The RFC's name for it.
impl fmt::Display for Procedure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RDMA_{}", format!("{self:?}").to_uppercase())
    }
}

/// What follows a header's first four words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    /// RDMA_MSG.
    Msg(Chunks),
    /// RDMA_NOMSG.
    NoMsg(Chunks),
    /// RDMA_ERROR.
    Error(TransportError),
}

/// A transport header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// The XID of the RPC message.
    pub xid: u32,
    /// 1, except that an error copies the version of its call.
    pub version: u32,
    /// The credits asked for in a call, or granted in a reply.
    pub credit: u32,
    /// The rest.
    pub body: Body,
}

impl Header {
    /// A header of version 1.
    pub fn new(xid: u32, credit: u32, body: Body) -> Self {
        Self {
            xid,
            version: VERSION,
            credit,
            body,
        }
    }

    /// How many bytes [`Self::encode`] appends. They count towards the inline threshold (§3.3.2).
    pub fn encoded_len(&self) -> usize {
        match &self.body {
            Body::Msg(chunks) | Body::NoMsg(chunks) => {
                let writes: usize = chunks
                    .writes
                    .iter()
                    .map(|chunk| 8 + SEGMENT_LEN * chunk.len())
                    .sum();
                let reply = chunks
                    .reply
                    .as_ref()
                    .map_or(0, |chunk| 4 + SEGMENT_LEN * chunk.len());
                MIN_HEADER_LEN + READ_ENTRY_LEN * chunks.reads.len() + writes + reply
            }
            Body::Error(TransportError::Version { .. }) => 28,
            Body::Error(TransportError::Chunk) => 20,
        }
    }

    /// Appends the header to `out`. For RDMA_MSG, append the payload next.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.reserve(self.encoded_len());
        put(out, [self.xid, self.version, self.credit]);
        match &self.body {
            Body::Msg(chunks) => chunks.encode(Procedure::Msg, out),
            Body::NoMsg(chunks) => chunks.encode(Procedure::NoMsg, out),
            &Body::Error(TransportError::Version { low, high }) => {
                put(out, [Procedure::Error as u32, ERR_VERS, low, high])
            }
            Body::Error(TransportError::Chunk) => put(out, [Procedure::Error as u32, ERR_CHUNK]),
        }
    }
}

impl Chunks {
    fn encode(&self, procedure: Procedure, out: &mut Vec<u8>) {
        put(out, [procedure as u32]);
        for read in &self.reads {
            put(out, [1, read.position]);
            put(out, read.segment.words());
        }
        put(out, [0]);
        self.writes.iter().for_each(|chunk| put_chunk(out, chunk));
        put(out, [0]);
        match &self.reply {
            Some(chunk) => put_chunk(out, chunk),
            None => put(out, [0]),
        }
    }
}

impl Segment {
    fn words(self) -> [u32; 4] {
        [
            self.handle,
            self.length,
            (self.offset >> 32) as u32,
            self.offset as u32,
        ]
    }

    #[inline]
    pub(crate) fn from_bytes(bytes: &[u8; SEGMENT_LEN]) -> Self {
        let all = u128::from_be_bytes(*bytes);
        Self {
            handle: (all >> 96) as u32,
            length: (all >> 64) as u32,
            offset: all as u64,
        }
    }
}

fn put<const N: usize>(out: &mut Vec<u8>, words: [u32; N]) {
    out.extend_from_slice(words.map(u32::to_be_bytes).as_flattened());
}

fn put_chunk(out: &mut Vec<u8>, chunk: &[Segment]) {
    put(out, [1, chunk.len() as u32]);
    chunk.iter().for_each(|segment| put(out, segment.words()));
}
