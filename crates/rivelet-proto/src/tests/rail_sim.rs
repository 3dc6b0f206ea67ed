//! Two bonds, on rails that are cut, reset, restored and replaced, and whose frames can come late.
//!
//! A *stream* is like a socket: a body follows its frame. On a *fabric* a body is fetched when the receiver
//! has a place for it, and a half that was given up goes on writing until it is destroyed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rivelet_core::{Exposed, Frozen, Pool};
use slab::Slab;

use super::sim::LIVENESS;
use crate::bond::{Bond, Dispatch, HoldingSpace, RailId, RailSpec, Slot, Tier};
use crate::error::{Error, ErrorKind};
use crate::link_io::{
    BodyId, Inbound, LinkProfile, MAX_FRAME_WITH_BODY, OfferedBody, Placement, replace_with_copy,
    scatter,
};
use crate::session::Session;

/// A body's bytes, and the name under which its sender's link still has them.
type Source = (Option<BodyId>, Frozen);

struct Landing {
    source: Source,
    target: Option<(BodyId, Vec<Exposed>)>,
}

/// One side's half of a rail.
#[derive(Default)]
struct Half {
    /// Nothing, once it has been destroyed.
    slot: Option<Slot>,
    is_given_up: bool,
    /// What is on its way here.
    frames: VecDeque<(Vec<u8>, Option<Source>)>,
    offered: Slab<Source>,
    landings: VecDeque<Landing>,
    /// Bodies of this side that the peer has fetched.
    fetched: Vec<BodyId>,
    /// Whether nothing gets through to here.
    is_cut: bool,
}

struct Wire {
    halves: [Half; 2],
    is_fabric: bool,
    is_reset: bool,
    /// How many frames can be on their way.
    depth: usize,
}

impl Wire {
    fn has_room(&self, from: usize) -> bool {
        self.halves[1 - from].frames.len() < self.depth
    }
}

pub(super) struct RailSim {
    pub(super) bonds: [Bond; 2],
    wires: Vec<Wire>,
    random: Rng,
    pub(super) failovers: usize,
}

impl RailSim {
    pub(super) fn new(seed: u64, space: &HoldingSpace) -> Self {
        let bond = |is_dialler| Bond::new(is_dialler, LIVENESS, space.clone(), Pool::new(1 << 20));
        Self {
            bonds: [true, false].map(bond),
            wires: Vec::new(),
            random: Rng::with_seed(seed),
            failovers: 0,
        }
    }

    /// Returns its index.
    pub(super) fn join(
        &mut self,
        sessions: [&mut Session; 2],
        is_fabric: bool,
        tier: Tier,
    ) -> usize {
        let mut wire = Wire {
            halves: Default::default(),
            is_fabric,
            is_reset: false,
            depth: 1 << self.random.u8(..7),
        };
        for (side, session) in sessions.into_iter().enumerate() {
            let min_body = 64 << self.random.u8(..9);
            let spec = RailSpec {
                id: RailId(self.wires.len() as u32),
                name: String::new(),
                tier,
                is_socket: !is_fabric,
                setup_time: Duration::ZERO,
                profile: LinkProfile {
                    min_body,
                    max_body: min_body * self.random.usize(4..40),
                    max_frame_with_body: MAX_FRAME_WITH_BODY,
                    is_ordered: true,
                },
            };
            wire.halves[side].slot = self.bonds[side].add(spec, session);
            wire.is_reset |= wire.halves[side].slot.is_none();
        }
        self.wires.push(wire);
        self.wires.len() - 1
    }

    pub(super) fn len(&self) -> usize {
        self.wires.len()
    }

    /// Whether it is a stream that works, and that neither side has given up.
    pub(super) fn is_sound_stream(&self, index: usize) -> bool {
        let wire = &self.wires[index];
        let is_sound = |it: &Half| it.slot.is_some() && !it.is_given_up && !it.is_cut;
        !wire.is_fabric && !wire.is_reset && wire.halves.iter().all(is_sound)
    }

