//! What is left of a connection or a handshake, until the peer has ended its side too.
//!
//! A fabric is destroyed first, without the lock. Then the control link is finished, and kept for a
//! while so that its last bytes arrive. If the fabric left memory that the peer could still touch, the
//! link is kept until the peer ends it, which is the proof that the memory is safe to free.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rivelet_blob::LeaseId;
use rivelet_core::drive::Arm;
use rivelet_proto::bond::Slot;
use rivelet_proto::segments::TransferMemory;

use super::connection::ConnectionId;
use super::leases::Leases;
use super::offload::{Completion, Offload, contain};
use super::owner::Owner;
use super::table::{Id, Table};
use super::timers::{Timers, earliest};
use crate::link::channel::Channel;
use crate::link::{FabricLink, Link, Parked, SocketLink};

/// How long a link is kept so that its last bytes reach the peer, and how many are kept for that.
const LINGER: Duration = Duration::from_secs(2);
const MAX_LINGERING: usize = 256;
/// For how many retries a fabric is kept for that, where no socket has the same bytes. A time could
/// pass while this process is stopped.
const FABRIC_RETRIES: u32 = 50;
const POLLS_AT_ONCE: usize = 4;
/// How soon a link is polled again that has work but no descriptor to say so.
const RETRY: Duration = Duration::from_millis(1);

pub(super) type DrainingId = Id<DrainingLink>;

/// A connection that had no rails, and whose fabric has been destroyed.
pub(super) struct Destroyed {
    pub(super) connection: ConnectionId,
    pub(super) control: Box<dyn SocketLink>,
    pub(super) parked: Option<Parked>,
}

/// The fabric of a rail that a connection has no more use for. It parks nothing.
pub(super) struct FabricRail {
    pub(super) connection: ConnectionId,
    pub(super) slot: Slot,
    pub(super) fabric: Box<dyn FabricLink>,
}

pub(super) struct DrainingLink {
    control: Box<dyn SocketLink>,
    parked: Option<Parked>,
    /// The leases whose memory is among what is parked.
    accesses: Vec<LeaseId>,
    /// One that has parked memory is never given up on.
    give_up: Option<Instant>,
}

/// The pieces of memory that parked links keep from being reused. Several may keep the same.
#[derive(Default)]
struct HeldUp {
    /// By address and size: how often each is kept.
    pieces: BTreeMap<(usize, usize), usize>,
    bytes: usize,
}

impl HeldUp {
    fn add(&mut self, piece: (usize, usize)) {
        let count = self.pieces.entry(piece).or_default();
        self.bytes += if *count == 0 { piece.1 } else { 0 };
        *count += 1;
    }

    fn remove(&mut self, piece: (usize, usize)) {
        let count = self.pieces.entry(piece).or_default();
        *count -= 1;
        if *count == 0 {
            self.pieces.remove(&piece);
            self.bytes -= piece.1;
        }
    }
}

/// Sends what is unsent, discards what arrives, and returns whether the link has ended.
fn poll_has_ended(link: &mut dyn Link) -> bool {
    (0..POLLS_AT_ONCE).any(|_| Channel::plain(link).poll_frames().result.is_err())
}

pub(super) struct Draining {
    links: Table<DrainingLink>,
    timers: Timers<DrainingId>,
    /// Those of failed handshakes that have a descriptor to give back.
    expendable: BTreeSet<DrainingId>,
    reachable_bytes: usize,
    held_up: HeldUp,
    /// Each with the retries that it has left, and when all were last polled.
    lingering_fabrics: Vec<(u32, FabricRail)>,
    fabrics_polled: Instant,
    destroying: usize,
    offload: Offload,
}

impl Draining {
    pub(super) fn new(offload: Offload) -> Self {
        Self {
            links: Table::default(),
            timers: Timers::default(),
            expendable: BTreeSet::new(),
            reachable_bytes: 0,
            held_up: HeldUp::default(),
            lingering_fabrics: Vec::new(),
            fabrics_polled: Instant::now(),
            destroying: 0,
            offload,
        }
    }

    /// Destroys a connection's fabric. That ends in [`Completion::Destroyed`].
    pub(super) fn destroy(
        &mut self,
        connection: ConnectionId,
        mut control: Box<dyn SocketLink>,
        fabric: Box<dyn FabricLink>,
    ) {
        // If it fails, the link is only reported to no purpose.
        let _ = control.watch(None);
        self.destroying += 1;
        self.offload.run_fabric_job(move || {
            let parked = contain(|| Ok(fabric.destroy())).unwrap_or_default();
            Completion::Destroyed(Destroyed {
                connection,
                control,
                parked,
            })
        });
    }

    /// Destroys a rail's fabric. That ends in [`Completion::Fenced`].
    pub(super) fn fence(&mut self, rail: FabricRail) {
        self.destroying += 1;
        self.offload.run_fabric_job(move || {
            let _ = contain(|| Ok(rail.fabric.destroy()));
            Completion::Fenced(rail.connection, rail.slot)
        });
    }

    /// The same, once it has had time to deliver what it was given.
    pub(super) fn fence_soon(&mut self, rail: FabricRail) {
        self.lingering_fabrics.push((FABRIC_RETRIES, rail));
    }

