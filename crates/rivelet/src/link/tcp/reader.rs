//! Cuts a stream into frames, and reads bodies straight into place.

use std::collections::VecDeque;
use std::io;

use rivelet_core::Exposed;
use rivelet_proto::link_io::{BodyId, Inbound, MAX_BODY, MAX_FRAME, OfferedBody};
use rivelet_proto::{Error, ErrorKind};
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use super::{PREAMBLE, PREFIX};

const BUFFER: usize = 2 * MAX_FRAME;
const READS_PER_POLL: usize = 8;
/// After a body another is likely, so little is read with its frame: those bytes must be copied.
const AFTER_BODY: usize = 512;

/// The part of a body that has not arrived.
#[derive(Debug)]
struct Incoming {
    left: usize,
    /// Nothing, for a body that is discarded.
    id: Option<BodyId>,
    targets: VecDeque<Exposed>,
    /// How much of the first target is filled.
    filled: usize,
}

impl Incoming {
    fn advance(&mut self, len: usize) {
        self.left -= len;
        self.filled += len;
        if self
            .targets
            .pop_front_if(|target| target.len() == self.filled)
            .is_some()
        {
            self.filled = 0;
        }
    }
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
    body: Option<Incoming>,
    after_body: bool,
    seen_preamble: bool,
    has_read: bool,
    /// Whether whole frames may be waiting in `buffer`.
    paused: bool,
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            buffer: vec![0; BUFFER].into(),
            start: 0,
            end: 0,
            body: None,
            after_body: false,
            seen_preamble: false,
            has_read: false,
            paused: false,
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

    pub(super) fn is_mid_frame(&self) -> bool {
        self.start < self.end || self.body.is_some()
    }

    /// Treats the rest of the stream as one endless body that nobody wants.
    pub(super) fn discard_all(&mut self) {
        self.body = Some(Incoming {
            left: usize::MAX,
            id: None,
            targets: VecDeque::new(),
            filled: 0,
        });
    }

    /// Returns whether anything arrived.
    ///
    /// # Errors
    ///
    /// The stream is damaged, or has ended.
    pub fn read(&mut self, socket: &Socket, inbound: &mut dyn Inbound) -> Result<bool, ReadError> {
        if std::mem::take(&mut self.paused) {
            self.use_buffer(inbound)?;
            return Ok(true);
        }
        for round in 0..READS_PER_POLL {
            let filled_all = match self.read_once(socket) {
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
        if let Some(body) = &mut self.body
            && let Some(target) = body.targets.front()
        {
            asked = target.len() - body.filled;
            got = target.read_from(body.filled, socket)?;
            body.advance(got);
        } else {
            if self.start > 0 {
                self.buffer.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            asked = if self.after_body && self.end == 0 {
                AFTER_BODY
            } else {
                BUFFER - self.end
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
                let placement = inbound.placement_in_order()?;
                let (id, targets) = placement.target.unzip();
                self.body = Some(Incoming {
                    left: len,
                    id,
                    targets: targets.unwrap_or_default().into(),
                    filled: 0,
                });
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
        while body.left > 0 && self.start < self.end {
            let mut bytes =
                &self.buffer[self.start..self.end.min(self.start.saturating_add(body.left))];
            if let Some(target) = body.targets.front() {
                bytes = &bytes[..bytes.len().min(target.len() - body.filled)];
                target.copy_in(body.filled, bytes)?;
            }
            body.advance(bytes.len());
            self.start += bytes.len();
        }
        let Some(done) = self.body.take_if(|body| body.left == 0) else {
            return Ok(false);
        };
        self.after_body = true;
        if let Some(id) = done.id {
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
