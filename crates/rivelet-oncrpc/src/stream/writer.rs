//! Messages that wait for a socket. They are not copied, and each is freed once it has left.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::TcpStream;

use rivelet_core::Buffer;
use rivelet_rpcrdma::record::Mark;
use rivelet_rpcrdma::{Header, stream};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use super::broken;
use crate::Error;

/// The most messages in one system call.
const GATHER: usize = 16;

struct Queued {
    /// The record mark, or the frame's prefix and the transport header.
    head: Buffer,
    payload: Buffer,
}

pub(super) struct Writer {
    queue: VecDeque<Queued>,
    /// How many bytes of the first have left.
    written: usize,
    held: usize,
    sent: u64,
    is_writable: bool,
    scratch: Vec<u8>,
}

impl Writer {
    pub(super) fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            written: 0,
            held: 0,
            sent: 0,
            is_writable: true,
            scratch: Vec::new(),
        }
    }

    pub(super) fn wake(&mut self) {
        self.is_writable = true;
    }

    pub(super) fn has_work(&self) -> bool {
        self.is_writable && !self.queue.is_empty()
    }

    /// How many messages have not wholly left.
    pub(super) fn messages(&self) -> usize {
        self.queue.len()
    }

    /// The bytes of those messages' payloads.
    pub(super) fn held(&self) -> usize {
        self.held
    }

    /// The bytes that have ever left.
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    /// Queues a frame, or with no header a record.
    pub(super) fn push(&mut self, header: Option<&Header>, payload: Buffer) {
        const FITS: &str = "`max_message` is at most 1 GiB";
        let len = payload.len();
        self.scratch.clear();
        if let Some(header) = header {
            let prefix = stream::encode_prefix(header.encoded_len() + len);
            self.scratch.extend(prefix.expect(FITS));
            header.encode(&mut self.scratch);
        } else {
            let mark = Mark { len, is_last: true };
            self.scratch.extend(mark.encode().expect(FITS));
        }
        self.held += len;
        self.queue.push_back(Queued {
            head: Buffer::copy_from_slice(&self.scratch),
            payload,
        });
    }

    /// Returns whether anything left.
    pub(super) fn flush(&mut self, tcp: &TcpStream) -> Result<bool, Error> {
        let before = self.sent;
        while self.has_work() {
            match self.write(tcp) {
                Ok(len) => self.advance(len),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.is_writable = false,
                Err(cause) => return Err(broken(cause)),
            }
        }
        Ok(self.sent > before)
    }

    fn write(&self, tcp: &TcpStream) -> io::Result<usize> {
        let mut slices = [IoSlice::new(&[]); 2 * GATHER];
        for (pair, message) in slices.chunks_mut(2).zip(&self.queue) {
            pair[0] = IoSlice::new(&message.head);
            pair[1] = IoSlice::new(&message.payload);
        }
        let mut slices = &mut slices[..2 * self.queue.len().min(GATHER)];
        IoSlice::advance_slices(&mut slices, self.written);
        // Unlike `writev`, this can be told not to raise SIGPIPE.
        let mut control = SendAncillaryBuffer::default();
        Ok(sendmsg(tcp, slices, &mut control, SendFlags::NOSIGNAL)?)
    }

    fn advance(&mut self, len: usize) {
        self.sent += len as u64;
        self.written += len;
        while let Some(first) = self.queue.front()
            && self.written >= first.head.len() + first.payload.len()
        {
            self.written -= first.head.len() + first.payload.len();
            self.held -= first.payload.len();
            self.queue.pop_front();
        }
    }
}
