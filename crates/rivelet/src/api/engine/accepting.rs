//! Listening ports, and who is let in through them.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use rivelet_blob::Incarnation;
use rivelet_core::drive::{Signal, after_unlock};

use super::peer::{Origin, Peer, Phase};
use super::{Engine, Facts, PeerKey, Timer};
use crate::link::poller::Token;
use crate::link::tcp::TcpPort;
use crate::link::{Dialled, io_error, is_out_of_descriptors};
use crate::proto::error::{Error, ErrorKind, Reason};
use crate::proto::handshake::{Handshake, Local};

const ACCEPTS_PER_POLL: usize = 16;
/// How long a port rests after a failure such as running out of descriptors, so as not to spin.
const REST: Duration = Duration::from_millis(100);

/// A connection that waits for `accept`.
pub(in crate::api) type Admission = (PeerKey, Arc<Facts>);

/// A dialler whose hello awaits a verdict.
pub(in crate::api) struct Candidate {
    pub(in crate::api) ticket: (PeerKey, [u8; 16]),
    pub(in crate::api) incarnation: Incarnation,
    pub(in crate::api) address: SocketAddr,
    pub(in crate::api) hello: Vec<u8>,
}

/// Runs without the lock, and must answer through [`Engine::handle_verdict`].
pub(in crate::api) type Gate = Arc<dyn Fn(Candidate) + Send + Sync>;

pub(super) struct Port {
    /// Gone once the port is closed.
    socket: Option<TcpPort>,
    /// The UDP socket at the same address, if RUDP is allowed.
    udp: Option<usize>,
    hello: Vec<u8>,
    /// The addresses at which it is bound.
    addresses: Vec<SocketAddr>,
    gate: Option<Gate>,
    queue: (Sender<Admission>, Receiver<Admission>),
    arrived: Signal,
    resting_until: Option<Instant>,
}

impl Engine {
    pub(in crate::api) fn add_port(
        &mut self,
        socket: TcpPort,
        udp: Option<SocketAddr>,
        hello: Vec<u8>,
        addresses: Vec<SocketAddr>,
        gate: Option<&Gate>,
    ) -> Result<(usize, Receiver<Admission>), Error> {
        self.check_running()?;
        let key = self.ports.vacant_key();
        self.poller.add(socket.as_fd(), Token::Listener(key))?;
        let udp = udp
            .map(|address| self.datagrams.listen(address, key, &self.poller))
            .transpose()?;
        // `consider_hello` is what bounds it.
        let queue = crossbeam_channel::unbounded();
        let accepted = queue.1.clone();
        let port = Port {
            socket: Some(socket),
            udp,
            hello,
            addresses,
            gate: gate.cloned(),
            queue,
            arrived: Signal::default(),
            resting_until: None,
        };
        Ok((self.ports.insert(port), accepted))
    }

    pub(in crate::api) fn port_is_open(&self, key: usize) -> bool {
        self.ports[key].socket.is_some()
    }

    pub(in crate::api) fn arrived(&mut self, key: usize) -> &mut Signal {
        &mut self.ports[key].arrived
    }

    /// Closes the socket and turns away everyone who has not been accepted.
    pub(super) fn close_port(&mut self, key: usize) {
        let port = &mut self.ports[key];
        let Some(socket) = port.socket.take() else {
            return;
        };
        self.poller.remove(socket.as_fd());
        self.timers
            .set(Timer::Listener(key), &mut port.resting_until, None);
        port.udp
            .into_iter()
            .for_each(|udp| self.datagrams.stop_listening(udp, &self.poller));
        port.arrived.notify();
        let gate = port.gate.take();
        after_unlock(move || drop(gate));

        let reason = Reason::new(0, "the listener has closed");
        for (peer, _) in Vec::from_iter(port.queue.1.try_iter()) {
            self.with_session(peer, |session| session.abort(reason.clone()));
            self.release(peer);
        }
        for (_, peer) in self.handshakes.clone() {
            if matches!(self.peers[peer].origin, Origin::Accepted { port, .. } if port == key) {
                self.refuse(
                    peer,
                    Error::with_reason(ErrorKind::Refused, "refused", reason.clone()),
                );
            }
        }
    }

    pub(in crate::api) fn remove_port(&mut self, key: usize) {
        self.close_port(key);
        self.ports.remove(key);
    }

