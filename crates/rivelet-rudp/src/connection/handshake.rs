//! A connection's part in the handshake.

use std::time::Instant;

use super::{Connection, Phase};
use crate::connection::mtu::Mtu;
use crate::connection::receiver::Receiver;
use crate::packet::{Connect, status};
use crate::{Config, ConnectionError, Identity, Request};

/// The progress of a request or a response, which the dialler alone repeats.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub(super) due: Option<Instant>,
    count: u32,
    sent_at: Instant,
}

impl Attempt {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            due: Some(now),
            count: 0,
            sent_at: now,
        }
    }
}

impl Connection {
    /// Begins to connect. Messages can be sent at once, and leave when the peer has answered.
    pub fn connect(now: Instant, config: Config, identity: Identity) -> Self {
        Self::new(now, config, config.terms(&identity), Phase::Requesting)
    }

    /// Answers a request. A replayed request opens nothing: the connection [is established](Self::is_established)
    /// only once the dialler has used the new id and tag. Cap the number that are not.
    pub fn accept(now: Instant, config: Config, identity: Identity, request: &Request) -> Self {
        let mut connection = Self::new(
            now,
            config,
            Connect {
                nonce: request.0.nonce,
                stamp: request.0.stamp,
                ..config.terms(&identity)
            },
            Phase::Responding,
        );
        connection.adopt(now, &request.0);
        connection
    }

    fn adopt(&mut self, now: Instant, peer: &Connect) {
        self.peer = peer.mark;
        self.max_message = self.max_message.min(peer.max_message);
        self.receiver = Receiver::new(peer.first, self.terms.window, self.terms.max_message);
        self.mtu = Mtu::new(now, peer.max_datagram.min(self.terms.max_datagram).into());
        self.sender.open_window(None, peer.window);
    }

    /// Returns whether it is a repeat of the request that made this connection.
    pub(super) fn handle_request(&mut self, now: Instant, request: &Connect) -> bool {
        let is_repeat = request.nonce == self.terms.nonce && request.mark == self.peer;
        if is_repeat && self.phase == Phase::Responding {
            (self.attempt.due, self.terms.stamp) = (Some(now), request.stamp);
        }
        is_repeat
    }

    pub(super) fn handle_response(
        &mut self,
        now: Instant,
        response: &Connect,
    ) -> Result<bool, ConnectionError> {
        if response.nonce != self.terms.nonce || self.phase != Phase::Requesting {
            return Ok(response.nonce == self.terms.nonce);
        }
        match response.status {
            // A cookie that is already in use answers an earlier copy of the request.
            status::RETRY if response.cookie == self.terms.cookie => {}
            status::RETRY => {
                self.sender.sample_echo(now, response.stamp);
                (self.terms.cookie, self.attempt) = (response.cookie, Attempt::new(now));
            }
            status::UNSUPPORTED => return Err(ConnectionError::Version(response.version)),
            status::OK if !response.is_usable() => return Ok(false),
            status::OK if self.sender.queue.longest() > response.max_message as usize => {
                return Err(ConnectionError::Refused);
            }
            status::OK => {
                self.sender.sample_echo(now, response.stamp);
                self.adopt(now, response);
                self.establish(now);
            }
            _ => return Err(ConnectionError::Refused),
        }
        Ok(true)
    }

    pub(super) fn establish(&mut self, now: Instant) {
        // Nothing echoes a response, so only one that was sent once gives a sample (RFC 6298 §3).
        if self.phase == Phase::Responding && self.attempt.count == 1 {
            self.sender.rtt.sample(now - self.attempt.sent_at);
        }
        // The listener waits for a packet with its new mark, so the dialler pings until it is answered.
        self.unconfirmed = self.phase == Phase::Requesting;
        self.ping_due = self.unconfirmed;
        self.phase = Phase::Open;
    }

    pub(super) fn poll_handshake(&mut self, now: Instant, out: &mut [u8]) -> Option<usize> {
        self.attempt.due.take_if(|due| *due <= now)?;
        let is_request = self.phase == Phase::Requesting;
        if is_request {
            self.terms.stamp = self.sender.clock.stamp(now);
        }
        self.attempt.sent_at = now;
        self.attempt.due = is_request.then(|| now + self.sender.rtt.timeout(self.attempt.count));
        self.attempt.count = self.attempt.count.saturating_add(1);
        Some(self.terms.write((!is_request).then_some(self.peer), out))
    }
}
