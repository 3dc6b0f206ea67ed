//! The way to an open connection: dials and listeners start handshakes, and get their outcomes.

mod admission;
mod dial_failures;
mod dials;
mod fabric_jobs;
mod handshake;
mod handshakes;
mod joins;
mod listeners;
mod local;
mod lookup;
mod rail_plan;
mod securing;
mod warnings;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use rivelet_core::drive::after_unlock;
use rivelet_proto::handshake::Agreement;
use rivelet_proto::route::Routes;
use rivelet_proto::session::Session;
use rivelet_proto::{Error, ErrorKind, Reason};

use self::dials::{Destination, Dials};
pub(crate) use self::dials::{DialId, DialRequest};
use self::fabric_jobs::FabricOutcome;
pub(super) use self::handshake::HandshakeId;
use self::handshake::{Fabrics, Handshaking, Origin};
use self::handshakes::Handshakes;
use self::joins::{FirstHandshake, Joins};
pub(super) use self::joins::{control_tier, rail_id};
pub use self::listeners::Hello;
use self::listeners::Listeners;
pub(crate) use self::listeners::{Filter, ListenerId, ListenerParams};
use self::local::Local;
use self::securing::ExchangeOutcome;
use self::warnings::Warnings;
use super::config::Config;
use super::connection::ConnectionId;
use super::connections::Connections;
use super::offload::{Completion, Offload};
use super::shared::Shared;
use super::shutdown::Shutdown;
use super::stats::RefusedHandshakes;
use super::timers::earliest;
use crate::link::interfaces::Via;
use crate::link::os::{io_error, is_out_of_descriptors};
use crate::link::providers::{Dialled, Providers};
use crate::link::rails::{RailState, Rails};
use crate::link::tls::Security;
use crate::link::{Acceptor, Exposure, SocketLink};

/// A handshake that still has work after this many steps lets the others have a turn.
const STEPS_PER_POLL: usize = 8;

/// The result of work that was done for this part without the lock.
pub(super) enum OpeningEvent {
    Lookup {
        dial: DialId,
        name: String,
        found: Result<Vec<Destination>, Error>,
    },
    /// The routes with which a dialler is let in, or why it is not.
    Decision {
        handshake: HandshakeId,
        decision: Result<Routes, Error>,
    },
    Fabric {
        handshake: HandshakeId,
        outcome: FabricOutcome,
    },
    Exchange {
        handshake: HandshakeId,
        outcome: Box<ExchangeOutcome>,
    },
    /// The further ways to the listener of a connection.
    Paths {
        connection: ConnectionId,
        paths: Vec<Via>,
    },
}

/// The rest of the engine, to which connections and the links of failed handshakes are handed on.
pub(crate) struct Context<'a> {
    connections: &'a mut Connections,
    shared: &'a mut Shared,
}

impl<'a> Context<'a> {
    pub(super) fn new(connections: &'a mut Connections, shared: &'a mut Shared) -> Self {
        Self {
            connections,
            shared,
        }
    }

    /// Nothing, once the connection has ended.
    fn with_rails<T>(
        &mut self,
        id: ConnectionId,
        change: impl FnOnce(&mut Rails, &mut Session) -> T,
    ) -> Option<T> {
        self.connections.find(id)?.with_rails(self.shared, change)
    }

    /// A connection that has ended has none.
    fn has_rails(&mut self, id: ConnectionId) -> bool {
        (self.connections.find(id)).is_some_and(|mut it| it.rails().is_some())
    }

    /// Those of a connection that has not ended, and whether it carries bulk.
    fn rail_states(&mut self, id: ConnectionId) -> Option<(Vec<RailState>, bool)> {
        let mut connection = self.connections.find(id)?;
        let rails = connection.rails()?;
        Some((rails.states(), rails.bond().is_bulk()))
    }
}

