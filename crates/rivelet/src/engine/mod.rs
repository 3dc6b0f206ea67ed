//! All that an endpoint keeps behind its lock, and the polling that moves it on.
//!
//! [`Engine`] only routes: calls, the poller's reports and timers each go to the part that owns the
//! state. The parts know links through their traits alone, and know nothing of the API's types.

mod active;
mod borrowers;
mod config;
mod connection;
mod connections;
mod directory;
mod draining;
mod inboxes;
mod leases;
mod offload;
mod opening;
mod owner;
mod shared;
mod shutdown;
mod stats;
mod table;
mod timers;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use rivelet_blob::{Incarnation, LeaseToken};
use rivelet_core::Pool;
use rivelet_core::drive::{Arm, Source, Sweep};
use rivelet_proto::session::Stage;
use rivelet_proto::{Error, Reason};

pub(crate) use self::config::Config;
pub(crate) use self::connection::{
    ConnectionId, ConnectionInfo, Datapath, Dispatch, Entry, OpenConnection, Outcome, Received,
    WaitId,
};
pub(crate) use self::connections::Arrival;
use self::connections::Connections;
use self::inboxes::Inboxes;
pub(crate) use self::inboxes::{InboxId, MemberId};
use self::leases::Leases;
use self::offload::{Completion, Offload};
pub use self::opening::Hello;
use self::opening::{Context, Opening};
pub(crate) use self::opening::{DialId, DialRequest, Filter, ListenerId, ListenerParams};
use self::owner::Owner;
pub(crate) use self::shared::Shared;
use self::shutdown::Shutdown;
pub use self::shutdown::ShutdownReport;
pub use self::stats::{ConnectionStats, ConnectionSummary, EndpointStats, RefusedHandshakes};
use self::timers::earliest;
use crate::link::Effort;
use crate::link::poller::Token;
use crate::link::providers::Providers;
use crate::link::tls::Security;

pub(crate) type Driver = rivelet_core::drive::Driver<Engine>;

pub(crate) struct Engine {
    incarnation: Incarnation,
    connections: Connections,
    shared: Shared,
    opening: Opening,
    providers: Arc<Providers>,
    offload: Offload,
    /// Room for the poller's reports.
    reports: Vec<Token>,
}

impl Engine {
    pub(crate) fn new(
        security: Security,
        config: Config,
        providers: Arc<Providers>,
        pool: Pool,
    ) -> Result<Self, Error> {
        let offload = Offload::new(providers.poller())?;
        Ok(Self {
            incarnation: security.incarnation(),
            connections: Connections::new(&config, providers.clone(), pool),
            shared: Shared::new(&config, &offload),
            opening: Opening::new(security, config, providers.clone(), offload.clone()),
            providers,
            offload,
            reports: Vec::new(),
        })
    }

    /// A connection that is held or has a transfer, with what its methods need.
    #[inline(always)]
    pub(crate) fn connection(&mut self, id: ConnectionId) -> (OpenConnection<'_>, &mut Shared) {
        (self.connections.get_mut(id).open(), &mut self.shared)
    }

    /// The same connection, for its signals.
    #[inline(always)]
    pub(crate) fn entry(&mut self, id: ConnectionId) -> &mut Entry {
        self.connections.get_mut(id)
    }

    /// Whether every connection is armed, and none is waited for by the budget.
    pub(crate) fn is_all_armed(&self) -> bool {
        let active = &self.shared.active;
        active.len() == 0 && !active.has_self_polled() && !self.connections.has_budget_work()
    }

    /// The newest connection to `peer` that can start a transfer.
    pub(crate) fn connection_to(&mut self, peer: Incarnation) -> Result<ConnectionId, Error> {
        self.connections.to_peer(&mut self.shared, peer)
    }

    /// The dials, listeners and handshakes, with what their methods need.
    pub(crate) fn opening(&mut self) -> (&mut Opening, Context<'_>) {
        let cx = Context::new(&mut self.connections, &mut self.shared);
        (&mut self.opening, cx)
    }

