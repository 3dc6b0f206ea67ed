//! Runs one handshake on real links.

use std::sync::Arc;
use std::time::Instant;

use rivelet_core::drive::Arm;
use rivelet_proto::handshake::Handshake;
use rivelet_proto::route::{FabricAction, Route};
use rivelet_proto::{Error, ErrorKind};

use super::OpeningEvent;
use super::dials::DialId;
use super::listeners::ListenerId;
use crate::engine::offload::{Completion, Offload, contain};
use crate::engine::table::Id;
use crate::link::providers::Providers;
use crate::link::set::LinkSet;
use crate::link::{FabricLink, Polled, Role, poll_frames};

pub(in crate::engine) type HandshakeId = Id<Handshaking>;

#[derive(Clone, Copy)]
pub(super) enum Origin {
    Dialled(DialId),
    Accepted(ListenerId),
}

/// What a handshake needs to make and destroy fabrics.
pub(super) struct Fabrics<'a> {
    pub(super) providers: &'a Arc<Providers>,
    pub(super) offload: &'a Offload,
    /// Why none may be opened now.
    pub(super) refusal: Option<Error>,
}

/// The result of making or joining this side's half of a fabric.
pub(in crate::engine) struct FabricOutcome {
    /// Tells it from the results of routes that the handshake has left.
    attempt: u32,
    /// It is here even if joining failed, so that it can be destroyed.
    half: Option<Box<dyn FabricLink>>,
    is_joined: bool,
    /// The parameters of a half that was opened.
    result: Result<Vec<u8>, Error>,
}

impl FabricOutcome {
    pub(super) fn discard(self, offload: &Offload) {
        if let Some(half) = self.half {
            offload.discard(half);
        }
    }
}

pub(in crate::engine) struct Handshaking {
    id: HandshakeId,
    origin: Origin,
    started: Instant,
    protocol: Handshake,
    links: LinkSet,
    /// A half that is open, until the peer describes its own.
    unjoined: Option<Box<dyn FabricLink>>,
    /// How many halves it has given up.
    attempt: u32,
    is_decision_requested: bool,
}

