//! What each role may send, and what its peer does about anything else.

use crate::{
    Body, CallPlan, Chunks, DecodeError, Header, MIN_HEADER_LEN, Procedure, Segment, Segments,
    TransportError, VERSION, View,
};

/// The second word of an RPC message (RFC 5531 §9).
const RPC_REPLY: [u8; 4] = 1u32.to_be_bytes();

/// A rule that a well-formed message breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each one's message says it")]
pub enum Violation {
    #[error("the RPC message does not begin with the header's XID (RFC 8166 §4.2.1)")]
    XidMismatch,
    #[error("RDMA_NOMSG has no chunk at all (RFC 8166 §4.5.2)")]
    NoChunks,
    #[error("bytes follow a header that takes no payload (RFC 8166 §4.2.4)")]
    StrayBytes,
    #[error("a long call has no read chunk at position 0 (RFC 8166 §3.5.3)")]
    NoPositionZero,
    #[error("RDMA_MSG has a read chunk at position 0 (RFC 8166 §3.5.3)")]
    PositionZeroBesidePayload,
    #[error("a read chunk's position is not a multiple of 4 (RFC 8166 §3.4.5)")]
    UnalignedPosition,
    #[error(
        "a read chunk's position is past the payload, or inside another chunk (RFC 8166 §3.4.5)"
    )]
    MisplacedChunk,
    #[error("the call is larger than this responder takes (RFC 8166 §8.1.4)")]
    CallTooLarge,
    #[error("a reply has a read list (RFC 8166 §4.3.1)")]
    ReadListInReply,
    #[error("a reply grants no credit (RFC 8166 §3.3.1)")]
    NoCredit,
    #[error("a reply is in neither or both of its payload and its reply chunk (RFC 8166 §3.5.3)")]
    MisplacedReply,
    #[error("a reply's chunks are not those that its call offered (RFC 8166 §3.4.6)")]
    EchoDiffers,
}

impl View<'_> {
    /// Every rule that can be judged from this message alone. Its role is inferred from it.
    pub fn violations(&self) -> Vec<Violation> {
        let is_reply = match self.procedure() {
            Procedure::Msg => self.payload().get(4..8) == Some(&RPC_REPLY),
            Procedure::NoMsg => self.reads().len() == 0 && self.reply().is_some(),
            Procedure::Error => true,
        };
        let own = if is_reply {
            [
                self.reply_violation(),
                (self.credit() == 0).then_some(Violation::NoCredit),
            ]
        } else {
            [self.call_violation(u64::MAX), None]
        };
        Vec::from_iter(
            [
                self.xid_violation(),
                self.has_stray_bytes().then_some(Violation::StrayBytes),
            ]
            .into_iter()
            .chain(own)
            .flatten(),
        )
    }

    fn xid_violation(&self) -> Option<Violation> {
        (self.procedure() == Procedure::Msg
            && !self.payload().starts_with(&self.xid().to_be_bytes()))
        .then_some(Violation::XidMismatch)
    }

    fn call_violation(&self, max_call: u64) -> Option<Violation> {
        match (self.procedure(), self.reads().len()) {
            (Procedure::NoMsg, 0) if self.writes().next().is_none() && self.reply().is_none() => {
                Some(Violation::NoChunks)
            }
            // The usual call needs no plan, and so no allocation.
            (Procedure::Msg, 0) => {
                (self.payload().len() as u64 > max_call).then_some(Violation::CallTooLarge)
            }
            _ => CallPlan::new(self, max_call).err(),
        }
    }

    fn reply_violation(&self) -> Option<Violation> {
        let uses_reply_chunk = self.reply().is_some_and(|chunk| chunk.total() > 0);
        if self.reads().len() > 0 {
            Some(Violation::ReadListInReply)
        } else {
            (uses_reply_chunk != (self.procedure() == Procedure::NoMsg))
                .then_some(Violation::MisplacedReply)
        }
    }
}

