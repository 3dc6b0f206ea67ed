//! Gives the session each frame once and in order, whichever rails bring it and however often.
//!
//! Only a frame itself must be in order. Its body then lands in place while later frames go by. One
//! that comes before its turn is left with the peer if its link allows that, and otherwise *staged*.

use std::collections::{BTreeMap, VecDeque};

use rivelet_core::{Exposed, Pool};

use super::FRAME_OVERHEAD;
use super::slots::Slot;
use super::space::{Reservation, Share};
use crate::error::Error;
use crate::link_io::{BodyId, Inbound, OfferedBody, Placement, scatter};
use crate::session::Session;

/// Why a frame cannot be taken.
pub(super) enum Refusal {
    /// Only its rail need fail, since the peer then sends it again.
    NoSpace,
    Fatal(Error),
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Fatal(error.into())
    }
}

struct Staged(
    Exposed,
    #[expect(dead_code, reason = "dropping it is its use")] Reservation,
);

/// A frame that the session has not seen, or whose body it does not have.
#[derive(Default)]
struct Unfinished {
    early: Option<Box<(Vec<u8>, Reservation)>>,
    body_len: usize,
    /// Where the session wants the body. It has no pieces if that has taken its memory back.
    placement: Option<Placement>,
    /// The fetch that is writing there.
    in_place: Option<(Slot, u64)>,
    whole: Option<Box<Staged>>,
}

impl Unfinished {
    fn target(&self) -> Option<&(BodyId, Vec<Exposed>)> {
        self.placement.as_ref()?.target.as_ref()
    }
}

enum Landing {
    Undecided,
    InPlace,
    Staged(Box<Staged>),
}

/// A body that one rail has offered, and not finished.
struct Fetch {
    slot: Slot,
    /// How many numbered frames that rail brought before this one.
    serial: u64,
    number: u64,
    offered: OfferedBody,
    landing: Landing,
}

fn link_name(serial: u64) -> BodyId {
    BodyId((serial as usize) << 1 | 1)
}

pub(super) fn is_incoming(name: BodyId) -> bool {
    name.0 & 1 == 1
}

pub(super) struct Resequencer {
    next: u64,
    unfinished: BTreeMap<u64, Unfinished>,
    /// In the order of their arrival.
    fetches: VecDeque<Fetch>,
    placements: VecDeque<(Slot, Placement)>,
    space: Share,
    pool: Pool,
}

impl Resequencer {
    pub(super) fn new(space: Share, pool: Pool) -> Self {
        Self {
            next: 0,
            unfinished: BTreeMap::new(),
            fetches: VecDeque::new(),
            placements: VecDeque::new(),
            space,
            pool,
        }
    }

    /// Takes the frame that has these low bits in its number, and is the rail's `serial`-th.
    #[inline]
    pub(super) fn handle_frame(
        &mut self,
        (slot, serial): (Slot, u64),
        (low_bits, frame): (u32, &[u8]),
        offered: Option<OfferedBody>,
        session: &mut Session,
    ) -> Result<(), Refusal> {
        let ahead = low_bits.wrapping_sub(self.next as u32) as i32;
        if ahead == 0 && offered.is_none() && self.unfinished.is_empty() {
            self.next += 1;
            session.frame(frame, None);
            return Ok(());
        }
        let number = (self.next.checked_add_signed(ahead.into()))
            .ok_or_else(|| Error::violation("it sent a frame from before the first"))?;
        self.handle_unusual_frame((slot, serial), (number, frame), offered, session)
    }

    fn handle_unusual_frame(
        &mut self,
        (slot, serial): (Slot, u64),
        (number, frame): (u64, &[u8]),
        offered: Option<OfferedBody>,
        session: &mut Session,
    ) -> Result<(), Refusal> {
        let body_len = offered.map_or(0, |it| it.len);
        let is_next = number == self.next;
        match self.unfinished.get(&number) {
            Some(known) if known.body_len != body_len => {
                return Err(Error::violation("it repeated a frame with another body").into());
            }
            None if is_next => self.deliver(frame, body_len, None, session),
            None if number > self.next => {
                let space = self.space.reserve(frame.len() + FRAME_OVERHEAD);
                let early = Some((frame.to_vec(), space.ok_or(Refusal::NoSpace)?).into());
                let unfinished = Unfinished {
                    early,
                    body_len,
                    ..Unfinished::default()
                };
                self.unfinished.insert(number, unfinished);
            }
            _ => {}
        }
        if let Some(offered) = offered {
            self.fetches.push_back(Fetch {
                slot,
                serial,
                number,
                offered,
                landing: Landing::Undecided,
            });
            self.decide(self.fetches.len() - 1, session)?;
        }
        if is_next {
            self.deliver_early_frames(session)?;
        }
        Ok(())
    }