    /// Takes a socket that a connection has no more use for.
    pub(super) fn linger(&mut self, socket: Box<dyn SocketLink>, leases: &mut Leases) {
        let id = self.insert(socket, None, Vec::new());
        self.poll(id, leases);
    }

    pub(super) fn handle_destroyed(&mut self) {
        self.destroying -= 1;
    }

    pub(super) fn is_destroying(&self) -> bool {
        self.destroying > 0 || !self.lingering_fabrics.is_empty()
    }

    /// Takes the control link of a connection, and the `accesses` to leases that it left unfinished.
    pub(super) fn add_ended(
        &mut self,
        Destroyed {
            control,
            mut parked,
            ..
        }: Destroyed,
        mut accesses: Vec<LeaseId>,
        leases: &mut Leases,
    ) {
        match &mut parked {
            None => leases.end_accesses(std::mem::take(&mut accesses)),
            Some(parked) => {
                for &id in BTreeSet::from_iter(&accesses) {
                    let ranges = leases.table().with_memory(id, TransferMemory::piece_ranges);
                    (parked.pieces).extend(ranges.iter().map(|it| (it.addr().get(), it.len())));
                }
            }
        }
        let id = self.insert(control, parked, accesses);
        self.poll(id, leases);
    }

    /// Takes the control link of a handshake that failed.
    pub(super) fn add_refused(&mut self, control: Box<dyn SocketLink>, leases: &mut Leases) {
        let owns_descriptor = control.own_socket().is_some();
        let id = self.insert(control, None, Vec::new());
        if owns_descriptor {
            self.expendable.insert(id);
        }
        self.poll(id, leases);
    }

    fn insert(
        &mut self,
        mut control: Box<dyn SocketLink>,
        parked: Option<Parked>,
        accesses: Vec<LeaseId>,
    ) -> DrainingId {
        control.finish();
        let token = Owner::Draining(self.links.next_id()).token(0);
        // If it fails, the link is still polled when its time is up.
        let _ = control.watch(Some(token));
        let give_up = match &parked {
            Some(parked) => {
                self.reachable_bytes += parked.size;
                parked.pieces.iter().for_each(|&it| self.held_up.add(it));
                None
            }
            None if self.links.len() >= MAX_LINGERING => Some(Instant::now()),
            None => Some(Instant::now() + LINGER),
        };
        self.links.insert(DrainingLink {
            control,
            parked,
            accesses,
            give_up,
        })
    }

    /// Drops the link if the peer has ended it.
    pub(super) fn poll(&mut self, id: DrainingId, leases: &mut Leases) {
        let Some(link) = self.links.get_mut(id) else {
            return;
        };
        let has_ended = poll_has_ended(&mut *link.control);
        let now = Instant::now();
        if has_ended || link.give_up.is_some_and(|at| at <= now) {
            return self.remove(id, leases);
        }
        let next_poll = match link.control.arm() {
            Ok(Arm::Sleep(deadline)) => deadline,
            _ => Some(now + RETRY),
        };
        self.timers.set(id, earliest([next_poll, link.give_up]));
    }

    /// Closes the sockets of failed handshakes at once, and returns whether there were any.
    pub(super) fn free_descriptors(&mut self, leases: &mut Leases) -> bool {
        let any = !self.expendable.is_empty();
        while let Some(id) = self.expendable.pop_first() {
            self.remove(id, leases);
        }
        any
    }

    fn remove(&mut self, id: DrainingId, leases: &mut Leases) {
        self.expendable.remove(&id);
        self.timers.set(id, None);
        if let Some(link) = self.links.remove(id) {
            if let Some(parked) = link.parked {
                self.reachable_bytes -= parked.size;
                parked.pieces.iter().for_each(|&it| self.held_up.remove(it));
            }
            leases.end_accesses(link.accesses);
        }
    }

    /// What peers that have stopped answering could still touch.
    pub(super) fn reachable_bytes(&self) -> usize {
        self.reachable_bytes
    }

    /// All that cannot be reused because of those.
    pub(super) fn parked_bytes(&self) -> usize {
        self.held_up.bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.links.is_empty() && self.lingering_fabrics.is_empty()
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        earliest([self.timers.next(), self.next_poll_of_fabrics()])
    }

    fn next_poll_of_fabrics(&self) -> Option<Instant> {
        (!self.lingering_fabrics.is_empty()).then(|| self.fabrics_polled + RETRY)
    }

    /// Their last frames may be waiting for the peer's credit.
    fn poll_fabrics(&mut self, now: Instant) {
        self.fabrics_polled = now;
        for (retries, mut rail) in std::mem::take(&mut self.lingering_fabrics) {
            if poll_has_ended(&mut *rail.fabric) || retries == 0 {
                self.fence(rail);
            } else {
                self.lingering_fabrics.push((retries - 1, rail));
            }
        }
    }

    /// Returns whether any timer was due.
    pub(super) fn handle_timeout(&mut self, now: Instant, leases: &mut Leases) -> bool {
        let mut any = false;
        while let Some(id) = self.timers.pop_due(now) {
            any = true;
            self.poll(id, leases);
        }
        if self.next_poll_of_fabrics().is_some_and(|at| at <= now) {
            any = true;
            self.poll_fabrics(now);
        }
        any
    }
}
