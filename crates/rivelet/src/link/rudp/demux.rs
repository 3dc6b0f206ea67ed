//! A UDP socket that many links share, and which of them each datagram is for.
//!
//! Its locks are taken under the endpoint's, so nobody waits for them. The order is `received`, then
//! `table`, then a link's state.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rivelet_proto::{Error, ErrorKind};
use rivelet_rudp::{
    Acceptor, Admission, Identity, Request, addressee, refusal_for, reset_for, sender,
    sender_of_quoted,
};

use super::link::{Delivery, LinkState, RudpLink};
use super::socket::{Datagram, ErrorEntry, Received, UdpSocket};
use crate::link::os::random;
use crate::link::poller::{Demultiplexer, Poller, Token};
use crate::link::rate_limiter::RateLimiter;

const READS_PER_POLL: usize = 4;
const ERRORS_PER_POLL: usize = 64;
/// Half of the ids, so that a free one is soon drawn.
const MAX_LINKS: usize = 1 << 15;
/// The most requests that wait for the listener. A dialler whose request is dropped asks again.
const MAX_PENDING: usize = 4096;
/// Resets and refusals go out at most this often, after a burst.
const ANSWER_INTERVAL: Duration = Duration::from_millis(1);
const ANSWER_BURST: u32 = 100;

/// What all the sockets of an endpoint have in common.
pub(super) struct Common {
    poller: Poller,
    received: Mutex<Received>,
    dropped: AtomicU64,
}

impl Common {
    pub(super) fn new(poller: &Poller) -> Self {
        Self {
            poller: poller.clone(),
            received: Mutex::default(),
            dropped: 0.into(),
        }
    }

    pub(super) fn dropped_datagrams(&self) -> u64 {
        self.dropped.load(Relaxed)
    }
}

/// It stays open for as long as a link or an acceptor has it.
pub(super) struct SharedSocket {
    socket: UdpSocket,
    common: Arc<Common>,
    poller_key: OnceLock<usize>,
    table: Mutex<Table>,
}

/// The far end of a link: an address, and the id that the link has there.
type Remote = (SocketAddr, u16);

struct Entry {
    peer: SocketAddr,
    /// A dialler learns it from the response.
    peer_id: Option<u16>,
    state: Arc<Mutex<LinkState>>,
}

struct Listening {
    acceptor: Acceptor,
    /// Requests that brought their cookie back, each with the local address that it came to.
    pending: BTreeMap<Remote, (Request, IpAddr)>,
    token: Option<Token>,
}

struct Table {
    /// By the id that the link has here.
    links: HashMap<u16, Entry>,
    /// The same ids, for requests, resets and ICMP errors, which name only the far end.
    by_remote: BTreeSet<(Remote, u16)>,
    listening: Option<Listening>,
    answers: RateLimiter,
}

impl Table {
    fn links_to(&self, remote: Remote) -> impl Iterator<Item = u16> {
        let found = self.by_remote.range((remote, 0)..=(remote, u16::MAX));
        found.map(|&(_, id)| id)
    }
}

impl SharedSocket {
    pub(super) fn bind(address: SocketAddr, common: &Arc<Common>) -> io::Result<Arc<Self>> {
        let this = Arc::new(Self {
            socket: UdpSocket::bind(address)?,
            common: common.clone(),
            poller_key: OnceLock::new(),
            table: Mutex::new(Table {
                links: HashMap::new(),
                by_remote: BTreeSet::new(),
                listening: None,
                answers: RateLimiter::new(ANSWER_INTERVAL, ANSWER_BURST),
            }),
        });
        let reader: Weak<Self> = Arc::downgrade(&this);
        let key = common.poller.add_shared(this.socket.as_fd(), reader)?;
        this.poller_key.get_or_init(|| key);
        Ok(this)
    }

    pub(super) fn socket(&self) -> &UdpSocket {
        &self.socket
    }

    pub(super) fn has_room_for_link(&self) -> bool {
        self.table.lock().links.len() < MAX_LINKS
    }

