//! One connection, from the end of its handshake until nobody needs it.
//!
//! It owns its session, its links and its waiters, and reaches the rest of the endpoint only through
//! [`Shared`]. This file has what the application does to it.

mod datapath;
mod meter;
mod polling;
mod rails;
mod transfers;
mod watched;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use rivelet_blob::Incarnation;
use rivelet_core::Pool;
use rivelet_core::drive::Signal;
use rivelet_proto::session::{Session, Stage};
use rivelet_proto::{Error, ErrorKind, Limits, Message, Reason, Undelivered};
use rustls::pki_types::CertificateDer;

use self::datapath::State;
pub(crate) use self::datapath::{Datapath, Outcome};
use self::meter::Meter;
pub(crate) use self::watched::WaitId;
use super::active::{Activity, PollCost};
use super::directory::Listing;
use super::inboxes::{InboxId, MemberId, Membership};
use super::shared::Shared;
use super::stats::{ConnectionStats, ConnectionSummary};
use super::table::Id;
use crate::link::Effort;
use crate::link::path::{Path, Rail};

pub(crate) type ConnectionId = Id<Entry>;

/// The next message, a clean end or the failure.
pub(crate) type Received = Result<Option<Message>, Error>;

/// What never changes about a connection.
pub(crate) struct ConnectionInfo {
    pub(crate) datapath: Arc<Datapath>,
    pub(crate) id: ConnectionId,
    pub(crate) peer: Incarnation,
    pub(crate) hello: Vec<u8>,
    pub(crate) certificates: Vec<CertificateDer<'static>>,
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
    pub(crate) limits: Limits,
    pub(crate) path: Path,
    pub(crate) is_on_socket: bool,
    pub(crate) fallbacks: usize,
    pub(crate) pool: Pool,
}

/// When a message that has been accepted leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dispatch {
    AtOnce,
    /// It may wait for others to fill its frame.
    Batched,
    /// It waits until its frame is full, or for a flush.
    Corked,
}

/// A connection in its table.
pub(crate) struct Entry {
    datapath: Arc<Datapath>,
    control: Control,
}

/// A connection whose datapath is locked, for one who has the endpoint's lock too.
pub(crate) struct OpenConnection<'a> {
    datapath: &'a Datapath,
    path: MutexGuard<'a, State>,
    control: &'a mut Control,
}

/// The part of a connection that only the endpoint's lock guards.
struct Control {
    id: ConnectionId,
    activity: Activity,
    poll_cost: PollCost,
    is_level_triggered: bool,
    /// How many messages have been received through the engine since it last had a watch.
    receives: u32,
    readable: Signal,
    writable: Signal,
    progressed: Signal,
    /// By transfer id.
    transfers: Vec<Signal>,
    membership: Option<Membership>,
    listing: Listing,
    /// Whether the application, or a queue on its behalf, still has it.
    is_held: bool,
    /// How many of its rails' fabrics are being destroyed.
    unfenced: u8,
    /// Its rails when it ended.
    last_rails: Vec<Rail>,
    is_link_destroyed: bool,
    meter: Meter,
    info: Arc<ConnectionInfo>,
}