    /// Gives the session its next frame.
    fn deliver(
        &mut self,
        frame: &[u8],
        len: usize,
        whole: Option<Box<Staged>>,
        session: &mut Session,
    ) {
        session.frame(frame, (len > 0).then_some(OfferedBody { id: 0, len }));
        if let Some(placement) = session.next_placement().filter(|it| it.target.is_some()) {
            let unfinished = Unfinished {
                body_len: len,
                placement: Some(placement),
                whole,
                ..Unfinished::default()
            };
            self.unfinished.insert(self.next, unfinished);
        }
        self.next += 1;
    }

    fn deliver_early_frames(&mut self, session: &mut Session) -> Result<(), Error> {
        while let Some(waiting) = self.unfinished.remove(&self.next) {
            let (number, (frame, _)) = (self.next, *waiting.early.expect("its turn is only now"));
            self.deliver(&frame, waiting.body_len, waiting.whole, session);
            if waiting.body_len > 0 {
                self.finish_if_whole(number, session)?;
                self.decide_all(number, session)?;
            }
        }
        Ok(())
    }

    fn decide_all(&mut self, number: u64, session: &mut Session) -> Result<(), Error> {
        for index in (0..self.fetches.len()).rev() {
            let fetch = &self.fetches[index];
            if fetch.number == number && matches!(fetch.landing, Landing::Undecided) {
                self.decide(index, session)?;
            }
        }
        Ok(())
    }

    /// Has a body land in place, or discards it, unless it is too early for either.
    fn decide(&mut self, index: usize, session: &mut Session) -> Result<(), Error> {
        let Fetch {
            slot,
            serial,
            number,
            offered,
            ..
        } = self.fetches[index];
        let wanted = (self.unfinished.get_mut(&number))
            .filter(|it| it.whole.is_none() && it.target().is_none_or(|it| !it.1.is_empty()));
        let Some(unfinished) = wanted else {
            self.fetches.remove(index);
            self.placements
                .push_back((slot, Placement::discarding(offered)));
            return self.finish_if_whole(number, session);
        };
        if let (Some(placement), None) = (&unfinished.placement, unfinished.in_place) {
            let pieces = placement.target.as_ref().map(|it| it.1.clone());
            let placement = Placement {
                body: offered.id,
                target: pieces.map(|pieces| (link_name(serial), pieces)),
                ..*placement
            };
            unfinished.in_place = Some((slot, serial));
            self.fetches[index].landing = Landing::InPlace;
            self.placements.push_back((slot, placement));
        }
        Ok(())
    }

