//! Writes a frame and its body with one system call, and keeps what the socket did not take.

use std::io::{self, IoSlice};
use std::net::Shutdown;

use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, Inbound, OutgoingBody};
use rustix::net::SendFlags;
use socket2::Socket;

use super::{PREAMBLE, PREFIX};

/// A peer that has gone must give an error, not a signal.
const FLAGS: i32 = SendFlags::NOSIGNAL.bits() as i32;
/// Room for the frames of an idle connection.
const KEPT: usize = 256;

pub(super) struct Writer {
    unsent: Vec<u8>,
    /// What is left of the body that follows `unsent`.
    body: Option<OutgoingBody>,
    finishing: bool,
    has_written: bool,
    failure: Option<io::Error>,
}

impl Writer {
    pub(super) fn new() -> Self {
        Self {
            unsent: PREAMBLE.to_vec(),
            body: None,
            finishing: false,
            has_written: false,
            failure: None,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.body.is_none()
    }

    pub(super) fn has_written(&self) -> bool {
        self.has_written
    }

    pub(super) fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    pub(super) fn send(
        &mut self,
        socket: &Socket,
        frame: &[u8],
        body: Option<OutgoingBody>,
    ) -> Result<Option<BodyId>, Error> {
        debug_assert!(
            self.body.is_none(),
            "a session sends only when there is room"
        );
        let body_len = body.as_ref().map_or(0, |body| body.bytes.len());
        let prefix: [u8; PREFIX] = (frame.len() as u64 | (body_len as u64) << 32).to_le_bytes();
        self.unsent.extend_from_slice(&prefix);
        self.unsent.extend_from_slice(frame);
        self.body = body;
        Ok(self.write(socket)?.1)
    }

    /// Returns whether anything was written.
    #[inline]
    pub(super) fn flush(
        &mut self,
        socket: &Socket,
        inbound: &mut dyn Inbound,
    ) -> Result<bool, Error> {
        if self.is_idle() {
            return Ok(false);
        }
        let (wrote, id) = self.write(socket)?;
        if let Some(id) = id {
            inbound.completed(id);
        }
        Ok(wrote)
    }

    fn write(&mut self, socket: &Socket) -> Result<(bool, Option<BodyId>), Error> {
        let result = match &self.body {
            _ if self.failure.is_some() => return Ok((false, None)),
            None => socket.send_with_flags(&self.unsent, FLAGS),
            Some(body) => socket.send_vectored_with_flags(
                &[&self.unsent, body.bytes.bytes()?].map(IoSlice::new),
                FLAGS,
            ),
        };
        let written = match result {
            Ok(written) => written,
            Err(error) => {
                self.failure =
                    Some(error).filter(|error| error.kind() != io::ErrorKind::WouldBlock);
                return Ok((false, None));
            }
        };
        self.has_written = true;
        let of_body = written.saturating_sub(self.unsent.len());
        self.unsent.drain(..written - of_body);
        let done = self.body.take_if(|body| {
            body.bytes = body.bytes.slice(of_body..);
            body.bytes.is_empty()
        });
        if self.finishing {
            self.finish(socket);
        }
        Ok((true, done.map(|body| body.id)))
    }

    pub(super) fn shrink(&mut self) {
        self.unsent.shrink_to(KEPT);
    }

    /// Replaces the unsent part of a body with a copy, so that its owner can have it back.
    pub(super) fn copy_body(&mut self) {
        if let Some(body) = self.body.take() {
            self.unsent
                .extend_from_slice(body.bytes.bytes().unwrap_or_default());
        }
    }

    pub(super) fn finish(&mut self, socket: &Socket) {
        self.finishing = true;
        if self.is_idle() {
            // It fails only if the connection has already ended.
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}
