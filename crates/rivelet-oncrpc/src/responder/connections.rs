//! A responder's connections, and how they share its memory and its server.
//!
//! After anything happens to a connection, `update` moves it in the queues. No event visits another.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rivelet_core::Buffer;
use slab::Slab;

use super::queue::Queue;
use crate::Builder;
use crate::budget::{Budget, Grant};
use crate::builder::FOREVER;
use crate::link::{CallKey, Received, Serving};

/// A connection is stalled until it has moved this many bytes, so that a trickle is no progress.
const PROGRESS: u64 = 64 << 10;

/// Which call of which connection, and what it has of the budgets.
pub(super) struct Origin {
    slot: usize,
    serial: u64,
    pub(super) call: CallKey,
    expected_reply: usize,
    _grant: Option<Grant>,
}

pub(super) struct Arrival {
    pub(super) origin: Origin,
    pub(super) peer: SocketAddr,
    pub(super) bytes: Buffer,
}

struct Connection {
    link: Box<dyn Serving>,
    peer: SocketAddr,
    /// Tells it from others that have had its slot.
    serial: u64,
    /// Calls that the server has not taken, with their tickets. Its credits bound them.
    arrivals: VecDeque<(u64, Received)>,
    /// How many of its calls the server has.
    taken: usize,
    /// The size of its latest reply, which is the best guess at its next.
    last_reply: usize,
    /// What its link last reported.
    unsent: usize,
    is_flushed: bool,
    /// What its link had moved when it last made progress.
    moved: u64,
}

pub(super) struct Connections {
    slots: Slab<Connection>,
    /// Serials and tickets come from this.
    counter: u64,
    budget: Budget,
    /// Those that wait for the budget, by ticket.
    wanting: Queue<u64>,
    /// Those with a call that the server may take, by that call's ticket.
    ready: Queue<u64>,
    /// Those with a grant for a partial call, and those with unsent replies, by their last progress.
    receiving: Queue<Instant>,
    sending: Queue<Instant>,
    /// Those with no call and no reply under way, by when that began.
    idle: Queue<Instant>,
    /// Sums over the connections.
    unsent: usize,
    unflushed: usize,
    /// The bytes of the replies that are expected to the calls that the server has.
    expected: usize,
    reply_limit: usize,
    /// A connection gets no grant, and its calls are held back, while it has this many bytes unsent.
    max_backlog: usize,
    stall_timeout: Duration,
}

