//! Cuts a stream into frames, and reads bodies straight into place.

use std::cell::Cell;
use std::io;

use rivelet_proto::link_io::{Inbound, MAX_BODY, MAX_FRAME, OfferedBody};
use rivelet_proto::{Error, ErrorKind};
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use super::{PREAMBLE, PREFIX};
use crate::link::incoming_body::IncomingBody;

const BUFFER: usize = 2 * MAX_FRAME;
const READS_PER_POLL: usize = 8;
/// After a body another is likely, so little is read with its frame: those bytes must be copied.
const AFTER_BODY: usize = 512;
/// Copying a body of up to this size costs less than a system call for it.
const SHORT_BODY: usize = 32 << 10;
const LARGE_BUFFER: usize = 256 << 10;

thread_local! {
    /// Lent to a reader for one poll, so that no connection needs a large buffer of its own.
    static SPARE: Cell<Box<[u8]>> = Cell::default();
}

/// Why a stream cannot be read.
#[derive(Debug)]
pub enum ReadError {
    /// What arrived is at fault.
    Stream(Error),
    /// The socket has ended or failed.
    Socket(io::Error),
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        Self::Stream(error)
    }
}

/// The receiving half of the link.
#[derive(Debug)]
pub struct Reader {
    buffer: Box<[u8]>,
    /// The bytes of `buffer` that are read and not yet used.
    start: usize,
    end: usize,
    body: Option<IncomingBody>,
    after_body: bool,
    /// Whether the last body was short, so that more of those are likely.
    has_short_bodies: bool,
    seen_preamble: bool,
    has_read: bool,
    /// Whether whole frames may be waiting in `buffer`.
    paused: bool,
    /// Whether the last read got less than it asked for.
    was_short: bool,
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            buffer: vec![0; BUFFER].into(),
            start: 0,
            end: 0,
            body: None,
            after_body: false,
            has_short_bodies: false,
            seen_preamble: false,
            has_read: false,
            paused: false,
            was_short: false,
        }
    }
}

impl Reader {
    pub(super) fn has_read(&self) -> bool {
        self.has_read
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused
    }

    pub(super) fn is_drained(&self) -> bool {
        self.was_short && !self.paused
    }

    pub(super) fn is_mid_frame(&self) -> bool {
        self.start < self.end || self.body.is_some()
    }

    /// Treats the rest of the stream as one endless body that nobody wants.
    pub(super) fn discard_all(&mut self) {
        self.body = Some(IncomingBody::endless());
    }

    /// Returns whether anything arrived.
    ///
    /// # Errors
    ///
    /// The stream is damaged, or has ended.
    pub fn read(&mut self, socket: &Socket, inbound: &mut dyn Inbound) -> Result<bool, ReadError> {
        if std::mem::take(&mut self.paused) {
            self.was_short = false;
            self.use_buffer(inbound)?;
            return Ok(true);
        }
        if !self.has_short_bodies || self.buffer.len() == LARGE_BUFFER {
            return self.read_rounds(socket, inbound, READS_PER_POLL);
        }
        let large = (SPARE.try_with(Cell::take).ok().filter(|it| !it.is_empty()))
            .unwrap_or_else(|| vec![0; LARGE_BUFFER].into());
        let own = self.move_to(large);
        let result = self.read_rounds(socket, inbound, 2);
        // Only a session that has ended leaves more than part of a frame.
        if self.end - self.start <= own.len() {
            let large = self.move_to(own);
            let _ = SPARE.try_with(|spare| spare.set(large));
        }
        result
    }

    /// Returns the old buffer.
    fn move_to(&mut self, mut buffer: Box<[u8]>) -> Box<[u8]> {
        let len = self.end - self.start;
        buffer[..len].copy_from_slice(&self.buffer[self.start..self.end]);
        (self.start, self.end) = (0, len);
        std::mem::replace(&mut self.buffer, buffer)
    }

