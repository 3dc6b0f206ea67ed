//! Trying each address of a target until one leads to a connection.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_blob::{DialProtocol, Incarnation};

use super::peer::{Origin, Peer, Phase};
use super::{Engine, Facts, PeerKey, random};
use crate::api::target::Destination;
use crate::link::tcp::TcpLink;
use crate::link::{Dialled, unreachable_error};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::Handshake;

pub(in crate::api) struct Dial {
    /// The target as the caller named it.
    name: String,
    expected: Option<Incarnation>,
    hello: Vec<u8>,
    timeout: Duration,
    deadline: Instant,
    untried: VecDeque<Destination>,
    /// When to move on if the current address has not answered at all.
    pub(super) patience: Option<Instant>,
    /// The most telling failure so far.
    error: Option<Error>,
}

impl Dial {
    pub(in crate::api) fn new(
        name: String,
        expected: Option<Incarnation>,
        hello: Vec<u8>,
        timeout: Duration,
    ) -> Self {
        let deadline = super::super::deadline_after(timeout);
        Self {
            name,
            expected,
            hello,
            timeout,
            deadline,
            untried: VecDeque::new(),
            patience: None,
            error: None,
        }
    }

    /// What a listener said tells more than a socket that never opened.
    fn record(&mut self, error: Error) {
        let is_silent =
            |error: &Error| matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut);
        if self
            .error
            .as_ref()
            .is_none_or(|known| is_silent(known) && !is_silent(&error))
        {
            self.error = Some(error);
        }
    }
}

impl Engine {
    /// Begins a connection, whose addresses go to [`Self::handle_resolved`] with what this returns.
    pub(in crate::api) fn begin_dial(&mut self, dial: Dial) -> Result<(PeerKey, [u8; 16]), Error> {
        self.check_running()?;
        self.check_connection_limit()?;
        let deadline = dial.deadline;
        let mut peer = Peer::new(Origin::Dialled(Box::new(dial)));
        peer.nonce = random()?;
        let nonce = peer.nonce;
        let key = self.peers.insert(peer);
        self.set_peer_timer(key, Some(deadline));
        Ok((key, nonce))
    }

    pub(in crate::api) fn handle_resolved(
        &mut self,
        (key, nonce): (PeerKey, [u8; 16]),
        found: Result<Vec<Destination>, Error>,
    ) {
        if self
            .peers
            .get(key)
            .is_some_and(|peer| peer.nonce == nonce && matches!(peer.phase, Phase::Resolving))
        {
            match found {
                Ok(addresses) => self.dial_of(key).untried = addresses.into(),
                Err(error) => self.dial_of(key).record(error),
            }
            self.dial_next(key);
        }
    }

    fn dial_of(&mut self, key: PeerKey) -> &mut Dial {
        match &mut self.peers[key].origin {
            Origin::Dialled(dial) => dial,
            Origin::Accepted { .. } => unreachable!("only a dialled peer is dialled again"),
        }
    }

    /// One address has failed, or the name was not resolved in time.
    pub(super) fn handle_dial_failure(&mut self, key: PeerKey, error: Error) {
        let stop =
            matches!(error.kind(), ErrorKind::Refused | ErrorKind::Closed) || !self.peers[key].held;
        let dial = self.dial_of(key);
        dial.record(error);
        if stop {
            dial.untried.clear();
        }
        self.dial_next(key);
    }

    fn dial_next(&mut self, key: PeerKey) {
        let now = Instant::now();
        while let dial = self.dial_of(key)
            && now < dial.deadline
            && let Some((protocol, address)) = dial.untried.pop_front()
        {
            let left = dial.deadline - now;
            dial.patience =
                (!dial.untried.is_empty()).then(|| now + left / (dial.untried.len() as u32 + 1));
            let (expected, hello) = (dial.expected, dial.hello.clone());
            let link: Result<Box<dyn Dialled>, _> = match protocol {
                DialProtocol::Rudp => self
                    .datagrams
                    .connect(address, &self.poller)
                    .map(|link| link as _),
                _ => TcpLink::connect(address)
                    .map(|link| Box::new(link) as _)
                    .map_err(|error| unreachable_error(&error)),
            };
            match link.and_then(|link| {
                self.begin_greeting(key, link, expected, hello, |local| {
                    Handshake::dial(now, left, local)
                })
            }) {
                Ok(()) => return,
                Err(error) => self.dial_of(key).record(error),
            }
        }
        let dial = self.dial_of(key);
        let error = dial.error.take().unwrap_or_else(|| {
            Error::new(
                ErrorKind::TimedOut,
                format!("nothing answered within {:?}", dial.timeout),
            )
        });
        let error = error.context(format_args!("cannot connect to {}", dial.name));
        self.peers[key].phase = Phase::Failed(error);
        self.peers[key].other.notify();
        self.set_peer_timer(key, None);
        self.remove_if_unused(key);
    }

    /// The outcome of a dial, once it is known. On success the caller now holds the connection.
    pub(in crate::api) fn poll_dial(&mut self, key: PeerKey) -> Option<Result<Arc<Facts>, Error>> {
        let peer = &mut *self.peers[key];
        match &peer.phase {
            Phase::Resolving | Phase::Greeting(_) => None,
            Phase::Open(open) => Some(Ok(open.facts.clone())),
            Phase::Failed(error) => {
                let error = error.clone();
                peer.held = false;
                self.remove_if_unused(key);
                Some(Err(error))
            }
        }
    }

    pub(in crate::api) fn cancel_dial(&mut self, key: PeerKey) {
        if matches!(self.peers[key].phase, Phase::Open(_)) {
            return self.release(key);
        }
        self.peers[key].held = false;
        match self.peers[key].phase {
            Phase::Greeting(_) => {
                self.refuse(key, Error::new(ErrorKind::Closed, "the dialler gave up"))
            }
            _ => self.remove_if_unused(key),
        }
    }
}
