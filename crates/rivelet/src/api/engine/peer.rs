//! One connection, from the start of its handshake to the moment that nobody needs it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rivelet_blob::Incarnation;
use rivelet_core::Pool;
use rivelet_core::drive::Signal;

use super::counting::Meter;
use super::dialling::DialKey;
use super::inboxes::Member;
use super::{Engine, Timer};
use crate::link::Armed;
use crate::link::poller::Poller;
use crate::link::rudp::RudpLink;
use crate::link::setup::Setup;
use crate::link::wire::Wire;
use crate::proto::path::Path;
use crate::proto::session::{Changes, Session};
use crate::proto::settings::Limits;

pub(in crate::api) type PeerKey = usize;

/// What never changes about a connection.
#[derive(Debug)]
pub(in crate::api) struct Facts {
    pub(in crate::api) peer: Incarnation,
    pub(in crate::api) hello: Vec<u8>,
    pub(in crate::api) local_addr: SocketAddr,
    pub(in crate::api) peer_addr: SocketAddr,
    pub(in crate::api) limits: Limits,
    pub(in crate::api) path: Path,
    pub(in crate::api) pool: Pool,
}

/// How hard to look for a peer's work.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Look {
    /// A socket is left alone unless it is known to have work.
    IfReady,
    Once,
    /// It is the only hot peer, so its link may spin for a moment.
    Spin,
}

#[derive(Clone, Copy)]
pub(super) enum Origin {
    Dialled(DialKey),
    Accepted {
        port: usize,
        at: Instant,
        asked: bool,
    },
}

pub(super) enum Phase {
    /// Its handshake has not begun, or has failed.
    Unlinked,
    Greeting(Box<Setup>),
    Open(Box<Open>),
}

pub(super) struct Open {
    pub(super) session: Session,
    /// Gone once the session has ended.
    pub(super) wire: Option<Wire>,
    pub(super) facts: Arc<Facts>,
    /// By transfer id.
    pub(super) transfers: Vec<Signal>,
    /// Later connections have higher ones.
    pub(super) serial: u64,
    /// Sends that found the link without room.
    pub(super) backlog: u32,
    pub(super) meter: Meter,
}

pub(super) struct Peer {
    pub(super) phase: Phase,
    pub(super) origin: Origin,
    /// Tells it from other peers that have had its key.
    pub(super) nonce: [u8; 16],
    /// Whether a handle, a `connect` call or an accept queue refers to it.
    pub(super) held: bool,
    /// While it is hot: whether it was counted as a socket.
    pub(super) heat: Option<bool>,
    /// While it is hot: its index in the list of those that are.
    pub(super) hot_index: usize,
    /// Whether it has done anything since the last cooling.
    pub(super) active: bool,
    /// Whether it is hot only because a descriptor was ready, and has not been polled since.
    pub(super) is_roused: bool,
    /// Whether the dialled link may have something to read.
    pub(super) dialled_ready: bool,
    /// The shared socket that its dialled link is on, if that is RUDP.
    pub(super) udp: Option<usize>,
    pub(super) timer: Option<Instant>,
    pub(super) member: Option<Member>,
    pub(super) readable: Signal,
    pub(super) writable: Signal,
    pub(super) other: Signal,
}

impl Peer {
    pub(super) fn new(origin: Origin) -> Box<Self> {
        Box::new(Self {
            phase: Phase::Unlinked,
            held: false,
            origin,
            nonce: [0; 16],
            heat: None,
            hot_index: 0,
            active: false,
            is_roused: false,
            dialled_ready: false,
            udp: None,
            timer: None,
            member: None,
            readable: Signal::default(),
            writable: Signal::default(),
            other: Signal::default(),
        })
    }

    #[inline]
    pub(super) fn open(&mut self) -> &mut Open {
        match &mut self.phase {
            Phase::Open(open) => open,
            _ => unreachable!("a handle is made only for a connection that opened"),
        }
    }