    /// Stops what goes to each side, or lets that go on, however late it is.
    pub(super) fn cut(&mut self, index: usize, is_cut: [bool; 2]) {
        (0..2).for_each(|side| self.wires[index].halves[side].is_cut = is_cut[side]);
    }

    pub(super) fn reset(&mut self, index: usize) {
        self.wires[index].is_reset = true;
    }

    /// Changes a frame that is on its way, or copies one to any rail.
    pub(super) fn garble(&mut self, side: usize) {
        let [from, to] = [(); 2].map(|()| self.random.usize(..self.wires.len()));
        let Some((frame, source)) = self
            .random
            .choice(&mut self.wires[from].halves[side].frames)
        else {
            return;
        };
        if self.random.bool() {
            let at = self.random.usize(..frame.len().min(16));
            return frame[at] ^= 1 << self.random.u8(..3);
        }
        let source = source
            .as_ref()
            .map(|it| (None, it.1.bytes().unwrap().to_vec().into()));
        let copy = (frame.clone(), source);
        self.wires[to].halves[side].frames.push_front(copy);
    }

    fn wire_in(wires: &[Wire], side: usize, slot: Slot) -> usize {
        let index = wires
            .iter()
            .position(|it| it.halves[side].slot == Some(slot));
        index.expect("a slot that is in use has a half")
    }

    /// Lets a side send one frame, and returns whether it had one.
    pub(super) fn transmit(&mut self, side: usize, session: &mut Session, now: Instant) -> bool {
        let (bond, wires, mut frame) = (&mut self.bonds[side], &mut self.wires, Vec::new());
        let has_room = |slot| wires[Self::wire_in(wires, side, slot)].has_room(side);
        bond.set_clock(|| now);
        // The engine trusts these, so the simulation does too.
        let is_due =
            (session.may_transmit() && bond.has_room(has_room)) || bond.has_output(has_room);
        let is_due = is_due && session.end().is_none();
        let next = is_due.then(|| bond.poll_transmit(session, &mut frame, true, has_room));
        let Some(Dispatch { slot, body }) = next.flatten() else {
            return false;
        };
        let index = Self::wire_in(wires, side, slot);
        let mut source = body.map(|it| (Some(it.id), it.bytes));
        if let Some((name, bytes)) = source.as_mut().filter(|_| !wires[index].is_fabric) {
            assert!(replace_with_copy(bytes));
            bond.inbound(slot, session).completed(name.take().unwrap());
        }
        wires[index].halves[1 - side]
            .frames
            .push_back((frame, source));
        true
    }

    /// Lets one thing happen to a side, and returns whether anything was waiting to.
    pub(super) fn deliver(&mut self, side: usize, session: &mut Session, now: Instant) -> bool {
        self.bonds[side].set_clock(|| now);
        let (first, count) = (self.random.usize(..self.wires.len()), self.wires.len());
        (first..first + count).any(|index| self.deliver_on(index % count, side, session))
    }

    fn deliver_on(&mut self, index: usize, side: usize, session: &mut Session) -> bool {
        let (wire, bond, random) = (
            &mut self.wires[index],
            &mut self.bonds[side],
            &mut self.random,
        );
        let [this, other] = wire.halves.get_disjoint_mut([side, 1 - side]).unwrap();
        let Some(slot) = this.slot else {
            return false;
        };
        if this.is_given_up {
            self.destroy(index, side, session);
            return true;
        }
        let inbound = &mut bond.inbound(slot, session);
        let has_placed = place(this, inbound);
        let has_ended = other.slot.is_none() && (this.frames.is_empty() || wire.is_fabric);
        if (wire.is_reset && random.u8(..4) == 0) || (has_ended && !this.is_cut) {
            bond.lose(slot, Error::new(ErrorKind::Disconnected, "reset"), session);
        } else if this.is_cut {
            return has_placed || wire.is_reset;
        } else if let Some(name) = this.fetched.pop() {
            inbound.completed(name);
        } else if !this.landings.is_empty()
            && (!wire.is_fabric || this.frames.is_empty() || random.bool())
        {
            let landing = this.landings.remove(random.usize(..this.landings.len()));
            let (name, id) = land(landing.unwrap());
            other.fetched.extend(name);
            id.into_iter().for_each(|id| inbound.completed(id));
        } else if let Some((frame, source)) = this.frames.pop_front() {
            let body = source.map(|source| OfferedBody {
                len: source.1.len(),
                id: this.offered.insert(source),
            });
            if inbound.frame(&frame, body) && !wire.is_fabric {
                inbound.place_now();
            }
            place(this, inbound);
        } else {
            return has_placed || wire.is_reset;
        }
        true
    }

