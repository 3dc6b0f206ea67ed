//! Finding that a rail is dead, giving it up, and telling its loss from the peer's death.

use std::time::{Duration, Instant};

use super::signal::Signal;
use super::{Bond, MAX_SLOTS, RailId, Slot, Slots, Tier};
use crate::error::{Error, ErrorKind, Reason};
use crate::session::Session;

/// How often busy rails are looked at: where there is another to turn to, and where the dialler can
/// only try its one path anew.
const TICK: Duration = Duration::from_millis(10);
const SLOW_TICK: Duration = Duration::from_millis(500);
/// How long a side that has lost its last socket waits for a sign of life. A death looks the same.
const REJOIN_WAIT: Duration = Duration::from_millis(400);

/// A rail whose link must now be destroyed. [`Bond::handle_fenced`] must follow.
pub struct Loss {
    pub slot: Slot,
    /// To be sent on it, in case it still works.
    pub last_frame: Vec<u8>,
}

/// The loss of a rail that carried the session, which the session has outlived.
pub struct Failover {
    pub name: String,
    pub cause: Error,
}

impl Bond {
    /// Gives up a rail that has failed.
    #[cold]
    pub fn lose(&mut self, slot: Slot, cause: Error, session: &mut Session) {
        if !self.live.contains(slot) {
            return;
        }
        if self.carriers.contains(slot) && self.unproven.len() < MAX_SLOTS {
            let (name, cause) = (self.spec(slot).name.clone(), cause.clone());
            self.unproven.push(Failover { name, cause });
        }
        self.remove(slot, Reason::new(0, &cause.to_string()), session);
        if self.carriers.is_empty() && self.spec(slot).tier != Tier::Signalling {
            session.set_outage(Some(cause.clone()));
        }
        self.doubt_if_without_socket(cause);
    }

    pub(super) fn slot_of(&self, id: RailId) -> Option<Slot> {
        self.live.into_iter().find(|&slot| self.spec(slot).id == id)
    }

    /// Gives up a rail that is not needed.
    #[cold]
    pub fn retire(&mut self, id: RailId, session: &mut Session) {
        let Some(slot) = self.slot_of(id) else {
            return;
        };
        self.remove(slot, Reason::default(), session);
        let text = "the peer gave up the last link";
        self.doubt_if_without_socket(Error::new(ErrorKind::Disconnected, text));
    }

    fn doubt_if_without_socket(&mut self, cause: Error) {
        if self.live.into_iter().all(|slot| !self.spec(slot).is_socket) {
            self.doubt.get_or_insert((None, cause));
        }
    }

    fn remove(&mut self, slot: Slot, cause: Reason, session: &mut Session) {
        self.live.remove(slot);
        self.overdue.remove(slot);
        let rail = self.rails[slot].as_mut().expect("it was live");
        self.resent_bytes += self.replay.requeue(rail.in_flight.drain(..));
        self.resequencer.handle_lost(slot);

        let (rail, mut last_frame) = (rail.spec.id, Vec::new());
        let drop = Signal::Drop { rail, cause };
        drop.write(&mut last_frame);
        self.losses.push_back(Loss { slot, last_frame });
        let live = self.live;
        let others = (self.rails.iter_mut().enumerate()).filter(|it| live.contains(it.0));
        let queues = others.flat_map(|it| it.1).map(|other| {
            other.proof = Some(other.health.probe());
            &mut other.drops
        });
        for queue in queues.chain([&mut self.drops]) {
            queue.drain(..queue.len().saturating_sub(MAX_SLOTS));
            queue.push_back(drop.clone());
        }
        self.handle_change(session);
    }

    /// A rail has answered a probe that was sent after the last loss.
    pub(super) fn handle_proof(&mut self, slot: Slot, session: &mut Session) {
        self.doubt = None;
        if self.spec(slot).tier != Tier::Signalling {
            self.failovers.extend(self.unproven.drain(..));
            session.set_outage(None);
            session.note_change();
        }
    }

    #[inline]
    pub fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    pub fn poll_loss(&mut self, now: Instant) -> Option<Loss> {
        if let Some((deadline, _)) = &mut self.doubt {
            deadline.get_or_insert(now + REJOIN_WAIT);
        }
        self.losses.pop_front()
    }

    pub fn poll_failover(&mut self) -> Option<Failover> {
        self.failovers.pop_front()
    }

    /// The link of a lost rail has been destroyed, and has no view of any memory.
    pub fn handle_fenced(&mut self, slot: Slot, session: &mut Session) {
        self.rails[slot] = None;
        self.replay.handle_fenced(slot, session);
        if let Err(error) = self.resequencer.handle_fenced(slot, session) {
            session.fail(error);
        }
    }

