//! What a bond does with what a rail's link reports.

use super::resequencer::{Refusal, is_incoming};
use super::signal::Signal;
use super::{Bond, FRAME_OVERHEAD, RailId, Slot, Tier};
use crate::error::{Error, ErrorKind, Reason, escape};
use crate::frame;
use crate::link_io::{BodyId, Inbound, OfferedBody, Placement};
use crate::session::Session;

/// What the link of one rail reports to.
pub struct RailInbound<'a> {
    bond: &'a mut Bond,
    session: &'a mut Session,
    slot: Slot,
}

impl Inbound for RailInbound<'_> {
    #[inline]
    fn frame(&mut self, frame: &[u8], body: Option<OfferedBody>) -> bool {
        if self.is_wanted() {
            self.heard();
            let result = self.bond.handle_frame(self.slot, frame, body, self.session);
            self.bond.check(self.slot, result, self.session);
        }
        self.is_wanted()
    }

    fn place_now(&mut self) {
        let result = self.bond.resequencer.stage(self.slot);
        self.bond.check(self.slot, result, self.session);
    }

    #[inline]
    fn next_placement(&mut self) -> Option<Placement> {
        self.bond.resequencer.next_placement(self.slot)
    }

    #[inline]
    fn completed(&mut self, name: BodyId) {
        let (bond, slot) = (&mut *self.bond, self.slot);
        if !is_incoming(name) {
            bond.rail_mut(slot).bodies_out -= 1;
            return bond.replay.handle_released(name, slot, self.session);
        }
        bond.rail_mut(slot).health.is_heard = true;
        if let Err(error) = bond.resequencer.handle_completed(slot, name, self.session) {
            self.session.fail(error);
        }
    }

    #[inline]
    fn heard(&mut self) {
        let rail = self.bond.rail_mut(self.slot);
        rail.health.is_heard = true;
        if rail.spec.tier != Tier::Signalling {
            self.session.heard();
        }
    }
}

impl RailInbound<'_> {
    #[inline]
    fn is_wanted(&self) -> bool {
        self.session.end().is_none() && self.bond.live.contains(self.slot)
    }
}

impl Bond {
    #[inline]
    pub fn inbound<'a>(&'a mut self, slot: Slot, session: &'a mut Session) -> RailInbound<'a> {
        RailInbound {
            bond: self,
            session,
            slot,
        }
    }

    /// Whether some link can now be told where a body goes, for which it must be polled.
    #[inline]
    pub fn has_placements(&self) -> bool {
        self.resequencer.has_placements()
    }

    /// The session should get it after what the other rails still bring.
    #[inline]
    pub fn take_notice(&mut self) -> Option<Vec<u8>> {
        self.notice.take()
    }

    #[inline]
    fn check(&mut self, slot: Slot, result: Result<(), Refusal>, session: &mut Session) {
        match result {
            Ok(()) => {}
            Err(Refusal::Fatal(error)) => session.fail(error),
            Err(Refusal::NoSpace) => {
                let text = "there is no room for the frames that it brought out of turn";
                self.lose(slot, Error::new(ErrorKind::Limit, text), session);
            }
        }
    }

    #[inline]
    fn handle_frame(
        &mut self,
        slot: Slot,
        frame: &[u8],
        body: Option<OfferedBody>,
        session: &mut Session,
    ) -> Result<(), Refusal> {
        let rail = self.rail_mut(slot);
        let Some(number) = frame::number_of(frame) else {
            return Ok(self.handle_unnumbered(slot, frame, body, session)?);
        };
        if rail.spec.tier == Tier::Signalling {
            return Err(Error::violation("it sent more than signals on the control link").into());
        }
        let len = body.map_or(0, |it| it.len);
        let serial = rail.acks.handle_frame(frame.len() + len + FRAME_OVERHEAD);
        rail.counters.received += (frame.len() + len) as u64;
        self.note_traffic(slot, frame, len, session);
        (self.resequencer).handle_frame((slot, serial), (number, frame), body, session)
    }

    #[inline(never)]
    fn handle_unnumbered(
        &mut self,
        slot: Slot,
        frame: &[u8],
        body: Option<OfferedBody>,
        session: &mut Session,
    ) -> Result<(), Error> {
        if body.is_some() {
            return Err(Error::violation("it sent a body that no record claims"));
        }
        if frame::is_notice(frame) {
            self.notice.get_or_insert_with(|| frame.to_vec());
            return Ok(());
        }
        match Signal::parse(frame)? {
            Signal::Ack { frames, probe } => self.handle_ack(slot, frames, probe, session)?,
            Signal::Probe(probe) => self.rail_mut(slot).acks.handle_probe(probe),
            Signal::Drop { rail, cause } => self.handle_drop(rail, &cause, session),
        }
        Ok(())
    }

    fn handle_ack(
        &mut self,
        slot: Slot,
        frames: u64,
        probe: u32,
        session: &mut Session,
    ) -> Result<(), Error> {
        let rail = self.rails[slot].as_mut().expect("it is live");
        let count = frames.wrapping_sub(rail.acknowledged);
        if count > rail.in_flight.len() as u64 || !rail.health.handle_answer(probe) {
            return Err(Error::violation("it acknowledged what was never sent"));
        }
        rail.acknowledged = frames;
        let numbers = rail.in_flight.drain(..count as usize);
        let len = numbers.map(|it| self.replay.acknowledge(it, session)).sum();
        self.replay.trim();
        if len > 0 {
            rail.rate.handle_acknowledged(self.now, len);
        }
        if rail.rate.backlog() == 0 {
            rail.unprobed = (0, 0);
        } else if rail.unprobed.1 > 0 {
            session.note_output();
        }
        if rail
            .proof
            .take_if(|it| rail.health.has_answered(*it))
            .is_some()
        {
            self.handle_proof(slot, session);
        }
        Ok(())
    }

    #[cold]
    fn handle_drop(&mut self, id: RailId, cause: &Reason, session: &mut Session) {
        if let Some(slot) = self.slot_of(id) {
            match cause.text() {
                "" => self.retire(id, session),
                text => {
                    let text = format!("the peer gave up the link, saying: {}", escape(text));
                    self.lose(slot, Error::new(ErrorKind::Disconnected, text), session);
                }
            }
        }
        // Bodies that wait with the peer would keep it from sending the lost one that they wait for.
        for slot in self.live {
            let result = self.resequencer.stage(slot);
            self.check(slot, result, session);
        }
    }
}
