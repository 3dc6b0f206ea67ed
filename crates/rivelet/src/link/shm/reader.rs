//! Copies frames out of the ring before they are parsed, and bodies straight into place.

use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, Inbound, MAX_BODY, MAX_FRAME, OfferedBody};
use rivelet_shm::{Caching, Channel, Record};

use super::{CHUNK, FRAME, FRAME_WITH_BODY, link_error};
use crate::link::incoming_body::IncomingBody;

/// One poll reads about this many bytes, where each record counts for at least `RECORD_COST`.
const BYTES_PER_POLL: usize = 256 << 10;
const RECORD_COST: usize = 2048;
/// A message or a pull of this size would not stay in the cache anyway.
const UNCACHED: u64 = 16 << 20;
/// Room for the frames of an idle connection.
const KEPT: usize = 256;

/// The receiving half of the link.
#[derive(Debug, Default)]
pub struct Reader {
    frame: Vec<u8>,
    body: Option<IncomingBody>,
}

impl Reader {
    /// Returns whether anything arrived.
    ///
    /// # Errors
    ///
    /// The peer has corrupted the ring, or sent a record that cannot be.
    #[inline]
    pub fn read(
        &mut self,
        channel: &mut Channel,
        inbound: &mut dyn Inbound,
    ) -> Result<bool, Error> {
        let mut cost = 0;
        while cost < BYTES_PER_POLL
            && let Some(record) = channel.peek().map_err(link_error)?
        {
            cost += record.size().max(RECORD_COST);
            let wants_more =
                if record.tag() == FRAME && record.size() <= MAX_FRAME && self.body.is_none() {
                    record.read_to_vec(&mut self.frame);
                    inbound.frame(&self.frame, None)
                } else {
                    self.read_other(record, inbound)?
                };
            if !wants_more {
                break;
            }
        }
        Ok(cost > 0)
    }

    /// Returns whether `inbound` wants more.
    #[inline(never)]
    fn read_other(&mut self, record: Record<'_>, inbound: &mut dyn Inbound) -> Result<bool, Error> {
        match (record.tag(), &mut self.body) {
            (FRAME_WITH_BODY, None) if record.size() <= MAX_FRAME => {
                record.read_to_vec(&mut self.frame);
                self.begin_body(inbound)
            }
            (CHUNK, Some(body)) if record.size() <= body.left() => {
                place(record, body);
                inbound.heard();
                let whole = self.body.take_if(|body| body.left() == 0);
                if let Some(id) = whole.and_then(IncomingBody::finish) {
                    inbound.completed(id);
                }
                Ok(true)
            }
            _ => Err(Error::violation(
                "it wrote a record to shared memory that cannot be",
            )),
        }
    }

    fn begin_body(&mut self, inbound: &mut dyn Inbound) -> Result<bool, Error> {
        let (len, frame) = (self.frame.split_first_chunk())
            .map(|(len, frame)| (u32::from_le_bytes(*len) as usize, frame))
            .filter(|(len, _)| (1..=MAX_BODY).contains(len))
            .ok_or_else(|| Error::violation("it announced a body that cannot be"))?;
        let wants_more = inbound.frame(frame, Some(OfferedBody { id: 0, len }));
        self.body = Some(IncomingBody::new(len, inbound.placement_in_order()?));
        Ok(wants_more)
    }

    pub(super) fn let_go(&mut self, id: BodyId) -> bool {
        self.body.as_mut().is_some_and(|body| body.let_go(id))
    }

    pub(super) fn shrink(&mut self) {
        self.frame.clear();
        self.frame.shrink_to(KEPT);
    }
}

fn place(chunk: Record<'_>, body: &mut IncomingBody) {
    let caching = if body.whole_len() >= UNCACHED {
        Caching::Bypass
    } else {
        Caching::Keep
    };
    let mut done = 0;
    while done < chunk.size() {
        let mut len = chunk.size() - done;
        if let Some((target, offset)) = body.target() {
            len = len.min(target.len() - offset);
            chunk.copy_to(done..done + len, target, offset, caching);
        }
        body.advance(len);
        done += len;
    }
    chunk.skip();
}