    /// The dialler has found the listener gone from every address, so a peer that is in doubt is dead.
    pub fn handle_peer_gone(&mut self, session: &mut Session) {
        if self.live.is_empty()
            && let Some((_, cause)) = self.doubt.take()
        {
            session.fail(cause);
        }
    }

    /// The dialler knows of more than one path, so it is worth finding a silence quickly.
    pub fn note_spare_path(&mut self, session: &mut Session) {
        self.has_spare_path = true;
        session.note_change();
    }

    /// Those that have been silent for longer than their patience.
    pub fn overdue(&self) -> Slots {
        self.overdue
    }

    /// Nothing for a listener that has one rail, since it could do nothing about a silence.
    #[inline]
    fn tick_interval(&self) -> Option<Duration> {
        if self.live.has_several() || self.has_spare_path {
            Some(TICK)
        } else {
            self.is_dialler.then_some(SLOW_TICK)
        }
    }

    /// Has the caller look at [`Self::poll_timeout`], unless it is already ticking.
    #[inline]
    pub(super) fn watch(&mut self, session: &mut Session) {
        if !self.is_ticking && self.tick_interval().is_some() {
            self.is_ticking = true;
            session.note_change();
        }
    }

    /// The latest time for the next [`Self::handle_timeout`]. Ask after each, and whenever the session
    /// has changes. An earlier answer that is still to come holds too.
    pub fn poll_timeout(&mut self, now: Instant) -> Option<Instant> {
        let healths = self.live.map(|slot| &self.rail(slot).health);
        let is_watching = healths.clone().any(|it| it.needs_watching()) || !self.overdue.is_empty();
        // A peer that has stalled for long is looked at less often.
        let silence = healths.map(|it| it.silence(now)).min().unwrap_or_default();
        let interval = self.tick_interval().filter(|_| is_watching);
        let tick = interval.map(|it| now + it.max(silence / 8).min(self.liveness / 16));
        self.is_ticking = tick.is_some();
        let deadline = self.doubt.as_ref().and_then(|it| it.0);
        [tick, deadline].into_iter().flatten().min()
    }

    /// Whether a tick would find a rail silent. The caller should then first poll the links.
    pub fn is_any_unheard(&self) -> bool {
        let mut healths = self.live.map(|slot| &self.rail(slot).health);
        self.doubt.is_some() || healths.any(|it| it.needs_watching() && !it.is_heard)
    }

    /// Leaves most of the liveness timeout for finding another path.
    pub(super) fn max_patience(&self) -> Duration {
        self.liveness / 4
    }

    /// A socket that stands by holds up no traffic, and a busy peer answers there late. Without any, the
    /// peer's death would not show. So the last one is kept for long, while the dialler replaces it.
    fn least_patience(&self, slot: Slot) -> Duration {
        let mut sockets = self.live.filter(|&it| self.spec(it).is_socket);
        if !self.carriers.contains(slot) && sockets.next() == Some(slot) && sockets.next().is_none()
        {
            self.max_patience()
        } else {
            Duration::ZERO
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, session: &mut Session) {
        if let Some((_, cause)) = self.doubt.take_if(|it| it.0.is_some_and(|at| at <= now)) {
            return session.fail(cause);
        }
        let mut witnesses = Slots::default();
        for slot in self.live {
            let is_fetching = self.resequencer.oldest_fetch(slot).is_some();
            let rail = self.rail_mut(slot);
            rail.health.is_busy |= is_fetching || rail.rate.backlog() > 0;
            if rail.health.tick(now) {
                // The sender of a long body hears nothing else.
                if is_fetching {
                    rail.acks.hasten();
                }
                if rail.spec.tier != Tier::Signalling {
                    witnesses.insert(slot);
                }
            }
        }
        for slot in self.live {
            let at_least = self.least_patience(slot);
            let health = &mut self.rail_mut(slot).health;
            let silence = health.silence(now);
            if !witnesses.is_empty() && health.handle_witness(now, at_least) {
                let text = format!("it was silent for {silence:.0?} while another answered");
                self.lose(slot, Error::new(ErrorKind::TimedOut, text), session);
            } else if !silence.is_zero() {
                (self.live).for_each(|other| self.rail_mut(other).health.probe_unless_probing());
            }
        }
        let is_overdue = |&slot: &Slot| self.rail(slot).health.is_overdue(now);
        let overdue = self.live.filter(is_overdue).collect();
        if std::mem::replace(&mut self.overdue, overdue) != overdue {
            self.has_news = true;
            session.note_change();
        }
    }
}
