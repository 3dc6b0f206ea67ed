//! Frames in a stream of bytes: that of a TCP socket, or the plaintext of a TLS session.
//!
//! A frame is its length and its body's length as little-endian `u32`s, then the frame, then the
//! body. The body of an empty frame is TLS records.

use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, Inbound, MAX_BODY, MAX_FRAME, OfferedBody};

use super::incoming_body::IncomingBody;

const PREFIX: usize = 8;

pub(super) fn prefix(frame_len: usize, body_len: usize) -> [u8; PREFIX] {
    (frame_len as u64 | (body_len as u64) << 32).to_le_bytes()
}

/// What followed the last frame that had anything after it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Trailer {
    #[default]
    None,
    Body(usize),
    Records(usize),
}

#[derive(Debug, Default)]
pub(super) struct Deframer {
    pub(super) body: Option<IncomingBody>,
    records_left: usize,
    pub(super) last_trailer: Trailer,
    /// Set when a body is whole.
    pub(super) has_ended_body: bool,
    /// Whether the last call stopped because `inbound` wanted no more.
    pub(super) is_paused: bool,
}

impl Deframer {
    pub(super) fn is_mid_trailer(&self) -> bool {
        self.body.is_some() || self.records_left > 0
    }

    /// Treats the rest of the stream as one endless body that nobody wants.
    pub(super) fn discard_all(&mut self) {
        self.body = Some(IncomingBody::endless());
    }

    /// As [`Link::let_go`](super::Link::let_go).
    pub(super) fn let_go(&mut self, id: BodyId) -> bool {
        self.body.as_mut().is_some_and(|body| body.let_go(id))
    }

    /// Takes all that it can off `bytes`. It leaves part of a frame, or whatever follows a pause.
    #[inline]
    pub(super) fn parse(
        &mut self,
        bytes: &mut &[u8],
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        self.is_paused = false;
        while self.fill_body(bytes, inbound)? && !self.is_paused && !bytes.is_empty() {
            if self.records_left > 0 {
                let (records, rest) = bytes.split_at(self.records_left.min(bytes.len()));
                (*bytes, self.records_left) = (rest, self.records_left - records.len());
                self.is_paused = !inbound.records(records)?;
                continue;
            }
            let Some((prefix, rest)) = bytes.split_first_chunk::<PREFIX>() else {
                break;
            };
            let prefix = u64::from_le_bytes(*prefix);
            let (frame_len, len) = (prefix as u32 as usize, (prefix >> 32) as usize);
            if frame_len > MAX_FRAME || len > MAX_BODY {
                return Err(Error::violation(
                    "it announced a frame that is too long, so the stream is damaged",
                ));
            }
            let Some((frame, rest)) = rest.split_at_checked(frame_len) else {
                break;
            };
            *bytes = rest;
            if frame.is_empty() && len > 0 {
                (self.records_left, self.last_trailer) = (len, Trailer::Records(len));
                continue;
            }
            self.is_paused = !inbound.frame(frame, (len > 0).then_some(OfferedBody { id: 0, len }));
            if len > 0 {
                self.last_trailer = Trailer::Body(len);
                self.body = Some(IncomingBody::new(len, inbound.placement_in_order()?));
            }
        }
        Ok(())
    }

    /// Moves bytes to the body under way. Returns whether none is under way any more.
    #[inline]
    fn fill_body(&mut self, bytes: &mut &[u8], inbound: &mut dyn Inbound) -> Result<bool, Error> {
        let Some(body) = &mut self.body else {
            return Ok(true);
        };
        while body.left() > 0 && !bytes.is_empty() {
            let mut len = bytes.len().min(body.left());
            if let Some((target, offset)) = body.target() {
                len = len.min(target.len() - offset);
                target.copy_in(offset, &bytes[..len])?;
            }
            body.advance(len);
            *bytes = &bytes[len..];
        }
        let Some(done) = self.body.take_if(|body| body.left() == 0) else {
            return Ok(false);
        };
        self.has_ended_body = true;
        if let Some(id) = done.finish() {
            inbound.completed(id);
        }
        Ok(true)
    }
}
