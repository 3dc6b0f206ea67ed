//! All that an endpoint keeps behind its lock, and the polling that moves it on.
//!
//! A peer is *hot* while it has been busy lately, and is then polled directly. Any other is armed,
//! and is looked at only when the poller reports it.

mod accepting;
mod counting;
mod crowding;
mod datagrams;
mod dial_failures;
mod dialling;
mod ending;
mod greeting;
mod inboxes;
mod lending;
mod peer;
mod traffic;
mod warnings;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rivelet_blob::{Incarnation, LeaseId};
use rivelet_core::Pool;
use rivelet_core::drive::{Arm, Source, Sweep};
use slab::Slab;

use self::accepting::Port;
pub(super) use self::accepting::{Admission, Candidate, Gate};
use self::counting::Totals;
use self::datagrams::Datagrams;
use self::dialling::Dials;
pub(super) use self::dialling::{DialKey, DialRequest};
pub use self::ending::ShutdownReport;
use self::ending::{Closing, Leftover};
use self::inboxes::Rota;
use self::lending::LeaseWatch;
pub(super) use self::peer::{Facts, PeerKey};
use self::peer::{Look, Peer};
use self::warnings::Warnings;
use super::builder::Settings;
use crate::link::Armed;
use crate::link::poller::{Poller, Token};
use crate::link::routes::Fabrics;
use crate::proto::budget::Budget;
use crate::proto::error::{Error, ErrorKind};
use crate::proto::leases::Leases;
use crate::proto::port::MAX_FRAME;

/// A peer that does nothing for between one and two of these is armed.
const COOLING: Duration = Duration::from_millis(1);

pub(super) type Driver = rivelet_core::drive::Driver<Engine>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Peer(PeerKey),
    Dial(DialKey),
    Listener(usize),
    Leftover(usize),
    Expiry(LeaseId),
    Reclaim(LeaseId),
    Shutdown,
}

#[derive(Default)]
struct Timers(BTreeSet<(Instant, Timer)>);

impl Timers {
    /// Moves or removes `timer`, whose owner keeps its time in `slot`.
    fn set(&mut self, timer: Timer, slot: &mut Option<Instant>, at: Option<Instant>) {
        if let Some(old) = std::mem::replace(slot, at) {
            self.0.remove(&(old, timer));
        }
        self.0.extend(at.map(|at| (at, timer)));
    }

    fn next(&self) -> Option<Instant> {
        self.0.first().map(|entry| entry.0)
    }
}

pub(super) struct Engine {
    settings: Settings,
    incarnation: Incarnation,
    poller: Poller,
    fabrics: Fabrics,
    pool: Pool,
    budget: Budget,
    timers: Timers,
    started: Instant,

    peers: Slab<Box<Peer>>,
    hot: Vec<PeerKey>,
    /// How many hot peers cost a system call to poll. Past one, the poller is cheaper.
    hot_sockets: usize,
    next_cooling: Instant,
    /// Live connections by the peer's incarnation, and then by their serial numbers.
    by_peer: BTreeMap<(Incarnation, u64), PeerKey>,
    /// How many connections have ever opened.
    opened: u64,
    connections: usize,

    dials: Dials,
    ports: Slab<Port>,
    /// Handshakes on accepted sockets, oldest first.
    handshakes: BTreeSet<(Instant, PeerKey)>,
    datagrams: Datagrams,
    leftovers: Slab<Leftover>,
    /// The leftovers that are only the sockets of failed handshakes.
    refused_sockets: BTreeSet<usize>,
    leases: Leases,
    lease_watches: HashMap<LeaseId, LeaseWatch>,
    inboxes: Slab<Rota>,
    totals: Totals,
    warnings: Warnings,
    closing: Option<Closing>,

    frame: Vec<u8>,
    ready: Vec<Token>,
}

/// Bytes from the operating system's secure source.
fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot get random bytes: {error}")))?;
    Ok(bytes)
}

