//! Cuts a stream into frames, and reads bodies straight into place.

use std::cell::Cell;
use std::io;

use rivelet_proto::link_io::{BodyId, Inbound, MAX_FRAME};
use rivelet_proto::{Error, ErrorKind};
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use super::PREAMBLE;
use crate::link::deframer::{Deframer, Trailer};

const BUFFER: usize = 2 * MAX_FRAME;
const READS_PER_POLL: usize = 8;
/// After a body another is likely, so little is read with its frame: those bytes must be copied.
const AFTER_BODY: usize = 512;
/// Copying a body of up to this size costs less than a system call for it.
const SHORT_BODY: usize = 32 << 10;
const LARGE_BUFFER: usize = 256 << 10;

thread_local! {
    /// A buffer of each size, lent to a reader for one poll. So a connection keeps only what it could not use.
    static SPARE: [Cell<Vec<u8>>; 2] = Default::default();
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
#[derive(Debug, Default)]
pub struct Reader {
    buffer: Vec<u8>,
    /// The bytes of `buffer` that are read and not yet used.
    start: usize,
    end: usize,
    deframer: Deframer,
    /// Whether what is likely to come is much, and must be copied anyway: short bodies, or TLS records.
    wants_large_buffer: bool,
    seen_preamble: bool,
    has_read: bool,
    /// Whether the last read got less than it asked for.
    was_short: bool,
}

impl Reader {
    pub(super) fn has_read(&self) -> bool {
        self.has_read
    }

    /// Whether whole frames may be waiting in its buffer.
    pub(super) fn is_paused(&self) -> bool {
        self.deframer.is_paused
    }

    pub(super) fn is_drained(&self) -> bool {
        self.was_short && !self.is_paused()
    }

    pub(super) fn is_mid_frame(&self) -> bool {
        self.start < self.end || self.deframer.is_mid_trailer()
    }

    pub(super) fn discard_all(&mut self) {
        self.seen_preamble = true;
        self.deframer.discard_all();
    }

    pub(super) fn let_go(&mut self, id: BodyId) -> bool {
        self.deframer.let_go(id)
    }

    /// Returns whether anything arrived.
    ///
    /// # Errors
    ///
    /// The stream is damaged, or has ended.
    pub fn read(&mut self, socket: &Socket, inbound: &mut dyn Inbound) -> Result<bool, ReadError> {
        if self.is_paused() {
            self.was_short = false;
            self.use_buffer(inbound)?;
            return Ok(true);
        }
        // Only a session that has ended leaves more than part of a frame.
        let is_large = self.wants_large_buffer || self.end - self.start >= BUFFER;
        let (size, rounds) = match is_large {
            true => (LARGE_BUFFER, 2),
            false => (BUFFER, READS_PER_POLL),
        };
        let spare = SPARE.try_with(|it| it[usize::from(is_large)].take());
        let mut spare = (spare.ok().filter(|it| !it.is_empty())).unwrap_or_else(|| vec![0; size]);
        let len = self.end - self.start;
        spare[..len].copy_from_slice(&self.buffer[self.start..self.end]);
        let mut own = std::mem::replace(&mut self.buffer, spare);
        (self.start, self.end) = (0, len);

        let result = self.read_rounds(socket, inbound, rounds);

        own.clear();
        own.extend_from_slice(&self.buffer[self.start..self.end]);
        (self.start, self.end) = (0, own.len());
        let spare = std::mem::replace(&mut self.buffer, own);
        let _ = SPARE.try_with(|it| it[usize::from(is_large)].set(spare));
        result
    }

    pub(super) fn shrink(&mut self) {
        self.buffer.drain(..self.start);
        self.buffer.shrink_to_fit();
        (self.start, self.end) = (0, self.buffer.len());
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
            if !filled_all || self.is_paused() {
                break;
            }
        }
        Ok(true)
    }

    /// Returns whether the read got all that it asked for, so that more may be waiting.
    fn read_once(&mut self, socket: &Socket) -> io::Result<bool> {
        let (asked, got);
        if !self.wants_large_buffer
            && let Some(body) = &mut self.deframer.body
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
            let is_after_body = self.deframer.has_ended_body && !self.wants_large_buffer;
            asked = if is_after_body && self.end == 0 {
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
            self.deframer.has_ended_body = false;
        }
        if got == 0 {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(got == asked)
        }
    }

    fn use_buffer(&mut self, inbound: &mut dyn Inbound) -> Result<(), Error> {
        if !self.skip_preamble()? {
            return Ok(());
        }
        let mut bytes = &self.buffer[self.start..self.end];
        let result = self.deframer.parse(&mut bytes, inbound);
        self.start = self.end - bytes.len();
        self.wants_large_buffer = match self.deframer.last_trailer {
            Trailer::None => false,
            Trailer::Body(len) => len <= SHORT_BODY,
            // A handshake pauses at everything, so a stranger never gets to keep that buffer.
            Trailer::Records(len) => len > MAX_FRAME && !self.is_paused(),
        };
        result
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
