//! Taking messages from a socket, with memory for one at a time.
//!
//! A message's length is known before its bytes are read. Until a long one is admitted they stay in
//! the kernel, where TCP's window holds the sender back.

use std::io::{self, Read};
use std::net::TcpStream;
use std::ops::Range;

use rivelet_core::Buffer;
use rivelet_rpcrdma::record::{MAX_FRAGMENTS, Mark};
use rivelet_rpcrdma::stream::{self, FrameError, PREFIX_LEN};

use super::broken;
use crate::{Error, ErrorKind, memory};

/// The most bytes that are read ahead of the message that they belong to.
const STAGING: usize = 16 << 10;
/// A turn stops reading once it has this many bytes.
const TURN: u64 = 256 << 10;

pub(super) struct Reader {
    is_framed: bool,
    /// The longest message, and the longest that needs no admission.
    limit: usize,
    unasked: usize,
    staging: Vec<u8>,
    /// The part of `staging` that has been read and not used.
    staged: Range<usize>,
    /// The message so far, and how many fragments it has begun.
    message: Vec<u8>,
    fragments: usize,
    /// What is still to come of the current fragment. Our own framing has one in each message.
    rest: Option<Mark>,
    is_admitted: bool,
    /// Whether reading may bring something, and whether there may be progress without that.
    is_readable: bool,
    may_proceed: bool,
    has_ended: bool,
    received: u64,
    turn_ends_at: u64,
}

impl Reader {
    pub(super) fn new(is_framed: bool, limit: usize, unasked: usize) -> Result<Self, Error> {
        let mut staging = Vec::new();
        memory::reserve(&mut staging, STAGING)?;
        staging.resize(STAGING, 0);
        Ok(Self {
            is_framed,
            limit,
            unasked,
            staging,
            staged: 0..0,
            message: Vec::new(),
            fragments: 0,
            rest: None,
            is_admitted: false,
            is_readable: true,
            may_proceed: false,
            has_ended: false,
            received: 0,
            turn_ends_at: 0,
        })
    }

    pub(super) fn wake(&mut self) {
        self.is_readable = !self.has_ended;
    }

    pub(super) fn has_work(&self) -> bool {
        self.may_proceed || (self.is_readable && self.wanted().is_none())
    }

    /// Whether the peer has closed its half, and every whole message has been taken.
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The bytes that have ever been read.
    pub(super) fn received(&self) -> u64 {
        self.received
    }

    /// Allows more reading, and returns [`Self::received`].
    pub(super) fn begin_turn(&mut self) -> u64 {
        self.turn_ends_at = self.received + TURN;
        self.received
    }

    /// The most that the next message can need, if it waits for [`Self::admit`].
    ///
    /// A record of several fragments asks once for the limit: two that each had a part and waited
    /// for more could deadlock. A peer that has sent little more than a length asks for nothing yet.
    pub(super) fn wanted(&self) -> Option<usize> {
        let rest = self.rest?;
        if self.message.len() + rest.len <= self.allowance()
            || self.staged.len() < rest.len.min(STAGING)
        {
            return None;
        }
        Some(if rest.is_last {
            self.message.len() + rest.len
        } else {
            self.limit
        })
    }

    pub(super) fn admit(&mut self) {
        self.is_admitted = true;
        self.may_proceed = true;
    }

    fn allowance(&self) -> usize {
        if self.is_admitted {
            self.limit
        } else {
            self.unasked
        }
    }

    /// The next message, if it can be had in this turn.
    pub(super) fn next(&mut self, tcp: &TcpStream) -> Result<Option<Buffer>, Error> {
        self.may_proceed = false;
        loop {
            if self.rest.is_none() {
                self.begin_fragment().map_err(explain)?;
            }
            match self.rest {
                Some(rest) if self.message.len() + rest.len <= self.allowance() => {
                    if let Some(message) = self.use_staged(rest)? {
                        self.fragments = 0;
                        self.is_admitted = false;
                        self.may_proceed = true;
                        return Ok(Some(message));
                    }
                    if self.rest.is_none() {
                        continue;
                    }
                }
                _ if self.wanted().is_some() => return Ok(None),
                _ => {}
            }
            if !self.read(tcp)? {
                return Ok(None);
            }
        }
    }

