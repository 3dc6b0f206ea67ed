//! The end of a connection, and of the endpoint.

use std::time::{Duration, Instant};

use rivelet_blob::LeaseId;
use rivelet_core::drive::Signal;

use super::peer::Phase;
use super::{Engine, PeerKey, Timer};
use crate::link::poller::Token;
use crate::link::remains::Remains;
use crate::proto::error::Reason;
use crate::proto::message::Undelivered;
use crate::proto::session::Stage;

/// How long a socket is kept so that its last bytes reach the peer, and how many are kept for that.
const LINGER: Duration = Duration::from_secs(2);
const MAX_LINGERING: usize = 256;

pub(super) struct Leftover {
    pub(super) remains: Remains,
    /// Leases whose memory is among what is parked.
    grants: Vec<LeaseId>,
    /// Nothing that has parked memory is given up on.
    give_up: Option<Instant>,
    timer: Option<Instant>,
}

/// What [`Endpoint::shutdown`](crate::Endpoint::shutdown) found and left.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Connections that closed with every message confirmed.
    pub closed: usize,
    /// Connections that failed meanwhile, or were aborted when the time ran out.
    pub failed: usize,
    /// The messages of those that failed.
    pub undelivered: Undelivered,
    /// Leases that were still live, and have been ended.
    pub leases: usize,
}

#[derive(Default)]
pub(super) struct Closing {
    report: ShutdownReport,
    deadline: Option<Instant>,
    drained: Signal,
}

impl Engine {
    /// Takes down the links of a session that has ended.
    pub(super) fn wind_up(&mut self, key: PeerKey) {
        let open = self.peers[key].open();
        open.read_link_counters();
        let Some(wire) = open.wire.take() else { return };
        let notice = open.session.wind_up(&mut self.leases);
        let remains = wire.close(Some(&notice), &self.poller);
        let (grants, name) = (open.session.take_grants(), (open.facts.peer, open.serial));

        let failure = open.session.end().cloned().and_then(Result::err);
        if let Some(error) = &failure {
            tracing::debug!("connection with {} failed: {error}", open.facts.peer_addr);
        }
        if let Some(Closing { report, .. }) = &mut self.closing {
            let left = open.session.take_undelivered();
            if failure.is_some() {
                report.failed += 1;
            } else {
                report.closed += 1;
            }
            report.undelivered.unconfirmed += left.unconfirmed;
            report.undelivered.unsent.extend(left.unsent);
        }

        self.keep_leftover(remains, Some(grants));
        self.set_peer_timer(key, None);
        self.chill(key);
        self.connections -= 1;
        self.by_peer.remove(&name);
        self.end_shutdown_if_drained();
    }

    /// A handshake that failed has no `grants`.
    pub(super) fn keep_leftover(&mut self, remains: Remains, grants: Option<Vec<LeaseId>>) {
        let (had_session, mut grants) = (grants.is_some(), grants.unwrap_or_default());
        let parked = remains.parked();
        self.fabrics.parked += parked;
        if parked == 0 {
            grants
                .drain(..)
                .for_each(|lease| self.leases.ungrant(lease));
        }
        let linger = if self.leftovers.len() >= MAX_LINGERING {
            Duration::ZERO
        } else {
            LINGER
        };
        let give_up = (parked == 0).then(|| Instant::now() + linger);
        let key = self.leftovers.insert(Leftover {
            remains,
            grants,
            give_up,
            timer: None,
        });
        if let Some(link) = self.leftovers[key].remains.rudp() {
            self.datagrams
                .deliver_to(link.mailbox(), Token::Remains(key));
        } else if !had_session && give_up.is_some() {
            self.refused_sockets.insert(key);
        }
        self.poll_leftover(key);
    }

    pub(super) fn poll_leftover(&mut self, key: usize) {
        let Leftover {
            remains,
            give_up,
            timer,
            ..
        } = &mut self.leftovers[key];
        if !remains.poll(key, &self.poller) || give_up.is_some_and(|at| at <= Instant::now()) {
            return self.drop_leftover(key);
        }
        let next = remains
            .rudp()
            .and_then(|link| link.deadline())
            .into_iter()
            .chain(*give_up)
            .min();
        self.timers.set(Timer::Leftover(key), timer, next);
    }

    /// Closes the sockets of failed handshakes at once, and returns whether there were any.
    pub(super) fn drop_refused_sockets(&mut self) -> bool {
        let refused = std::mem::take(&mut self.refused_sockets);
        refused.iter().for_each(|&key| self.drop_leftover(key));
        !refused.is_empty()
    }

    fn drop_leftover(&mut self, key: usize) {
        let Leftover {
            mut remains,
            grants,
            mut timer,
            ..
        } = self.leftovers.remove(key);
        self.refused_sockets.remove(&key);
        self.timers.set(Timer::Leftover(key), &mut timer, None);
        if let Some(link) = remains.rudp() {
            self.datagrams.forget(link.mailbox(), &self.poller);
        }
        self.fabrics.parked -= remains.parked();
        remains.dispose(&self.poller);
        grants
            .into_iter()
            .for_each(|lease| self.leases.ungrant(lease));
        self.notify_changed_leases();
    }

    pub(in crate::api) fn begin_shutdown(&mut self, deadline: Instant) {
        let closing = self.closing.get_or_insert_default();
        let deadline = closing
            .deadline
            .map_or(deadline, |earlier| earlier.min(deadline));
        self.timers
            .set(Timer::Shutdown, &mut closing.deadline, Some(deadline));
        for port in Vec::from_iter(self.ports.iter().map(|entry| entry.0)) {
            self.close_port(port);
        }
        self.wake_inboxes();
        let error = self.check_running().expect_err("the shutdown has begun");
        self.fail_every_dial(&error);
        self.each_peer(|engine, key| match engine.peers[key].phase {
            Phase::Open(_) => engine.with_session(key, |session| {
                session.begin_closing(Stage::Closed, Reason::default())
            }),
            Phase::Greeting(_) => engine.refuse(key, error.clone()),
            Phase::Unlinked => {}
        });
        self.end_shutdown_if_drained();
    }

    pub(super) fn abort_everything(&mut self) {
        self.each_peer(|engine, key| {
            if let Phase::Open(_) = engine.peers[key].phase {
                engine.with_session(key, |session| {
                    session.abort(Reason::new(0, "the endpoint shut down"))
                });
            }
        });
    }

    fn each_peer(&mut self, mut visit: impl FnMut(&mut Self, PeerKey)) {
        for key in Vec::from_iter(self.peers.iter().map(|entry| entry.0)) {
            visit(self, key);
        }
    }

    fn end_shutdown_if_drained(&mut self) {
        if let Some(closing) = self.closing.as_mut().filter(|_| self.connections == 0) {
            closing.report.leases += self.leases.end_all();
            closing.drained.notify();
            self.timers
                .set(Timer::Shutdown, &mut closing.deadline, None);
            self.notify_changed_leases();
        }
    }

    pub(in crate::api) fn poll_shutdown(&mut self) -> Option<ShutdownReport> {
        let closing = self.closing.as_mut().filter(|_| self.connections == 0)?;
        Some(std::mem::take(&mut closing.report))
    }

    pub(in crate::api) fn drained(&mut self) -> Option<&mut Signal> {
        self.closing.as_mut().map(|closing| &mut closing.drained)
    }
}