impl Engine {
    pub(super) fn new(settings: Settings, pool: Pool) -> Result<Self, Error> {
        Ok(Self {
            incarnation: Incarnation::new(u64::from_le_bytes(random()?)),
            poller: Poller::new()?,
            fabrics: Fabrics::new(
                settings.transports.clone(),
                settings.fabric.clone(),
                settings.max_pinned,
            ),
            budget: Budget::new(settings.receive_budget(), settings.limits.max_message),
            settings,
            pool,
            timers: Timers::default(),
            started: Instant::now(),
            peers: Slab::new(),
            hot: Vec::new(),
            hot_sockets: 0,
            next_cooling: Instant::now(),
            by_peer: BTreeMap::new(),
            opened: 0,
            connections: 0,
            dials: Dials::default(),
            ports: Slab::new(),
            handshakes: BTreeSet::new(),
            datagrams: Datagrams::default(),
            leftovers: Slab::new(),
            refused_sockets: BTreeSet::new(),
            leases: Leases::default(),
            lease_watches: HashMap::new(),
            inboxes: Slab::new(),
            totals: Totals::default(),
            warnings: Warnings::default(),
            closing: None,
            frame: Vec::with_capacity(MAX_FRAME),
            ready: Vec::new(),
        })
    }

    pub(super) fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    fn check_running(&self) -> Result<(), Error> {
        match self.closing {
            Some(_) => Err(Error::new(
                ErrorKind::Closed,
                "the endpoint has been shut down",
            )),
            None => Ok(()),
        }
    }

    /// Makes a peer hot, because something is expected of it.
    #[inline]
    fn touch(&mut self, key: PeerKey) -> &mut Peer {
        let peer = &mut *self.peers[key];
        peer.active = true;
        if peer.heat.is_none() {
            std::hint::cold_path();
            let is_socket = peer.is_socket();
            peer.heat = Some(is_socket);
            self.hot_sockets += usize::from(is_socket);
            peer.hot_index = self.hot.len();
            self.hot.push(key);
        }
        peer
    }

    /// Makes a peer hot for what may be only a heartbeat.
    fn rouse(&mut self, key: PeerKey) -> &mut Peer {
        let was_cold = self.peers[key].heat.is_none();
        let peer = self.touch(key);
        peer.is_roused |= was_cold;
        peer
    }

    /// Takes a peer off the hot list without arming it.
    fn chill(&mut self, key: PeerKey) {
        if let Some(is_socket) = self.peers[key].heat.take() {
            self.hot_sockets -= usize::from(is_socket);
            let at = self.peers[key].hot_index;
            self.hot.swap_remove(at);
            if let Some(&moved) = self.hot.get(at) {
                self.peers[moved].hot_index = at;
            }
        }
    }

    /// Calls `visit` for each hot peer. Going backwards lets it chill the one that it is given.
    #[inline]
    fn each_hot(&mut self, mut visit: impl FnMut(&mut Self, PeerKey)) {
        for at in (0..self.hot.len()).rev() {
            if let Some(&key) = self.hot.get(at) {
                visit(self, key);
            }
        }
    }

    /// Acts on what the poller reports, and returns whether it reported anything.
    fn collect_events(&mut self) -> bool {
        let mut ready = std::mem::take(&mut self.ready);
        self.poller.collect(&mut ready);
        let any = !ready.is_empty();
        for token in ready.drain(..) {
            match token {
                Token::Dialled(key) if self.peers.contains(key) => {
                    self.rouse(key).dialled_ready = true
                }
                Token::Routed(key) if self.peers.contains(key) => {
                    let is_muted = self.peers[key].mute_if_hot(&self.poller);
                    if !is_muted {
                        self.rouse(key);
                    }
                }
                Token::Listener(key) if self.ports.contains(key) => self.accept_sockets(key),
                Token::Remains(key) if self.leftovers.contains(key) => self.poll_leftover(key),
                Token::Datagrams(key) => self.read_datagrams(key),
                Token::DatagramErrors(key) => self.read_datagram_errors(key),
                _ => {}
            }
        }
        self.ready = ready;
        any
    }