    /// Takes a mark or a prefix, if a whole one is staged.
    fn begin_fragment(&mut self) -> Result<(), FrameError> {
        let staged = &self.staging[self.staged.clone()];
        let (mark, used) = if self.is_framed {
            let len = stream::decode_prefix(staged)?;
            (len.map(|len| Mark { len, is_last: true }), PREFIX_LEN)
        } else {
            (Mark::decode(staged), Mark::LEN)
        };
        let Some(mark) = mark else {
            return Ok(());
        };
        let (len, limit) = (self.message.len().saturating_add(mark.len), self.limit);
        if len > limit {
            return Err(FrameError::TooLong { len, limit });
        }
        self.fragments += 1;
        if self.fragments >= MAX_FRAGMENTS && !mark.is_last {
            return Err(FrameError::Fragments);
        }
        self.staged.start += used;
        self.rest = Some(mark);
        Ok(())
    }

    /// Moves what is staged of the current fragment to the message, and returns that once it is whole.
    fn use_staged(&mut self, rest: Mark) -> Result<Option<Buffer>, Error> {
        let len = rest.len.min(self.staged.len());
        let part = self.staged.start..self.staged.start + len;
        self.staged.start += len;
        self.rest = (len < rest.len).then_some(Mark {
            len: rest.len - len,
            ..rest
        });
        let is_whole = self.rest.is_none() && rest.is_last;
        if is_whole && self.message.capacity() == 0 && len <= memory::SMALL {
            return Ok(Some(Buffer::copy_from_slice(&self.staging[part])));
        }

        let mut room = self.message.len() + rest.len;
        if room > self.message.capacity() {
            if !rest.is_last {
                room = room.saturating_mul(2).min(self.allowance());
            }
            memory::reserve(&mut self.message, room)?;
        }
        self.message.extend_from_slice(&self.staging[part]);
        if !is_whole {
            return Ok(None);
        }
        self.message.shrink_to_fit();
        Ok(Some(std::mem::take(&mut self.message).into()))
    }

    /// Returns whether that brought anything.
    fn read(&mut self, mut tcp: &TcpStream) -> Result<bool, Error> {
        if !self.is_readable || self.received >= self.turn_ends_at {
            return Ok(false);
        }
        let has_room = |rest: &Mark| self.message.len() + rest.len <= self.allowance();
        let (len, result) = match self.rest.filter(has_room) {
            // Nothing is staged, and the message has the capacity, so the bytes go straight there.
            Some(rest) if rest.len >= STAGING => {
                let before = self.message.len();
                let most = TURN.min(rest.len as u64);
                let result = tcp.take(most).read_to_end(&mut self.message);
                let len = self.message.len() - before;
                self.rest = Some(Mark {
                    len: rest.len - len,
                    ..rest
                });
                (len, result)
            }
            _ => {
                self.staging.copy_within(self.staged.clone(), 0);
                self.staged = 0..self.staged.len();
                let result = tcp.read(&mut self.staging[self.staged.end..]);
                let len = *result.as_ref().unwrap_or(&0);
                self.staged.end += len;
                (len, result)
            }
        };
        self.received += len as u64;
        match result {
            Ok(0) => {
                self.is_readable = false;
                self.has_ended = true;
                self.message = Vec::new();
                self.rest = None;
                self.staged = 0..0;
            }
            Ok(_) => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
            Err(cause) => return Err(broken(cause)),
        }
        Ok(len > 0)
    }
}

fn explain(error: FrameError) -> Error {
    match error {
        FrameError::TooLong { .. } => Error::new(
            ErrorKind::TooLarge,
            format_args!(
                "{error}; raise `max_message`, or check that both sides use one transport"
            ),
        ),
        _ => Error::protocol(error),
    }
}
