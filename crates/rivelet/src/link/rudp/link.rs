//! One connection on a shared socket.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rivelet_core::drive::Arm;
use rivelet_proto::link_io::{Inbound, LinkProfile, MAX_FRAME, MAX_FRAME_WITH_BODY, OutgoingBody};
use rivelet_proto::{Error, ErrorKind};
use rivelet_rudp::{Config, Connection, ConnectionError, Identity, Request};

use super::batch;
use super::demux::SharedSocket;
use crate::link::os::canonical;
use crate::link::poller::{Poller, Token};
use crate::link::registry::Transport;
use crate::link::{Effort, HeldPort, Independence, Link, LinkStats, SocketLink, inline_body};

/// With its frame and its headers, a body of this size is one batch of segmentation offload.
const MAX_BODY: usize = 60 << 10;
/// The records of such a body and its frame fit one message too.
const MAX_RECORDS: usize = MAX_BODY + MAX_FRAME_WITH_BODY;
/// What a dialler may send before it is let in. Packets that come early are held, so without this
/// each stranger could fill a whole window.
const HANDSHAKE_BYTES: usize = 256 << 10;

/// What became of a datagram that was offered to a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    Taken,
    Dropped,
    /// It is for another connection, perhaps an earlier holder of this one's id.
    NotAddressee,
}

/// The part of a link that its socket's demultiplexer also reaches.
pub(super) struct LinkState {
    connection: Connection,
    /// What is left of `HANDSHAKE_BYTES`, while that applies.
    allowance: Option<usize>,
    token: Option<Token>,
    /// Whether a datagram has come since the last poll.
    has_input: bool,
    /// Whether the poller has been told since the last poll.
    is_notified: bool,
}

impl LinkState {
    /// Dials, or with a `request`, answers.
    pub(super) fn new(config: Config, identity: Identity, request: Option<&Request>) -> Self {
        // The session has its own liveness, and `has_room` is what bounds the send buffer.
        let config = config
            .max_message(inline_body::max_message(MAX_BODY) as u32)
            .send_buffer(usize::MAX)
            .idle_timeout(None);
        let connection = match request {
            Some(request) => Connection::accept(Instant::now(), config, identity, request),
            None => Connection::connect(Instant::now(), config, identity),
        };
        Self {
            connection,
            allowance: request.map(|_| HANDSHAKE_BYTES),
            token: None,
            has_input: false,
            is_notified: false,
        }
    }

    pub(super) fn peer_id(&self) -> Option<u16> {
        self.connection.peer_id()
    }

    pub(super) fn handle_datagram(&mut self, now: Instant, datagram: &[u8]) -> Delivery {
        if self.allowance != Some(0) && self.connection.handle_datagram(now, datagram) {
            if let Some(left) = &mut self.allowance {
                *left = left.saturating_sub(datagram.len());
            }
            self.has_input = true;
            Delivery::Taken
        } else if self.connection.is_addressee_of(datagram) {
            Delivery::Dropped
        } else {
            Delivery::NotAddressee
        }
    }

    pub(super) fn handle_unreachable(&mut self, quoted: &[u8]) -> bool {
        self.connection.handle_unreachable(quoted)
    }

    /// Has the poller report the link, once until it is next polled.
    pub(super) fn notify(&mut self, poller: &Poller) {
        if let Some(token) = self.token.filter(|_| !self.is_notified) {
            self.is_notified = true;
            poller.notify(token);
        }
    }
}

pub(super) struct RudpLink {
    shared: Arc<SharedSocket>,
    state: Arc<Mutex<LinkState>>,
    id: u16,
    peer: SocketAddr,
    /// A socket on a wildcard must answer from the address that was dialled.
    local: IpAddr,
    /// Whether a message has ever come.
    has_read: bool,
    /// Whether the last poll left its acknowledgement for the next.
    is_ack_delayed: bool,
    is_discarding: bool,
}

impl RudpLink {
    pub(super) fn new(
        shared: Arc<SharedSocket>,
        state: Arc<Mutex<LinkState>>,
        id: u16,
        peer: SocketAddr,
        local: IpAddr,
    ) -> Self {
        Self {
            shared,
            state,
            id,
            peer,
            local,
            has_read: false,
            is_ack_delayed: false,
            is_discarding: false,
        }
    }

    /// Returns whether it sent anything.
    fn flush(&self, connection: &mut Connection, now: Instant) -> bool {
        let outlet = self.shared.socket().outlet(self.peer, self.local);
        let outcome = batch::send_all(&outlet, Config::MAX_DATAGRAM, |out| {
            connection.poll_transmit(now, out)
        });
        if let Some(size) = outcome.too_large {
            connection.handle_too_large(now, size);
        }
        outcome.sent_any
    }