pub(crate) struct Opening {
    local: Local,
    offload: Offload,
    dials: Dials,
    listeners: Listeners,
    handshakes: Handshakes,
    joins: Joins,
    warnings: Warnings,
    refused: RefusedHandshakes,
}

/// Dialling.
impl Opening {
    pub(crate) fn dials(&mut self) -> &mut Dials {
        &mut self.dials
    }

    pub(crate) fn begin_dial(
        &mut self,
        cx: &mut Context<'_>,
        request: DialRequest,
    ) -> Result<DialId, Error> {
        cx.shared.shutdown.check_running()?;
        self.local.check_connection_limit(cx.shared)?;
        let names = request.names.clone();
        let id = self.dials.begin(request);
        for points in names {
            lookup::start(id, points, self.offload.reporter());
        }
        self.advance_dial(id);
        self.poll(cx);
        Ok(id)
    }

    pub(crate) fn cancel_dial(&mut self, cx: &mut Context<'_>, id: DialId) {
        let error = Error::new(ErrorKind::Closed, "the dialler gave up");
        self.dials.finish(id, Err(error), &mut self.handshakes);
        if let Some(Ok(opened)) = self.dials.take_outcome(id) {
            cx.connections.get_mut(opened.id).open().release(cx.shared);
        }
        self.poll(cx);
    }

    fn advance_dial(&mut self, id: DialId) {
        self.dials
            .advance(id, &mut self.handshakes, |handshakes, attempt| {
                self.local.start_attempt(id, &attempt, handshakes)
            });
    }
}

/// Listening.
impl Opening {
    pub(crate) fn listeners(&mut self) -> &mut Listeners {
        &mut self.listeners
    }

    pub(crate) fn add_listener(
        &mut self,
        cx: &Context<'_>,
        acceptors: Vec<Box<dyn Acceptor>>,
        params: &ListenerParams,
    ) -> Result<ListenerId, Error> {
        cx.shared.shutdown.check_running()?;
        self.listeners.add(acceptors, params)
    }

    pub(crate) fn remove_listener(&mut self, cx: &mut Context<'_>, id: ListenerId) {
        self.close_listener(cx, id);
        self.listeners.remove(id);
    }

    /// Closes its sockets, and turns away everyone who has not been accepted.
    fn close_listener(&mut self, cx: &mut Context<'_>, id: ListenerId) {
        let reason = Reason::new(0, "the listener has closed");
        for unaccepted in self.listeners.close(id) {
            let mut connection = cx.connections.get_mut(unaccepted.id).open();
            connection.with_session(cx.shared, |session| session.abort(reason.clone()));
            connection.release(cx.shared);
        }
        let is_here = |origin| matches!(origin, Origin::Accepted(listener) if listener == id);
        (self.handshakes).refuse_all(is_here, &listeners::refusal(reason));
        self.poll(cx);
    }

    /// The poller has reported the acceptor in `slot`.
    pub(super) fn accept(&mut self, cx: &mut Context<'_>, id: ListenerId, slot: u8) {
        use io::ErrorKind::{ConnectionAborted, NotConnected, WouldBlock};

        for round in 0..self.listeners.batch_size(id, slot) {
            match self.listeners.accept_link(id, slot) {
                Ok(link) => self.greet(cx, id, link),
                Err(error) if error.kind() == WouldBlock => return,
                Err(error) if matches!(error.kind(), ConnectionAborted | NotConnected) => {}
                // Without a descriptor it fails even if nobody waits. The poller will say if one does.
                Err(error)
                    if is_out_of_descriptors(&error)
                        && (round > 0 || self.free_descriptors(cx)) =>
                {
                    return;
                }
                Err(error) => {
                    let error = io_error("accept a connection", error);
                    self.warnings.warn("the listener waits", &error);
                    return self.listeners.back_off(id, slot);
                }
            }
        }
    }