    /// Dials, or with a `request`, answers.
    pub(super) fn add_link(
        self: &Arc<Self>,
        peer: SocketAddr,
        local: IpAddr,
        request: Option<&Request>,
    ) -> Result<RudpLink, Error> {
        let mut table = self.table.lock();
        if table.links.len() >= MAX_LINKS {
            let text = format!("a UDP socket is limited to {MAX_LINKS} connections");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        let identity = loop {
            let identity = Identity::from_random(random()?);
            if !table.links.contains_key(&identity.id()) {
                break identity;
            }
        };
        let id = identity.id();
        let state = LinkState::new(self.socket.config(), identity, request);
        let peer_id = state.peer_id();
        let state = Arc::new(Mutex::new(state));
        let entry = Entry {
            peer,
            peer_id,
            state: state.clone(),
        };
        table.links.insert(id, entry);
        if let Some(peer_id) = peer_id {
            table.by_remote.insert(((peer, peer_id), id));
        }
        Ok(RudpLink::new(self.clone(), state, id, peer, local))
    }

    pub(super) fn remove_link(&self, id: u16) {
        let mut table = self.table.lock();
        if let Some(entry) = table.links.remove(&id)
            && let Some(peer_id) = entry.peer_id
        {
            table.by_remote.remove(&((entry.peer, peer_id), id));
        }
    }

    /// Returns whether it began to listen, which it does not if it already was.
    pub(super) fn start_listening(&self, cookie_secret: [u8; 16]) -> bool {
        let listening = &mut self.table.lock().listening;
        let was_free = listening.is_none();
        listening.get_or_insert_with(|| Listening {
            acceptor: Acceptor::new(Instant::now(), cookie_secret),
            pending: BTreeMap::new(),
            token: None,
        });
        was_free
    }

    pub(super) fn stop_listening(&self) {
        self.table.lock().listening = None;
    }

    pub(super) fn watch_requests(&self, token: Option<Token>) {
        if let Some(listening) = &mut self.table.lock().listening {
            listening.token = token;
            if let Some(token) = token.filter(|_| !listening.pending.is_empty()) {
                self.common.poller.notify(token);
            }
        }
    }

    pub(super) fn pending_requests(&self) -> usize {
        let table = self.table.lock();
        table.listening.as_ref().map_or(0, |it| it.pending.len())
    }

    pub(super) fn accept(self: &Arc<Self>) -> Option<Result<RudpLink, Error>> {
        let next = self.table.lock().listening.as_mut()?.pending.pop_first();
        let ((peer, _), (request, local)) = next?;
        Some(self.add_link(peer, local, Some(&request)))
    }

    /// Reads for a link that is being polled, and so need not be notified.
    pub(super) fn read_for(&self, id: u16) {
        self.read(READS_PER_POLL, Some(id));
    }

    fn read(&self, reads: usize, reader: Option<u16>) {
        let mut received = self.common.received.lock();
        for _ in 0..reads {
            let has_more = self.socket.receive(&mut received);
            if received.is_empty() {
                return;
            }
            let (mut table, now) = (self.table.lock(), Instant::now());
            for datagram in received.iter() {
                if !self.dispatch(&mut table, now, &datagram, reader) {
                    self.common.dropped.fetch_add(1, Relaxed);
                }
            }
            if !has_more {
                return;
            }
        }
    }

    /// Returns whether the datagram was of any use.
    fn dispatch(
        &self,
        table: &mut Table,
        now: Instant,
        datagram: &Datagram<'_>,
        reader: Option<u16>,
    ) -> bool {
        let deliver = |table: &mut Table, id| self.deliver(table, id, now, datagram, reader);
        let mut delivery = Delivery::NotAddressee;
        if let Some(id) = addressee(datagram.bytes) {
            delivery = deliver(table, id);
        } else if let Some(peer_id) = sender(datagram.bytes) {
            for id in Vec::from_iter(table.links_to((datagram.from, peer_id))) {
                delivery = deliver(table, id);
                if delivery != Delivery::NotAddressee {
                    break;
                }
            }
        }
        match delivery {
            Delivery::Taken => true,
            Delivery::Dropped => false,
            Delivery::NotAddressee => self.handle_stranger(table, now, datagram),
        }
    }

    fn deliver(
        &self,
        table: &mut Table,
        id: u16,
        now: Instant,
        datagram: &Datagram<'_>,
        reader: Option<u16>,
    ) -> Delivery {
        let entry = table.links.get_mut(&id);
        let Some(entry) = entry.filter(|entry| entry.peer == datagram.from) else {
            return Delivery::NotAddressee;
        };
        let mut state = entry.state.lock();
        let delivery = state.handle_datagram(now, datagram.bytes);
        if delivery == Delivery::Taken && reader != Some(id) {
            state.notify(&self.common.poller);
        }
        if entry.peer_id.is_none()
            && let Some(peer_id) = state.peer_id()
        {
            entry.peer_id = Some(peer_id);
            table.by_remote.insert(((entry.peer, peer_id), id));
        }
        delivery
    }

    /// Returns whether a datagram that is for no link was a request that the listener took.
    #[cold]
    fn handle_stranger(&self, table: &mut Table, now: Instant, datagram: &Datagram<'_>) -> bool {
        let mut answer = reset_for(datagram.bytes).map(Vec::from);
        match &mut table.listening {
            None => answer = answer.or_else(|| refusal_for(datagram.bytes)),
            Some(listening) => {
                match (listening.acceptor).handle_request(now, datagram.from, datagram.bytes) {
                    Admission::Answer(answer) => {
                        self.socket.answer(datagram, &answer);
                        return true;
                    }
                    Admission::Proven(request) => return self.queue(listening, datagram, request),
                    _ => {}
                }
            }
        }
        if let Some(answer) = answer
            && table.answers.admit(now)
        {
            self.socket.answer(datagram, &answer);
        }
        false
    }

    fn queue(&self, listening: &mut Listening, datagram: &Datagram<'_>, request: Request) -> bool {
        if listening.pending.len() >= MAX_PENDING {
            return false;
        }
        if let Some(token) = listening.token.filter(|_| listening.pending.is_empty()) {
            self.common.poller.notify(token);
        }
        let remote = (datagram.from, sender(datagram.bytes).unwrap_or_default());
        let local = datagram.to.unwrap_or(self.socket.local_addr().ip());
        listening.pending.insert(remote, (request, local));
        true
    }

    fn handle_unreachable(&self, peer: SocketAddr, quoted: &[u8]) {
        let table = self.table.lock();
        // A request names its sender. Every other datagram names its addressee.
        let to_addressee = addressee(quoted).into_iter();
        let ids = to_addressee.flat_map(|peer_id| table.links_to((peer, peer_id)));
        for id in ids.chain(sender_of_quoted(quoted)) {
            if let Some(entry) = table.links.get(&id).filter(|entry| entry.peer == peer) {
                let mut state = entry.state.lock();
                if state.handle_unreachable(quoted) {
                    state.notify(&self.common.poller);
                }
            }
        }
    }
}

impl Demultiplexer for SharedSocket {
    /// If reading did not keep pace with the polling of links, thousands of them would resend faster
    /// than their answers were read.
    fn handle_readable(&self, active_links: usize) {
        self.read(READS_PER_POLL + active_links / 2, None);
    }

    fn handle_error(&self) {
        // What a peer sent before it died comes first.
        self.read(READS_PER_POLL, None);
        for _ in 0..ERRORS_PER_POLL {
            match self.socket.take_error() {
                Some(ErrorEntry::PortUnreachable { peer, quoted }) => {
                    self.handle_unreachable(peer, &quoted);
                }
                Some(ErrorEntry::Other) => {}
                None => return,
            }
        }
    }
}

impl Drop for SharedSocket {
    fn drop(&mut self) {
        if let Some(&key) = self.poller_key.get() {
            self.common.poller.remove_shared(self.socket.as_fd(), key);
        }
    }
}