    /// Sends the messages that `encode` gives. They are copied, because their packets may have to be
    /// sent again.
    fn send_messages(
        &mut self,
        encode: impl FnOnce(&mut dyn FnMut(&[&[u8]]) -> Result<(), Error>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let connection = &mut self.state.lock().connection;
        encode(&mut |parts| match connection.send(parts) {
            // A failure of the connection is reported by `poll`, after the messages that came before it.
            Err(error) if connection.error().is_none() => {
                Err(Error::new(ErrorKind::Fabric, error.to_string()))
            }
            _ => Ok(()),
        })?;
        self.is_ack_delayed = false;
        self.flush(connection, Instant::now());
        Ok(())
    }

    /// Fails once the connection has ended.
    fn check(&self, connection: &Connection) -> Result<(), Error> {
        let is_open = connection.is_established();
        let Some(error) = connection.error() else {
            let is_abandoned = self.is_discarding && !is_open;
            if connection.peer_closed().is_none() && !is_abandoned {
                return Ok(());
            }
            let text = "the peer closed its RUDP connection";
            return Err(Error::new(ErrorKind::Disconnected, text));
        };
        let kind = match error {
            ConnectionError::Unreachable | ConnectionError::Refused if !is_open => {
                return Err(Error::port_closed());
            }
            ConnectionError::Unreachable | ConnectionError::Reset => ErrorKind::Disconnected,
            ConnectionError::Version(_) => ErrorKind::Incompatible,
            ConnectionError::Inconsistent => ErrorKind::Protocol,
            ConnectionError::OutOfMemory(_) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Fabric,
        };
        Err(Error::new(kind, error.to_string()))
    }
}

impl Link for RudpLink {
    fn profile(&self) -> LinkProfile {
        LinkProfile {
            min_body: 4096,
            max_body: MAX_BODY,
            max_frame_with_body: MAX_FRAME_WITH_BODY,
            is_ordered: true,
        }
    }

    fn independence(&self) -> Independence {
        Independence::None
    }

    fn has_room(&self) -> bool {
        self.state.lock().connection.unsent() == 0
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Error> {
        self.send_messages(|send| inline_body::encode(frame, None, send)?)
    }

    fn send_records(&mut self, records: &[IoSlice<'_>]) -> Result<(), Error> {
        self.send_messages(|send| inline_body::encode_records(records, MAX_RECORDS, send))
    }

    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        self.send_messages(|send| inline_body::encode(frame, body.as_ref(), send)?)?;
        inline_body::complete(body, inbound);
        Ok(())
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error> {
        if matches!(effort, Effort::Once | Effort::Spin) {
            self.shared.read_for(self.id);
        }
        let state = &mut *self.state.lock();
        state.is_notified = false;
        let had_input = std::mem::take(&mut state.has_input);
        if had_input {
            inbound.heard();
        }

        let connection = &mut state.connection;
        let mut delivered = 0;
        while let Some(wants_more) = connection.recv(|message| {
            delivered += message.len() + 1;
            if self.is_discarding {
                return Ok(true);
            }
            inline_body::deliver(message, inbound)
        }) {
            self.has_read = true;
            if !wants_more? {
                break;
            }
        }
        // A small message is often answered at once, and the answer should not wait behind an
        // acknowledgement's system call.
        if (1..MAX_FRAME).contains(&delivered) && !self.is_ack_delayed {
            self.is_ack_delayed = true;
            return Ok(true);
        }

        let (now, mut sent) = (Instant::now(), false);
        if connection.poll_timeout().is_some_and(|at| at <= now) {
            connection.handle_timeout(now);
            self.is_ack_delayed = false;
            sent = self.flush(connection, now);
        }
        if sent || delivered > 0 {
            return Ok(true);
        }
        self.check(connection).map(|()| had_input)
    }

    fn arm(&mut self) -> Result<Arm, Error> {
        let state = self.state.lock();
        let deadline = state.connection.poll_timeout();
        let has_work = state.is_notified
            || state.connection.has_message()
            || self.check(&state.connection).is_err()
            || deadline.is_some_and(|at| at <= Instant::now());
        Ok(if has_work {
            Arm::Ready
        } else {
            Arm::Sleep(deadline)
        })
    }

    fn stats(&self) -> LinkStats {
        let stats = self.state.lock().connection.stats();
        LinkStats {
            resent_bytes: stats.resent_bytes,
            rtt: stats.rtt,
            ..LinkStats::default()
        }
    }
}

impl SocketLink for RudpLink {
    fn transport(&self) -> Transport {
        Transport::Rudp
    }

    fn watch(&mut self, token: Option<Token>) -> Result<(), Error> {
        self.state.lock().token = token;
        Ok(())
    }

    fn hold_port(&self) -> Option<HeldPort> {
        Some(self.shared.clone())
    }

    fn local_addr(&self) -> SocketAddr {
        canonical((self.local, self.shared.socket().local_addr().port()).into())
    }

    fn peer_addr(&self) -> SocketAddr {
        canonical(self.peer)
    }

    fn has_heard(&self) -> bool {
        self.has_read
    }

    fn established(&mut self) {
        self.state.lock().allowance = None;
    }

    fn set_expecting(&mut self, is_expecting: bool) {
        self.state.lock().connection.set_expecting(is_expecting);
    }

    fn release_buffers(&mut self) {
        self.is_discarding = true;
        self.set_expecting(true);
    }

    fn finish(&mut self) {
        self.state.lock().connection.close(0);
    }
}

impl Drop for RudpLink {
    fn drop(&mut self) {
        self.shared.remove_link(self.id);
    }
}
