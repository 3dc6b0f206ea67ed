//! Two sessions on a link that delivers frames, moves bodies and reports them in any order, or on
//! [rails](super::rail_sim).

use std::time::{Duration, Instant};

use fastrand::Rng;
use rivelet_blob::Incarnation;
use rivelet_core::{Exposed, Pool};
use slab::Slab;

use super::rail_sim::RailSim;
use crate::Limits;
use crate::budget::{Budget, SessionKey, cost};
use crate::error::{Error, ErrorKind};
use crate::handshake::Negotiated;
use crate::leases::LeaseTable;
use crate::link_io::{
    BodyId, Inbound, LinkProfile, MAX_FRAME, MAX_FRAME_WITH_BODY, MIN_FRAME_WITH_BODY, OfferedBody,
    OutgoingBody, replace_with_copy,
};
use crate::message::Message;
use crate::session::{Resources, Session, Transmit};

pub(super) const LIVENESS: Duration = Duration::from_secs(10);
pub(super) const MAX_MESSAGE: usize = 200_000;

/// Something that will happen to a side.
pub(super) enum Event {
    Frame(Vec<u8>, Option<OutgoingBody>),
    Fetch(OutgoingBody, Option<(BodyId, Vec<Exposed>)>),
    Sent(BodyId),
    /// The peer's last word, which comes only after everything else.
    Notice(Vec<u8>),
}

pub(super) struct Side {
    pub(super) session: Session,
    profile: LinkProfile,
    pub(super) leases: LeaseTable,
    pub(super) events: Vec<Event>,
    offered: Slab<OutgoingBody>,
    wound_up: bool,
}

pub(super) struct Sim {
    pub(super) sides: [Side; 2],
    pub(super) random: Rng,
    pub(super) now: Instant,
    pub(super) limits: Limits,
    /// If it is set, it carries all but the last notices.
    pub(super) rails: Option<RailSim>,
    /// How many events a later one can overtake.
    disorder: usize,
}

impl Sim {
    /// Two sessions whose budgets never run out.
    pub(super) fn new(seed: u64) -> Self {
        let budgets =
            [(); 2].map(|()| Budget::new(1000 * cost(MAX_MESSAGE as u64) as usize, MAX_MESSAGE));
        Self::with_budgets(seed, Instant::now(), &budgets, SessionKey(0))
    }

    pub(super) fn with_budgets(
        seed: u64,
        now: Instant,
        budgets: &[Budget; 2],
        key: SessionKey,
    ) -> Self {
        let mut random = Rng::with_seed(seed);
        let limits = Limits {
            max_message: MAX_MESSAGE,
            window_bytes: 1 << random.u8(..20),
            window_messages: 1 << random.u8(..9),
        };
        Self::with_limits(random, now, budgets, key, limits)
    }

    pub(super) fn with_limits(
        mut random: Rng,
        now: Instant,
        budgets: &[Budget; 2],
        key: SessionKey,
        limits: Limits,
    ) -> Self {
        let sides = [0, 1].map(|side| {
            let min_body = 64 << random.u8(..9);
            let profile = LinkProfile {
                min_body,
                max_body: min_body * random.usize(1..5),
                max_frame_with_body: random.usize(MIN_FRAME_WITH_BODY..=MAX_FRAME_WITH_BODY),
                is_ordered: false,
            };
            let negotiated = Negotiated::symmetric(limits, LIVENESS);
            let leases = LeaseTable::default();
            let resources = Resources {
                leases: leases.clone(),
                pool: Pool::new(1 << 20),
                budget: budgets[side as usize].clone(),
                key,
            };
            let session = Session::new(
                now,
                Incarnation::new(1 - side),
                negotiated,
                profile,
                resources,
            );
            Side {
                session,
                profile,
                leases,
                events: Vec::new(),
                offered: Slab::new(),
                wound_up: false,
            }
        });
        Self {
            sides,
            limits,
            now,
            rails: None,
            disorder: 1 << random.u8(..8),
            random,
        }
    }

    /// Lets a side send one frame, and returns whether it had one.
    pub(super) fn transmit(&mut self, side: usize) -> bool {
        if let Some(rails) = &mut self.rails {
            return rails.transmit(side, &mut self.sides[side].session, self.now);
        }
        let (
            Side {
                session, profile, ..
            },
            mut frame,
        ) = (&mut self.sides[side], Vec::new());
        // The engine trusts this flag, so the simulation does too.
        let Some(Transmit { body }) = session
            .may_transmit()
            .then(|| session.poll_transmit(&mut frame))
            .flatten()
        else {
            return false;
        };
        assert!(
            frame.len()
                <= if body.is_some() {
                    profile.max_frame_with_body
                } else {
                    MAX_FRAME
                }
        );
        self.sides[1 - side].events.push(Event::Frame(frame, body));
        true
    }

