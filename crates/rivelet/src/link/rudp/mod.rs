//! The link on reliable UDP. An RUDP message is a frame's length as a little-endian `u16`, the frame
//! and its body.

mod batch;
pub(crate) mod socket;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use rivelet_rudp::{Config, Connection, ConnectionError, Identity, Request, Stats};

use self::socket::UdpSocket;
use super::{Armed, Dialled, Link, canonical, unreachable_error};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::path::Transport;
use crate::proto::port::{
    Body, Cargo, Inbound, MAX_FRAME, MAX_FRAME_WITH_BODY, Shape, Ticket, scatter,
};

/// With its frame and its headers, a body of this size is one batch of segmentation offload.
const MAX_BODY: usize = 60 << 10;
/// What a dialler may send before it is let in. Packets that come early are held, so without this
/// each stranger could fill a whole window.
const HANDSHAKE_BYTES: usize = 256 << 10;

/// How a shared socket finds a link.
#[derive(Clone, Copy)]
pub(crate) struct Mailbox {
    /// The owner's key for the socket.
    pub(crate) socket: usize,
    pub(crate) id: u16,
    pub(crate) peer: SocketAddr,
}

pub(crate) struct RudpLink {
    connection: Connection,
    socket: Arc<UdpSocket>,
    mailbox: Mailbox,
    /// A socket on a wildcard must answer from the address that was dialled.
    local: IpAddr,
    /// Whether a datagram has come since the last poll, and whether a message ever has.
    heard: bool,
    has_read: bool,
    /// Whether the last poll left its acknowledgement for the next.
    deferred: bool,
    discarding: bool,
    /// What is left of `HANDSHAKE_BYTES`, while that applies.
    allowance: Option<usize>,
}

impl RudpLink {
    /// Dials, or with a `request`, answers.
    pub(crate) fn new(
        socket: Arc<UdpSocket>,
        mailbox: Mailbox,
        local: IpAddr,
        identity: Identity,
        request: Option<&Request>,
    ) -> Self {
        // The session has its own liveness, and `has_room` is what bounds the send buffer.
        let config = socket
            .config()
            .max_message((2 + MAX_FRAME_WITH_BODY + MAX_BODY) as u32)
            .send_buffer(usize::MAX)
            .idle_timeout(None);
        let connection = match request {
            Some(request) => Connection::accept(Instant::now(), config, identity, request),
            None => Connection::connect(Instant::now(), config, identity),
        };
        Self {
            connection,
            socket,
            mailbox,
            local,
            heard: false,
            has_read: false,
            deferred: false,
            discarding: false,
            allowance: request.map(|_| HANDSHAKE_BYTES),
        }
    }

    /// The handshake has succeeded.
    pub(crate) fn admit(&mut self) {
        self.allowance = None;
    }

    pub(crate) fn mailbox(&self) -> Mailbox {
        self.mailbox
    }

    pub(crate) fn stats(&self) -> Stats {
        self.connection.stats()
    }

    /// `None` if the datagram bears another connection's tag; else whether it was taken.
    pub(crate) fn handle_datagram(&mut self, now: Instant, datagram: &[u8]) -> Option<bool> {
        let taken = self.allowance != Some(0) && self.connection.handle_datagram(now, datagram);
        if let Some(left) = self.allowance.as_mut().filter(|_| taken) {
            *left = left.saturating_sub(datagram.len());
        }
        self.heard |= taken;
        (taken || self.connection.is_addressee_of(datagram)).then_some(taken)
    }

    pub(crate) fn handle_unreachable(&mut self, quoted: &[u8]) -> bool {
        self.connection.handle_unreachable(quoted)
    }

    /// Nothing tells UDP that a process has died, until something is sent to it.
    pub(crate) fn set_expecting(&mut self, expecting: bool) {
        self.connection.set_expecting(expecting);
    }

    /// When it must be polled even if nothing arrives.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.connection.poll_timeout()
    }

    /// Returns whether it sent anything.
    fn flush(&mut self, now: Instant) -> bool {
        self.deferred = false;
        let route = self.socket.route(self.mailbox.peer, self.local);
        let outcome = batch::send_all(&route, Config::MAX_DATAGRAM, |out| {
            self.connection.poll_transmit(now, out)
        });
        if let Some(size) = outcome.too_large {
            self.connection.handle_too_large(now, size);
        }
        outcome.sent_any
    }

    fn check(&self) -> Result<(), Error> {
        let is_open = self.connection.is_established();
        let (kind, text) = match self.connection.error() {
            None if self.connection.peer_closed().is_none() && (is_open || !self.discarding) => {
                return Ok(());
            }
            None => (
                ErrorKind::Disconnected,
                "the peer closed its RUDP connection".to_owned(),
            ),
            Some(ConnectionError::Unreachable | ConnectionError::Refused) if !is_open => {
                return Err(unreachable_error(&io::ErrorKind::ConnectionRefused.into()));
            }
            Some(error @ (ConnectionError::Unreachable | ConnectionError::Reset)) => {
                (ErrorKind::Disconnected, error.to_string())
            }
            Some(error @ ConnectionError::Version(_)) => {
                (ErrorKind::Incompatible, error.to_string())
            }
            Some(error @ ConnectionError::Inconsistent) => (ErrorKind::Protocol, error.to_string()),
            Some(error @ ConnectionError::OutOfMemory(_)) => {
                (ErrorKind::OutOfMemory, error.to_string())
            }
            Some(error) => (ErrorKind::Fabric, error.to_string()),
        };
        Err(Error::new(kind, text))
    }
}