    /// Its last act is a late write of all that it has a place for.
    fn destroy(&mut self, index: usize, side: usize, session: &mut Session) {
        let [this, other] = self.wires[index]
            .halves
            .get_disjoint_mut([side, 1 - side])
            .unwrap();
        this.landings.drain(..).for_each(|it| _ = land(it));
        this.offered.clear();
        for (name, bytes) in sources(other) {
            *name = None;
            assert!(replace_with_copy(bytes));
        }
        self.bonds[side].handle_fenced(this.slot.take().unwrap(), session);
    }

    /// Does what the engine does after anything has happened to a bond.
    pub(super) fn settle(&mut self, side: usize, session: &mut Session, now: Instant) {
        while let Some(loss) = self.bonds[side].poll_loss(now) {
            let index = Self::wire_in(&self.wires, side, loss.slot);
            let wire = &mut self.wires[index];
            wire.halves[side].is_given_up = true;
            if !wire.is_fabric {
                wire.halves[1 - side]
                    .frames
                    .push_back((loss.last_frame, None));
                self.destroy(index, side, session);
            }
        }
        let (bond, wires) = (&mut self.bonds[side], &mut self.wires);
        let mut ask_link = |slot, name| {
            let index = Self::wire_in(wires, side, slot);
            let [this, other] = wires[index]
                .halves
                .get_disjoint_mut([side, 1 - side])
                .unwrap();
            let mut targets = this.landings.iter_mut().flat_map(|it| &mut it.target);
            if let Some(target) = targets.find(|it| it.0 == name) {
                target.1.clear();
                return true;
            }
            let source = sources(other).find(|it| it.0 == Some(name));
            source.is_some_and(|it| replace_with_copy(&mut it.1))
        };
        session.take_back_bodies(|id| bond.let_go(id, &mut ask_link));
        self.failovers += std::iter::from_fn(|| bond.poll_failover()).count();
    }

    /// The session has ended, and the links go with the bond.
    pub(super) fn close(&mut self, side: usize) {
        for wire in &mut self.wires {
            wire.halves[side] = Half::default();
            sources(&mut wire.halves[1 - side])
                .for_each(|it| assert!(replace_with_copy(&mut it.1)));
        }
        self.bonds[side] = Bond::new(false, LIVENESS, HoldingSpace::default(), Pool::new(0));
    }
}

/// The peer's bodies that a half has.
fn sources(half: &mut Half) -> impl Iterator<Item = &mut Source> {
    let on_the_way = half.frames.iter_mut().flat_map(|it| &mut it.1);
    let offered = half.offered.iter_mut().map(|it| it.1);
    (on_the_way.chain(offered)).chain(half.landings.iter_mut().map(|it| &mut it.source))
}

fn place(half: &mut Half, inbound: &mut dyn Inbound) -> bool {
    let before = half.landings.len();
    while let Some(Placement { body, target, .. }) = inbound.next_placement() {
        let source = half.offered.remove(body);
        half.landings.push_back(Landing { source, target });
    }
    half.landings.len() > before
}

/// Returns the names under which the sender and the receiver have to be told.
fn land(Landing { source, target }: Landing) -> (Option<BodyId>, Option<BodyId>) {
    let (id, pieces) = target.unzip();
    scatter(source.1.bytes().unwrap(), pieces.unwrap_or_default()).unwrap();
    (source.0, id)
}
