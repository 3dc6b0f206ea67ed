//! A message that is borrowed, with its lengths checked once.

use crate::header::{ERR_CHUNK, ERR_VERS, READ_ENTRY_LEN, SEGMENT_LEN};
use crate::{Body, Chunks, Header, Procedure, ReadSegment, Segment, TransportError, VERSION};

/// Why bytes are not an RPC-over-RDMA message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// They end inside the header, or a count promises more than there is.
    #[error("the RPC-over-RDMA header is cut short")]
    Cut,
    /// The version is not 1.
    #[error("this is not RPC-over-RDMA version 1: its version field is {0}")]
    Version(u32),
    /// RDMA_MSGP (2) or RDMA_DONE (3), which §4.6 retires.
    #[error("RPC-over-RDMA procedure {0} is retired, and must not be sent")]
    Retired(u32),
    /// The procedure is unknown.
    #[error("{0} is not an RPC-over-RDMA procedure")]
    Procedure(u32),
    /// A list has something other than 0 or 1 where it says whether an item follows.
    #[error("a chunk list has {0} where 0 or 1 must say whether an item follows")]
    Presence(u32),
    /// The error code is unknown.
    #[error("{0} is not an RPC-over-RDMA error code")]
    ErrorCode(u32),
}

/// A message whose structure is sound. Whether its role may send it is a second question.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    xid: u32,
    version: u32,
    credit: u32,
    procedure: Procedure,
    error: Option<TransportError>,
    reads: &'a [[u8; READ_ENTRY_LEN]],
    /// The write list, with its closing word.
    writes: &'a [u8],
    reply: Option<&'a [[u8; SEGMENT_LEN]]>,
    rest: &'a [u8],
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8], DecodeError> {
        self.0.split_off(..len).ok_or(DecodeError::Cut)
    }

    #[inline]
    fn word(&mut self) -> Result<u32, DecodeError> {
        let (word, rest) = self.0.split_first_chunk().ok_or(DecodeError::Cut)?;
        self.0 = rest;
        Ok(u32::from_be_bytes(*word))
    }

    #[inline]
    fn is_present(&mut self) -> Result<bool, DecodeError> {
        match self.word()? {
            word @ (0 | 1) => Ok(word == 1),
            other => Err(DecodeError::Presence(other)),
        }
    }

    #[inline]
    fn chunk(&mut self) -> Result<Option<&'a [[u8; SEGMENT_LEN]]>, DecodeError> {
        if !self.is_present()? {
            return Ok(None);
        }
        let len = (self.word()? as usize).saturating_mul(SEGMENT_LEN);
        Ok(Some(self.take(len)?.as_chunks().0))
    }
}

impl<'a> View<'a> {
    /// Decodes one whole message, allocating nothing.
    ///
    /// # Errors
    ///
    /// The message is cut short, or has a version, procedure or other word that version 1 does not
    /// define.
    #[inline]
    pub fn decode(message: &'a [u8]) -> Result<Self, DecodeError> {
        let mut input = Reader(message);
        let [xid, version, credit, procedure] =
            [input.word()?, input.word()?, input.word()?, input.word()?];
        let procedure = match procedure {
            // An error copies the version of the call that it answers (§4.5).
            4 => Procedure::Error,
            _ if version != VERSION => return Err(DecodeError::Version(version)),
            0 => Procedure::Msg,
            1 => Procedure::NoMsg,
            2 | 3 => return Err(DecodeError::Retired(procedure)),
            _ => return Err(DecodeError::Procedure(procedure)),
        };
        let mut view = Self {
            xid,
            version,
            credit,
            procedure,
            error: None,
            reads: &[],
            writes: &[],
            reply: None,
            rest: &[],
        };
        if procedure == Procedure::Error {
            view.error = Some(match input.word()? {
                ERR_VERS => TransportError::Version {
                    low: input.word()?,
                    high: input.word()?,
                },
                ERR_CHUNK => TransportError::Chunk,
                code => return Err(DecodeError::ErrorCode(code)),
            });
        } else {
            let reads = input.0;
            while input.is_present()? {
                input.take(READ_ENTRY_LEN - 4)?;
            }
            view.reads = reads[..reads.len() - input.0.len()].as_chunks().0;
            let writes = input.0;
            while input.chunk()?.is_some() {}
            view.writes = &writes[..writes.len() - input.0.len()];
            view.reply = input.chunk()?;
        }
        view.rest = input.0;
        Ok(view)
    }

    /// The XID.
    pub fn xid(&self) -> u32 {
        self.xid
    }

    /// The version, which is 1 except perhaps in an error.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The credits asked for or granted.
    pub fn credit(&self) -> u32 {
        self.credit
    }

    /// The kind of message.
    pub fn procedure(&self) -> Procedure {
        self.procedure
    }

    /// What an RDMA_ERROR says.
    pub fn error(&self) -> Option<TransportError> {
        self.error
    }

    /// The read list.
    #[inline]
    pub fn reads(&self) -> impl ExactSizeIterator<Item = ReadSegment> + Clone + use<'a> {
        self.reads
            .iter()
            .map(|&[_, _, _, _, a, b, c, d, ref segment @ ..]| ReadSegment {
                position: u32::from_be_bytes([a, b, c, d]),
                segment: Segment::from_bytes(segment),
            })
    }

    /// The chunks of the write list.
    #[inline]
    pub fn writes(&self) -> impl Iterator<Item = Segments<'a>> + use<'a> {
        let mut input = Reader(self.writes);
        std::iter::from_fn(move || Some(Segments(input.chunk().ok()??.iter())))
    }

    /// The reply chunk.
    #[inline]
    pub fn reply(&self) -> Option<Segments<'a>> {
        self.reply.map(|chunk| Segments(chunk.iter()))
    }

    /// The bytes after an RDMA_MSG header, as they are. Other messages have none.
    pub fn payload(&self) -> &'a [u8] {
        if self.procedure == Procedure::Msg {
            self.rest
        } else {
            &[]
        }
    }

    pub(crate) fn has_stray_bytes(&self) -> bool {
        self.rest.len() != self.payload().len()
    }

    /// An owned copy of the header.
    pub fn to_header(&self) -> Header {
        let chunks = || Chunks {
            reads: self.reads().collect(),
            writes: self.writes().map(Vec::from_iter).collect(),
            reply: self.reply().map(Vec::from_iter),
        };
        let body = match (self.error, self.procedure) {
            (Some(error), _) => Body::Error(error),
            (None, Procedure::NoMsg) => Body::NoMsg(chunks()),
            (None, _) => Body::Msg(chunks()),
        };
        Header {
            xid: self.xid,
            version: self.version,
            credit: self.credit,
            body,
        }
    }
}

/// The segments of one chunk.
#[derive(Clone, Debug)]
pub struct Segments<'a>(std::slice::Iter<'a, [u8; SEGMENT_LEN]>);

impl Segments<'_> {
    /// The sum of their lengths.
    pub fn total(&self) -> u64 {
        self.clone().map(|segment| u64::from(segment.length)).sum()
    }
}

impl Iterator for Segments<'_> {
    type Item = Segment;

    #[inline]
    fn next(&mut self) -> Option<Segment> {
        self.0.next().map(Segment::from_bytes)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl ExactSizeIterator for Segments<'_> {}
