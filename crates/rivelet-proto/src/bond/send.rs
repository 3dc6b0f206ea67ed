//! Which frame goes next, and on which rail.

use super::rail::Rail;
use super::{Bond, MAX_COPIED, Slot};
use crate::link_io::{MAX_BODIES_PER_LINK, OutgoingBody};
use crate::session::{Session, Transmit};

/// A frame has been written, and is to be sent on this rail with this body.
pub struct Dispatch {
    pub slot: Slot,
    pub body: Option<OutgoingBody>,
}

impl Bond {
    /// Whether the session may make another frame. Here and below, `has_room` asks a rail's link.
    #[inline]
    pub fn has_room(&self, has_room: impl Fn(Slot) -> bool) -> bool {
        self.replay.has_room() && self.carriers.into_iter().any(has_room)
    }

    /// Whether [`Self::poll_transmit`] has a frame that is not the session's next.
    #[inline]
    pub fn has_output(&self, has_room: impl Fn(Slot) -> bool) -> bool {
        self.next_signaller(&has_room).is_some()
            || (self.replay.unsent.front()).is_some_and(|&it| self.choose(it, has_room).is_some())
    }

    /// Whether each frame has been acknowledged, or is with a link that `is_flushed`.
    pub fn is_flushed(&self, is_flushed: impl Fn(Slot) -> bool) -> bool {
        let is_done = |slot| self.rail(slot).in_flight.is_empty() || is_flushed(slot);
        self.replay.unsent.is_empty() && self.live.into_iter().all(is_done)
    }

    #[inline]
    fn next_signaller(&self, has_room: impl Fn(Slot) -> bool) -> Option<Slot> {
        self.live.into_iter().find(|&slot| {
            (self.rail(slot)).has_signal(|| self.resequencer.oldest_fetch(slot)) && has_room(slot)
        })
    }

    /// Writes the next frame to `frame`. It asks the session for one only if that `is_wanted`.
    #[inline]
    pub fn poll_transmit(
        &mut self,
        session: &mut Session,
        frame: &mut Vec<u8>,
        is_wanted: bool,
        has_room: impl Fn(Slot) -> bool,
    ) -> Option<Dispatch> {
        if let Some(signal) = self.poll_signal(frame, &has_room) {
            return Some(signal);
        }
        if let Some(&number) = self.replay.unsent.front() {
            let slot = self.choose(number, has_room)?;
            self.replay.unsent.pop_front();
            self.replay.read(number, frame);
            return Some(self.dispatch(number, frame, slot, session));
        }
        while is_wanted && session.may_transmit() && self.has_room(&has_room) {
            if let Some(Transmit { body }) = session.poll_transmit(frame) {
                return self.submit(frame, body, session, has_room);
            }
            self.handle_idle(session);
            if let Some(signal) = self.poll_signal(frame, &has_room) {
                return Some(signal);
            }
        }
        None
    }

    #[inline]
    fn poll_signal(
        &mut self,
        frame: &mut Vec<u8>,
        has_room: impl Fn(Slot) -> bool,
    ) -> Option<Dispatch> {
        let slot = self.next_signaller(has_room)?;
        let oldest_fetch = self.resequencer.oldest_fetch(slot);
        self.rail_mut(slot).take_signal(oldest_fetch).write(frame);
        Some(Dispatch { slot, body: None })
    }

    /// Takes the session's next frame, while there is room. It waits here if its rail has none.
    #[inline]
    pub fn submit(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        session: &mut Session,
        has_room: impl Fn(Slot) -> bool,
    ) -> Option<Dispatch> {
        let number = self.replay.keep(frame, body);
        let Some(slot) = self.choose(number, has_room) else {
            self.replay.unsent.push_back(number);
            return None;
        };
        Some(self.dispatch(number, frame, slot, session))
    }

    /// The carrier that would finish the frame first, if that can take it now. Waiting for it is
    /// better than taking a slower one.
    #[inline]
    fn choose(&self, number: u64, has_room: impl Fn(Slot) -> bool) -> Option<Slot> {
        let len = self.replay.body_len(number);
        let slot = match self.now {
            None => self.carriers.min(),
            Some(now) => self.carriers.min_by(|&a, &b| {
                let [a, b] = [self.rail(a), self.rail(b)];
                let sooner =
                    || (a.rate.finish_time(now, len)).total_cmp(&b.rate.finish_time(now, len));
                (a.health.is_suspect().cmp(&b.health.is_suspect())).then_with(sooner)
            }),
        }?;
        let takes_body = len == 0 || self.rail(slot).bodies_out < MAX_BODIES_PER_LINK;
        (takes_body && has_room(slot)).then_some(slot)
    }

    #[inline]
    fn dispatch(
        &mut self,
        number: u64,
        frame: &[u8],
        slot: Slot,
        session: &mut Session,
    ) -> Dispatch {
        let (body, now) = (self.replay.lend(number, slot), self.now);
        let len = body.as_ref().map_or(0, |it| it.bytes.len());
        let rail = self.rail_mut(slot);
        rail.in_flight.push_back(number);
        rail.counters.sent += (frame.len() + len) as u64;
        rail.acks.handle_traffic();
        if len > 0 {
            rail.bodies_out += 1;
            rail.rate.handle_sent(now, len);
            rail.unprobed.1 += len;
            // Its acknowledgement tells the rail's speed.
            if now.is_some() && rail.unprobed.1 >= MAX_COPIED {
                rail.health.probe();
            }
        }
        rail.unprobed.0 += usize::from(rail.unprobed.1 > 0);
        self.note_traffic(slot, frame, len, session);
        if self.replay.is_short_of_space() {
            (self.carriers).for_each(|slot| _ = self.rail_mut(slot).health.probe());
        }
        Dispatch { slot, body }
    }

    /// The session has nothing more to send, and may be waiting for the memory of its last bodies.
    #[inline]
    fn handle_idle(&mut self, session: &mut Session) {
        for slot in self.live {
            // In a stream, one probe at a time is enough. Its answer leads here again.
            let is_due = |it: &&mut Rail| it.unprobed.1 > 0 && !it.health.is_probing();
            let Some(rail) = self.rails[slot].as_mut().filter(is_due) else {
                continue;
            };
            let (frames, bytes) = std::mem::take(&mut rail.unprobed);
            let mut last = rail.in_flight.iter().rev().take(frames);
            // A fabric moves a body in place, and the speed of several rails is measured by their answers.
            if !(bytes < MAX_COPIED
                && rail.spec.is_socket
                && self.now.is_none()
                && last.all(|&number| self.replay.copy_body(number, session)))
            {
                rail.health.probe();
            }
        }
    }
}