/// Gives one message to `inbound`, and returns whether to go on.
fn deliver(message: &[u8], inbound: &mut dyn Inbound) -> Result<bool, Error> {
    let parts = message
        .split_first_chunk()
        .and_then(|(len, rest)| rest.split_at_checked(u16::from_le_bytes(*len).into()));
    let (frame, body) = parts
        .filter(|parts| parts.0.len() <= MAX_FRAME)
        .ok_or_else(|| Error::violation("it sent a message that is not a frame"))?;
    let go_on = inbound.frame(
        frame,
        (!body.is_empty()).then_some(Body {
            id: 0,
            len: body.len(),
        }),
    );
    if !body.is_empty() {
        let placement = inbound.placement_in_order()?;
        if let Some((ticket, targets)) = placement.target {
            scatter(body, targets)?;
            inbound.completed(ticket);
        }
    }
    Ok(go_on)
}

impl Link for RudpLink {
    fn shape(&self) -> Shape {
        Shape {
            min_body: 4096,
            max_body: MAX_BODY,
            is_ordered: true,
        }
    }

    fn has_room(&self) -> bool {
        self.connection.unsent() == 0
    }

    /// The body is copied, because its packets may have to be sent again.
    fn send(&mut self, frame: &[u8], cargo: Option<Cargo>) -> Result<Option<Ticket>, Error> {
        let body = cargo
            .as_ref()
            .map_or(Ok(&[][..]), |cargo| cargo.bytes.bytes())?;
        if let Err(error) =
            self.connection
                .send(&[&(frame.len() as u16).to_le_bytes(), frame, body])
        {
            // A failure is reported by `poll`, after the messages that came before it.
            if self.connection.error().is_none() {
                return Err(Error::new(ErrorKind::Fabric, error.to_string()));
            }
        }
        self.flush(Instant::now());
        Ok(cargo.map(|cargo| cargo.ticket))
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, _tries: u32) -> Result<bool, Error> {
        let heard = std::mem::take(&mut self.heard);
        if heard {
            inbound.heard();
        }
        let (mut delivered, discarding) = (0, self.discarding);
        while let Some(go_on) = self.connection.recv(|message| {
            delivered += message.len() + 1;
            if discarding {
                Ok(true)
            } else {
                deliver(message, inbound)
            }
        }) {
            self.has_read = true;
            if !go_on? {
                break;
            }
        }
        // A small message is often answered at once, and the answer should not wait behind an
        // acknowledgement's system call.
        if (1..MAX_FRAME).contains(&delivered) && !std::mem::replace(&mut self.deferred, true) {
            return Ok(true);
        }
        let now = Instant::now();
        let is_due = self.deadline().is_some_and(|at| at <= now);
        if is_due {
            self.connection.handle_timeout(now);
        }
        if (is_due && self.flush(now)) || delivered > 0 {
            return Ok(true);
        }
        self.check().map(|()| heard)
    }

    fn arm(&mut self) -> Result<Armed, Error> {
        let has_work = self.connection.has_message()
            || self.check().is_err()
            || self.deadline().is_some_and(|at| at <= Instant::now());
        Ok(if has_work {
            Armed::Ready
        } else {
            Armed::Readable
        })
    }
}

impl Dialled for RudpLink {
    fn transport(&self) -> Transport {
        Transport::Rudp
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn as_rudp(&mut self) -> Option<&mut Self> {
        Some(self)
    }

    fn addresses(&self) -> (SocketAddr, SocketAddr) {
        (
            canonical((self.local, self.socket.local_addr().port()).into()),
            canonical(self.mailbox.peer),
        )
    }

    fn has_heard(&self) -> bool {
        self.has_read
    }

    fn let_go(&mut self) {
        self.discarding = true;
        self.set_expecting(true);
    }

    fn finish(&mut self) {
        self.connection.close(0);
    }
}