    fn read_rounds(
        &mut self,
        socket: &Socket,
        inbound: &mut dyn Inbound,
        rounds: usize,
    ) -> Result<bool, ReadError> {
        for round in 0..rounds {
            let read = self.read_once(socket);
            self.was_short = !matches!(read, Ok(true));
            let filled_all = match read {
                Ok(filled_all) => filled_all,
                // A failure is met again at the next poll, after what arrived has been dealt with.
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock
                        || (round > 0 && error.kind() == io::ErrorKind::UnexpectedEof) =>
                {
                    return Ok(round > 0);
                }
                Err(error) => return Err(ReadError::Socket(error)),
            };
            self.has_read = true;
            inbound.heard();
            self.use_buffer(inbound)?;
            if !filled_all || self.paused {
                break;
            }
        }
        Ok(true)
    }

    /// Returns whether the read got all that it asked for, so that more may be waiting.
    fn read_once(&mut self, socket: &Socket) -> io::Result<bool> {
        let (asked, got);
        if !self.has_short_bodies
            && let Some(body) = &mut self.body
            && let Some((target, offset)) = body.target()
        {
            asked = target.len() - offset;
            got = target.read_from(offset, socket)?;
            body.advance(got);
        } else {
            if self.start > 0 {
                self.buffer.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            asked = if self.after_body && self.end == 0 {
                AFTER_BODY
            } else {
                self.buffer.len() - self.end
            };
            got = recv(
                socket,
                &mut self.buffer[self.end..][..asked],
                RecvFlags::empty(),
            )?
            .0;
            self.end += got;
            self.after_body = false;
        }
        if got == 0 {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(got == asked)
        }
    }

    fn use_buffer(&mut self, inbound: &mut dyn Inbound) -> Result<(), Error> {
        while self.fill_body(inbound)? && self.skip_preamble()? && !self.paused {
            let Some((prefix, rest)) =
                self.buffer[self.start..self.end].split_first_chunk::<PREFIX>()
            else {
                break;
            };
            let prefix = u64::from_le_bytes(*prefix);
            let (frame_len, len) = (prefix as u32 as usize, (prefix >> 32) as usize);
            if frame_len > MAX_FRAME || len > MAX_BODY {
                return Err(Error::violation(
                    "it announced a frame that is too long, so the stream is damaged",
                ));
            }
            let Some(frame) = rest.get(..frame_len) else {
                break;
            };
            self.start += PREFIX + frame_len;
            self.paused = !inbound.frame(frame, (len > 0).then_some(OfferedBody { id: 0, len }));
            if len > 0 {
                self.has_short_bodies = len <= SHORT_BODY;
                self.body = Some(IncomingBody::new(len, inbound.placement_in_order()?));
            }
        }
        Ok(())
    }

    /// Moves buffered bytes to the body under way. Returns whether none is under way any more.
    #[inline]
    fn fill_body(&mut self, inbound: &mut dyn Inbound) -> Result<bool, Error> {
        let Some(body) = &mut self.body else {
            return Ok(true);
        };
        while body.left() > 0 && self.start < self.end {
            let mut bytes =
                &self.buffer[self.start..self.end.min(self.start.saturating_add(body.left()))];
            if let Some((target, offset)) = body.target() {
                bytes = &bytes[..bytes.len().min(target.len() - offset)];
                target.copy_in(offset, bytes)?;
            }
            body.advance(bytes.len());
            self.start += bytes.len();
        }
        let Some(done) = self.body.take_if(|body| body.left() == 0) else {
            return Ok(false);
        };
        self.after_body = !self.has_short_bodies;
        if let Some(id) = done.finish() {
            inbound.completed(id);
        }
        Ok(true)
    }

    /// Returns whether the preamble has passed. A stranger is known by its first wrong byte.
    #[inline]
    fn skip_preamble(&mut self) -> Result<bool, Error> {
        if !self.seen_preamble {
            let seen = &self.buffer[self.start..self.end];
            if !seen
                .iter()
                .zip(PREAMBLE)
                .all(|(seen, wanted)| seen == wanted)
            {
                let first = seen[..seen.len().min(16)].escape_ascii();
                return Err(Error::new(
                    ErrorKind::Protocol,
                    format!("the peer is not a rivelet endpoint: its first bytes are \"{first}\""),
                ));
            }
            self.seen_preamble = seen.len() >= PREAMBLE.len();
            if self.seen_preamble {
                self.start += PREAMBLE.len();
            }
        }
        Ok(self.seen_preamble)
    }
}
