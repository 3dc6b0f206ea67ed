//! Writes frames and bodies to the ring, and keeps what did not fit.

use std::collections::VecDeque;

use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, Inbound, OutgoingBody, replace_with_copy};
use rivelet_shm::{Channel, MAX_RECORD};

use super::{CHUNK, FRAME, FRAME_WITH_BODY, link_error};

/// The sending half of the link.
#[derive(Default)]
#[allow(missing_debug_implementations, reason = "only the fuzzers see it")]
pub struct Writer {
    /// Records and their tags. A session leaves at most one here, and a handshake a few.
    unsent: VecDeque<(u8, Vec<u8>)>,
    /// The body that follows them, and how much of it has gone.
    body: Option<(OutgoingBody, usize)>,
}

impl Writer {
    /// Whether everything is in the ring.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.body.is_none()
    }

    #[inline(always)]
    pub(super) fn send_parts<const N: usize>(
        &mut self,
        channel: &mut Channel,
        parts: [&[u8]; N],
    ) -> Result<(), Error> {
        if !(self.unsent.is_empty() && channel.send(FRAME, parts).map_err(link_error)?) {
            self.keep(FRAME, &parts);
        }
        Ok(())
    }

    #[cold]
    fn keep(&mut self, tag: u8, parts: &[&[u8]]) {
        self.unsent.push_back((tag, parts.concat()));
    }

    /// Returns the id of a body that has gone whole. No earlier one may be under way.
    ///
    /// # Errors
    ///
    /// The peer has corrupted the ring.
    pub fn send(
        &mut self,
        channel: &mut Channel,
        frame: &[u8],
        body: Option<OutgoingBody>,
    ) -> Result<Option<BodyId>, Error> {
        let Some(body) = body else {
            return self.send_parts(channel, [frame]).map(|()| None);
        };
        let parts = [&(body.bytes.len() as u32).to_le_bytes(), frame];
        self.body = Some((body, 0));
        if !(self.unsent.is_empty() && channel.feed(FRAME_WITH_BODY, parts).map_err(link_error)?) {
            self.keep(FRAME_WITH_BODY, &parts);
            return Ok(None);
        }
        Ok(self.write_body(channel)?.1)
    }

    /// Returns whether anything was written.
    ///
    /// # Errors
    ///
    /// The peer has corrupted the ring.
    pub fn flush(
        &mut self,
        channel: &mut Channel,
        inbound: &mut dyn Inbound,
    ) -> Result<bool, Error> {
        let mut wrote = false;
        while let Some((tag, record)) = self.unsent.front() {
            if !channel.send(*tag, [record]).map_err(link_error)? {
                return Ok(wrote);
            }
            self.unsent.pop_front();
            wrote = true;
        }
        let (wrote_body, finished) = self.write_body(channel)?;
        if let Some(id) = finished {
            inbound.completed(id);
        }
        Ok(wrote || wrote_body)
    }

    /// Returns whether anything was written, and the body's id if that was the last of it.
    fn write_body(&mut self, channel: &mut Channel) -> Result<(bool, Option<BodyId>), Error> {
        let Some((body, sent)) = &mut self.body else {
            return Ok((false, None));
        };
        let before = *sent;
        for chunk in body.bytes.bytes()?[before..].chunks(MAX_RECORD) {
            if !channel.send(CHUNK, [chunk]).map_err(link_error)? {
                return Ok((*sent > before, None));
            }
            *sent += chunk.len();
        }
        Ok((true, self.body.take().map(|(body, _)| body.id)))
    }

    pub(super) fn let_go(&mut self, id: BodyId) -> bool {
        let body = self.body.as_mut().filter(|(body, _)| body.id == id);
        body.is_some_and(|(body, _)| replace_with_copy(&mut body.bytes))
    }

    pub(super) fn shrink(&mut self) {
        self.unsent.shrink_to_fit();
    }
}