    fn greet(&mut self, cx: &mut Context<'_>, id: ListenerId, link: Box<dyn SocketLink>) {
        let listener = (id, self.listeners.params(id));
        let started = self
            .local
            .start_accepted(listener, link, &mut self.handshakes);
        if let Err(error) = started {
            self.warnings.warn("cannot accept a connection", &error);
        }

        // The newcomer gives way itself if all the others are proven.
        let limit = self.local.config().max_handshakes;
        if self.handshakes.incoming() > limit
            && let Some(victim) = admission::over_limit(self.handshakes.unproven())
        {
            let text = format!("the listener has reached its limit of {limit} handshakes");
            (self.handshakes).refuse(victim, Error::new(ErrorKind::Limit, text));
            self.poll(cx);
        }
    }

    /// Takes descriptors back from those who were not let in. Returns whether it found any.
    fn free_descriptors(&mut self, cx: &mut Context<'_>) -> bool {
        if cx.shared.draining.free_descriptors(&mut cx.shared.leases) {
            return true;
        }
        let Some(victim) = admission::out_of_descriptors(self.handshakes.unproven()) else {
            return false;
        };
        let text = "the listener has run out of file descriptors";
        (self.handshakes).refuse(victim, Error::new(ErrorKind::Limit, text));
        self.poll(cx);
        cx.shared.draining.free_descriptors(&mut cx.shared.leases);
        true
    }

    fn check_room(&self, cx: &Context<'_>, listener: ListenerId) -> Result<(), Error> {
        let limit = self.local.config().accept_backlog;
        if self.listeners.backlog(listener) >= limit {
            let text =
                format!("the listener already has {limit} connections waiting to be accepted");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        self.local.check_connection_limit(cx.shared)
    }

    /// Decides on a hello. The filter and the survey of the host both run without the lock.
    fn request_decision(&mut self, cx: &mut Context<'_>, listener: ListenerId, id: HandshakeId) {
        if let Some(connection) = self.handshakes.get(id).joins() {
            let handshake = self.handshakes.wake(id).expect("it has just been polled");
            let decision = self
                .joins
                .admit(cx, connection)
                .map(|(routes, busy_ports)| {
                    handshake.avoid_ports(busy_ports);
                    routes
                });
            return handshake.protocol_mut().handle_decision(decision);
        }
        if let Err(error) = self.check_room(cx, listener) {
            return self.handshakes.refuse(id, error);
        }
        let handshake = self.handshakes.get(id);
        let Some((peer, bytes)) = handshake.protocol().awaited_decision() else {
            return;
        };
        let control = handshake.links().control();
        let hello = Hello {
            bytes: bytes.to_vec(),
            peer,
            address: control.peer_addr(),
            certificates: handshake.peer_certificates().to_vec(),
        };
        let (dialled, filter) = (
            Dialled::of(control),
            self.listeners.params(listener).filter.clone(),
        );
        let (providers, reporter) = (self.local.providers().clone(), self.offload.reporter());
        after_unlock(move || {
            let allowed = filter.map_or(Ok(()), |filter| filter.decide(&hello));
            reporter.report(Completion::Opening(OpeningEvent::Decision {
                handshake: id,
                decision: allowed.map(|()| providers.routes(&providers.survey(), dialled)),
            }));
        });
    }

    pub(super) fn refused(&self) -> RefusedHandshakes {
        self.refused
    }
}

/// Running the handshakes of both.
impl Opening {
    pub(super) fn new(
        security: Security,
        config: Config,
        providers: Arc<Providers>,
        offload: Offload,
    ) -> Self {
        Self {
            local: Local::new(security, config, providers),
            offload,
            dials: Dials::default(),
            listeners: Listeners::default(),
            handshakes: Handshakes::default(),
            joins: Joins::default(),
            warnings: Warnings::default(),
            refused: RefusedHandshakes::default(),
        }
    }

    /// What handshakes begin with from now on.
    pub(crate) fn security(&mut self) -> &mut Security {
        self.local.security_mut()
    }

    pub(super) fn handle_handshake_ready(&mut self, id: HandshakeId) {
        self.handshakes.wake(id);
    }