    /// Stages the bodies on a rail that have nowhere to go yet.
    pub(super) fn stage(&mut self, slot: Slot) -> Result<(), Refusal> {
        for fetch in &mut self.fetches {
            if fetch.slot != slot || !matches!(fetch.landing, Landing::Undecided) {
                continue;
            }
            let len = fetch.offered.len;
            let space = self.space.reserve(len.next_power_of_two());
            let space = space.ok_or(Refusal::NoSpace)?;
            // A link may let its peer write a body and trust it to cover all, so old bytes must not be there.
            let buffer = self.pool.take(len).map_err(|_| Refusal::NoSpace)?.expose();
            let placement = Placement {
                body: fetch.offered.id,
                target: Some((link_name(fetch.serial), vec![buffer.clone()])),
                whole_len: 0,
                is_lent: true,
            };
            fetch.landing = Landing::Staged(Staged(buffer, space).into());
            self.placements.push_back((slot, placement));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn next_placement(&mut self, slot: Slot) -> Option<Placement> {
        let index = self.placements.iter().position(|it| it.0 == slot)?;
        Some(self.placements.remove(index)?.1)
    }

    #[inline]
    pub(super) fn has_placements(&self) -> bool {
        !self.placements.is_empty()
    }

    /// A link has finished a body, and dropped its views.
    pub(super) fn handle_completed(
        &mut self,
        slot: Slot,
        name: BodyId,
        session: &mut Session,
    ) -> Result<(), Error> {
        let is_this = |it: &Fetch| it.slot == slot && link_name(it.serial) == name;
        let index = self.fetches.iter().position(is_this);
        let Some(fetch) = index.and_then(|index| self.fetches.remove(index)) else {
            return Ok(());
        };
        match fetch.landing {
            Landing::InPlace => self.finish(fetch.number, session),
            Landing::Staged(staged)
                if let Some(unfinished) = self.unfinished.get_mut(&fetch.number) =>
            {
                unfinished.whole = Some(staged);
                self.finish_if_whole(fetch.number, session)?;
            }
            _ => {}
        }
        self.decide_all(fetch.number, session)
    }

    /// While a rail may still write to the target, its owner must not get that back.
    fn finish_if_whole(&mut self, number: u64, session: &mut Session) -> Result<(), Error> {
        let Some(unfinished) =
            (self.unfinished.get_mut(&number)).filter(|it| it.in_place.is_none())
        else {
            return Ok(());
        };
        match (unfinished.target(), &unfinished.whole) {
            (Some((_, pieces)), _) if pieces.is_empty() => {}
            (Some((_, pieces)), Some(_)) => {
                let pieces = pieces.clone();
                let Staged(buffer, _) = *unfinished.whole.take().expect("it was just seen");
                let buffer = buffer
                    .seal()
                    .expect("a link drops its views before it reports");
                scatter(buffer.bytes()?, pieces)?;
            }
            _ => return Ok(()),
        }
        self.finish(number, session);
        Ok(())
    }

    fn finish(&mut self, number: u64, session: &mut Session) {
        let finished = self.unfinished.remove(&number);
        if let Some(id) = finished.and_then(|it| Some(it.target()?.0)) {
            session.completed(id);
        }
    }

    /// The serial of the rail's oldest frame whose body is not whole.
    #[inline]
    pub(super) fn oldest_fetch(&self, slot: Slot) -> Option<u64> {
        let fetch = self.fetches.iter().find(|it| it.slot == slot);
        fetch.map(|it| it.serial)
    }

    /// The rail's link can write nothing more.
    pub(super) fn handle_fenced(&mut self, slot: Slot, session: &mut Session) -> Result<(), Error> {
        self.placements.retain(|it| it.0 != slot);
        let in_place = |it: &&Fetch| it.slot == slot && matches!(it.landing, Landing::InPlace);
        let numbers = Vec::from_iter(self.fetches.iter().filter(in_place).map(|it| it.number));
        self.fetches.retain(|it| it.slot != slot);
        for number in numbers {
            (self.unfinished.entry(number)).and_modify(|it| it.in_place = None);
            self.finish_if_whole(number, session)?;
            self.decide_all(number, session)?;
        }
        Ok(())
    }

    /// A rail that is lost fetches nothing that it has not begun.
    pub(super) fn handle_lost(&mut self, slot: Slot) {
        (self.fetches).retain(|it| it.slot != slot || !matches!(it.landing, Landing::Undecided));
    }

    /// Whether the memory of the session's body is free now.
    pub(super) fn let_go(
        &mut self,
        id: BodyId,
        mut ask_link: impl FnMut(Slot, BodyId) -> bool,
    ) -> bool {
        let is_this = |it: &&mut Unfinished| it.target().is_some_and(|it| it.0 == id);
        let Some(unfinished) = self.unfinished.values_mut().find(is_this) else {
            return false;
        };
        let is_free =
            (unfinished.in_place).is_none_or(|(slot, serial)| ask_link(slot, link_name(serial)));
        if is_free && let Some(placement) = &mut unfinished.placement {
            placement.target = Some((id, Vec::new()));
        }
        is_free
    }

    pub(super) fn shrink(&mut self) {
        self.fetches.shrink_to_fit();
        self.placements.shrink_to_fit();
        if self.unfinished.is_empty() {
            self.unfinished = BTreeMap::new();
        }
    }
}
