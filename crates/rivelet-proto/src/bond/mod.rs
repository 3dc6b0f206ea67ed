//! Carries one session over several links, its *rails*, and outlives the loss of any.
//!
//! The session numbers its frames and knows nothing of rails. Each frame goes to the rail that will
//! finish it first, and is kept until that rail acknowledges it. When a rail is lost, what it had goes
//! again on the others, and the receiver drops what it has already seen.
//!
//! A lost rail may still touch memory until its link is destroyed, which *fences* it. Until then the
//! session gets back no body that the link had.

mod failover;
mod health;
mod rail;
mod rate;
mod receive;
mod replay;
mod resequencer;
mod send;
pub(crate) mod signal;
mod slots;
mod space;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rivelet_core::Pool;

pub use self::failover::{Failover, Loss};
use self::rail::Rail;
pub use self::rail::{RailCounters, RailId, RailSpec, Tier};
pub use self::receive::RailInbound;
use self::replay::Replay;
use self::resequencer::Resequencer;
pub use self::send::Dispatch;
use self::signal::Signal;
pub use self::slots::{MAX_SLOTS, Slot, Slots};
pub use self::space::HoldingSpace;
use self::space::Share;
use crate::error::Error;
use crate::frame;
use crate::link_io::BodyId;
use crate::session::Session;

/// The most rails that can carry a session at once.
pub const MAX_RAILS: usize = 8;
/// No frame is made while so much lies between the oldest that is not acknowledged and the newest.
const MAX_KEPT: usize = 16 << 20;
/// When the session falls idle, fewer bytes of bodies than this are copied, which costs less than
/// asking for their acknowledgement.
const MAX_COPIED: usize = 64 << 10;
/// What a frame counts as, beyond its bytes.
const FRAME_OVERHEAD: usize = 256;
/// A rail's patience, beyond the time that its handshake took.
const PATIENCE: Duration = Duration::from_millis(25);
/// Bodies of so many bytes between two heartbeats are bulk.
const BULK: usize = 2 << 20;

pub struct Bond {
    rails: Vec<Option<Rail>>,
    /// Those that are not lost, and of those, the ones that carry the session.
    live: Slots,
    carriers: Slots,
    replay: Replay,
    resequencer: Resequencer,
    /// The time, which is told only while there are several carriers.
    now: Option<Instant>,
    is_dialler: bool,
    /// Whether the dialler knows a path that has no rail.
    has_spare_path: bool,
    liveness: Duration,
    is_ticking: bool,
    /// Rails whose links the caller is yet to destroy.
    losses: VecDeque<Loss>,
    /// The last few, for a rail that joins later.
    drops: VecDeque<Signal>,
    /// Losses that no answer from the peer has followed yet, and those that one has.
    unproven: Vec<Failover>,
    failovers: VecDeque<Failover>,
    /// When to give up on a peer that has no socket left, and why.
    doubt: Option<(Option<Instant>, Error)>,
    /// The peer's last word, which may have overtaken frames on other rails.
    notice: Option<Vec<u8>>,
    bulk: usize,
    overdue: Slots,
    has_news: bool,
    resent_bytes: u64,
}

impl Bond {
    pub fn new(is_dialler: bool, liveness: Duration, space: HoldingSpace, pool: Pool) -> Self {
        let space = Share::of(space);
        Self {
            rails: Vec::new(),
            live: Slots::default(),
            carriers: Slots::default(),
            replay: Replay::new(space.clone()),
            resequencer: Resequencer::new(space, pool),
            now: None,
            is_dialler,
            has_spare_path: false,
            liveness,
            is_ticking: false,
            losses: VecDeque::new(),
            drops: VecDeque::new(),
            unproven: Vec::new(),
            failovers: VecDeque::new(),
            doubt: None,
            notice: None,
            bulk: 0,
            overdue: Slots::default(),
            has_news: false,
            resent_bytes: 0,
        }
    }

    #[inline]
    fn rail(&self, slot: Slot) -> &Rail {
        self.rails[slot].as_ref().expect("the slot is in use")
    }

    #[inline]
    fn rail_mut(&mut self, slot: Slot) -> &mut Rail {
        self.rails[slot].as_mut().expect("the slot is in use")
    }

