//! The UDP sockets that RUDP links share, and whom each datagram is for.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_rudp::{Acceptor, Admission, Identity, Request, addressee, refusal_for, reset_for};
use slab::Slab;

use super::{Engine, random};
use crate::link::poller::{Poller, Token};
use crate::link::rudp::socket::{Datagram, Received, UdpSocket};
use crate::link::rudp::{Mailbox, RudpLink};
use crate::link::{io_error, unreachable_error};
use crate::proto::error::{Error, ErrorKind};

const READS_PER_POLL: usize = 4;
const ERRORS_PER_POLL: usize = 64;
/// Half of the ids, so that a free one is soon drawn.
const MAX_LINKS: usize = 1 << 15;
/// Resets and refusals go out at most this often, after a burst of 100.
const ANSWER_INTERVAL: Duration = Duration::from_millis(1);
const ANSWER_BURST: u32 = 100;

struct Shared {
    socket: Arc<UdpSocket>,
    /// With the key of the listener that it serves.
    acceptor: Option<(Acceptor, usize)>,
    /// Each link's peer, and who has the link.
    links: HashMap<u16, (SocketAddr, Token)>,
    by_peer: BTreeSet<(SocketAddr, u16)>,
    answered_until: Instant,
}

#[derive(Default)]
pub(super) struct Datagrams {
    sockets: Slab<Shared>,
    received: Received,
    dropped: u64,
}

impl Datagrams {
    fn bind(&mut self, address: SocketAddr, poller: &Poller) -> Result<usize, Error> {
        let socket = UdpSocket::bind(address)
            .map_err(|error| io_error(format_args!("bind the UDP port {address}"), error))?;
        poller.add(socket.as_fd(), Token::Datagrams(self.sockets.vacant_key()))?;
        let shared = Shared {
            socket: Arc::new(socket),
            acceptor: None,
            links: HashMap::new(),
            by_peer: BTreeSet::new(),
            answered_until: Instant::now(),
        };
        Ok(self.sockets.insert(shared))
    }

    fn find(&self, wanted: impl Fn(&Shared, SocketAddr) -> bool) -> Option<usize> {
        self.sockets
            .iter()
            .find(|(_, shared)| wanted(shared, shared.socket.local_addr()))
            .map(|entry| entry.0)
    }

    /// A socket that an earlier listener's connections have kept open is used again.
    pub(super) fn listen(
        &mut self,
        address: SocketAddr,
        listener: usize,
        poller: &Poller,
    ) -> Result<usize, Error> {
        let acceptor = Acceptor::new(Instant::now(), random()?);
        let key = self
            .find(|shared, local| local == address && shared.acceptor.is_none())
            .map_or_else(|| self.bind(address, poller), Ok)?;
        self.sockets[key].acceptor = Some((acceptor, listener));
        Ok(key)
    }

    pub(super) fn stop_listening(&mut self, key: usize, poller: &Poller) {
        self.sockets[key].acceptor = None;
        self.close_if_unused(key, poller);
    }

    fn close_if_unused(&mut self, key: usize, poller: &Poller) {
        if self.sockets[key].acceptor.is_none() && self.sockets[key].links.is_empty() {
            poller.remove(self.sockets.remove(key).socket.as_fd());
        }
    }

    /// Dials from a socket that is already on the right address, a listener's included.
    pub(super) fn connect(
        &mut self,
        peer: SocketAddr,
        poller: &Poller,
    ) -> Result<Box<RudpLink>, Error> {
        let source = UdpSocket::source_for(peer).map_err(|error| unreachable_error(&error))?;
        let reaches = |local: IpAddr| {
            local == source.ip() || (local.is_unspecified() && local.is_ipv4() == peer.is_ipv4())
        };
        let key = self
            .find(|shared, local| reaches(local.ip()) && shared.links.len() < MAX_LINKS)
            .map_or_else(|| self.bind(source, poller), Ok)?;
        self.link(key, peer, source.ip(), None)
    }

    fn link(
        &self,
        key: usize,
        peer: SocketAddr,
        local: IpAddr,
        request: Option<&Request>,
    ) -> Result<Box<RudpLink>, Error> {
        let shared = &self.sockets[key];
        if shared.links.len() >= MAX_LINKS {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("a UDP socket is limited to {MAX_LINKS} connections"),
            ));
        }
        loop {
            let identity = Identity::from_random(random()?);
            if !shared.links.contains_key(&identity.id()) {
                let mailbox = Mailbox {
                    socket: key,
                    id: identity.id(),
                    peer,
                };
                return Ok(Box::new(RudpLink::new(
                    shared.socket.clone(),
                    mailbox,
                    local,
                    identity,
                    request,
                )));
            }
        }
    }

    /// Says who has a link now. Returns its socket's key.
    pub(super) fn deliver_to(&mut self, mailbox: Mailbox, holder: Token) -> usize {
        let shared = &mut self.sockets[mailbox.socket];
        shared.links.insert(mailbox.id, (mailbox.peer, holder));
        shared.by_peer.insert((mailbox.peer, mailbox.id));
        mailbox.socket
    }

    pub(super) fn forget(&mut self, mailbox: Mailbox, poller: &Poller) {
        let shared = &mut self.sockets[mailbox.socket];
        shared.links.remove(&mailbox.id);
        shared.by_peer.remove(&(mailbox.peer, mailbox.id));
        self.close_if_unused(mailbox.socket, poller);
    }

    /// Who has each link to `peer`.
    fn holders(&self, key: usize, peer: SocketAddr) -> Vec<Token> {
        let Some(shared) = self.sockets.get(key) else {
            return Vec::new();
        };
        shared
            .by_peer
            .range((peer, 0)..=(peer, u16::MAX))
            .map(|(_, id)| shared.links[id].1)
            .collect()
    }
}

