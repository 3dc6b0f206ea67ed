//! Both roles on TCP, in either framing.

mod calling;
mod serving;

use std::io::{self, Read, Write};
use std::net::TcpStream;

use rivelet_rpcrdma::stream::FrameError;
use rivelet_rpcrdma::{Header, MIN_HEADER_LEN, record, stream};

pub(crate) use self::calling::dial;
pub(crate) use self::serving::listen;
use crate::{Builder, Error, ErrorKind, Transport};

/// The most bytes that one poll reads.
const READ_SIZE: u64 = 256 << 10;

/// A socket that carries whole messages.
struct Socket {
    tcp: TcpStream,
    is_framed: bool,
    limit: usize,
    /// Bytes that have come, of which the first `consumed` have been handed out.
    input: Vec<u8>,
    consumed: usize,
    /// Whether reading may bring something, and whether the input may hold a whole message.
    is_readable: bool,
    may_have_message: bool,
    has_ended: bool,
    output: Vec<u8>,
    written: usize,
    is_writable: bool,
}

fn broken(cause: io::Error) -> Error {
    Error::new(ErrorKind::Disconnected, cause)
}

impl Socket {
    fn new(tcp: TcpStream, settings: &Builder) -> Result<Self, Error> {
        tcp.set_nonblocking(true)
            .and_then(|()| tcp.set_nodelay(true))
            .map_err(|cause| Error::io("set up a socket", cause))?;
        let is_framed = settings.transport == Transport::Framed;
        Ok(Self {
            tcp,
            is_framed,
            limit: settings.max_message + if is_framed { MIN_HEADER_LEN } else { 0 },
            input: Vec::new(),
            consumed: 0,
            is_readable: true,
            may_have_message: false,
            has_ended: false,
            output: Vec::new(),
            written: 0,
            is_writable: true,
        })
    }

    fn wake(&mut self) {
        (self.is_readable, self.is_writable) = (!self.has_ended, true);
    }

    fn has_input(&self) -> bool {
        self.is_readable || self.may_have_message
    }

    fn can_flush(&self) -> bool {
        self.is_writable && self.unsent() > 0
    }

    /// Reads once, unless messages are waiting. Returns whether that brought anything.
    fn fill(&mut self) -> Result<bool, Error> {
        if self.may_have_message || !self.is_readable {
            return Ok(false);
        }
        self.input.drain(..std::mem::take(&mut self.consumed));
        let before = self.input.len();
        match (&self.tcp).take(READ_SIZE).read_to_end(&mut self.input) {
            Ok(len) if len as u64 == READ_SIZE => {}
            Ok(_) => (self.is_readable, self.has_ended) = (false, true),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
            Err(cause) => return Err(broken(cause)),
        }
        self.may_have_message = self.input.len() > before;
        Ok(self.may_have_message || self.has_ended)
    }

    /// Shows `handle` the next whole message, if there is one. In our framing it begins with a transport header.
    fn next<T>(&mut self, handle: impl FnOnce(&[u8]) -> T) -> Result<Option<T>, Error> {
        if !self.may_have_message {
            return Ok(None);
        }
        let input = &self.input[self.consumed..];
        let found = if self.is_framed {
            stream::read(input, self.limit)
                .map(|frame| frame.map(|frame| (handle(frame.message()), frame.used())))
        } else {
            record::read(input, self.limit)
                .map(|record| record.map(|record| (handle(record.message()), record.used())))
        };
        let found = found.map_err(|error| match error {
            FrameError::TooLong { .. } => Error::new(
                ErrorKind::TooLarge,
                format_args!(
                    "{error}; raise `max_message`, or check that both sides use one transport"
                ),
            ),
            _ => Error::protocol(error),
        })?;
        self.may_have_message = found.is_some();
        Ok(found.map(|(value, used)| {
            self.consumed += used;
            value
        }))
    }

    fn unsent(&self) -> usize {
        self.output.len() - self.written
    }

    /// Queues a message. Record marking has no header.
    fn put(&mut self, header: &Header, payload: &[u8]) {
        if self.written > self.unsent() {
            self.output.drain(..std::mem::take(&mut self.written));
        }
        let result = if self.is_framed {
            stream::write(header, payload, &mut self.output)
        } else {
            record::write(payload, &mut self.output)
        };
        result.expect("`max_message` is at most 1 GiB");
        // A socket that has failed says so again at the next poll.
        let _ = self.flush();
    }

    /// Returns whether anything left.
    fn flush(&mut self) -> Result<bool, Error> {
        let before = self.written;
        while self.can_flush() {
            match self.tcp.write(&self.output[self.written..]) {
                Ok(len) => self.written += len,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.is_writable = false,
                Err(cause) => return Err(broken(cause)),
            }
        }
        Ok(self.written > before)
    }
}
