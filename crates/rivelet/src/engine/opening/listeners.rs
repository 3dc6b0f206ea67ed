//! Listening sockets, and the connections that wait to be accepted.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use rivelet_blob::Incarnation;
use rivelet_core::drive::{Signal, after_unlock};
use rivelet_proto::{Error, ErrorKind, Reason};
use rustls::pki_types::CertificateDer;

use crate::engine::connection::ConnectionInfo;
use crate::engine::owner::Owner;
use crate::engine::table::{Id, Table};
use crate::engine::timers::Timers;
use crate::link::{Acceptor, SocketLink};

/// How long an acceptor is left alone after a failure such as running out of descriptors, so as not to spin.
const BACKOFF: Duration = Duration::from_millis(100);

pub(crate) type ListenerId = Id<ListenerState>;

/// What a dialler has said before it is let in.
pub struct Hello {
    pub(super) bytes: Vec<u8>,
    pub(super) peer: Incarnation,
    pub(super) address: SocketAddr,
    pub(super) certificates: Vec<CertificateDer<'static>>,
}

impl Hello {
    /// What the dialler passed to [`Connect::hello`](crate::future::Connect::hello).
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The incarnation that the dialler has proved to be.
    pub fn peer_id(&self) -> Incarnation {
        self.peer
    }

    /// As [`Connection::peer_certificates`](crate::Connection::peer_certificates).
    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        &self.certificates
    }

    /// The address that it dialled from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.address
    }
}

impl fmt::Debug for Hello {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.bytes.escape_ascii();
        write!(f, "Hello(b\"{bytes}\" from {})", self.address)
    }
}

/// The application's choice of who is let in. It must be neither run nor dropped under the lock.
#[derive(Clone)]
pub(crate) struct Filter(Arc<FilterFn>);

type FilterFn = dyn Fn(&Hello) -> Result<(), Reason> + Send + Sync;

impl Filter {
    pub(crate) fn new(
        decide: impl Fn(&Hello) -> Result<(), Reason> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(decide))
    }

    pub(super) fn decide(&self, hello: &Hello) -> Result<(), Error> {
        catch_unwind(AssertUnwindSafe(|| (self.0)(hello)))
            .unwrap_or_else(|_| Err(Reason::new(0, "the listener's filter panicked")))
            .map_err(refusal)
    }
}

pub(super) fn refusal(reason: Reason) -> Error {
    Error::with_reason(ErrorKind::Refused, "refused", reason)
}

#[derive(Clone)]
pub(crate) struct ListenerParams {
    /// What each dialler is told.
    pub(crate) hello: Vec<u8>,
    /// The addresses at which it is bound.
    pub(crate) addresses: Vec<SocketAddr>,
    /// Those at which it takes further rails, by interface.
    pub(crate) interfaces: Vec<Vec<SocketAddr>>,
    pub(crate) filter: Option<Filter>,
}

pub(crate) struct ListenerState {
    /// Each has its index as its slot in the poller. There are none once the listener has closed.
    acceptors: Vec<Box<dyn Acceptor>>,
    params: ListenerParams,
    backlog: VecDeque<Arc<ConnectionInfo>>,
    arrived: Signal,
}

#[derive(Default)]
pub(crate) struct Listeners {
    table: Table<ListenerState>,
    /// When acceptors that are backing off, by slot, are watched again.
    timers: Timers<(ListenerId, u8)>,
}

impl Listeners {
    pub(super) fn add(
        &mut self,
        mut acceptors: Vec<Box<dyn Acceptor>>,
        params: &ListenerParams,
    ) -> Result<ListenerId, Error> {
        let owner = Owner::Acceptors(self.table.next_id());
        for (slot, acceptor) in (0..).zip(&mut acceptors) {
            acceptor.watch(Some(owner.token(slot)))?;
        }
        Ok(self.table.insert(ListenerState {
            acceptors,
            params: params.clone(),
            backlog: VecDeque::new(),
            arrived: Signal::default(),
        }))
    }

    pub(super) fn ids(&self) -> Vec<ListenerId> {
        self.table.ids()
    }

    pub(super) fn params(&self, id: ListenerId) -> &ListenerParams {
        &self.table[id].params
    }

    /// Closes its sockets, and returns the connections that were never accepted.
    pub(super) fn close(&mut self, id: ListenerId) -> VecDeque<Arc<ConnectionInfo>> {
        let listener = &mut self.table[id];
        listener.acceptors.clear();
        listener.arrived.notify();
        let filter = listener.params.filter.take();
        after_unlock(move || drop(filter));
        std::mem::take(&mut listener.backlog)
    }

    /// It must have been closed.
    pub(super) fn remove(&mut self, id: ListenerId) {
        self.table.remove(id);
    }

    fn acceptor(&mut self, id: ListenerId, slot: u8) -> Option<&mut Box<dyn Acceptor>> {
        self.table.get_mut(id)?.acceptors.get_mut(usize::from(slot))
    }

    /// How many links to accept now that the poller has reported the acceptor in `slot`.
    pub(super) fn batch_size(&mut self, id: ListenerId, slot: u8) -> usize {
        self.acceptor(id, slot).map_or(0, |it| it.batch_size())
    }

    pub(super) fn accept_link(
        &mut self,
        id: ListenerId,
        slot: u8,
    ) -> io::Result<Box<dyn SocketLink>> {
        let acceptor = self.acceptor(id, slot);
        acceptor.ok_or(io::ErrorKind::WouldBlock)?.accept()
    }

    pub(super) fn back_off(&mut self, id: ListenerId, slot: u8) {
        if let Some(acceptor) = self.acceptor(id, slot) {
            // If it fails, the acceptor is only tried again sooner.
            let _ = acceptor.watch(None);
            self.timers.set((id, slot), Some(Instant::now() + BACKOFF));
        }
    }

    pub(super) fn backlog(&self, id: ListenerId) -> usize {
        self.table[id].backlog.len()
    }

    pub(super) fn push(&mut self, id: ListenerId, connection: Arc<ConnectionInfo>) {
        let listener = &mut self.table[id];
        listener.backlog.push_back(connection);
        listener.arrived.notify();
    }

    /// The caller now holds the connection.
    pub(crate) fn pop(&mut self, id: ListenerId) -> Option<Arc<ConnectionInfo>> {
        self.table[id].backlog.pop_front()
    }

    pub(crate) fn is_closed(&self, id: ListenerId) -> bool {
        self.table[id].acceptors.is_empty()
    }

    pub(crate) fn arrived(&mut self, id: ListenerId) -> &mut Signal {
        &mut self.table[id].arrived
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        while let Some((id, slot)) = self.timers.pop_due(now) {
            let token = Owner::Acceptors(id).token(slot);
            if let Some(acceptor) = self.acceptor(id, slot)
                && acceptor.watch(Some(token)).is_err()
            {
                self.back_off(id, slot);
            }
        }
    }
}