    fn run_timers(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Some(&(at, timer)) = self.timers.0.first()
            && at <= now
        {
            self.timers.0.pop_first();
            any |= !matches!(timer, Timer::Peer(_));
            match timer {
                Timer::Peer(key) => any |= self.handle_peer_timer(key, now),
                Timer::Dial(key) => self.advance_dial(key),
                Timer::Listener(key) => self.resume_port(key),
                Timer::Leftover(key) => self.poll_leftover(key),
                Timer::Expiry(lease) => self.expire(lease),
                Timer::Reclaim(lease) => self.notify_lease(lease),
                Timer::Shutdown => self.abort_everything(),
            }
        }
        any
    }

    /// Arms a hot peer, which then stops being hot unless it has work.
    fn cool(&mut self, key: PeerKey) -> Armed {
        let armed = self.peers[key].arm(&self.poller);
        match armed {
            Armed::Readable | Armed::ReadableOrWritable => {
                self.chill(key);
                let peer = &mut *self.peers[key];
                if let Some(at) = peer.rudp().and_then(|link| link.deadline())
                    && peer.timer.is_none_or(|timer| at < timer)
                {
                    self.set_peer_timer(key, Some(at));
                }
            }
            Armed::Stalled | Armed::Ready => self.peers[key].dialled_ready = true,
        }
        armed
    }

    #[inline(never)]
    fn poll_all(&mut self, sweep: Sweep) -> bool {
        let look = if self.hot_sockets > 1 {
            Look::IfReady
        } else {
            Look::Once
        };
        if look == Look::IfReady || sweep == Sweep::All {
            self.collect_events();
        } else if self.hot_sockets == 1 {
            let socket = self
                .hot
                .iter()
                .map(|&key| &self.peers[key])
                .find(|peer| peer.heat == Some(true))
                .and_then(|peer| peer.udp);
            socket
                .into_iter()
                .for_each(|socket| self.read_datagrams(socket));
        }
        let mut progress = false;
        self.each_hot(|engine, key| {
            progress |= match engine.peers[key].is_roused {
                true => engine.drive_roused(key, look),
                false => engine.drive(key, look),
            }
        });
        (sweep == Sweep::All && self.sweep()) || progress
    }

    /// Lets each session that the budget has woken ask again, or give something back.
    #[cold]
    fn serve_budget(&mut self) {
        let now = Instant::now();
        while let Some(key) = self.budget.poll_woken() {
            self.with_session(key.0, |session| session.handle_budget(now));
        }
    }

    fn sweep(&mut self) -> bool {
        let now = Instant::now();
        if now >= self.next_cooling {
            self.next_cooling = now + COOLING;
            self.each_hot(|engine, key| {
                if !std::mem::take(&mut engine.peers[key].active) {
                    engine.cool(key);
                }
            });
        }
        self.run_timers(now)
    }
}

impl Source for Engine {
    #[inline]
    fn poll(&mut self, sweep: Sweep) -> bool {
        if self.budget.has_woken() {
            self.serve_budget();
        }
        if let [only] = self.hot[..]
            && sweep != Sweep::All
            && self.hot_sockets == 0
        {
            let look = if sweep == Sweep::Hot {
                Look::Spin
            } else {
                Look::Once
            };
            return self.drive(only, look);
        }
        self.poll_all(sweep)
    }

    fn arm(&mut self) -> Arm {
        let mut worst = Armed::Readable;
        self.each_hot(|engine, key| worst = worst.max(engine.cool(key)));
        // A reactor that is edge-triggered would not report what is ready already.
        if worst == Armed::Ready || self.collect_events() || self.budget.has_woken() {
            Arm::Ready
        } else if worst == Armed::Stalled {
            Arm::Stalled
        } else {
            Arm::Sleep(self.timers.next())
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    #[inline]
    fn polls_per_turn(&self) -> u32 {
        match (self.hot_sockets, self.hot.len()) {
            (0, 1) => 4,
            (0, 0) => 32,
            (0, links) => (32 / links).max(1) as u32,
            _ => 2,
        }
    }

    fn is_transferring(&self) -> bool {
        self.hot
            .iter()
            .any(|&key| self.peers[key].is_transferring())
    }

    fn is_settled(&self) -> bool {
        self.peers.is_empty() && self.leftovers.is_empty()
    }
}
