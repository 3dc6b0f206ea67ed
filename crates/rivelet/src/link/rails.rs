//! A connection's links where it has rails: it runs a [`Bond`] on them.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_core::drive::Arm;
use rivelet_proto::bond::{Bond, Dispatch, RailId, RailSpec, Slot, Slots, Tier};
use rivelet_proto::link_io::{FrameParts, Inbound};
use rivelet_proto::session::Session;
use rivelet_proto::{Error, ErrorKind};

use super::path::Rail;
use super::poller::{OwnerKey, Poller, Token};
use super::rail::{AnyLink, RailLink};
use super::set::{FINAL_POLLS, FRAMES_PER_TRANSMIT, KEPT};
use super::{Effort, FabricLink, FabricPort, Independence, LinkStats};

/// A link that has been given up.
pub(crate) struct Ended {
    pub(crate) slot: Slot,
    pub(crate) link: AnyLink,
}

/// What the choice of rails to dial depends on, of one that lives.
pub(crate) struct RailState {
    pub(crate) id: RailId,
    pub(crate) is_overdue: bool,
    /// Only a fabric has one.
    pub(crate) port: Option<FabricPort>,
}

/// By slot. Each rail that lives has one.
#[derive(Default)]
struct Table(Vec<Option<RailLink>>);

impl Table {
    #[inline]
    fn get(&self, slot: Slot) -> &RailLink {
        self.0[slot].as_ref().expect("the rail has its link")
    }

    #[inline]
    fn get_mut(&mut self, slot: Slot) -> &mut RailLink {
        self.0[slot].as_mut().expect("the rail has its link")
    }

    #[inline]
    fn has_room(&self) -> impl Fn(Slot) -> bool {
        |slot| self.get(slot).get().has_room()
    }
}

pub(crate) struct Rails {
    bond: Bond,
    links: Table,
    /// Where a frame is put together.
    frame: Vec<u8>,
    poller: Poller,
    owner: OwnerKey,
    /// The sockets that may have work, so that the next poll must look at them.
    due: Slots,
    /// Those that the engine is yet to take.
    ended: Vec<Ended>,
    /// What the links that have gone had counted.
    past: LinkStats,
}

impl Rails {
    pub(crate) fn new(bond: Bond, poller: &Poller, owner: OwnerKey) -> Self {
        Self {
            bond,
            links: Table::default(),
            frame: Vec::new(),
            poller: poller.clone(),
            owner,
            due: Slots::default(),
            ended: Vec::new(),
            past: LinkStats::default(),
        }
    }

    pub(crate) fn bond(&mut self) -> &mut Bond {
        &mut self.bond
    }

    fn token(&self, slot: Slot) -> Token {
        let (owner, slot) = (self.owner, slot as u8);
        Token { owner, slot }
    }

    /// Gives the link back if the bond has no place for it.
    pub(crate) fn add(
        &mut self,
        session: &mut Session,
        link: RailLink,
        id: RailId,
        tier: Tier,
        setup_time: Duration,
    ) -> Result<(), AnyLink> {
        let spec = RailSpec {
            id,
            name: link.name(),
            tier,
            is_socket: link.socket().is_some(),
            setup_time,
            profile: link.profile(),
        };
        let Some(slot) = self.bond.add(spec, session) else {
            return Err(link.link);
        };
        if slot == self.links.0.len() {
            self.links.0.reserve_exact(1);
            self.links.0.push(None);
        }
        let token = self.token(slot);
        self.due.insert(slot);
        if let Err(error) = self.links.0[slot].insert(link).watch(&self.poller, token) {
            self.handle_failure(slot, session, error);
        }
        self.settle(session);
        Ok(())
    }

