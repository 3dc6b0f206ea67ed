//! A handshake's links: the control link, and perhaps a fabric. A connection that has no rails keeps them.
//!
//! [`Links`](super::links::Links) describes the methods that it shares with those.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_core::drive::Arm;
use rivelet_proto::Error;
use rivelet_proto::link_io::{FrameParts, Inbound, LinkProfile};
use rivelet_proto::session::{Session, Transmit};

use super::channel::{Channel, Polled, encrypted_profile};
use super::path::Privacy;
use super::poller::{Interest, OwnerKey, Poller, Token};
use super::rail::{AnyLink, RailLink};
use super::registry::Transport;
use super::tls::Tls;
use super::{Effort, Exposure, FabricLink, Independence, Link, LinkStats, SocketLink};

/// How often a fabric is polled for the peer's last frames, once the peer is known to have left.
pub(super) const FINAL_POLLS: usize = 256;

/// How long the control link has to tell why a fabric failed. A dying process loses its memory before
/// its sockets, by seconds if it has much. Only between hosts may that link be cut as well.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);
const WAIT_FOR_CAUSE_ON_ONE_HOST: Duration = Duration::from_secs(60);

/// A link whose peer keeps up never runs out of room. So after this many frames the sender stops, to
/// read what has come and to let go of its locks.
pub(super) const FRAMES_PER_TRANSMIT: usize = 64;

/// Room for the frames of an idle connection.
pub(super) const KEPT: usize = 256;

/// The links' slots in the poller's tokens.
const CONTROL: u8 = 0;
const FABRIC: u8 = 1;

pub(crate) struct LinkSet {
    control: Box<dyn SocketLink>,
    fabric: Option<Box<dyn FabricLink>>,
    /// The TLS session of each, while it is encrypted.
    control_tls: Option<Box<Tls>>,
    fabric_tls: Option<Box<Tls>>,
    /// Where a frame is put together.
    frame: Vec<u8>,
    poller: Poller,
    owner: OwnerKey,
    /// Whether the control link may have work, so that the next poll must look at it.
    is_control_due: bool,
    /// Whether the poller leaves out the fabric until it is next armed.
    is_fabric_muted: bool,
    /// Whether the fabric has failed, and is no longer used.
    is_fabric_broken: bool,
}

impl LinkSet {
    pub(crate) fn new(
        control: Box<dyn SocketLink>,
        poller: &Poller,
        owner: OwnerKey,
    ) -> Result<Self, Error> {
        let mut links = Self {
            control,
            fabric: None,
            control_tls: None,
            fabric_tls: None,
            frame: Vec::new(),
            poller: poller.clone(),
            owner,
            is_control_due: true,
            is_fabric_muted: false,
            is_fabric_broken: false,
        };
        links.set_owner(owner)?;
        Ok(links)
    }

    fn token(&self, slot: u8) -> Token {
        let owner = self.owner;
        Token { owner, slot }
    }

    /// Has the poller report the links to `owner` from now on.
    pub(crate) fn set_owner(&mut self, owner: OwnerKey) -> Result<(), Error> {
        self.owner = owner;
        self.is_control_due = true;
        // The fabric gets its new token when it is next armed.
        self.mute_fabric();
        self.control.watch(Some(self.token(CONTROL)))
    }

    pub(crate) fn control(&self) -> &dyn SocketLink {
        &*self.control
    }

    pub(crate) fn control_mut(&mut self) -> &mut dyn SocketLink {
        &mut *self.control
    }