    /// The token for one more lease, if the endpoint can take that.
    pub(crate) fn new_token(&self, size: u64) -> Result<LeaseToken, Error> {
        self.shared.shutdown.check_running()?;
        Ok(LeaseToken::new(
            self.incarnation,
            self.shared.leases.reserve()?,
            size,
        ))
    }

    pub(crate) fn leases(&self) -> &Leases {
        &self.shared.leases
    }

    pub(crate) fn leases_mut(&mut self) -> &mut Leases {
        &mut self.shared.leases
    }

    pub(crate) fn inboxes(&mut self) -> &mut Inboxes {
        &mut self.shared.inboxes
    }

    pub(crate) fn recv_any(&mut self, inbox: InboxId) -> Option<Arrival> {
        self.connections.recv_any(&mut self.shared, inbox)
    }

    pub(crate) fn remove_inbox(&mut self, inbox: InboxId) {
        self.connections.remove_inbox(&mut self.shared, inbox);
    }

    pub(crate) fn begin_shutdown(&mut self, deadline: Instant) {
        self.shared.shutdown.begin(deadline);
        self.shared.inboxes.wake_all();
        let (opening, mut cx) = self.opening();
        opening.close_all(&mut cx);
        self.connections
            .with_each_session(&mut self.shared, |session| {
                session.begin_closing(Stage::Closed, Reason::default());
            });
        self.shared.finish_shutdown_if_drained();
    }

    pub(crate) fn shutdown(&mut self) -> &mut Shutdown {
        &mut self.shared.shutdown
    }

    pub(crate) fn stats(&mut self) -> EndpointStats {
        let counters = self.providers.counters();
        let lent = self.shared.leases.table().lent();
        let mut stats = EndpointStats {
            leases: lent.leases,
            lent_bytes: lent.bytes,
            connections: self.shared.directory.live(),
            refused_handshakes: self.opening.refused(),
            parked_bytes: self.shared.draining.parked_bytes(),
            pinned_bytes: counters.pinned_bytes,
            dropped_datagrams: counters.dropped_datagrams,
            ..EndpointStats::default()
        };
        self.connections.count(&mut stats);
        stats
    }

    pub(crate) fn summaries(&mut self) -> Vec<ConnectionSummary> {
        self.connections.summaries()
    }

    /// Asks the kernel what is ready, and returns whether anything was.
    fn collect_reports(&mut self) -> bool {
        let active = self.shared.active.len();
        let any = self.providers.poller().collect(&mut self.reports, active);
        any || !self.reports.is_empty()
    }

    /// Gives each report to its owner. Returns whether that did anything that a waiter might see: a
    /// connection is only marked, and does its work when it is polled.
    fn route_reports(&mut self) -> bool {
        let (mut reports, mut progress) = (std::mem::take(&mut self.reports), false);
        for token in reports.drain(..) {
            let (shared, slot) = (&mut self.shared, token.slot);
            match Owner::of(token) {
                Owner::Open(id) => self.connections.handle_ready(shared, id, slot),
                Owner::Handshake(id) => self.opening.handle_handshake_ready(id),
                Owner::Acceptors(id) => {
                    let (opening, mut cx) = self.opening();
                    opening.accept(&mut cx, id, slot);
                    progress = true;
                }
                Owner::Draining(id) => {
                    shared.draining.poll(id, &mut shared.leases);
                    progress = true;
                }
                Owner::Offload => {
                    self.route_completions();
                    progress = true;
                }
            }
        }
        self.reports = reports;
        progress
    }

    fn route_completions(&mut self) {
        for completion in self.offload.take_completions() {
            match completion {
                Completion::Opening(event) => {
                    let (opening, mut cx) = self.opening();
                    opening.handle_event(&mut cx, event);
                }
                Completion::Fenced(id, slot) => {
                    self.connections.handle_fenced(&mut self.shared, id, slot);
                }
                Completion::Destroyed(destroyed) => {
                    (self.connections).handle_destroyed(&mut self.shared, destroyed);
                }
                Completion::Nothing => {}
            }
        }
    }