    /// Only a fault of the path costs no more than its rail.
    #[cold]
    fn handle_failure(&mut self, slot: Slot, session: &mut Session, error: Error) {
        use ErrorKind::{Disconnected, Fabric, Io, Unreachable};

        // Either refuses what the link brings, which is then no fault of the link's.
        if session.end().is_some() || !self.bond.live().contains(slot) {
            return;
        }
        match error.kind() {
            Disconnected | Fabric | Io | Unreachable => self.bond.lose(slot, error, session),
            _ => session.fail(error),
        }
    }

    /// Does what the bond has come to need. It follows everything that is done to that.
    #[inline]
    pub(crate) fn settle(&mut self, session: &mut Session) {
        if self.bond.has_losses() {
            self.close_lost(session);
        }
        if session.has_recalled_bodies() {
            let mut ask_link = |slot, name| self.links.get_mut(slot).channel().let_go(name);
            session.take_back_bodies(|id| self.bond.let_go(id, &mut ask_link));
        }
        if self.bond.has_output(self.links.has_room()) {
            session.note_output();
        }
    }

    #[cold]
    fn close_lost(&mut self, session: &mut Session) {
        while let Some(loss) = self.bond.poll_loss(Instant::now()) {
            let slot = loss.slot;
            let link = self.links.0[slot].take().expect("the rail had its link");
            self.past.add(link.get().stats());
            let link = link.close(&self.poller, &loss.last_frame);
            if let AnyLink::Socket(_) = link {
                self.bond.handle_fenced(slot, session);
            }
            self.ended.push(Ended { slot, link });
        }
    }

    /// The bond must be told when each fabric among them has been destroyed.
    pub(crate) fn take_ended(&mut self) -> Vec<Ended> {
        std::mem::take(&mut self.ended)
    }

    fn each(&self, slots: Slots) -> impl Iterator<Item = &RailLink> {
        slots.map(|slot| self.links.get(slot))
    }

    /// Begins to bring into the cache what a small message touches, each way.
    #[inline]
    pub(crate) fn prefetch(&self) {
        rivelet_core::prefetch(self);
        rivelet_core::prefetch(&self.links.0[..]);
        rivelet_core::prefetch(self.frame.first().map_or(&[][..], std::slice::from_ref));
        self.bond.prefetch();
    }