impl Engine {
    pub(super) fn dropped_datagrams(&self) -> u64 {
        self.datagrams.dropped
    }

    /// Gives `offer` a link, and has its holder act if that returns `Some(true)`.
    fn offer_to(
        &mut self,
        holder: Token,
        offer: impl FnOnce(&mut RudpLink) -> Option<bool>,
    ) -> Option<bool> {
        let outcome = match holder {
            Token::Dialled(key) => offer(self.peers[key].rudp()?),
            Token::Remains(key) => offer(self.leftovers[key].remains.rudp()?),
            _ => None,
        };
        match holder {
            _ if outcome != Some(true) => {}
            Token::Dialled(key) => self.touch(key).dialled_ready = true,
            Token::Remains(key) => self.poll_leftover(key),
            _ => {}
        }
        outcome
    }

    pub(super) fn read_datagrams(&mut self, key: usize) {
        // A poll visits every hot peer. If reading did not keep pace with that, thousands of them
        // would resend faster than their answers were read.
        for _ in 0..READS_PER_POLL + self.hot.len() / 2 {
            let Some(shared) = self.datagrams.sockets.get(key) else {
                return;
            };
            let has_more = shared.socket.receive(&mut self.datagrams.received);
            if self.datagrams.received.is_empty() {
                return;
            }
            let (received, now) = (std::mem::take(&mut self.datagrams.received), Instant::now());
            for datagram in received.iter() {
                let taken = self.dispatch(key, now, &datagram);
                self.datagrams.dropped += u64::from(!taken);
            }
            self.datagrams.received = received;
            if !has_more {
                return;
            }
        }
    }

    pub(super) fn read_datagram_errors(&mut self, key: usize) {
        // What a peer sent before it died comes first.
        (0..2).for_each(|_| self.read_datagrams(key));
        for _ in 0..ERRORS_PER_POLL {
            let Some(error) = self
                .datagrams
                .sockets
                .get(key)
                .and_then(|shared| shared.socket.take_error())
            else {
                return;
            };
            let Some((peer, quoted)) = error else {
                continue;
            };
            for holder in self.datagrams.holders(key, peer) {
                self.offer_to(holder, |link| Some(link.handle_unreachable(&quoted)));
            }
        }
    }

    /// Returns whether the datagram was of any use.
    fn dispatch(&mut self, key: usize, now: Instant, datagram: &Datagram<'_>) -> bool {
        let Some(shared) = self.datagrams.sockets.get(key) else {
            return false;
        };
        let offer = |link: &mut RudpLink| link.handle_datagram(now, datagram.bytes);
        let outcome = match addressee(datagram.bytes) {
            Some(id) => shared
                .links
                .get(&id)
                .copied()
                .filter(|link| link.0 == datagram.from)
                .and_then(|link| self.offer_to(link.1, offer)),
            None => self
                .datagrams
                .holders(key, datagram.from)
                .into_iter()
                .find_map(|holder| self.offer_to(holder, offer)),
        };
        outcome.unwrap_or_else(|| self.handle_stranger(key, now, datagram))
    }

    #[cold]
    fn handle_stranger(&mut self, key: usize, now: Instant, datagram: &Datagram<'_>) -> bool {
        let shared = &mut self.datagrams.sockets[key];
        if let Some((acceptor, listener)) = &shared.acceptor {
            match acceptor.handle_request(now, datagram.from, datagram.bytes) {
                Admission::Answer(answer) => {
                    shared.socket.answer(datagram, &answer);
                    return true;
                }
                Admission::Proven(request) => {
                    let (listener, local) = (
                        *listener,
                        datagram.to.unwrap_or(shared.socket.local_addr().ip()),
                    );
                    return self
                        .datagrams
                        .link(key, datagram.from, local, Some(&request))
                        .map(|link| self.greet(listener, link))
                        .is_ok();
                }
                _ => {}
            }
        }
        let refusal = || refusal_for(datagram.bytes).filter(|_| shared.acceptor.is_none());
        if shared.answered_until < now + ANSWER_INTERVAL * ANSWER_BURST
            && let Some(answer) = reset_for(datagram.bytes).map(Vec::from).or_else(refusal)
        {
            shared.answered_until = shared.answered_until.max(now) + ANSWER_INTERVAL;
            shared.socket.answer(datagram, &answer);
        }
        false
    }
}