    pub(crate) fn control_channel(&mut self) -> Channel<'_> {
        Channel {
            link: &mut *self.control,
            tls: self.control_tls.as_deref_mut(),
        }
    }

    /// The fabric if there is one, and otherwise the control link.
    #[inline]
    pub(crate) fn carrier_channel(&mut self) -> Channel<'_> {
        self.carrier_and_frame().0
    }

    /// From now on the carrier's frames go through this session, or with none, in the clear.
    pub(crate) fn set_carrier_tls(&mut self, tls: Option<Box<Tls>>) {
        match self.fabric {
            Some(_) => self.fabric_tls = tls,
            None => self.control_tls = tls,
        }
    }

    fn carrier_tls(&self) -> Option<&Tls> {
        match self.fabric {
            Some(_) => self.fabric_tls.as_deref(),
            None => self.control_tls.as_deref(),
        }
    }

    /// The frame in the clear for which the control link has failed, if that was the cause.
    pub(crate) fn stray_frame(&self) -> Option<&[u8]> {
        self.control_tls.as_ref()?.stray_frame.as_deref()
    }

    /// Who could read the carrier, if it were not encrypted.
    pub(crate) fn exposure(&self) -> Exposure {
        (self.fabric.as_ref()).map_or(Exposure::Encryptable, |fabric| fabric.exposure())
    }

    pub(crate) fn privacy(&self) -> Privacy {
        match self.carrier_tls() {
            Some(_) if self.is_on_socket() => Privacy::Encrypted,
            Some(_) => Privacy::EncryptedFabric,
            None if self.exposure() == Exposure::None => Privacy::OnThisHost,
            None => Privacy::InTheClear,
        }
    }

    #[inline]
    pub(crate) fn is_drained(&self) -> bool {
        self.control.is_drained() && !self.control_tls.as_deref().is_some_and(Tls::is_paused)
    }

    /// Takes a fabric that has been joined. Even after an error it must be detached and destroyed.
    pub(crate) fn attach(&mut self, fabric: Box<dyn FabricLink>) -> Result<(), Error> {
        let token = self.token(FABRIC);
        self.is_fabric_muted = false;
        self.poller.add(self.fabric.insert(fabric).fd(), token)
    }

    pub(crate) fn detach(&mut self) -> Option<Box<dyn FabricLink>> {
        self.fabric_tls = None;
        let fabric = self.fabric.take()?;
        self.poller.remove(fabric.fd());
        Some(fabric)
    }

    /// The link that carries the session.
    #[inline]
    fn carrier(&self) -> &dyn Link {
        match &self.fabric {
            Some(fabric) => &**fabric,
            None => &*self.control,
        }
    }

    #[inline]
    fn carrier_and_frame(&mut self) -> (Channel<'_>, &mut Vec<u8>) {
        let (link, tls): (&mut dyn Link, _) = match &mut self.fabric {
            Some(fabric) => (&mut **fabric, self.fabric_tls.as_deref_mut()),
            None => (&mut *self.control, self.control_tls.as_deref_mut()),
        };
        (Channel { link, tls }, &mut self.frame)
    }

    pub(crate) fn independence(&self) -> Independence {
        self.carrier().independence()
    }

    pub(crate) fn profile(&self) -> LinkProfile {
        match self.carrier_tls() {
            Some(_) => encrypted_profile(self.carrier().profile()),
            None => self.carrier().profile(),
        }
    }

    pub(crate) fn stats(&self) -> LinkStats {
        self.carrier().stats()
    }

    /// What the carrier runs on, for people.
    pub(crate) fn details(&self) -> Vec<String> {
        (self.fabric.as_ref()).map_or_else(Vec::new, |fabric| fabric.details())
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        !self.is_fabric_broken && self.carrier().has_room()
    }

    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        !self.has_room()
    }

    pub(super) fn only_socket(&self) -> Option<Arc<dyn AsFd + Send + Sync>> {
        self.control.own_socket()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        !self.is_fabric_broken && self.carrier().is_flushed()
    }

    #[inline]
    pub(crate) fn is_on_socket(&self) -> bool {
        self.fabric.is_none()
    }

    pub(crate) fn shrink(&mut self) {
        self.frame.clear();
        self.frame.shrink_to(KEPT);
        self.control.shrink();
        for tls in [&mut self.control_tls, &mut self.fabric_tls]
            .into_iter()
            .flatten()
        {
            tls.shrink();
        }
        if let Some(fabric) = &mut self.fabric {
            fabric.shrink();
        }
    }

    pub(crate) fn mark_sockets_due(&mut self) {
        self.is_control_due = true;
    }

    #[inline]
    pub(crate) fn receive(&mut self, session: &mut Session, effort: Effort) -> bool {
        if self.is_control_due {
            return self.receive_with_control(session, effort);
        }
        self.poll_carrier(session, effort)
    }

    #[inline(never)]
    fn receive_with_control(&mut self, session: &mut Session, effort: Effort) -> bool {
        self.is_control_due = false;
        let effort = match effort {
            Effort::Unreported => Effort::Reported,
            more => more,
        };
        let progress = self.poll_carrier(session, effort);
        (self.fabric.is_some() && self.read_notice(session)) || progress
    }

    #[inline]
    pub(crate) fn poll_carrier(&mut self, session: &mut Session, effort: Effort) -> bool {
        if self.is_fabric_broken {
            return false;
        }
        let polled = self.carrier_channel().poll(session, effort);
        self.let_go_of_recalled(session);
        polled.unwrap_or_else(|error| {
            self.handle_failure(session, error);
            true
        })
    }

    #[inline]
    fn let_go_of_recalled(&mut self, session: &mut Session) {
        if session.has_recalled_bodies() {
            session.take_back_bodies(|id| self.carrier_channel().let_go(id));
        }
    }

    /// Acts on an error of the carrier.
    #[cold]
    fn handle_failure(&mut self, session: &mut Session, error: Error) {
        let Some(fabric) = &self.fabric else {
            return session.fail(error);
        };
        // A session that has ended refuses what the link brings, and its own notice has the true cause.
        if self.is_fabric_broken || session.end().is_some() {
            return;
        }
        self.is_fabric_broken = true;
        let wait = if fabric.is_local() {
            WAIT_FOR_CAUSE_ON_ONE_HOST
        } else {
            WAIT_FOR_CAUSE
        };
        let notice = session.handle_fabric_failure(Instant::now() + wait, error);
        // A link that cannot take it has ended, which the next poll finds out.
        let _ = self.control_channel().send(&notice);
    }

    /// Returns whether the control link, beside a fabric, shows that the peer has left.
    fn read_notice(&mut self, session: &mut Session) -> bool {
        let Polled { frames, result, .. } = self.control_channel().poll_frames();
        if frames.is_empty() && result.is_ok() {
            return false;
        }
        for _ in 0..FINAL_POLLS {
            if !self.poll_carrier(session, Effort::Once) {
                break;
            }
        }
        for notice in frames {
            session.frame(&notice, None);
        }
        session.fail(match result {
            Ok(_) => Error::violation("it sent more than a notice on the control link"),
            Err(error) => error,
        });
        true
    }

    #[inline]
    pub(crate) fn send_parts(&mut self, session: &mut Session, parts: FrameParts<'_>) {
        let (carrier, frame) = self.carrier_and_frame();
        if let Err(error) = carrier.send_parts(parts, frame) {
            self.handle_failure(session, error);
        }
    }

    #[inline(never)]
    pub(crate) fn transmit(
        &mut self,
        session: &mut Session,
        wanted: impl Fn(&Session) -> bool,
    ) -> bool {
        let (mut sent, mut is_corked) = (0, false);
        loop {
            let result = if session.may_transmit()
                && sent < FRAMES_PER_TRANSMIT
                && wanted(session)
                && self.has_room()
                && let Some(Transmit { body }) = session.poll_transmit(&mut self.frame)
            {
                (sent, is_corked) = (sent + 1, true);
                let (carrier, frame) = self.carrier_and_frame();
                carrier.feed(frame, body, session)
            } else if std::mem::take(&mut is_corked) {
                // The bodies that this completes can let more go.
                self.carrier_channel().uncork(session)
            } else {
                self.let_go_of_recalled(session);
                return sent > 0;
            };
            if let Err(error) = result {
                self.handle_failure(session, error);
            }
        }
    }

    /// Arms the control link alone. The poller leaves out the fabric meanwhile.
    pub(crate) fn arm_control(&mut self) -> Result<Arm, Error> {
        self.mute_fabric();
        self.control_channel().arm()
    }

    pub(crate) fn arm(&mut self) -> Result<Arm, Error> {
        if self.fabric.is_none() || self.is_fabric_broken {
            return self.arm_control();
        }
        let arm = (self.control_channel().arm()?).and(self.carrier_channel().arm()?);
        if let (Some(fabric), true, Arm::Sleep(_)) = (&self.fabric, self.is_fabric_muted, arm) {
            self.is_fabric_muted = false;
            (self.poller).change(fabric.fd(), self.token(FABRIC), Interest::Read)?;
        }
        Ok(arm)
    }

    pub(super) fn arm_for(&mut self, session: &mut Session) -> Arm {
        // Beside a fabric the control link carries no heartbeats, which would show a death.
        let is_expecting = session.expects_answer() || !self.is_on_socket();
        self.control.set_expecting(is_expecting);
        if session.may_transmit() && self.has_room() {
            return Arm::Ready;
        }
        self.arm().unwrap_or_else(|error| {
            self.handle_failure(session, error);
            Arm::Ready
        })
    }

    pub(super) fn handle_ready(&mut self, slot: usize, is_polled: bool) -> bool {
        if slot == usize::from(CONTROL) {
            self.is_control_due = true;
            return true;
        }
        if !self.acknowledge_fabric() && is_polled {
            self.mute_fabric();
        }
        !is_polled
    }

    pub(crate) fn disarm(&mut self) {
        self.carrier_channel().link.disarm();
    }

    /// The poller has reported the fabric. Returns whether it will not again for the same cause.
    pub(crate) fn acknowledge_fabric(&mut self) -> bool {
        self.fabric
            .as_mut()
            .is_some_and(|fabric| fabric.acknowledge())
    }

    /// Spares the poller a fabric that is polled anyway, whose descriptor stays readable until it is armed.
    fn mute_fabric(&mut self) {
        if let Some(fabric) = &self.fabric
            && !self.is_fabric_muted
        {
            self.is_fabric_muted = true;
            // If it fails, the descriptor is only reported again.
            let _ = (self.poller).change(fabric.fd(), self.token(FABRIC), Interest::Nothing);
        }
    }

    pub(crate) fn mute_carrier(&mut self) -> bool {
        self.mute_fabric();
        !self.is_control_due && (self.fabric.is_some() || self.control.watch(None).is_ok())
    }

    pub(crate) fn unmute_carrier(&mut self) -> Result<(), Error> {
        match self.fabric {
            Some(_) => Ok(()),
            None => self.set_owner(self.owner),
        }
    }

    /// The control link and any fabric, which is of that transport, as rails.
    pub(crate) fn into_rails(mut self, transport: &str) -> (RailLink, Option<RailLink>) {
        let ends = (self.control.local_addr(), self.control.peer_addr());
        let rail = |link, tls, transport| RailLink {
            link,
            tls,
            transport,
            ends,
            is_muted: false,
        };
        let (tls, of_control) = (self.fabric_tls.take(), self.control.transport());
        let transport = Transport::named(transport).expect("routes come from the registry");
        let fabric = (self.detach()).map(|it| rail(AnyLink::Fabric(it), tls, transport));
        let socket = AnyLink::Socket(self.control);
        (rail(socket, self.control_tls, of_control), fabric)
    }

    /// Stops using both links, and sends the last notice. That goes before the fabric is destroyed,
    /// so that the peer knows why its half fails.
    pub(crate) fn close(mut self, notice: Option<&[u8]>) -> ClosedLinks {
        self.control.release_buffers();
        if let Some(notice) = notice {
            // A link that cannot take it has ended, which draining finds out.
            let _ = self.control_channel().send(notice);
        }
        ClosedLinks {
            fabric: self.detach(),
            control: self.control,
        }
    }
}

/// The control link must be finished only after the fabric is destroyed, since its end is the peer's
/// proof that this side can touch nothing.
pub(crate) struct ClosedLinks {
    pub(crate) control: Box<dyn SocketLink>,
    pub(crate) fabric: Option<Box<dyn FabricLink>>,
}
