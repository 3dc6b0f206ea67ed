//! Runs one handshake on real links.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_core::drive::Arm;
use rivelet_proto::handshake::Handshake;
use rivelet_proto::route::FabricAction;
use rivelet_proto::{Error, ErrorKind};
use rustls::pki_types::CertificateDer;

use super::OpeningEvent;
use super::dials::DialId;
use super::fabric_jobs::{FabricJob, FabricOutcome, Report};
use super::listeners::ListenerId;
use super::rail_plan::Goal;
use super::securing::{ExchangeOutcome, Securing};
use crate::engine::connection::ConnectionId;
use crate::engine::offload::{Completion, Offload};
use crate::engine::table::Id;
use crate::link::channel::Polled;
use crate::link::providers::Providers;
use crate::link::set::LinkSet;
use crate::link::tls::{KeyExchange, Peer};
use crate::link::{Exposure, FabricLink, Role, Setup};

pub(in crate::engine) type HandshakeId = Id<Handshaking>;

#[derive(Clone, Copy)]
pub(super) enum Origin {
    Dialled(DialId),
    Accepted(ListenerId),
    /// It is dialled to add a rail.
    Joining(ConnectionId, Goal),
}

impl Origin {
    pub(super) fn role(self) -> Role {
        match self {
            Self::Dialled(_) | Self::Joining(..) => Role::Dialler,
            Self::Accepted(_) => Role::Listener,
        }
    }
}

/// What a handshake needs to make and destroy fabrics.
pub(super) struct Fabrics<'a> {
    pub(super) providers: &'a Arc<Providers>,
    pub(super) offload: &'a Offload,
    /// Why none may be opened now.
    pub(super) refusal: Option<Error>,
}

pub(in crate::engine) struct Handshaking {
    id: HandshakeId,
    origin: Origin,
    started: Instant,
    protocol: Handshake,
    links: LinkSet,
    securing: Option<Securing>,
    /// Known once the control link is secured.
    peer: Option<Peer>,
    /// Whether it is a stranger's, whose key exchange has not been allowed yet.
    needs_permit: bool,
    /// A half that is open, until the peer describes its own.
    unjoined: Option<Box<dyn FabricLink>>,
    /// How many halves it has given up.
    attempt: u32,
    is_decision_requested: bool,
    /// The connection that an accepted one wants to join.
    joins: Option<ConnectionId>,
    busy_ports: Vec<String>,
    /// When to give up a control link that has not connected.
    connect_by: Option<Instant>,
}

/// What a handshake that has succeeded leaves.
pub(super) struct Finished {
    /// They are still encrypted.
    pub(super) links: LinkSet,
    pub(super) peer: Peer,
    pub(super) setup_time: Duration,
    is_trusted: bool,
}

impl Finished {
    /// Has the carrier go in the clear, if both sides trust the network.
    pub(super) fn use_trust(&mut self) {
        if self.is_trusted {
            self.links.set_carrier_tls(None);
        }
    }
}

impl Handshaking {
    pub(super) fn new(
        id: HandshakeId,
        origin: Origin,
        (protocol, exchange): (Handshake, KeyExchange),
        links: LinkSet,
    ) -> Self {
        Self {
            id,
            origin,
            started: Instant::now(),
            protocol,
            links,
            securing: Some(Securing::new(origin.role(), exchange)),
            peer: None,
            needs_permit: origin.role() == Role::Listener,
            unjoined: None,
            attempt: 0,
            is_decision_requested: false,
            joins: None,
            busy_ports: Vec::new(),
            connect_by: None,
        }
    }

    pub(super) fn origin(&self) -> Origin {
        self.origin
    }

    pub(super) fn started(&self) -> Instant {
        self.started
    }

    pub(super) fn protocol(&self) -> &Handshake {
        &self.protocol
    }

    pub(super) fn protocol_mut(&mut self) -> &mut Handshake {
        &mut self.protocol
    }

    pub(super) fn links(&self) -> &LinkSet {
        &self.links
    }

