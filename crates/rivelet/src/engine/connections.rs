//! The table of open connections, and what is done to many of them at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_blob::Incarnation;
use rivelet_core::Pool;
use rivelet_core::drive::Arm;
use rivelet_proto::bond::{Bond, HoldingSpace, Slot, Tier};
use rivelet_proto::budget::{Budget, SessionKey};
use rivelet_proto::handshake::Agreement;
use rivelet_proto::session::{Resources, Session};
use rivelet_proto::{Error, ErrorKind, Traffic};
use rustls::pki_types::CertificateDer;

use super::config::Config;
use super::connection::{ConnectionId, ConnectionInfo, Entry, OpenConnection, Received};
use super::draining::Destroyed;
use super::inboxes::{InboxId, MemberId};
use super::opening::{control_tier, rail_id};
use super::owner::Owner;
use super::shared::Shared;
use super::stats::{ConnectionSummary, EndpointStats};
use super::table::{Id, Table};
use super::timers::earliest;
use crate::link::links::Links;
use crate::link::path::Path;
use crate::link::providers::{Dialled, Providers};
use crate::link::rails::Rails;
use crate::link::set::LinkSet;
use crate::link::{Effort, Role};

/// A connection that has no work for between one and two of these is armed.
const IDLE_INTERVAL: Duration = Duration::from_millis(1);
/// Self-polled connections are checked as often, or where there are many, after this long for each.
const CHECK_INTERVAL_EACH: Duration = Duration::from_micros(40);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(8);

/// What an inbox has for its next `recv`.
pub(crate) enum Arrival {
    /// After an end or a failure, the member has left the inbox.
    From(MemberId, Received),
    /// The inbox is empty, and the endpoint has shut down.
    Never,
}

pub(super) struct Connections {
    table: Table<Entry>,
    providers: Arc<Providers>,
    pool: Pool,
    budget: Budget,
    budget_limit: usize,
    holding_space: HoldingSpace,
    /// Heartbeats are counted from this time, so that those of many sessions leave together.
    epoch: Instant,
    next_idle_check: Instant,
    /// When the self-polled connections were last checked, and how long until they are again.
    last_check: (Instant, Duration),
    /// Room for the self-polled connections.
    to_check: Vec<ConnectionId>,
    /// What the connections that have been removed carried.
    retired: Traffic,
    fallbacks: u64,
}

impl Connections {
    pub(super) fn new(config: &Config, providers: Arc<Providers>, pool: Pool) -> Self {
        Self {
            table: Table::default(),
            providers,
            pool,
            budget: Budget::new(config.receive_budget(), config.limits.max_message),
            budget_limit: config.receive_budget(),
            holding_space: HoldingSpace::default(),
            epoch: Instant::now(),
            next_idle_check: Instant::now(),
            last_check: (Instant::now(), IDLE_INTERVAL),
            to_check: Vec::new(),
            retired: Traffic::default(),
            fallbacks: 0,
        }
    }

    /// The caller must [release](super::OpenConnection::release) the connection, or hand it to someone who will.
    pub(super) fn open(
        &mut self,
        shared: &mut Shared,
        mut links: LinkSet,
        role: Role,
        setup_time: Duration,
        agreement: Agreement,
        certificates: Vec<CertificateDer<'static>>,
    ) -> Arc<ConnectionInfo> {
        let id = self.table.next_id();
        let resources = Resources {
            pool: self.pool.clone(),
            budget: self.budget.clone(),
            leases: shared.leases.table().clone(),
            key: SessionKey(id.to_bits()),
        };
        let (peer, negotiated) = (agreement.peer, agreement.negotiated);
        let mut session =
            Session::new(Instant::now(), peer, negotiated, links.profile(), resources)
                .beating_from(self.epoch);
        let path = Path::new(
            agreement.transport,
            links.details(),
            links.privacy(),
            agreement.skipped,
        );
        let peer_addr = links.control().peer_addr();
        rivelet_core::log!(DEBUG, "connected with {peer_addr} over {path}");
        self.providers.warn_of_fallback(&path);
        let fallbacks = self
            .providers
            .count_fallbacks(&path, Dialled::of(links.control()));
        self.fallbacks += u64::from(fallbacks > 0);
        let (local_addr, is_on_socket) = (links.control().local_addr(), links.is_on_socket());
        let (owner, is_level_triggered) = (
            Owner::Open(id).key(),
            links.control().own_socket().is_some(),
        );
        let links = if let Some(terms) = &agreement.rails {
            let (space, pool) = (self.holding_space.clone(), self.pool.clone());
            let bond = Bond::new(role == Role::Dialler, negotiated.liveness, space, pool);
            let mut rails = Box::new(Rails::new(bond, self.providers.poller(), owner));
            let (socket, fabric) = links.into_rails(agreement.transport);
            let fabric = fabric.map(|link| (link, true, Tier::Best));
            for (link, is_fabric, tier) in
                fabric
                    .into_iter()
                    .chain([(socket, false, control_tier(terms))])
            {
                let added = rails.add(&mut session, link, rail_id(0, is_fabric), tier, setup_time);
                debug_assert!(added.is_ok(), "a new bond has room");
            }
            Links::Rails(rails)
        } else {
            links.control_mut().established();
            if let Err(error) = links.set_owner(owner) {
                session.fail(error);
            }
            Links::Fixed(links)
        };
        let describe = |datapath| ConnectionInfo {
            datapath,
            id,
            peer,
            hello: agreement.hello,
            certificates,
            local_addr,
            peer_addr,
            limits: negotiated.limits,
            path,
            is_on_socket,
            fallbacks,
            pool: self.pool.clone(),
        };
        let entry = Entry::new(session, (links, is_level_triggered), describe, shared);
        let info = entry.info().clone();
        self.table.insert(entry);
        info
    }