    /// Nothing, if every slot is taken or a rail already has that id.
    pub fn add(&mut self, spec: RailSpec, session: &mut Session) -> Option<Slot> {
        if self.rails.iter().flatten().any(|it| it.spec.id == spec.id) {
            return None;
        }
        let slot = (0..MAX_SLOTS).find(|&slot| self.rails.get(slot).is_none_or(Option::is_none))?;
        let patience = (PATIENCE + spec.setup_time).min(self.max_patience());
        let mut rail = Rail::new(spec, patience);
        rail.drops.clone_from(&self.drops);
        // A join can finish after the peer's death. A socket then ends, but a fabric only stays silent.
        self.doubt.take_if(|_| rail.spec.is_socket);
        if !self.unproven.is_empty() || self.doubt.is_some() {
            rail.proof = Some(rail.health.probe());
        }
        if slot == self.rails.len() {
            self.rails.reserve_exact(1);
            self.rails.push(None);
        }
        self.rails[slot] = Some(rail);
        self.live.insert(slot);
        self.handle_change(session);
        Some(slot)
    }

    /// Chooses the carriers anew.
    fn handle_change(&mut self, session: &mut Session) {
        let tier = |slot| self.rail(slot).spec.tier;
        let best = self
            .live
            .map(tier)
            .min()
            .filter(|&it| it != Tier::Signalling);
        self.carriers = self.live.filter(|&slot| Some(tier(slot)) == best).collect();
        if let Some(first) = self.carriers.min() {
            session.use_rails(self.rail(first).spec.profile);
        }
        (self.now, self.has_news) = (None, true);
        session.note_change();
    }

    /// Begins to bring into the cache what the next frame touches.
    #[inline]
    pub fn prefetch(&self) {
        rivelet_core::prefetch(&self.rails[..]);
        self.replay.prefetch();
    }

    #[inline]
    pub fn live(&self) -> Slots {
        self.live
    }

    #[inline]
    pub fn carriers(&self) -> Slots {
        self.carriers
    }

    pub fn spec(&self, slot: Slot) -> &RailSpec {
        &self.rail(slot).spec
    }

    pub fn counters(&self, slot: Slot) -> RailCounters {
        self.rail(slot).counters
    }

    pub fn resent_bytes(&self) -> u64 {
        self.resent_bytes
    }

    /// Call it before each poll and each transmission.
    #[inline]
    pub fn set_clock(&mut self, now: impl FnOnce() -> Instant) {
        if self.carriers.has_several() {
            self.now = Some(now());
        }
    }

    /// Whether enough is moving for more rails to help.
    pub fn is_bulk(&self) -> bool {
        self.bulk >= BULK
    }

    /// A frame of the session, with a body of `len` bytes, has passed on a rail in either direction.
    #[inline]
    fn note_traffic(&mut self, slot: Slot, frame: &[u8], len: usize, session: &mut Session) {
        if frame::is_only_credit(frame) {
            return;
        }
        self.rail_mut(slot).health.is_busy = true;
        self.watch(session);
        let was_bulk = self.is_bulk();
        self.bulk = self.bulk.saturating_add(len);
        if self.is_bulk() && !was_bulk && self.is_dialler {
            self.has_news = true;
            session.note_change();
        }
    }

    /// Whether anything has changed that bears on which rails to dial.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news) && self.is_dialler
    }

    /// As a link's `let_go`, which `ask_link` calls.
    pub fn let_go(&mut self, id: BodyId, mut ask_link: impl FnMut(Slot, BodyId) -> bool) -> bool {
        let live = self.live;
        let mut ask = |slot, name| live.contains(slot) && ask_link(slot, name);
        (self.replay.let_go(id, &mut ask)).unwrap_or_else(|| self.resequencer.let_go(id, ask))
    }

    /// Gives each rail a heartbeat of its own, and frees what a burst made it allocate.
    pub fn handle_heartbeat(&mut self, session: &mut Session) {
        for slot in self.live {
            let rail = self.rail_mut(slot);
            rail.health.handle_heartbeat();
            rail.acks.hasten();
            rail.in_flight.shrink_to(4);
            if rail.health.needs_watching() {
                self.watch(session);
            }
        }
        self.bulk = 0;
        self.replay.shrink();
        self.resequencer.shrink();
    }
}