    /// Lets one thing happen to a side, and returns whether anything was waiting to.
    pub(super) fn deliver(&mut self, side: usize) -> bool {
        if let Some(rails) = &mut self.rails
            && rails.deliver(side, &mut self.sides[side].session, self.now)
        {
            return true;
        }
        let [this, other] = self.sides.get_disjoint_mut([side, 1 - side]).unwrap();
        let before_notice = this
            .events
            .iter()
            .take_while(|event| !matches!(event, Event::Notice(_)))
            .count();
        if this.events.is_empty() || this.wound_up {
            return false;
        }
        let event = this
            .events
            .remove(self.random.usize(..before_notice.clamp(1, self.disorder)));
        let receiver = &mut this.session;
        match event {
            Event::Frame(frame, body) => {
                let body = body.map(|body| OfferedBody {
                    len: body.bytes.len(),
                    id: this.offered.insert(body),
                });
                receiver.frame(&frame, body);
            }
            Event::Fetch(body, target) => {
                if let Some((id, targets)) = target {
                    let mut bytes = body.bytes.bytes().unwrap();
                    targets.into_iter().for_each(|target| {
                        target
                            .copy_in(0, bytes.split_off(..target.len()).unwrap())
                            .unwrap()
                    });
                    assert!(bytes.is_empty());
                    receiver.completed(id);
                }
                other.events.push(Event::Sent(body.id));
            }
            Event::Sent(id) => receiver.completed(id),
            Event::Notice(notice) => _ = receiver.frame(&notice, None),
        }
        while let Some(placement) = receiver.next_placement() {
            this.events.insert(
                0,
                Event::Fetch(this.offered.remove(placement.body), placement.target),
            );
        }
        true
    }

    /// Lets go of the recalled memory that the link has, as one that copies does.
    pub(super) fn take_back(&mut self, side: usize) {
        if let Some(rails) = &mut self.rails {
            return rails.settle(side, &mut self.sides[side].session, self.now);
        }
        let [this, other] = self.sides.get_disjoint_mut([side, 1 - side]).unwrap();
        let mut finished = Vec::new();
        this.session.take_back_bodies(|id| {
            let waiting = other.events.iter_mut().filter_map(|event| match event {
                Event::Frame(_, Some(body)) | Event::Fetch(body, _) => Some(body),
                _ => None,
            });
            let mut outgoing = waiting.chain(other.offered.iter_mut().map(|it| it.1));
            if let Some(body) = outgoing.find(|body| body.id == id) {
                return replace_with_copy(&mut body.bytes);
            }
            this.events.iter_mut().any(|event| match event {
                Event::Fetch(_, target) => {
                    let dropped = target.take_if(|it| it.0 == id).is_some();
                    finished.extend(dropped.then_some(Event::Sent(id)));
                    dropped
                }
                Event::Sent(sent) => *sent == id,
                _ => false,
            })
        });
        this.events.splice(..0, finished);
    }

    /// Does what the engine does when a session ends.
    fn wind_up_if_ended(&mut self, side: usize) {
        let [this, other] = self.sides.get_disjoint_mut([side, 1 - side]).unwrap();
        if this.session.end().is_some() && !std::mem::replace(&mut this.wound_up, true) {
            // Frames that are under way may be lost with the link.
            other
                .events
                .retain(|event| !matches!(event, Event::Frame(..)) || self.random.bool());
            let notice = this.session.teardown();
            // A failure's notice would need a rail that works.
            if self.rails.is_none() || matches!(this.session.end(), Some(Ok(()))) {
                other.events.push(Event::Notice(notice));
            }
            self.rails.iter_mut().for_each(|it| it.close(side));
            this.events.clear();
            this.offered.clear();
            this.session
                .handle_link_destroyed()
                .into_iter()
                .for_each(|lease| this.leases.end_access(lease));
        }
    }

    /// Does one thing at random, and returns whether anything at all could be done.
    pub(super) fn step(&mut self) -> bool {
        let first = self.random.usize(..4);
        let moved = (first..first + 4).any(|choice| {
            if choice % 4 < 2 {
                self.transmit(choice % 2)
            } else {
                self.deliver(choice % 2)
            }
        });
        for side in 0..2 {
            self.take_back(side);
            self.wind_up_if_ended(side);
        }
        moved
    }

    pub(super) fn settle(&mut self) {
        while self.step() || self.step() {}
    }

    /// Stops a side from sending or hearing anything, so that a test can speak for it.
    pub(super) fn silence(&mut self, side: usize) {
        self.sides[side].session.abort(Default::default());
        self.sides[side].wound_up = true;
    }

    pub(super) fn break_link(&mut self) {
        for side in &mut self.sides {
            side.session
                .fail(Error::new(ErrorKind::Fabric, "the simulated link failed"));
        }
        self.settle();
    }

    /// Moves the clock to the next deadline of either side.
    pub(super) fn advance(&mut self) {
        self.now = self
            .sides
            .iter()
            .filter_map(|side| side.session.poll_timeout())
            .min()
            .unwrap();
        for side in self
            .sides
            .iter_mut()
            .filter(|side| side.session.poll_timeout().is_some_and(|at| at <= self.now))
        {
            side.session.handle_timeout(self.now);
        }
    }
}

impl Session {
    pub(super) fn recv(&mut self) -> Option<Result<Option<Message>, Error>> {
        let claimed = self.claim();
        self.take_claimed(claimed)
    }
}