/// What a responder must do with a message (§4.5).
#[derive(Clone, Debug)]
pub enum Screening<'a> {
    /// Serve it. For a long call, check the XID once the message has been read.
    Accept(View<'a>),
    /// Say nothing.
    Drop,
    /// Answer with an error.
    Reject(Rejection),
}

/// A call that is answered with RDMA_ERROR.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("call {xid:#x} was rejected: {}", match cause { Ok(rule) => rule.to_string(), Err(error) => error.to_string() })]
pub struct Rejection {
    xid: u32,
    version: u32,
    cause: Result<Violation, DecodeError>,
}

impl Rejection {
    /// The error to send, granting `credit`.
    pub fn answer(&self, credit: u32) -> Header {
        let error = if self.version == VERSION {
            TransportError::Chunk
        } else {
            TransportError::Version {
                low: VERSION,
                high: VERSION,
            }
        };
        Header {
            xid: self.xid,
            version: self.version,
            credit,
            body: Body::Error(error),
        }
    }
}

/// Judges a message that a responder received. `max_call` is the most bytes of an RPC call, with
/// its read chunks, that the responder takes.
pub fn screen_call(message: &[u8], max_call: u64) -> Screening<'_> {
    let Some(words) = message
        .get(..MIN_HEADER_LEN)
        .map(|header| header.as_chunks::<4>().0)
    else {
        return Screening::Drop;
    };
    let [xid, version, procedure] = [0, 1, 3].map(|index| u32::from_be_bytes(words[index]));
    let cause = match View::decode(message) {
        _ if version != VERSION => Err(DecodeError::Version(version)),
        // RDMA_DONE (§4.6.2) and RDMA_ERROR (§4.2.4).
        _ if matches!(procedure, 3 | 4) => return Screening::Drop,
        Ok(call) => match call
            .xid_violation()
            .or_else(|| call.call_violation(max_call))
        {
            None => return Screening::Accept(call),
            Some(violation) => Ok(violation),
        },
        Err(error) => Err(error),
    };
    Screening::Reject(Rejection {
        xid,
        version,
        cause,
    })
}

/// Decodes a message that a requester received. `None` means that it must be dropped silently (§4.5).
///
/// It takes the 20-byte ERR_CHUNK that Linux sends, although that is under the RFC's own least size.
pub fn screen_reply(message: &[u8]) -> Option<View<'_>> {
    View::decode(message).ok()
}

/// Checks a reply that is not an error against what its call `offered`.
///
/// # Errors
///
/// The first rule that it breaks. Then fail the call, and show none of the chunks' bytes.
pub fn check_reply(reply: &View<'_>, offered: &Chunks) -> Result<(), Violation> {
    reply
        .xid_violation()
        .or_else(|| reply.reply_violation())
        .map_or(Ok(()), Err)?;
    let mut echoes = reply.writes();
    let writes_agree = offered
        .writes
        .iter()
        .all(|offer| echoes.next().is_some_and(|echo| is_echo(echo, offer)))
        && echoes.next().is_none();
    // An unused reply chunk is sometimes left out, which misleads nobody.
    let reply_agrees = reply.reply().is_none_or(|echo| {
        offered
            .reply
            .as_ref()
            .is_some_and(|offer| is_echo(echo, offer))
    });
    if writes_agree && reply_agrees {
        Ok(())
    } else {
        Err(Violation::EchoDiffers)
    }
}

/// The same segments, filled in order without a gap. RFC 8267 §6.4.1 returns an unused chunk empty.
fn is_echo(echo: Segments<'_>, offer: &[Segment]) -> bool {
    let mut has_ended = false;
    (echo.len() == offer.len() || echo.len() == 0)
        && echo.zip(offer).all(|(echo, offer)| {
            let most = if has_ended { 0 } else { offer.length };
            has_ended |= echo.length < offer.length;
            (echo.handle, echo.offset) == (offer.handle, offer.offset) && echo.length <= most
        })
}