    fn poll_timeout(&self) -> Option<Instant> {
        earliest([
            self.connections.poll_timeout(&self.shared),
            self.shared.leases.poll_timeout(),
            self.shared.draining.poll_timeout(),
            self.shared.shutdown.poll_timeout(),
            self.opening.poll_timeout(),
        ])
    }

    /// Returns whether any timer led to more than a heartbeat.
    fn handle_timeout(&mut self, now: Instant) -> bool {
        let shared = &mut self.shared;
        let mut progress = self.connections.handle_timeout(shared, now);
        progress |= shared.leases.handle_timeout(now);
        progress |= shared.draining.handle_timeout(now, &mut shared.leases);
        if shared.shutdown.handle_timeout(now) {
            self.connections.with_each_session(shared, |session| {
                session.abort(Reason::new(0, "the endpoint shut down"));
            });
            progress = true;
        }
        self.opening.handle_timeout(&mut self.shared, now) || progress
    }

    #[inline(never)]
    fn poll_all(&mut self, sweep: Sweep) -> bool {
        let asks_poller = self.shared.active.system_calls() > 1 || sweep == Sweep::All;
        let effort = if asks_poller {
            self.collect_reports();
            Effort::Unreported
        } else {
            self.providers.poller().take_notified(&mut self.reports);
            Effort::Once
        };
        let mut progress = !self.reports.is_empty() && self.route_reports();
        self.connections.resume(&mut self.shared);
        progress |= self.connections.poll_active(&mut self.shared, effort);
        if sweep == Sweep::All {
            progress |= self.handle_timeout(Instant::now());
            self.connections.remove_unused(&mut self.shared);
        }
        if self.opening.has_work(&self.shared) {
            let (opening, mut cx) = self.opening();
            progress |= opening.poll(&mut cx);
        }
        progress
    }
}

impl Source for Engine {
    #[inline]
    fn poll(&mut self, sweep: Sweep) -> bool {
        if self.connections.has_budget_work() {
            self.connections.serve_budget(&mut self.shared);
        }
        let (only, effort) = match (self.shared.active.only_cheap_member(), sweep) {
            (Some(only), Sweep::Active) => (only, Effort::Spin),
            (Some(only), Sweep::Once) => (only, Effort::Once),
            _ => return self.poll_all(sweep),
        };
        (self.connections.get_mut(only)).poll_active(&mut self.shared, effort)
    }

    fn arm(&mut self) -> Arm {
        self.connections.remove_unused(&mut self.shared);
        let arm = self.connections.arm(&mut self.shared);
        // A reactor that is edge-triggered would not report what is ready already. The reports wait
        // for the next poll.
        if arm == Arm::Ready
            || self.connections.has_budget_work()
            || self.opening.has_work(&self.shared)
            || self.collect_reports()
        {
            return Arm::Ready;
        }
        arm.and(Arm::Sleep(self.poll_timeout()))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.providers.poller().as_fd()
    }

    #[inline]
    fn polls_per_round(&self) -> u32 {
        match (self.shared.active.system_calls(), self.shared.active.len()) {
            (0, 1) => 4,
            (0, 0) => 32,
            (0, active) => (32 / active).max(1) as u32,
            _ => 2,
        }
    }

    fn arming_cost(&self) -> u32 {
        (self.shared.active.len() - self.shared.active.system_calls()) as u32
    }

    fn is_transferring(&self) -> bool {
        self.connections.is_any_transferring(&self.shared)
    }

    fn is_pipelined(&self) -> bool {
        self.shared.active.is_pipelined()
    }

    fn is_settled(&self) -> bool {
        self.connections.is_empty()
            && self.opening.is_idle()
            && self.shared.draining.is_empty()
            && self.offload.is_idle()
    }
}