    pub(super) fn rudp(&mut self) -> Option<&mut RudpLink> {
        match &mut self.phase {
            Phase::Greeting(setup) => setup.wire.rudp(),
            Phase::Open(open) => open.wire.as_mut()?.rudp(),
            Phase::Unlinked => None,
        }
    }

    pub(super) fn is_socket(&self) -> bool {
        match &self.phase {
            Phase::Greeting(_) => true,
            Phase::Open(open) => open.wire.as_ref().is_some_and(Wire::is_socket),
            Phase::Unlinked => false,
        }
    }

    pub(super) fn is_transferring(&self) -> bool {
        matches!(&self.phase, Phase::Open(open) if open.wire.is_some() && open.session.is_transferring())
    }

    /// A fabric's descriptor stays readable until it is armed again. Counting that as activity would
    /// keep a peer hot for as long as any other is busy. Returns whether the peer is hot and open.
    pub(super) fn mute_if_hot(&mut self, poller: &Poller) -> bool {
        let Phase::Open(open) = &mut self.phase else {
            return false;
        };
        let wire = open.wire.as_mut().filter(|_| self.heat.is_some());
        wire.map(|wire| wire.mute(poller)).is_some()
    }

    pub(super) fn arm(&mut self, poller: &Poller) -> Armed {
        if self.udp.is_some() {
            // Under a fabric the dialled link carries no heartbeats, which would show a death.
            let is_content = |open: &Open| !open.session.expects_answer() && self.is_socket();
            let expecting = !matches!(&self.phase, Phase::Open(open) if is_content(open));
            self.rudp()
                .into_iter()
                .for_each(|link| link.set_expecting(expecting));
        }
        let armed = match &mut self.phase {
            Phase::Greeting(setup) => setup
                .wire
                .arm(poller, setup.handshake.is_probing())
                .map_err(|error| setup.handshake.fail(error)),
            Phase::Open(open) => match &mut open.wire {
                Some(wire) if open.session.may_transmit() && wire.has_room() => Ok(Armed::Ready),
                Some(wire) => wire
                    .arm(poller, true)
                    .map_err(|error| wire.fail(&mut open.session, error)),
                None => Ok(Armed::Readable),
            },
            Phase::Unlinked => Ok(Armed::Readable),
        };
        // The next poll acts on a failure.
        armed.unwrap_or(Armed::Ready)
    }
}

impl Engine {
    /// Polls one peer.
    #[inline(always)]
    pub(super) fn drive(&mut self, key: PeerKey, look: Look) -> bool {
        let peer = &mut *self.peers[key];
        // A link on a shared socket makes no system call to look.
        let crowded = look == Look::IfReady && peer.udp.is_none();
        let ready = std::mem::take(&mut peer.dialled_ready);
        let Phase::Open(open) = &mut peer.phase else {
            return self.drive_greeting(key, ready || !crowded);
        };
        let Open {
            session,
            wire: Some(wire),
            ..
        } = &mut **open
        else {
            return false;
        };

        let mut progress = false;
        if !crowded || ready || !wire.is_socket() || !wire.has_room() {
            let tries = if look == Look::Spin && !session.may_transmit() {
                64
            } else {
                1
            };
            progress = wire.receive(session, &mut self.leases, ready, tries);
        }
        if session.may_transmit() {
            progress |= wire.transmit(session, &mut self.leases, &mut self.frame, |_| true);
        }
        if !progress && !session.has_changes() {
            return false;
        }
        peer.active = true;
        self.settle(key);
        true
    }

    #[inline(never)]
    pub(super) fn drive_once(&mut self, key: PeerKey) {
        self.drive(key, Look::Once);
    }