    pub(super) fn handle_event(&mut self, cx: &mut Context<'_>, event: OpeningEvent) {
        match event {
            OpeningEvent::Paths { connection, paths } => {
                self.joins.handle_paths(cx, connection, paths)
            }
            OpeningEvent::Lookup { dial, name, found } => {
                self.dials.handle_lookup(dial, &name, found);
                self.advance_dial(dial);
            }
            OpeningEvent::Decision {
                handshake,
                decision,
            } => {
                if let Some(handshake) = self.handshakes.wake(handshake) {
                    handshake.protocol_mut().handle_decision(decision);
                }
            }
            OpeningEvent::Exchange { handshake, outcome } => {
                if let Some(handshake) = self.handshakes.wake(handshake) {
                    handshake.handle_exchange_outcome(*outcome);
                }
            }
            OpeningEvent::Fabric { handshake, outcome } => match self.handshakes.wake(handshake) {
                Some(handshake) => handshake.handle_fabric_outcome(outcome, &self.offload),
                None => outcome.discard(&self.offload),
            },
        }
    }

    #[inline]
    pub(super) fn has_work(&self, shared: &Shared) -> bool {
        self.handshakes.has_work() || !shared.rail_news.is_empty()
    }

    /// Polls the handshakes that have work, and returns whether any moved on.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        let (mut progress, mut unfinished) = (false, Vec::new());
        for id in std::mem::take(&mut cx.shared.rail_news) {
            (self.joins).advance(cx, id, &self.local, &mut self.handshakes);
        }
        while let Some((id, handshake)) = self.handshakes.next_to_poll() {
            let fabrics = Fabrics {
                providers: self.local.providers(),
                offload: &self.offload,
                refusal: self.local.check_parked_limit(cx.shared).err(),
            };
            let steps = (0..STEPS_PER_POLL).take_while(|_| handshake.poll(&fabrics));
            let has_moved = steps.count() > 0;
            if let Some(outcome) = handshake.protocol().outcome() {
                self.conclude(cx, id, outcome);
                progress = true;
                continue;
            }
            if has_moved {
                self.handle_progress(cx, id);
                progress = true;
            }
            if self.handshakes.arm(id) {
                unfinished.push(id);
            }
        }
        for id in unfinished {
            self.handshakes.wake(id);
        }
        progress
    }

    fn handle_progress(&mut self, cx: &mut Context<'_>, id: HandshakeId) {
        let handshake = self.handshakes.get_mut(id);
        match handshake.origin() {
            Origin::Joining(..) => {}
            Origin::Accepted(listener) => {
                if let Some(tag) = handshake.protocol_mut().take_join() {
                    match self.joins.look_up(&tag) {
                        Ok((connection, exchange)) => handshake.make_join(connection, exchange),
                        Err(error) => return self.handshakes.refuse(id, error),
                    }
                }
                if handshake.needs_decision() {
                    self.request_decision(cx, listener, id);
                } else if handshake.awaits_permit() {
                    self.handshakes.request_permit(id);
                }
            }
            Origin::Dialled(dial) => {
                if handshake.links().control().has_heard() {
                    self.dials.handle_answer(dial);
                }
                if handshake.protocol().is_greeted() {
                    self.dials.handle_welcome(dial, id, &mut self.handshakes);
                }
            }
        }
    }