impl Handshaking {
    pub(super) fn new(
        id: HandshakeId,
        origin: Origin,
        protocol: Handshake,
        links: LinkSet,
    ) -> Self {
        Self {
            id,
            origin,
            started: Instant::now(),
            protocol,
            links,
            unjoined: None,
            attempt: 0,
            is_decision_requested: false,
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

    /// Returns true once, when the dialler's hello has come and awaits the listener's decision.
    pub(super) fn needs_decision(&mut self) -> bool {
        self.protocol.awaited_decision().is_some()
            && !std::mem::replace(&mut self.is_decision_requested, true)
    }

    /// Moves it on by a step, and returns whether anything happened.
    pub(super) fn poll(&mut self, fabrics: &Fabrics<'_>) -> bool {
        let mut progress = !self.protocol.is_over() && self.read_control();
        progress |= self.act(fabrics);
        progress |= self.protocol.is_probing() && self.read_probe();
        let now = Instant::now();
        if !self.protocol.is_over() && now >= self.protocol.poll_timeout() {
            self.protocol.handle_timeout(now);
            progress = true;
        }
        progress |= self.act(fabrics);
        while let Some(frame) = self.protocol.poll_transmit() {
            progress = true;
            if let Err(error) = self.links.control_mut().send(&frame) {
                self.protocol.fail(error);
            }
        }
        progress
    }

    fn read_control(&mut self) -> bool {
        let Polled { frames, result } = poll_frames(self.links.control_mut());
        for frame in frames {
            self.protocol.handle_frame(&frame);
        }
        result.unwrap_or_else(|error| {
            self.protocol.fail(match error.kind() {
                ErrorKind::Disconnected => error.context("the handshake was cut short"),
                _ => error,
            });
            true
        })
    }

    fn read_probe(&mut self) -> bool {
        let Some(fabric) = self.links.fabric_mut() else {
            return false;
        };
        fabric.acknowledge();
        let Polled { frames, result } = poll_frames(&mut **fabric);
        match result {
            Ok(progress) => {
                for frame in frames {
                    self.protocol.handle_probe(&frame);
                }
                progress
            }
            Err(error) => {
                self.protocol.handle_fabric_failure(&error.to_string());
                true
            }
        }
    }

    /// Does what the protocol asks of the fabric, and returns whether that was anything.
    fn act(&mut self, fabrics: &Fabrics<'_>) -> bool {
        let mut any = false;
        while let Some(action) = self.protocol.poll_action() {
            any = true;
            let result = match action {
                FabricAction::Open { route } => self.open(fabrics, route, None),
                FabricAction::OpenAndJoin { route, params } => {
                    self.open(fabrics, route, Some(params))
                }
                FabricAction::Join { params } => {
                    let half = self.unjoined.take().expect("a half is opened first");
                    self.offload(fabrics, move || Ok((half, Vec::new())), Some(params));
                    Ok(())
                }
                FabricAction::Send(frame) => {
                    let fabric = self.links.fabric_mut().expect("a half is joined first");
                    fabric.send(&frame)
                }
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

    fn open(
        &self,
        fabrics: &Fabrics<'_>,
        route: Route,
        peer_params: Option<Vec<u8>>,
    ) -> Result<(), Error> {
        if let Some(refusal) = &fabrics.refusal {
            return Err(refusal.clone());
        }
        let (providers, local) = (fabrics.providers.clone(), self.links.control().local_addr());
        let role = match self.origin {
            Origin::Dialled(_) => Role::Dialler,
            Origin::Accepted(_) => Role::Answerer,
        };
        let open = move || providers.open_fabric(route, local.ip(), role);
        self.offload(fabrics, open, peer_params);
        Ok(())
    }

    /// Gets a half from `open`, and joins it if the peer's parameters are known, without the lock.
    fn offload(
        &self,
        fabrics: &Fabrics<'_>,
        open: impl FnOnce() -> Result<(Box<dyn FabricLink>, Vec<u8>), Error> + Send + 'static,
        peer_params: Option<Vec<u8>>,
    ) {
        let (handshake, attempt) = (self.id, self.attempt);
        fabrics.offload.run_fabric_job(move || {
            let mut half = None;
            let result = contain(|| {
                let (opened, params) = open()?;
                let opened = half.insert(opened);
                if let Some(peer_params) = &peer_params {
                    opened.join(peer_params)?;
                }
                Ok(params)
            });
            let outcome = FabricOutcome {
                attempt,
                half,
                is_joined: peer_params.is_some(),
                result,
            };
            Completion::Opening(OpeningEvent::Fabric { handshake, outcome })
        });
    }

    pub(super) fn handle_fabric_outcome(&mut self, mut outcome: FabricOutcome, offload: &Offload) {
        if outcome.attempt != self.attempt {
            return outcome.discard(offload);
        }
        match outcome.half {
            Some(half) if outcome.is_joined && outcome.result.is_ok() => {
                outcome.result = self.links.attach(half).and(outcome.result);
            }
            half => self.unjoined = half,
        }
        match outcome.result {
            Ok(params) => self.protocol.handle_fabric_ready(Instant::now(), params),
            Err(error) => self.protocol.handle_fabric_failure(&error.to_string()),
        }
    }

    fn close_fabric(&mut self, offload: &Offload) {
        self.attempt += 1;
        if let Some(half) = self.unjoined.take().or_else(|| self.links.detach()) {
            offload.discard(half);
        }
    }

    pub(super) fn arm(&mut self) -> Arm {
        self.links.control_mut().set_expecting(true);
        let armed = if self.protocol.is_probing() {
            self.links.arm()
        } else {
            self.links.arm_control()
        };
        match armed {
            Ok(arm) => arm.and(Arm::Sleep(Some(self.protocol.poll_timeout()))),
            // If it was the control link, that fails again when it is armed alone.
            Err(error) if self.protocol.is_probing() => {
                self.protocol.handle_fabric_failure(&error.to_string());
                Arm::Ready
            }
            Err(error) => {
                self.protocol.fail(error);
                Arm::Ready
            }
        }
    }

    /// The links of a handshake that has succeeded.
    pub(super) fn into_links(self) -> LinkSet {
        self.links
    }

    /// The links of a handshake that has failed, which have no fabric any more.
    pub(super) fn abandon(mut self, offload: &Offload) -> LinkSet {
        self.close_fabric(offload);
        self.links
    }
}