impl OpenConnection<'_> {
    pub(crate) fn session(&self) -> &Session {
        &self.path.session
    }

    /// Changes the session, sends what that makes ready and wakes waiters.
    #[inline]
    pub(crate) fn with_session<T>(
        &mut self,
        shared: &mut Shared,
        change: impl FnOnce(&mut Session) -> T,
    ) -> T {
        let result = change(&mut self.path.session);
        self.flush_queued(shared);
        result
    }

    /// Sends the messages that were left waiting for others to share their frame.
    #[inline]
    pub(crate) fn flush_queued(&mut self, shared: &mut Shared) {
        self.activate(shared);
        self.path.session.uncork();
        self.transmit(shared);
    }

    /// Returns whether the message was accepted.
    #[inline]
    pub(crate) fn send(
        &mut self,
        shared: &mut Shared,
        message: &mut Message,
        dispatch: Dispatch,
    ) -> Result<bool, Error> {
        if !self.path.send(message, dispatch)? {
            self.begin_stall(shared);
            return Ok(false);
        }
        self.path.has_writers = self.control.writable.has_waiters();
        self.activate(shared);
        if self.path.is_poll_due() {
            self.poll_out_of_line(shared, Effort::Once);
        } else if self.path.session.has_changes() {
            self.wake_waiters(shared);
        }
        Ok(true)
    }

    /// Returns how many were accepted. Only the first one's refusal is an error.
    pub(crate) fn feed_many(
        &mut self,
        shared: &mut Shared,
        messages: &[Message],
    ) -> Result<usize, Error> {
        let mut count = 0;
        while count < messages.len() {
            // The last goes the ordinary way, which sends the frames that are full.
            count += (self.path.session).send_small(&messages[count..messages.len() - 1]);
            match self.send(shared, &mut messages[count].clone(), Dispatch::Batched) {
                Ok(true) => count += 1,
                Err(error) if count == 0 => return Err(error),
                Ok(false) | Err(_) => {
                    self.flush_queued(shared);
                    break;
                }
            }
        }
        Ok(count)
    }

    /// Whether a message would be accepted now, or never will be. `None` while there is no credit.
    #[inline]
    pub(crate) fn poll_credit(&mut self, shared: &mut Shared) -> Option<Result<(), Error>> {
        match self.path.session.can_send() {
            Ok(false) => {
                self.begin_stall(shared);
                None
            }
            Ok(true) => {
                self.path.has_writers = self.control.writable.has_waiters();
                Some(Ok(()))
            }
            Err(error) => Some(Err(error)),
        }
    }

    #[cold]
    fn begin_stall(&mut self, shared: &mut Shared) {
        self.path.has_writers = true;
        self.path.session.uncork();
        self.control.meter.begin_stall();
        self.activate(shared);
    }

    /// Whether an exit would lose none of the first `count` messages. Where the link cannot tell,
    /// the peer is asked to confirm them.
    pub(crate) fn poll_flush(
        &mut self,
        shared: &mut Shared,
        count: u64,
    ) -> Option<Result<(), Error>> {
        self.flush_queued(shared);
        if let Some(links) = &self.path.links {
            let session = &self.path.session;
            if session.is_confirmed(count) || (session.is_flushed() && links.is_flushed()) {
                return Some(Ok(()));
            }
            self.path.has_writers = true;
            self.with_session(shared, |session| session.ask_for_confirmation(count));
        }
        self.path.session.end().cloned()
    }

    /// Takes the next message, for a caller that is about to poll if there is none.
    #[inline(always)]
    pub(crate) fn recv(&mut self, shared: &mut Shared) -> Option<Received> {
        self.activate(shared);
        self.recv_passively(shared)
    }

    /// Like [`Self::recv`], and leaves an armed connection armed. Credit goes out first, so that the
    /// message is moved only once.
    #[inline(always)]
    pub(crate) fn recv_passively(&mut self, shared: &mut Shared) -> Option<Received> {
        let is_claimed = self.path.session.claim();
        self.path.has_readers =
            !is_claimed || self.control.readable.has_waiters() || self.control.membership.is_some();
        if self.path.session.may_transmit() {
            self.flush_queued(shared);
        } else if !self.path.is_armed {
            self.activate(shared);
        }
        if is_claimed && self.control.poll_cost == PollCost::SystemCall {
            (shared.active).note_arrival(self.path.session.unread_messages());
            self.consider_watch(shared);
        }
        self.path.session.take_claimed(is_claimed)
    }

    pub(crate) fn take_direct_hits(&mut self) -> u32 {
        std::mem::take(&mut self.path.hits)
    }

    /// A `recv` has been dropped. Any other that waits must ask the budget again.
    pub(crate) fn cancel_recv(&mut self, shared: &mut Shared) {
        if self.datapath.is_watched() {
            self.activate(shared);
        }
        if self.path.session.is_starved() {
            self.with_session(shared, |session| session.set_awaited(false));
            self.wake_readers(shared);
        }
    }

    pub(crate) fn take_undelivered(&mut self) -> Undelivered {
        self.path.session.take_undelivered()
    }

    pub(crate) fn join_inbox(
        &mut self,
        shared: &mut Shared,
        inbox: InboxId,
    ) -> Result<MemberId, Error> {
        if self.control.membership.is_some() {
            let text = "the connection is already in an inbox";
            return Err(Error::new(ErrorKind::Invalid, text));
        }
        self.path.has_readers = true;
        self.activate(shared);
        let membership = shared.inboxes.join(inbox, self.control.id);
        Ok(self.control.membership.insert(membership).member)
    }

    /// Returns the member that it was, if it was in `inbox`.
    pub(crate) fn leave_inbox(&mut self, shared: &mut Shared, inbox: InboxId) -> Option<MemberId> {
        let membership = self.control.membership.take_if(|it| it.inbox == inbox)?;
        shared.inboxes.leave(membership);
        Some(membership.member)
    }

    /// Nobody has it any more, so it closes in the background.
    pub(crate) fn release(&mut self, shared: &mut Shared) {
        self.with_session(shared, |session| {
            session.begin_closing(Stage::Closed, Reason::default());
            session.discard_messages();
        });
        self.control.is_held = false;
        self.report_if_unused(shared);
    }

    pub(crate) fn note_rtt(&mut self, rtt: Duration) {
        self.control.meter.note_rtt(rtt);
    }

    pub(crate) fn stats(&mut self) -> ConnectionStats {
        ConnectionStats {
            traffic: self.traffic(),
            rtt: self.control.meter.rtt(),
            fallbacks: self.control.info.fallbacks,
            transfers: self.path.session.transfers_under_way(),
        }
    }

    /// Nothing, once it has ended.
    pub(super) fn summary(&mut self) -> Option<ConnectionSummary> {
        self.path.links.as_ref()?;
        let (stats, path, info) = (self.stats(), self.live_path(), &self.control.info);
        Some(ConnectionSummary {
            peer_id: info.peer,
            peer_addr: info.peer_addr,
            local_addr: info.local_addr,
            path,
            stats,
        })
    }
}