    pub(super) fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        self.peer.as_ref().map_or(&[], |peer| &peer.certificates)
    }

    pub(super) fn joins(&self) -> Option<ConnectionId> {
        self.joins
    }

    /// Makes an accepted one a join. Its key exchange must not have had its permit.
    pub(super) fn make_join(&mut self, connection: ConnectionId, exchange: KeyExchange) {
        self.joins = Some(connection);
        if let Some(securing) = &mut self.securing {
            securing.replace(exchange);
        }
    }

    pub(super) fn connect_within(&mut self, time: Duration) {
        self.connect_by = Some(self.started + time);
    }

    pub(super) fn avoid_ports(&mut self, ports: Vec<String>) {
        self.busy_ports = ports;
    }

    pub(super) fn awaits_permit(&self) -> bool {
        self.needs_permit && self.securing.as_ref().is_some_and(Securing::is_due)
    }

    pub(super) fn permit(&mut self) {
        self.needs_permit = false;
    }

    /// Whether the carrier must be left unread, until a key exchange has caught up with it.
    fn is_exchanging(&self) -> bool {
        self.securing.as_ref().is_some_and(|it| !it.is_listening())
    }

    fn is_control_paused(&self) -> bool {
        self.peer.is_none() && self.is_exchanging()
    }

    fn reads_fabric(&self) -> bool {
        !self.links.is_on_socket()
            && match &self.securing {
                Some(securing) => securing.is_listening(),
                None => self.protocol.is_probing(),
            }
    }

    /// Returns true once, when the dialler's hello has come and awaits the listener's decision.
    pub(super) fn needs_decision(&mut self) -> bool {
        self.protocol.awaited_decision().is_some()
            && !std::mem::replace(&mut self.is_decision_requested, true)
    }

    /// Moves it on by a step, and returns whether anything happened.
    pub(super) fn poll(&mut self, fabrics: &Fabrics<'_>) -> bool {
        let mut progress =
            !self.protocol.is_over() && !self.is_control_paused() && self.read_control();
        progress |= self.act(fabrics);
        progress |= !self.protocol.is_over() && self.reads_fabric() && self.read_fabric();
        if let Some(securing) = &mut self.securing
            && !self.needs_permit
            && !self.protocol.is_over()
        {
            securing.start(self.id, self.attempt, fabrics.offload);
        }
        let (now, control) = (Instant::now(), self.links.control());
        if self.connect_by.take_if(|at| *at <= now).is_some()
            && !(control.has_room() || control.has_heard())
        {
            (self.protocol).fail(Error::new(ErrorKind::TimedOut, "nothing answered"));
        }
        if !self.protocol.is_over() && now >= self.protocol.poll_timeout() {
            self.protocol.handle_timeout(now);
            progress = true;
        }
        progress |= self.act(fabrics);
        while let Some(frame) = self.protocol.poll_transmit() {
            progress = true;
            if let Err(error) = self.links.control_channel().send(&frame) {
                self.protocol.fail(error);
            }
        }
        progress
    }

    fn read_control(&mut self) -> bool {
        let Polled {
            frames,
            records,
            result,
        } = self.links.control_channel().poll_frames();
        for frame in frames {
            match self.peer {
                Some(_) => self.protocol.handle_frame(&frame),
                None => self.protocol.handle_clear_frame(&frame),
            }
        }
        if !records.is_empty()
            && self.protocol.admit_records()
            && let Some(securing) = &mut self.securing
        {
            securing.handle_records(records);
        }
        result.unwrap_or_else(|error| {
            if let Some(frame) = self.links.stray_frame() {
                self.protocol.handle_clear_frame(frame);
            }
            self.protocol.fail(match error.kind() {
                ErrorKind::Disconnected => error.context("the handshake was cut short"),
                _ => error,
            });
            true
        })
    }

    fn read_fabric(&mut self) -> bool {
        self.links.acknowledge_fabric();
        let Polled {
            frames,
            records,
            result,
        } = self.links.carrier_channel().poll_frames();
        match (&mut self.securing, &result) {
            (_, Err(error)) => self.protocol.handle_fabric_failure(&error.to_string()),
            (Some(_), _) if !frames.is_empty() => {
                self.protocol
                    .handle_fabric_failure("a frame came on it in the clear");
            }
            (Some(securing), _) if !records.is_empty() => securing.handle_records(records),
            _ => frames.iter().for_each(|it| self.protocol.handle_probe(it)),
        }
        result.unwrap_or(true)
    }

    pub(super) fn handle_exchange_outcome(&mut self, outcome: ExchangeOutcome) {
        let is_current = outcome.attempt == self.attempt && !self.protocol.is_over();
        let Some(securing) = self.securing.as_mut().filter(|_| is_current) else {
            return;
        };
        let mut result = securing.handle_outcome(outcome, &mut self.links);
        if let Ok(Some(_)) = result {
            self.securing = None;
        }
        let is_of_control = self.peer.is_none();
        if is_of_control {
            result = self.links.unmute_carrier().and(result);
        }
        match result {
            Ok(None) => {}
            Ok(Some(peer)) if is_of_control => {
                self.protocol
                    .handle_secured(self.peer.insert(peer).incarnation);
            }
            // A listener has reported its half already, since the dialler needed that to begin.
            Ok(Some(_)) if self.origin.role() == Role::Listener => {}
            Ok(Some(_)) => self
                .protocol
                .handle_fabric_ready(Instant::now(), Vec::new()),
            Err(error) if is_of_control => self.protocol.refuse(error),
            Err(error) => self.protocol.handle_fabric_failure(&error.to_string()),
        }
    }

    /// Does what the protocol asks of the fabric, and returns whether that was anything.
    fn act(&mut self, fabrics: &Fabrics<'_>) -> bool {
        let mut any = false;
        while let Some(action) = self.protocol.poll_action() {
            any = true;
            let result = match action {
                FabricAction::ListPorts { route } => {
                    self.start(fabrics, FabricJob::ListPorts(route))
                }
                FabricAction::PairPorts { route, ports } => {
                    self.start(fabrics, FabricJob::PairPorts(route, ports))
                }
                FabricAction::Open { attempt } => {
                    self.start(fabrics, FabricJob::Open(attempt, None))
                }
                FabricAction::OpenAndJoin { attempt, params } => {
                    self.start(fabrics, FabricJob::Open(attempt, Some(params)))
                }
                FabricAction::Join { params } => {
                    let half = self.unjoined.take().expect("a half is opened first");
                    self.start(fabrics, FabricJob::Join(half, params))
                }
                FabricAction::Send(frame) => self.links.carrier_channel().send(&frame),
                FabricAction::Close => {
                    self.close_fabric(fabrics.offload);
                    Ok(())
                }
            };
            if let Err(error) = result {
                self.protocol.handle_fabric_failure(&error.to_string());
            }
        }
        any
    }

    fn start(&self, fabrics: &Fabrics<'_>, job: FabricJob) -> Result<(), Error> {
        if let Some(refusal) = &fabrics.refusal
            && !matches!(job, FabricJob::Join(..))
        {
            return Err(refusal.clone());
        }
        let setup = Setup {
            role: self.origin.role(),
            local: self.links.control().local_addr().ip(),
            peer: self.links.control().peer_addr().ip(),
            is_trusted: self.protocol.is_trusted(),
            busy_ports: self.busy_ports.clone(),
        };
        let (providers, handshake, attempt) = (fabrics.providers.clone(), self.id, self.attempt);
        fabrics.offload.run_fabric_job(move || {
            let outcome = job.run(&providers, &setup, attempt);
            Completion::Opening(OpeningEvent::Fabric { handshake, outcome })
        });
        Ok(())
    }

    pub(super) fn handle_fabric_outcome(&mut self, mut outcome: FabricOutcome, offload: &Offload) {
        if outcome.attempt != self.attempt {
            return outcome.discard(offload);
        }
        match outcome.half {
            Some(half) if matches!(outcome.result, Ok(Report::Joined(_))) => {
                outcome.result = self.links.attach(half).and(outcome.result);
                self.secure_fabric();
            }
            half => self.unjoined = half,
        }
        match outcome.result {
            Ok(_) if self.is_exchanging() => {}
            Ok(Report::Params(params) | Report::Joined(params)) => {
                self.protocol.handle_fabric_ready(Instant::now(), params);
            }
            Ok(Report::Pairs(pairs)) => self.protocol.handle_pairs(pairs),
            Err(error) => self.protocol.handle_fabric_failure(&error.to_string()),
        }
    }

    /// Begins a key exchange on the fabric that has been joined, if it needs one.
    fn secure_fabric(&mut self) {
        if self.links.exposure() == Exposure::Encryptable
            && !self.protocol.is_trusted()
            && let Some(peer) = &self.peer
        {
            let role = self.origin.role();
            self.securing = Some(Securing::new(role, peer.exchange_on_route(role)));
        }
    }

    fn close_fabric(&mut self, offload: &Offload) {
        self.securing = None;
        self.attempt += 1;
        if let Some(half) = self.unjoined.take().or_else(|| self.links.detach()) {
            offload.discard(half);
        }
    }

    pub(super) fn arm(&mut self) -> Arm {
        self.links.control_mut().set_expecting(true);
        let armed = if self.is_control_paused() {
            (self.links.control_mut().watch(None)).map(|()| Arm::Sleep(None))
        } else if self.reads_fabric() {
            self.links.arm()
        } else {
            self.links.arm_control()
        };
        match armed {
            Ok(arm) => (arm.and(Arm::Sleep(self.connect_by)))
                .and(Arm::Sleep(Some(self.protocol.poll_timeout()))),
            // If it was the control link, that fails again when it is armed alone.
            Err(error) if self.reads_fabric() => {
                self.protocol.handle_fabric_failure(&error.to_string());
                Arm::Ready
            }
            Err(error) => {
                self.protocol.fail(error);
                Arm::Ready
            }
        }
    }

    /// It must have succeeded.
    pub(super) fn finish(self) -> Finished {
        Finished {
            links: self.links,
            peer: self.peer.expect("it has been secured"),
            setup_time: self.started.elapsed(),
            is_trusted: self.protocol.is_trusted(),
        }
    }

    /// The links of a handshake that has failed, which have no fabric any more.
    pub(super) fn abandon(mut self, offload: &Offload) -> LinkSet {
        self.close_fabric(offload);
        self.links
    }
}
