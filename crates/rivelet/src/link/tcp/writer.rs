//! Gathers frames and their bodies into one system call, and keeps what the socket did not take.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::Shutdown;

use rivelet_proto::Error;
use rivelet_proto::link_io::{BodyId, OutgoingBody, replace_with_copy};
use rustix::net::SendFlags;
use socket2::Socket;

use super::PREAMBLE;
use crate::link::deframer::prefix;
use crate::link::set::FRAMES_PER_TRANSMIT;

/// A peer that has gone must give an error, not a signal.
const FLAGS: i32 = SendFlags::NOSIGNAL.bits() as i32;
/// Room for the frames of an idle connection.
const KEPT: usize = 256;

/// A batch is written once it has this many bodies, bytes of bodies, or bytes of frames. With fewer
/// bodies than one transmission has, each would end in a second system call for the rest.
const BATCH_BODIES: usize = FRAMES_PER_TRANSMIT;
const BATCH_BODY_BYTES: usize = 256 << 10;
const BATCH_FRAME_BYTES: usize = 24 << 10;

/// Fewer bytes of TLS records than this are cheaper to copy together than to gather.
const MIN_GATHERED: usize = 2048;

pub(super) struct Writer {
    /// The frames, with their prefixes.
    unsent: Vec<u8>,
    /// What is left of each body, after so many bytes of `unsent` since the one before.
    bodies: VecDeque<(usize, OutgoingBody)>,
    /// How much of `unsent` comes before the last body, and the bytes of all bodies.
    before_last_body: usize,
    body_bytes: usize,
    /// Whether the last write left anything.
    is_blocked: bool,
    finishing: bool,
    has_written: bool,
    failure: Option<io::Error>,
}

impl Writer {
    pub(super) fn new() -> Self {
        Self {
            unsent: PREAMBLE.to_vec(),
            bodies: VecDeque::new(),
            before_last_body: 0,
            body_bytes: 0,
            is_blocked: true,
            finishing: false,
            has_written: false,
            failure: None,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.bodies.is_empty()
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        !self.is_blocked
    }

    pub(super) fn has_written(&self) -> bool {
        self.has_written
    }

    pub(super) fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    /// Adds a frame to the batch, and returns whether that should be written now.
    pub(super) fn push(&mut self, frame: &[&[u8]], body: Option<OutgoingBody>) -> bool {
        let frame_len: usize = frame.iter().map(|part| part.len()).sum();
        let body_len = body.as_ref().map_or(0, |body| body.bytes.len());
        self.unsent.extend_from_slice(&prefix(frame_len, body_len));
        for part in frame {
            self.unsent.extend_from_slice(part);
        }
        if let Some(body) = body {
            let since_last = self.unsent.len() - self.before_last_body;
            self.bodies.push_back((since_last, body));
            self.before_last_body = self.unsent.len();
            self.body_bytes += body_len;
        }
        self.bodies.len() >= BATCH_BODIES
            || self.body_bytes >= BATCH_BODY_BYTES
            || self.unsent.len() >= BATCH_FRAME_BYTES
    }

    /// Writes once, reports each body that has gone whole, and returns whether anything was written.
    #[inline]
    pub(super) fn write(
        &mut self,
        socket: &Socket,
        completed: impl FnMut(BodyId),
    ) -> Result<bool, Error> {
        if self.is_idle() {
            return Ok(false);
        }
        self.is_blocked = true;
        let result = match self.failure {
            Some(_) => return Ok(false),
            None if self.bodies.is_empty() => socket.send_with_flags(&self.unsent, FLAGS),
            None => self.write_with_bodies(socket)?,
        };
        match result {
            Ok(written) => self.advance(written, completed),
            Err(error) => {
                self.handle_refusal(error);
                return Ok(false);
            }
        }
        (self.has_written, self.is_blocked) = (true, !self.is_idle());
        if self.finishing {
            self.finish(socket);
        }
        Ok(true)
    }

    /// Writes TLS records, and keeps a copy of what the socket did not take.
    pub(super) fn write_records(
        &mut self,
        socket: &Socket,
        records: &[IoSlice<'_>],
    ) -> Result<(), Error> {
        let len = records.iter().map(|record| record.len()).sum();
        let prefix = prefix(0, len);
        let runs = || std::iter::once(IoSlice::new(&prefix)).chain(records.iter().copied());
        let mut written = 0;
        if len >= MIN_GATHERED && self.is_idle() && self.has_room() {
            match socket.send_vectored_with_flags(&Vec::from_iter(runs()), FLAGS) {
                Ok(count) => written = count,
                Err(error) => self.handle_refusal(error),
            }
            self.is_blocked = written < prefix.len() + len;
        }
        for run in runs() {
            let skipped = written.min(run.len());
            self.unsent.extend_from_slice(&run[skipped..]);
            written -= skipped;
        }
        if self.has_room() || len < MIN_GATHERED {
            self.write(socket, drop)?;
        }
        Ok(())
    }

    fn handle_refusal(&mut self, error: io::Error) {
        self.failure = Some(error).filter(|error| error.kind() != io::ErrorKind::WouldBlock);
    }

    /// What is unsent, in order.
    fn runs(&self) -> impl Iterator<Item = Result<&[u8], Error>> {
        let mut rest = &self.unsent[..];
        let with_bodies = self.bodies.iter().flat_map(move |(before, body)| {
            let frames = rest.split_off(..*before).expect("the frames are there");
            [Ok(frames), body.bytes.bytes().map_err(Error::from)]
        });
        with_bodies.chain([Ok(&self.unsent[self.before_last_body..])])
    }

    #[inline(never)]
    fn write_with_bodies(&self, socket: &Socket) -> Result<io::Result<usize>, Error> {
        let (mut slices, mut count) = ([IoSlice::new(&[]); 2 * BATCH_BODIES + 1], 0);
        for (slice, run) in slices.iter_mut().zip(self.runs()) {
            *slice = IoSlice::new(run?);
            count += 1;
        }
        Ok(socket.send_vectored_with_flags(&slices[..count], FLAGS))
    }

    fn advance(&mut self, mut written: usize, mut completed: impl FnMut(BodyId)) {
        let mut of_frames = 0;
        while let Some((before, body)) = self.bodies.front_mut() {
            let of_these = written.min(*before);
            let of_body = (written - of_these).min(body.bytes.len());
            *before -= of_these;
            of_frames += of_these;
            written -= of_these + of_body;
            self.body_bytes -= of_body;
            if of_body < body.bytes.len() {
                body.bytes = body.bytes.slice(of_body..);
                break;
            }
            let id = body.id;
            self.bodies.pop_front();
            completed(id);
        }
        self.before_last_body -= of_frames;
        self.unsent.drain(..of_frames + written);
    }

    pub(super) fn shrink(&mut self) {
        self.unsent.shrink_to(KEPT);
        self.bodies.shrink_to_fit();
    }

    pub(super) fn let_go(&mut self, id: BodyId) -> bool {
        let body = self.bodies.iter_mut().find(|(_, body)| body.id == id);
        body.is_some_and(|(_, body)| replace_with_copy(&mut body.bytes))
    }

    /// Replaces the unsent parts of bodies with copies, so that their owners can have them back.
    pub(super) fn copy_bodies(&mut self) {
        self.unsent = Vec::from_iter(self.runs().flatten()).concat();
        self.bodies.clear();
        (self.before_last_body, self.body_bytes) = (0, 0);
    }

    pub(super) fn finish(&mut self, socket: &Socket) {
        self.finishing = true;
        if self.is_idle() {
            // It fails only if the connection has already ended.
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}