    pub(super) fn accept_sockets(&mut self, key: usize) {
        for round in 0..ACCEPTS_PER_POLL {
            let Some(socket) = &self.ports[key].socket else {
                return;
            };
            match socket.accept() {
                Ok(link) => self.greet(key, Box::new(link)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::ConnectionAborted | io::ErrorKind::NotConnected
                    ) => {}
                // Without a descriptor it fails even if nobody waits. The poller will say if one does.
                Err(_) if round > 0 => return,
                Err(error) if is_out_of_descriptors(&error) && self.free_descriptors() => return,
                Err(error) => return self.rest_port(key, error),
            }
        }
    }

    fn rest_port(&mut self, key: usize, error: io::Error) {
        self.warnings.warn(
            "the listener waits",
            &io_error("accept a connection", error),
        );
        let port = &mut self.ports[key];
        if let Some(socket) = &port.socket {
            self.poller.remove(socket.as_fd());
            let until = Some(Instant::now() + REST);
            self.timers
                .set(Timer::Listener(key), &mut port.resting_until, until);
        }
    }

    pub(super) fn resume_port(&mut self, key: usize) {
        let port = &mut self.ports[key];
        let failed = port.socket.as_ref().is_some_and(|socket| {
            self.poller
                .add(socket.as_fd(), Token::Listener(key))
                .is_err()
        });
        self.timers.set(
            Timer::Listener(key),
            &mut port.resting_until,
            failed.then(|| Instant::now() + REST),
        );
    }

    pub(super) fn greet(&mut self, port: usize, link: Box<dyn Dialled>) {
        let at = Instant::now();
        let key = self.peers.insert(Peer::new(Origin::Accepted {
            port,
            at,
            asked: false,
        }));
        let Port {
            hello, addresses, ..
        } = &self.ports[port];
        let (hello, addresses) = (hello.clone(), addresses.clone());
        let timeout = self.settings.connect_timeout;
        match self.begin_greeting(key, link, |local| {
            Handshake::listen(
                at,
                timeout,
                Local {
                    hello,
                    addresses,
                    ..local
                },
            )
        }) {
            Ok(()) => {
                self.handshakes.insert((at, key));
                self.limit_handshakes();
            }
            Err(error) => {
                self.warnings.warn("cannot accept a connection", &error);
                self.remove_if_unused(key);
            }
        }
    }

    /// Decides on a hello that has just arrived, or has the listener's gate do so.
    pub(super) fn consider_hello(&mut self, key: PeerKey) {
        let peer = &mut *self.peers[key];
        let (
            Phase::Greeting(setup),
            Origin::Accepted {
                port,
                asked: asked @ false,
                ..
            },
        ) = (&peer.phase, &mut peer.origin)
        else {
            return;
        };
        let Some((incarnation, hello)) = setup.handshake.awaited_verdict() else {
            return;
        };
        *asked = true;
        let candidate = Candidate {
            ticket: (key, peer.nonce),
            incarnation,
            address: setup.wire.addresses().1,
            hello: hello.to_vec(),
        };
        let (port, backlog) = (&self.ports[*port], self.settings.accept_backlog);
        let room = if port.queue.1.len() >= backlog {
            Err(Error::new(
                ErrorKind::Limit,
                format!("the listener already has {backlog} connections waiting to be accepted"),
            ))
        } else {
            self.check_connection_limit()
        };
        match port.gate.clone() {
            Some(gate) if room.is_ok() => after_unlock(move || gate(candidate)),
            _ => self.handle_verdict(candidate.ticket, room),
        }
    }

    pub(in crate::api) fn handle_verdict(
        &mut self,
        (key, nonce): (PeerKey, [u8; 16]),
        verdict: Result<(), Error>,
    ) {
        if let Some(peer) = self.peers.get_mut(key).filter(|peer| peer.nonce == nonce)
            && let Phase::Greeting(setup) = &mut peer.phase
        {
            setup.handshake.handle_verdict(verdict);
            self.drive_greeting(key, true);
        }
    }

    pub(super) fn hand_to_listener(&mut self, port: usize, key: PeerKey, facts: Arc<Facts>) {
        self.peers[key].held = true;
        let port = &mut self.ports[port];
        port.queue
            .0
            .send((key, facts))
            .expect("the port holds a receiver");
        port.arrived.notify();
    }
}