    /// A dial that ends, or a listener that closes, fails its handshakes at once. So one that
    /// succeeds always has somewhere to go.
    fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        id: HandshakeId,
        outcome: Result<Agreement, Error>,
    ) {
        let handshake = self.handshakes.remove(id);
        let (origin, mut agreement) = match outcome {
            Ok(agreement) => (handshake.origin(), agreement),
            Err(error) => return self.handle_failure(cx, (id, handshake), error),
        };
        let joins = match origin {
            Origin::Joining(connection, goal) => Some((connection, Some(goal))),
            Origin::Accepted(_) => {
                self.handshakes.refund_permit();
                handshake.joins().map(|connection| (connection, None))
            }
            Origin::Dialled(_) => None,
        };
        let mut finished = handshake.finish();
        if let Some(joins) = joins {
            return (self.joins).handle_joined(cx, joins, (finished, agreement), &self.offload);
        }
        finished.use_trust();
        let (links, mut peer, setup_time) = (finished.links, finished.peer, finished.setup_time);
        // Only a link that leaves the host can be cut, and only one that shuts its peer out can be fenced.
        (agreement.rails).take_if(|_| links.exposure() != Exposure::Encryptable);
        let (role, certificates) = (origin.role(), std::mem::take(&mut peer.certificates));
        let first = agreement.rails.clone().map(|agreement| FirstHandshake {
            role,
            peer,
            agreement,
            transport: links.control().transport(),
            port: links.control().hold_port(),
            setup_time,
        });
        let opened =
            (cx.connections).open(cx.shared, links, role, setup_time, agreement, certificates);
        if let Some(first) = first {
            (self.joins).register(&opened, first, &self.local, &self.offload);
        }
        match origin {
            Origin::Accepted(listener) => self.listeners.push(listener, opened),
            Origin::Dialled(dial) => self.dials.finish(dial, Ok(opened), &mut self.handshakes),
            Origin::Joining(..) => {}
        }
    }

    fn handle_failure(
        &mut self,
        cx: &mut Context<'_>,
        (id, handshake): (HandshakeId, Handshaking),
        error: Error,
    ) {
        let (protocol, control) = (handshake.protocol(), handshake.links().control());
        let (origin, is_final) = (handshake.origin(), protocol.is_restart_certain());
        // A connection that says nothing is a health probe, and no news. Nor is a join on a path that fails.
        let is_forged = matches!(
            error.kind(),
            ErrorKind::Unauthenticated | ErrorKind::Protocol
        );
        if matches!(origin, Origin::Accepted(_))
            && control.has_heard()
            && !protocol.is_withdrawn()
            && (handshake.joins().is_none() || is_forged)
        {
            self.refused.count(error.kind());
            let dialler = control.peer_addr();
            (self.warnings).warn(format_args!("handshake with {dialler} failed"), &error);
        }
        let control = handshake.abandon(&self.offload).close(None).control;
        (cx.shared.draining).add_refused(control, &mut cx.shared.leases);
        match origin {
            Origin::Dialled(dial) => {
                (self.dials).handle_failure(dial, id, (error, is_final), &mut self.handshakes);
                self.advance_dial(dial);
            }
            Origin::Joining(connection, goal) => {
                self.joins.handle_failed(cx, (connection, goal), &error)
            }
            Origin::Accepted(_) => {}
        }
    }

    /// Closes every listener, and fails every dial.
    pub(super) fn close_all(&mut self, cx: &mut Context<'_>) {
        for dial in self.dials.ids() {
            (self.dials).finish(dial, Err(Shutdown::error()), &mut self.handshakes);
        }
        for listener in self.listeners.ids() {
            self.close_listener(cx, listener);
        }
        self.poll(cx);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.handshakes.is_empty()
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        earliest([
            self.dials.poll_timeout(),
            self.listeners.poll_timeout(),
            self.handshakes.poll_timeout(),
            self.joins.poll_timeout(),
        ])
    }

    /// Returns whether any dial was due. Follow it with [`Self::poll`].
    pub(super) fn handle_timeout(&mut self, shared: &mut Shared, now: Instant) -> bool {
        (shared.rail_news).extend(std::iter::from_fn(|| self.joins.pop_due(now)));
        self.listeners.handle_timeout(now);
        self.handshakes.handle_timeout(now);
        let mut any = false;
        while let Some(dial) = self.dials.pop_due(now) {
            self.advance_dial(dial);
            any = true;
        }
        any
    }
}