    /// Polls a peer that was cold. A heartbeat leaves it cold, and is no progress: otherwise idle peers
    /// would slow a busy one, and keep an idle endpoint spinning.
    #[inline(never)]
    pub(super) fn drive_roused(&mut self, key: PeerKey, look: Look) -> bool {
        self.peers[key].is_roused = false;
        let before = self.calm_mark(key);
        let progress = self.drive(key, look);
        let is_heartbeat = progress && before.is_some() && self.calm_mark(key) == before;
        progress && !(is_heartbeat && self.cool(key) < Armed::Stalled)
    }

    fn calm_mark(&self, key: PeerKey) -> Option<(u32, u64)> {
        match &self.peers.get(key)?.phase {
            Phase::Open(open) if open.wire.is_some() => open.session.calm_mark(),
            _ => None,
        }
    }

    /// Tells waiters what has changed in a session, and acts on its end.
    #[inline(always)]
    pub(super) fn settle(&mut self, key: PeerKey) {
        let peer = &mut *self.peers[key];
        let Changes {
            readable,
            writable,
            other,
        } = peer.open().session.take_changes();
        if writable {
            peer.writable.notify();
            peer.open().end_stall_if_over();
        }
        if readable {
            peer.readable.notify();
            if peer.member.is_some() {
                self.give_turn(key);
            }
        }
        if other {
            self.settle_rest(key);
        }
        self.notify_changed_leases();
    }

    #[inline(never)]
    fn settle_rest(&mut self, key: PeerKey) {
        match self.session(key).poll_timeout() {
            None => self.wind_up(key),
            at if at != self.peers[key].timer => self.set_peer_timer(key, at),
            _ => {}
        }
        let peer = &mut *self.peers[key];
        peer.other.notify();
        let open = peer.open();
        while let Some(id) = open.session.poll_finished_transfer() {
            open.transfers[id.0].notify();
        }
        self.remove_if_unused(key);
    }

    pub(super) fn remove_if_unused(&mut self, key: PeerKey) {
        let peer = &mut *self.peers[key];
        let over = match &peer.phase {
            Phase::Open(open) => open.wire.is_none() && open.session.has_no_transfers(),
            Phase::Greeting(_) => false,
            Phase::Unlinked => true,
        };
        if over && !peer.held {
            self.timers.set(Timer::Peer(key), &mut peer.timer, None);
            self.chill(key);
            if let Phase::Open(open) = &mut self.peers.remove(key).phase {
                self.totals.departed.add(open.traffic());
            }
        }
    }

    pub(super) fn set_peer_timer(&mut self, key: PeerKey, at: Option<Instant>) {
        self.timers
            .set(Timer::Peer(key), &mut self.peers[key].timer, at);
    }

    /// Returns whether there was more to it than a heartbeat.
    pub(super) fn handle_peer_timer(&mut self, key: PeerKey, now: Instant) -> bool {
        let was_cold = self.peers[key].heat.is_none();
        let begun = |mark: Option<(u32, u64)>| mark.map(|(_, messages)| messages);
        let before = begun(self.calm_mark(key)).filter(|_| was_cold);
        self.run_peer_timer(key, now);
        let is_heartbeat = before.is_some() && begun(self.calm_mark(key)) == before;
        !(is_heartbeat && self.cool(key) < Armed::Stalled)
    }

    fn run_peer_timer(&mut self, key: PeerKey, now: Instant) {
        let peer = self.touch(key);
        peer.timer = None;
        peer.dialled_ready = true;
        if !matches!(peer.phase, Phase::Open(_)) {
            self.set_greeting_timer(key);
            self.drive_greeting(key, true);
            return;
        }
        // What has arrived counts before the silence does: this process may have been stopped.
        self.drive_once(key);
        if let Some(peer) = self.peers.get_mut(key) {
            let open = peer.open();
            if open.session.has_no_transfers() {
                open.transfers = Vec::new();
            }
            open.wire.iter_mut().for_each(Wire::shrink);
            let session = &mut open.session;
            session.handle_timeout(now);
            let next = session.poll_timeout();
            self.set_peer_timer(key, next);
            self.drive_once(key);
        }
    }
}
