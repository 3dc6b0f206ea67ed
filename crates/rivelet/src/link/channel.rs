//! A link together with the TLS session, if there is one, that its frames go through.

use rivelet_core::drive::Arm;
use rivelet_proto::Error;
use rivelet_proto::link_io::{
    BodyId, FrameParts, Inbound, LinkProfile, MAX_FRAME_WITH_BODY, OfferedBody, OutgoingBody,
};

use super::tls::Tls;
use super::{Effort, Link, inline_body};

/// A body is encrypted whole, so this much ciphertext should stay in the cache until it is sent. With its
/// frame it is eight records, and two of the kernel's largest segments.
const MAX_ENCRYPTED_BODY: usize = 127 << 10;
/// The link gets records once there are this many bytes of them, and otherwise when it is uncorked.
const BATCH: usize = 96 << 10;

/// The profile of a link that is encrypted, given its own.
pub(super) fn encrypted_profile(plain: LinkProfile) -> LinkProfile {
    LinkProfile {
        min_body: 4096,
        max_body: plain.max_body.min(MAX_ENCRYPTED_BODY),
        max_frame_with_body: MAX_FRAME_WITH_BODY,
        is_ordered: true,
    }
}

/// Its methods are those of [`Link`].
pub(crate) struct Channel<'a> {
    pub(super) link: &'a mut dyn Link,
    pub(super) tls: Option<&'a mut Tls>,
}

impl<'a> Channel<'a> {
    pub(crate) fn plain(link: &'a mut dyn Link) -> Self {
        Self { link, tls: None }
    }

    pub(crate) fn send(self, frame: &[u8]) -> Result<(), Error> {
        let Some(tls) = self.tls else {
            return self.link.send(frame);
        };
        // After a bad record nothing can be encrypted, and an alert waits to tell the peer why.
        let encrypted = tls.encrypt([frame, &[], &[]], &[]);
        transmit(tls, self.link).and(encrypted)
    }

    #[inline]
    pub(super) fn send_parts(
        self,
        parts: FrameParts<'_>,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let Some(tls) = self.tls else {
            return self.link.send_parts(parts, scratch);
        };
        tls.encrypt([&parts.head, parts.header, parts.payload], &[])?;
        transmit(tls, self.link)
    }

    #[inline]
    pub(super) fn feed(
        self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        let Some(tls) = self.tls else {
            return self.link.feed(frame, body, inbound);
        };
        let bytes = body.as_ref().map(|body| body.bytes.bytes()).transpose()?;
        tls.encrypt([frame, &[], &[]], bytes.unwrap_or_default())?;
        inline_body::complete(body, inbound);
        if tls.unsent() >= BATCH {
            transmit(tls, self.link)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn uncork(self, inbound: &mut dyn Inbound) -> Result<(), Error> {
        match self.tls {
            Some(tls) => transmit(tls, self.link),
            None => self.link.uncork(inbound),
        }
    }

    #[inline]
    pub(super) fn poll(self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error> {
        match self.tls {
            Some(tls) => poll_encrypted(self.link, tls, inbound, effort),
            None => self.link.poll(inbound, effort),
        }
    }

    pub(super) fn let_go(self, id: BodyId) -> bool {
        match self.tls {
            Some(tls) => tls.let_go(id),
            None => self.link.let_go(id),
        }
    }

    pub(super) fn arm(self) -> Result<Arm, Error> {
        if self.tls.is_some_and(|tls| tls.is_paused()) {
            return Ok(Arm::Ready);
        }
        self.link.arm()
    }

    /// Sends what a key exchange has to say, before there is a session.
    pub(crate) fn send_records_of(self, tls: &mut Tls) -> Result<(), Error> {
        transmit(tls, self.link)
    }

    /// Polls a link that carries no session, for at most one frame or one run of records.
    pub(crate) fn poll_frames(self) -> Polled {
        let mut found = Found::default();
        let result = self.poll(&mut found, Effort::Reported);
        Polled {
            frames: found.frames,
            records: found.records,
            result,
        }
    }
}

#[inline]
fn transmit(tls: &mut Tls, link: &mut dyn Link) -> Result<(), Error> {
    tls.transmit(|records| link.send_records(records))
}

#[inline(never)]
fn poll_encrypted(
    link: &mut dyn Link,
    tls: &mut Tls,
    inbound: &mut dyn Inbound,
    effort: Effort,
) -> Result<bool, Error> {
    let was_paused = tls.is_paused();
    if was_paused && !tls.decrypt(&[], inbound)? {
        return Ok(true);
    }
    let polled = link.poll(&mut Decrypting { tls, inbound }, effort);
    if tls.stray_frame.is_some() {
        return Err(Error::violation(
            "a frame came in the clear, on a link that is encrypted",
        ));
    }
    polled.map(|progress| progress || was_paused)
}

/// Gives `inbound` only what has passed through the TLS session.
struct Decrypting<'a> {
    tls: &'a mut Tls,
    inbound: &'a mut dyn Inbound,
}

impl Inbound for Decrypting<'_> {
    fn frame(&mut self, frame: &[u8], _: Option<OfferedBody>) -> bool {
        self.tls.stray_frame = Some(frame.to_vec());
        false
    }

    fn records(&mut self, bytes: &[u8]) -> Result<bool, Error> {
        self.tls.decrypt(bytes, self.inbound)
    }

    fn heard(&mut self) {
        self.inbound.heard();
    }
}

/// What one poll of a link that carries no session found.
pub(crate) struct Polled {
    pub(crate) frames: Vec<Vec<u8>>,
    /// From a link that has no TLS session yet.
    pub(crate) records: Vec<u8>,
    /// Whether the link had work, or how it failed after those.
    pub(crate) result: Result<bool, Error>,
}

/// What follows a frame or some records may belong to a session, so a stream leaves it unread.
#[derive(Default)]
pub(super) struct Found {
    pub(super) frames: Vec<Vec<u8>>,
    records: Vec<u8>,
}

impl Inbound for Found {
    fn frame(&mut self, frame: &[u8], _body: Option<OfferedBody>) -> bool {
        self.frames.push(frame.to_vec());
        false
    }

    fn records(&mut self, bytes: &[u8]) -> Result<bool, Error> {
        self.records.extend_from_slice(bytes);
        Ok(false)
    }
}