impl Connections {
    pub(super) fn new(settings: &Builder) -> Self {
        Self {
            slots: Slab::new(),
            counter: 0,
            budget: Budget::new(settings.receive_limit()),
            wanting: Queue::new(),
            ready: Queue::new(),
            receiving: Queue::new(),
            sending: Queue::new(),
            idle: Queue::new(),
            unsent: 0,
            unflushed: 0,
            expected: 0,
            reply_limit: settings.reply_limit(),
            max_backlog: settings.max_message,
            stall_timeout: settings.stall_timeout.min(FOREVER),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn vacant_slot(&self) -> usize {
        self.slots.vacant_key()
    }

    pub(super) fn insert(&mut self, link: Box<dyn Serving>, peer: SocketAddr) {
        self.counter += 1;
        self.idle.insert(self.slots.vacant_key(), Instant::now());
        self.slots.insert(Connection {
            link,
            peer,
            serial: self.counter,
            arrivals: VecDeque::new(),
            taken: 0,
            last_reply: 0,
            unsent: 0,
            is_flushed: true,
            moved: 0,
        });
    }

    /// Its calls that nobody has taken go with it. A client sends again what it got no reply to.
    pub(super) fn remove(&mut self, slot: usize) -> SocketAddr {
        let connection = self.slots.remove(slot);
        self.unsent -= connection.unsent;
        self.unflushed -= usize::from(!connection.is_flushed);
        self.wanting.remove(slot);
        self.ready.remove(slot);
        self.receiving.remove(slot);
        self.sending.remove(slot);
        self.idle.remove(slot);
        connection.peer
    }

    /// Call [`Self::update`] after changing it.
    pub(super) fn link(&mut self, slot: usize) -> Option<&mut dyn Serving> {
        Some(self.slots.get_mut(slot)?.link.as_mut())
    }

    pub(super) fn push(&mut self, slot: usize, call: Received) {
        self.counter += 1;
        self.slots[slot].arrivals.push_back((self.counter, call));
    }

    pub(super) fn update(&mut self, slot: usize) {
        let connection = &mut self.slots[slot];
        let load = connection.link.load();
        self.unsent = self.unsent - connection.unsent + load.unsent;
        self.unflushed -= usize::from(!connection.is_flushed);
        self.unflushed += usize::from(!load.is_flushed);
        (connection.unsent, connection.is_flushed) = (load.unsent, load.is_flushed);

        let is_held_back = load.unsent >= self.max_backlog;
        if load.wanted.is_none() || is_held_back {
            self.wanting.remove(slot);
        } else if !self.wanting.contains(slot) {
            self.counter += 1;
            self.wanting.insert(slot, self.counter);
        }
        match connection.arrivals.front() {
            Some(&(ticket, _)) if !is_held_back => self.ready.insert(slot, ticket),
            _ => self.ready.remove(slot),
        }

        let has_progressed = load.moved - connection.moved >= PROGRESS;
        if has_progressed {
            connection.moved = load.moved;
        }
        let has_calls = connection.taken > 0 || !connection.arrivals.is_empty();
        let is_idle = !has_calls && load.is_flushed && !load.is_receiving && load.wanted.is_none();
        for (queue, belongs) in [
            (&mut self.idle, is_idle),
            (&mut self.receiving, load.is_receiving),
            (&mut self.sending, load.unsent > 0),
        ] {
            if !belongs {
                queue.remove(slot);
            } else if has_progressed || !queue.contains(slot) {
                queue.insert(slot, Instant::now());
            }
        }
    }

    /// Grants what the longest waiter wants, if there is room, and returns its slot. Nobody
    /// overtakes it, or small calls would starve a large one.
    pub(super) fn admit_next(&mut self) -> Option<usize> {
        let (_, slot) = self.wanting.first()?;
        let link = &mut self.slots[slot].link;
        link.admit(self.budget.try_grant(link.load().wanted?)?);
        self.update(slot);
        Some(slot)
    }

    /// Whether replies must leave before the server takes more calls. Expected replies alone never
    /// stop it, since it may be holding their calls until another comes.
    fn is_congested(&self) -> bool {
        self.unsent > 0 && self.unsent + self.expected >= self.reply_limit / 4
    }

    pub(super) fn can_take(&self) -> bool {
        self.ready.first().is_some() && !self.is_congested()
    }

    pub(super) fn take(&mut self) -> Option<Arrival> {
        let (_, slot) = self.ready.first().filter(|_| !self.is_congested())?;
        let connection = &mut self.slots[slot];
        let (_, Received { key, bytes, grant }) = connection.arrivals.pop_front()?;
        self.expected += connection.last_reply;
        connection.taken += 1;
        let arrival = Arrival {
            origin: Origin {
                slot,
                serial: connection.serial,
                call: key,
                expected_reply: connection.last_reply,
                _grant: grant,
            },
            peer: connection.peer,
            bytes,
        };
        self.update(slot);
        Some(arrival)
    }

    /// Takes back what a call had of the budgets, and returns its connection's slot if that lives.
    pub(super) fn end_call(&mut self, origin: Origin, reply_len: Option<usize>) -> Option<usize> {
        self.expected -= origin.expected_reply;
        let found = self.slots.get_mut(origin.slot);
        let connection = found.filter(|found| found.serial == origin.serial)?;
        connection.taken -= 1;
        if let Some(len) = reply_len {
            connection.last_reply = len;
        }
        Some(origin.slot)
    }

    /// The connection that has been stalled longest with memory that calls wait for, and when its
    /// time is up.
    pub(super) fn first_stalled(&self) -> Option<(Instant, usize)> {
        let (since, slot) = if self.wanting.first().is_some() {
            // One that does not read keeps the grants of the calls that are held back.
            let firsts = [self.receiving.first(), self.sending.first()];
            firsts.into_iter().flatten().min()?
        } else if self.ready.first().is_some() && self.is_congested() {
            self.sending.first()?
        } else {
            return None;
        };
        Some((since + self.stall_timeout, slot))
    }

    /// The connection that has been idle longest, if that is for the stall timeout or more.
    pub(super) fn long_idle(&self, now: Instant) -> Option<usize> {
        let (since, slot) = self.idle.first()?;
        (since + self.stall_timeout <= now).then_some(slot)
    }

    /// The connection to close, if unsent replies are over their budget.
    pub(super) fn over_reply_budget(&self) -> Option<usize> {
        let (_, slot) = self.sending.first()?;
        (self.unsent > self.reply_limit).then_some(slot)
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.unflushed == 0
    }
}