    /// The connection must be held, or have a transfer that has not been taken.
    #[inline]
    pub(super) fn get_mut(&mut self, id: ConnectionId) -> &mut Entry {
        &mut self.table[id]
    }

    /// The newest connection to `peer` that can start a transfer.
    pub(super) fn to_peer(
        &self,
        shared: &mut Shared,
        peer: Incarnation,
    ) -> Result<ConnectionId, Error> {
        let is_usable = |id| self.table[id].can_start_transfer();
        shared.directory.newest_usable(peer, is_usable).ok_or_else(|| {
            let text = format!(
                "there is no live connection to the token's owner, {peer}: connect to it first, or it has restarted"
            );
            Error::new(ErrorKind::NotConnected, text)
        })
    }

    /// Receives from the member of `inbox` whose turn it is.
    pub(super) fn recv_any(&mut self, shared: &mut Shared, inbox: InboxId) -> Option<Arrival> {
        while let Some((member, id)) = shared.inboxes.next_ready(inbox) {
            let mut connection = self.table[id].open();
            let Some(received) = connection.recv(shared) else {
                continue;
            };
            if let Ok(Some(_)) = received {
                connection.mark_ready(shared);
            } else {
                connection.leave_inbox(shared, inbox);
            }
            return Some(Arrival::From(member, received));
        }
        let is_over = shared.shutdown.has_begun() && !shared.inboxes.has_members(inbox);
        is_over.then_some(Arrival::Never)
    }

    pub(super) fn remove_inbox(&mut self, shared: &mut Shared, inbox: InboxId) {
        for id in shared.inboxes.remove(inbox) {
            self.table[id].open().leave_inbox(shared, inbox);
        }
    }

    /// Changes every session.
    pub(super) fn with_each_session(&mut self, shared: &mut Shared, change: impl Fn(&mut Session)) {
        for connection in self.table.values_mut() {
            connection.open().with_session(shared, &change);
        }
    }

    /// Calls `visit` for each active connection, which it may take out of the set.
    #[inline]
    fn for_each_active(
        &mut self,
        shared: &mut Shared,
        mut visit: impl FnMut(&mut Entry, &mut Shared),
    ) {
        for place in (0..shared.active.len()).rev() {
            if let Some(id) = shared.active.get(place) {
                visit(&mut self.table[id], shared);
            }
        }
    }

    pub(super) fn poll_active(&mut self, shared: &mut Shared, effort: Effort) -> bool {
        let mut progress = false;
        self.for_each_active(shared, |connection, shared| {
            progress |= connection.poll_active(shared, effort);
        });
        progress
    }

    /// Arms every active connection. Those that have work stay active.
    pub(super) fn arm(&mut self, shared: &mut Shared) -> Arm {
        let mut arm = Arm::Sleep(None);
        self.for_each_active(shared, |connection, shared| {
            let armed = connection.try_open().map(|mut it| it.arm_for_sleep(shared));
            arm = arm.and(armed.unwrap_or(Arm::Ready));
        });
        arm
    }

    /// Makes the connections active again that were warm when the endpoint fell asleep.
    pub(super) fn resume(&mut self, shared: &mut Shared) {
        while let Some(id) = shared.active.pop_warm() {
            if let Some(connection) = self.table.get_mut(id) {
                connection.open().resume(shared);
            }
        }
    }

    pub(super) fn handle_ready(&mut self, shared: &mut Shared, id: ConnectionId, slot: u8) {
        let Some(connection) = self.table.get_mut(id) else {
            return;
        };
        if let Some(mut connection) = connection.try_open() {
            return connection.handle_ready(shared, slot);
        }
        if !connection.is_reported_again() {
            connection.open().handle_ready(shared, slot);
        }
    }

