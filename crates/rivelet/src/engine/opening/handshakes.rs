//! The handshakes that are under way.
//!
//! None is polled on the chance of work. Each is armed, and waits in the work queue when the poller, a
//! timer or a change gives it something to do.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rivelet_core::drive::Arm;
use rivelet_proto::Error;
use rivelet_proto::handshake::Handshake;

use super::admission::Unproven;
use super::handshake::{HandshakeId, Handshaking, Origin};
use crate::engine::owner::Owner;
use crate::engine::table::Table;
use crate::engine::timers::{Timers, earliest};
use crate::link::SocketLink;
use crate::link::poller::Poller;
use crate::link::rate_limiter::RateLimiter;
use crate::link::set::LinkSet;
use crate::link::tls::KeyExchange;

/// How soon a stalled handshake is polled again.
const RETRY: Duration = Duration::from_millis(1);
/// Strangers get one key exchange in each of these, after a burst. That is about a quarter of a core.
const EXCHANGE_INTERVAL: Duration = Duration::from_millis(1);
const EXCHANGE_BURST: u32 = 256;

pub(super) struct Handshakes {
    table: Table<Handshaking>,
    /// Those at listeners, oldest first.
    incoming: BTreeSet<(Instant, HandshakeId)>,
    queue: BTreeSet<HandshakeId>,
    timers: Timers<HandshakeId>,
    /// Those whose key exchange waits for the limiter, oldest first.
    unpermitted: BTreeSet<(Instant, HandshakeId)>,
    exchanges: RateLimiter,
}

impl Default for Handshakes {
    fn default() -> Self {
        Self {
            table: Table::default(),
            incoming: BTreeSet::new(),
            queue: BTreeSet::new(),
            timers: Timers::default(),
            unpermitted: BTreeSet::new(),
            exchanges: RateLimiter::new(EXCHANGE_INTERVAL, EXCHANGE_BURST),
        }
    }
}

impl Handshakes {
    pub(super) fn start(
        &mut self,
        origin: Origin,
        protocol: (Handshake, KeyExchange),
        link: Box<dyn SocketLink>,
        poller: &Poller,
    ) -> Result<HandshakeId, Error> {
        let id = self.table.next_id();
        let links = LinkSet::new(link, poller, Owner::Handshake(id).key())?;
        let handshake = Handshaking::new(id, origin, protocol, links);
        if let Origin::Accepted(_) = origin {
            self.incoming.insert((handshake.started(), id));
        }
        self.queue.insert(id);
        Ok(self.table.insert(handshake))
    }

    pub(super) fn get(&self, id: HandshakeId) -> &Handshaking {
        &self.table[id]
    }

    pub(super) fn get_mut(&mut self, id: HandshakeId) -> &mut Handshaking {
        &mut self.table[id]
    }

    /// Queues a handshake, and returns it for a change that gives it work.
    pub(super) fn wake(&mut self, id: HandshakeId) -> Option<&mut Handshaking> {
        let handshake = self.table.get_mut(id)?;
        self.queue.insert(id);
        Some(handshake)
    }

    /// Fails a handshake, and has it tell the peer why.
    pub(super) fn refuse(&mut self, id: HandshakeId, error: Error) {
        if let Some(handshake) = self.wake(id) {
            handshake.protocol_mut().refuse(error);
        }
    }

    /// Refuses every handshake whose origin is `wanted`.
    pub(super) fn refuse_all(&mut self, wanted: impl Fn(Origin) -> bool, error: &Error) {
        for id in self.table.ids() {
            if wanted(self.table[id].origin()) {
                self.refuse(id, error.clone());
            }
        }
    }

    pub(super) fn withdraw(&mut self, id: HandshakeId) {
        if let Some(handshake) = self.wake(id) {
            handshake.protocol_mut().withdraw();
        }
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Takes the next from the work queue. It must then be [armed](Self::arm) or removed.
    pub(super) fn next_to_poll(&mut self) -> Option<(HandshakeId, &mut Handshaking)> {
        let id = self.queue.pop_first()?;
        Some((id, &mut self.table[id]))
    }

    /// Returns whether it still has work, and so must be [woken](Self::wake) again.
    #[must_use]
    pub(super) fn arm(&mut self, id: HandshakeId) -> bool {
        let at = match self.table[id].arm() {
            Arm::Ready => return true,
            Arm::Stalled => Some(Instant::now() + RETRY),
            Arm::Sleep(at) => at,
        };
        self.timers.set(id, at);
        false
    }

    /// Lets a stranger's key exchange begin, when its turn comes.
    pub(super) fn request_permit(&mut self, id: HandshakeId) {
        self.unpermitted.insert((self.table[id].started(), id));
        self.grant_permits(Instant::now());
    }

    fn grant_permits(&mut self, now: Instant) {
        while !self.unpermitted.is_empty()
            && self.exchanges.admit(now)
            && let Some((_, id)) = self.unpermitted.pop_first()
        {
            self.table[id].permit();
            self.queue.insert(id);
        }
    }

    /// A dialler has been let in, and so was no stranger.
    pub(super) fn refund_permit(&mut self) {
        self.exchanges.refund();
        self.grant_permits(Instant::now());
    }

    pub(super) fn remove(&mut self, id: HandshakeId) -> Handshaking {
        let handshake = self.table.remove(id).expect("it has just been polled");
        self.incoming.remove(&(handshake.started(), id));
        self.unpermitted.remove(&(handshake.started(), id));
        self.queue.remove(&id);
        self.timers.set(id, None);
        handshake
    }

    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(super) fn incoming(&self) -> usize {
        self.incoming.len()
    }

    /// Those at listeners that have proved no credentials, oldest first.
    pub(super) fn unproven(&self) -> impl Iterator<Item = Unproven> {
        self.incoming.iter().filter_map(|&(since, id)| {
            let (protocol, link) = (self.table[id].protocol(), self.table[id].links().control());
            (!protocol.is_proven()).then(|| Unproven {
                id,
                since,
                host: link.peer_addr().ip(),
                has_greeted: protocol.has_heard(),
                owns_descriptor: link.own_socket().is_some(),
            })
        })
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let permit = (self.exchanges.next_allowed()).filter(|_| !self.unpermitted.is_empty());
        earliest([self.timers.next(), permit])
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        while let Some(id) = self.timers.pop_due(now) {
            self.wake(id);
        }
        self.grant_permits(now);
    }
}