    pub(super) fn independence(&self) -> Independence {
        let each = self
            .each(self.bond.live())
            .map(|it| it.get().independence());
        each.min().unwrap_or(Independence::None)
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.bond.has_room(self.links.has_room())
    }

    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        !(self.has_room() && self.bond.live().all(self.links.has_room()))
    }

    pub(super) fn is_flushed(&self) -> bool {
        (self.bond).is_flushed(|slot| self.links.get(slot).get().is_flushed())
    }

    #[inline]
    pub(super) fn is_on_socket(&self) -> bool {
        (self.each(self.bond.carriers())).all(|it| it.socket().is_some())
    }

    #[inline]
    pub(super) fn is_drained(&self) -> bool {
        self.each(self.bond.carriers()).all(|it| {
            it.socket().is_none_or(|socket| socket.is_drained())
                && !it.tls.as_ref().is_some_and(|tls| tls.is_paused())
        })
    }

    pub(super) fn only_socket(&self) -> Option<Arc<dyn AsFd + Send + Sync>> {
        let mut live = self.each(self.bond.live());
        let only = live.next().filter(|_| !self.bond.live().has_several());
        only?.socket()?.own_socket()
    }

    pub(super) fn stats(&self) -> LinkStats {
        let mut stats = self.past;
        (self.each(self.bond.live())).for_each(|it| stats.add(it.get().stats()));
        stats.resent_bytes += self.bond.resent_bytes();
        stats
    }

    pub(crate) fn describe(&self) -> Vec<Rail> {
        let usable = (self.bond.live()).filter(|&it| self.bond.spec(it).tier != Tier::Signalling);
        Vec::from_iter(usable.map(|slot| {
            let (link, counters) = (self.links.get(slot), self.bond.counters(slot));
            Rail {
                lane: link.lane(),
                local_addr: link.ends.0,
                peer_addr: link.ends.1,
                is_active: self.bond.carriers().contains(slot),
                bytes_sent: counters.sent,
                bytes_received: counters.received,
            }
        }))
    }

    pub(crate) fn states(&self) -> Vec<RailState> {
        Vec::from_iter(self.bond.live().map(|slot| RailState {
            id: self.bond.spec(slot).id,
            is_overdue: self.bond.overdue().contains(slot),
            port: self.links.get(slot).fabric().and_then(FabricLink::port),
        }))
    }

    pub(super) fn shrink(&mut self) {
        self.frame.clear();
        self.frame.shrink_to(KEPT);
        for rail in self.links.0.iter_mut().flatten() {
            let channel = rail.channel();
            channel.link.shrink();
            channel.tls.into_iter().for_each(|tls| tls.shrink());
        }
    }

    pub(super) fn mark_sockets_due(&mut self) {
        self.due = self.bond.live();
    }

    /// As [`Links::handle_ready`](super::links::Links::handle_ready).
    pub(super) fn handle_ready(&mut self, slot: Slot, is_polled: bool) -> bool {
        let token = self.token(slot);
        let Some(rail) = self.links.0.get_mut(slot).and_then(Option::as_mut) else {
            return false;
        };
        let AnyLink::Fabric(fabric) = &mut rail.link else {
            self.due.insert(slot);
            return true;
        };
        if !fabric.acknowledge() && is_polled {
            rail.mute(&self.poller, token);
        }
        !is_polled
    }

    #[inline]
    pub(super) fn receive(&mut self, session: &mut Session, effort: Effort) -> bool {
        let due = std::mem::take(&mut self.due);
        self.poll(session, effort, due)
    }

    #[inline]
    pub(super) fn poll_carrier(&mut self, session: &mut Session, effort: Effort) -> bool {
        self.poll(session, effort, Slots::default())
    }

    /// Polls the carriers, and those that are `due`.
    #[inline(never)]
    fn poll(&mut self, session: &mut Session, effort: Effort, due: Slots) -> bool {
        let (carriers, mut progress) = (self.bond.carriers(), false);
        self.bond.set_clock(Instant::now);
        for slot in carriers.or(due) {
            let effort = match effort {
                _ if !carriers.contains(slot) => Effort::Reported,
                Effort::Unreported if due.contains(slot) => Effort::Reported,
                Effort::Spin if carriers.has_several() => Effort::Once,
                effort => effort,
            };
            progress |= self.poll_rail(slot, session, effort);
        }
        if progress {
            if let Some(notice) = self.bond.take_notice() {
                self.handle_notice(session, &notice);
            }
            self.settle(session);
        } else if session.has_recalled_bodies() {
            self.settle(session);
        }
        progress
    }

    #[inline]
    fn poll_rail(&mut self, slot: Slot, session: &mut Session, effort: Effort) -> bool {
        if !self.bond.live().contains(slot) {
            return false;
        }
        let channel = self.links.get_mut(slot).channel();
        let polled = channel.poll(&mut self.bond.inbound(slot, session), effort);
        polled.unwrap_or_else(|error| {
            self.handle_failure(slot, session, error);
            true
        })
    }

    #[cold]
    fn handle_notice(&mut self, session: &mut Session, notice: &[u8]) {
        // The links are ending, and the notice says why.
        for _ in 0..FINAL_POLLS {
            let mut progress = false;
            for slot in self.bond.carriers() {
                let (channel, inbound) = (
                    self.links.get_mut(slot).channel(),
                    &mut self.bond.inbound(slot, session),
                );
                progress |= channel.poll(inbound, Effort::Once).unwrap_or(false);
            }
            if !progress {
                break;
            }
        }
        session.frame(notice, None);
    }

    #[inline]
    pub(super) fn send_parts(&mut self, session: &mut Session, parts: FrameParts<'_>) {
        parts.join(&mut self.frame);
        self.bond.set_clock(Instant::now);
        let first = (self.bond).submit(&self.frame, None, session, self.links.has_room());
        self.run(session, first, |_| false);
    }

    #[inline]
    pub(super) fn transmit(
        &mut self,
        session: &mut Session,
        wanted: impl Fn(&Session) -> bool,
    ) -> bool {
        self.bond.set_clock(Instant::now);
        self.run(session, None, wanted)
    }

    /// Sends the frame that is `next`, and then some more. Returns whether there were any.
    #[inline(never)]
    fn run(
        &mut self,
        session: &mut Session,
        mut next: Option<Dispatch>,
        wanted: impl Fn(&Session) -> bool,
    ) -> bool {
        let (mut sent, mut corked) = (0, Slots::default());
        loop {
            if next.is_none() && sent < FRAMES_PER_TRANSMIT && session.end().is_none() {
                let (is_wanted, has_room) = (wanted(session), self.links.has_room());
                next = (self.bond).poll_transmit(session, &mut self.frame, is_wanted, has_room);
            }
            let (slot, result) = if let Some(Dispatch { slot, body }) = next.take() {
                sent += 1;
                corked.insert(slot);
                let (channel, inbound) = (
                    self.links.get_mut(slot).channel(),
                    &mut self.bond.inbound(slot, session),
                );
                (slot, channel.feed(&self.frame, body, inbound))
            } else if let Some(slot) = corked.next() {
                // The bodies that this completes can let more go.
                let channel = self.links.get_mut(slot).channel();
                (slot, channel.uncork(&mut self.bond.inbound(slot, session)))
            } else {
                self.settle(session);
                return sent > 0;
            };
            if let Err(error) = result {
                corked.remove(slot);
                self.handle_failure(slot, session, error);
            }
        }
    }

    pub(super) fn arm_for(&mut self, session: &mut Session) -> Arm {
        let mut arm = Arm::Sleep(None);
        for slot in self.bond.live() {
            let (token, is_carrier) = (self.token(slot), self.bond.carriers().contains(slot));
            let rail = self.links.get_mut(slot);
            if let AnyLink::Socket(socket) = &mut rail.link {
                // Beside a fabric a socket is the only sign of a death.
                socket.set_expecting(session.expects_answer() || !is_carrier);
            }
            arm = arm.and(rail.arm(&self.poller, token).unwrap_or_else(|error| {
                self.handle_failure(slot, session, error);
                Arm::Ready
            }));
        }
        self.settle(session);
        let has_work = self.bond.has_output(self.links.has_room())
            || (session.may_transmit() && self.has_room())
            || self.bond.has_placements();
        if has_work { Arm::Ready } else { arm }
    }

    pub(super) fn disarm(&mut self) {
        (self.links.0.iter_mut().flatten()).for_each(|it| it.channel().link.disarm());
    }

    pub(super) fn mute_carrier(&mut self) -> bool {
        let carriers = self.bond.carriers();
        if carriers.is_empty() || !self.due.is_empty() {
            return false;
        }
        for slot in carriers {
            let token = self.token(slot);
            self.links.get_mut(slot).mute(&self.poller, token);
        }
        true
    }

    pub(super) fn unmute_carrier(&mut self) -> Result<(), Error> {
        self.bond.live().try_for_each(|slot| {
            let token = self.token(slot);
            self.links.get_mut(slot).unmute(token)
        })
    }

    pub(crate) fn has_sound_socket(&self) -> bool {
        let mut sound = (self.bond.live()).filter(|&it| !self.bond.overdue().contains(it));
        sound.any(|it| self.bond.spec(it).is_socket)
    }

    /// Stops using every link, and sends the last notice on each, since any may be the only one that works.
    pub(crate) fn close(mut self, notice: &[u8]) -> Vec<Ended> {
        for (slot, rail) in self.links.0.into_iter().enumerate() {
            let link = rail.map(|rail| rail.close(&self.poller, notice));
            self.ended.extend(link.map(|link| Ended { slot, link }));
        }
        self.ended
    }
}