    pub(super) fn handle_destroyed(&mut self, shared: &mut Shared, destroyed: Destroyed) {
        shared.draining.handle_destroyed();
        self.table[destroyed.connection]
            .open()
            .handle_link_destroyed(shared, Some(destroyed));
    }

    pub(super) fn handle_fenced(&mut self, shared: &mut Shared, id: ConnectionId, slot: Slot) {
        shared.draining.handle_destroyed();
        self.table[id].open().handle_fenced(shared, slot);
        shared.finish_shutdown_if_drained();
    }

    /// Nothing, if it has been removed.
    pub(super) fn find(&mut self, id: ConnectionId) -> Option<OpenConnection<'_>> {
        self.table.get_mut(id).map(Entry::open)
    }

    pub(super) fn poll_timeout(&self, shared: &Shared) -> Option<Instant> {
        let check = shared
            .active
            .has_self_polled()
            .then(|| self.last_check.0 + self.last_check.1);
        let (timers, rails) = (shared.timers.next(), shared.rail_timers.next());
        earliest([check, timers, rails, shared.deadlines.next()])
    }

    /// Arms the connections that have gone idle, and runs the timers that are due. Returns whether
    /// any led to more than a heartbeat.
    pub(super) fn handle_timeout(&mut self, shared: &mut Shared, now: Instant) -> bool {
        let mut progress = false;
        if now >= self.next_idle_check {
            self.next_idle_check = now + IDLE_INTERVAL;
            self.for_each_active(shared, |connection, shared| {
                if let Some(mut connection) = connection.try_open() {
                    connection.arm_if_idle(shared);
                }
            });
        }
        if now >= self.last_check.0 + self.last_check.1 {
            progress |= self.check_self_polled(shared, now);
        }
        while let Some((id, transfer)) = shared.deadlines.pop_due(now) {
            self.table[id]
                .open()
                .handle_transfer_deadline(shared, transfer);
            progress = true;
        }
        while let Some(id) = shared.rail_timers.pop_due(now) {
            progress |= self.table[id].open().handle_rail_timeout(shared, now);
        }
        while let Some(id) = shared.timers.pop_due(now) {
            progress |= self.table[id].open().handle_timeout(shared, now);
        }
        progress
    }

    fn check_self_polled(&mut self, shared: &mut Shared, now: Instant) -> bool {
        shared.active.take_self_polled(&mut self.to_check);
        let next = CHECK_INTERVAL_EACH * self.to_check.len() as u32;
        let next = next.clamp(IDLE_INTERVAL, MAX_CHECK_INTERVAL);
        let (_, interval) = std::mem::replace(&mut self.last_check, (now, next));
        let mut progress = false;
        for id in self.to_check.drain(..) {
            let connection = self.table.get_mut(id);
            progress |= connection.is_some_and(|it| it.check_self_polled(shared, interval));
        }
        progress
    }

    #[inline]
    pub(super) fn has_budget_work(&self) -> bool {
        self.budget.has_woken()
    }

    /// Lets each session that the budget has woken ask again, or give something back.
    #[cold]
    pub(super) fn serve_budget(&mut self, shared: &mut Shared) {
        let now = Instant::now();
        while let Some(SessionKey(bits)) = self.budget.poll_woken() {
            if let Some(connection) = self.table.get_mut(Id::from_bits(bits)) {
                connection
                    .open()
                    .with_session(shared, |session| session.handle_budget(now));
            }
        }
    }

    pub(super) fn remove_unused(&mut self, shared: &mut Shared) {
        while let Some(id) = shared.unused.pop() {
            if let Some(mut connection) = self.table.remove(id) {
                self.retired.accumulate(connection.open().retire(shared));
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(super) fn is_any_transferring(&self, shared: &Shared) -> bool {
        let mut active = (0..).map_while(|place| shared.active.get(place));
        active.any(|id| self.table[id].is_transferring())
    }

    /// Fills in the counters that connections keep.
    pub(super) fn count(&mut self, stats: &mut EndpointStats) {
        stats.traffic = self.retired;
        for connection in self.table.values_mut() {
            let own = connection.open().stats();
            stats.traffic.accumulate(own.traffic);
            stats.transfers += own.transfers;
        }
        stats.fallbacks = self.fallbacks;
        stats.receive_budget_bytes = self.budget.in_use();
        stats.receive_budget_limit = self.budget_limit;
        stats.pool_bytes = self.pool.size();
    }

    /// Of those that are live.
    pub(super) fn summaries(&mut self) -> Vec<ConnectionSummary> {
        Vec::from_iter(self.table.values_mut().filter_map(|it| it.open().summary()))
    }
}
