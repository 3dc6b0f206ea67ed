//! Driving a responder. Connections that have been busy lately are polled, and the rest are armed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rivelet_core::drive::{Arm, Signal, Source, Sweep};
use rivelet_core::log;

use super::connections::{Arrival, Connections, Origin};
use crate::link::{Listening, Received};
use crate::poller::Poller;
use crate::{Builder, Error, ErrorKind, Message, Transport};

const LISTENER: usize = usize::MAX;
/// A connection that does nothing for between one and two of these is armed.
const IDLE_INTERVAL: Duration = Duration::from_millis(1);
/// How long the listener rests after a failure, such as running out of descriptors.
const REST: Duration = Duration::from_millis(100);
const LINGER: Duration = Duration::from_secs(2);
/// The least time between two warnings, since strangers can cause them.
const WARNING_GAP: Duration = Duration::from_secs(1);

pub(super) struct State {
    pub(super) settings: Builder,
    poller: Poller,
    listener: Result<Box<dyn Listening>, Error>,
    /// When the listener is next to be looked at, if it may have something.
    accept_at: Option<Instant>,
    connections: Connections,
    /// The slots that are polled, and whether each has done anything since the last idle check.
    active: BTreeMap<usize, bool>,
    next_idle_check: Instant,
    pub(super) has_arrivals: Signal,
    /// Once it has stopped listening: when replies that have not left are given up.
    linger_until: Option<Instant>,
    quiet_until: Instant,
    /// Empty between polls, and kept for their allocations.
    scratch_slots: Vec<usize>,
    scratch_calls: Vec<Received>,
}

impl State {
    pub(super) fn new(settings: Builder, listener: Box<dyn Listening>) -> Result<Self, Error> {
        let (poller, now) = (Poller::new()?, Instant::now());
        poller.add(listener.fd(), LISTENER)?;
        Ok(Self {
            connections: Connections::new(&settings),
            settings,
            poller,
            listener: Ok(listener),
            accept_at: None,
            active: BTreeMap::new(),
            next_idle_check: now,
            has_arrivals: Signal::default(),
            linger_until: None,
            quiet_until: now,
            scratch_slots: Vec::new(),
            scratch_calls: Vec::new(),
        })
    }

    pub(super) fn stop_listening(&mut self) {
        self.listener = Err(Error::new(
            ErrorKind::Disconnected,
            "the responder has stopped",
        ));
        self.linger_until = Some(Instant::now() + LINGER);
    }

    pub(super) fn take(&mut self) -> Option<Result<Arrival, Error>> {
        match self.connections.take() {
            Some(arrival) => Some(Ok(arrival)),
            None => self.listener.as_ref().err().cloned().map(Err),
        }
    }

    pub(super) fn reply(&mut self, origin: Origin, reply: Message) -> Result<(), Error> {
        self.linger_until = self.linger_until.map(|_| Instant::now() + LINGER);
        let gone = || Error::new(ErrorKind::Disconnected, "the call's connection has ended");
        let (call, mut result) = (origin.call, None);
        if let Some(slot) = self.connections.end_call(origin, Some(reply.bytes.len())) {
            result = self
                .connections
                .link(slot)
                .map(|link| link.reply(call, reply));
            self.activate(slot);
            while let Some(stalled) = self.connections.over_reply_budget() {
                let peer = self.close(stalled);
                self.warn(format_args!(
                    "closed the connection with {peer}: unsent replies are over `reply_budget`, and it was stalled longest"
                ));
                if stalled == slot {
                    result = None;
                }
            }
        }
        self.share_out();
        result.ok_or_else(gone)?
    }

    pub(super) fn discard(&mut self, origin: Origin) {
        let call = origin.call;
        if let Some(slot) = self.connections.end_call(origin, None)
            && let Some(link) = self.connections.link(slot)
        {
            link.discard(call);
            self.activate(slot);
        }
        self.share_out();
    }

    pub(super) fn disconnect(&mut self, origin: Origin) {
        if let Some(slot) = self.connections.end_call(origin, None) {
            self.close(slot);
        }
        self.share_out();
    }

    /// Records that a connection has done something.
    fn activate(&mut self, slot: usize) {
        self.active.insert(slot, true);
        self.connections.update(slot);
    }

    fn close(&mut self, slot: usize) -> SocketAddr {
        self.active.remove(&slot);
        self.connections.remove(slot)
    }

    /// Gives free memory to the connections that wait for it, and calls to the server.
    fn share_out(&mut self) {
        while let Some(slot) = self.connections.admit_next() {
            self.active.insert(slot, true);
        }
        if self.connections.can_take() {
            self.has_arrivals.notify();
        }
    }

    /// Closes one connection whose time is up. Returns whether any time was up.
    fn close_stalled(&mut self, now: Instant) -> bool {
        let Some(first @ (_, slot)) = self
            .connections
            .first_stalled()
            .filter(|first| first.0 <= now)
        else {
            return false;
        };
        // A socket shows room only once it has much, and the delay may have been this process's own.
        if let Some(link) = self.connections.link(slot) {
            link.wake();
        }
        self.drive(slot);
        if self.connections.first_stalled() == Some(first) {
            let (peer, limit) = (self.close(slot), self.settings.stall_timeout);
            self.warn(format_args!(
                "closed the connection with {peer}: it stalled for {limit:?} with memory that other calls wait for"
            ));
            self.share_out();
        }
        true
    }

    fn warn(&mut self, text: std::fmt::Arguments<'_>) {
        let now = Instant::now();
        if now < self.quiet_until {
            log!(DEBUG, "{text}");
            return;
        }
        self.quiet_until = now + WARNING_GAP;
        log!(WARN, "{text}");
    }

    /// Takes one connection, so that a flood of them cannot starve the others.
    fn accept(&mut self, now: Instant) {
        self.accept_at = None;
        let Ok(listener) = &mut self.listener else {
            return;
        };
        let (peer, candidate) = match listener.next() {
            Ok(None) => return,
            Ok(Some(next)) => next,
            Err(error) if error.kind() == ErrorKind::Disconnected => {
                self.listener = Err(error);
                self.has_arrivals.notify();
                return;
            }
            Err(error) => {
                self.accept_at = Some(now + REST);
                self.warn(format_args!("{error}"));
                return;
            }
        };
        self.accept_at = Some(now);
        if !self.settings.allows(peer.ip()) {
            return self.warn(format_args!(
                "refused {peer}: it is not among the allowed peers"
            ));
        }
        let limit = self.settings.max_connections;
        if self.connections.len() >= limit {
            let Some(idle) = self.connections.long_idle(now) else {
                return self.warn(format_args!(
                    "refused {peer}: there are {limit} connections, which is the limit"
                ));
            };
            let idle = self.close(idle);
            log!(
                DEBUG,
                "closed the idle connection with {idle}, to make room for {peer}"
            );
        }
        let slot = self.connections.vacant_slot();
        match candidate(&self.settings)
            .and_then(|link| self.poller.add(link.fd(), slot).map(|()| link))
        {
            Err(error) => self.warn(format_args!("refused {peer}: {error}")),
            Ok(link) => {
                self.connections.insert(link, peer);
                self.active.insert(slot, true);
            }
        }
    }

    /// Returns whether the poller showed anything.
    fn collect(&mut self) -> bool {
        let changed = self.poller.changed();
        for &key in &changed {
            if key == LISTENER {
                self.accept_at.get_or_insert_with(Instant::now);
            } else if let Some(link) = self.connections.link(key) {
                link.wake();
                self.active.insert(key, true);
            }
        }
        !changed.is_empty()
    }

    fn drive(&mut self, slot: usize) -> bool {
        let Some(link) = self.connections.link(slot) else {
            return false;
        };
        match link.poll(&mut self.scratch_calls) {
            Ok(false) => return false,
            Ok(true) => {
                for call in self.scratch_calls.drain(..) {
                    self.connections.push(slot, call);
                }
                self.activate(slot);
            }
            Err(error) => {
                self.scratch_calls.clear();
                let peer = self.close(slot);
                match error.kind() {
                    ErrorKind::Disconnected => {
                        log!(DEBUG, "the connection with {peer} ended: {error}")
                    }
                    _ => self.warn(format_args!("the connection with {peer} failed: {error}")),
                }
            }
        }
        self.share_out();
        true
    }
}

impl Source for State {
    fn poll(&mut self, sweep: Sweep) -> bool {
        if sweep == Sweep::All || self.settings.transport != Transport::Rdma {
            self.collect();
        }
        let mut slots = std::mem::take(&mut self.scratch_slots);
        slots.extend(self.active.keys());
        let mut progress = false;
        for slot in slots.drain(..) {
            progress |= self.drive(slot);
        }
        self.scratch_slots = slots;

        if sweep == Sweep::All {
            let now = Instant::now();
            if self.accept_at.is_some_and(|at| at <= now) {
                self.accept(now);
                progress = true;
            }
            progress |= self.close_stalled(now);
            if now >= self.next_idle_check {
                self.next_idle_check = now + IDLE_INTERVAL;
                self.active.retain(|&slot, is_busy| {
                    std::mem::take(is_busy)
                        || self.connections.link(slot).is_some_and(|link| !link.arm())
                });
            }
        }
        progress
    }

    fn arm(&mut self) -> Arm {
        self.active
            .retain(|&slot, _| self.connections.link(slot).is_some_and(|link| !link.arm()));
        if !self.active.is_empty() || self.collect() {
            return Arm::Ready;
        }
        let deadlines = [
            self.accept_at,
            self.linger_until.filter(|&at| at > Instant::now()),
            self.connections.first_stalled().map(|(at, _)| at),
        ];
        Arm::Sleep(deadlines.into_iter().flatten().min())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn polls_per_round(&self) -> u32 {
        match self.settings.transport {
            Transport::Rdma => (32 / self.active.len().max(1)).max(1) as u32,
            _ => 2,
        }
    }

    fn is_settled(&self) -> bool {
        self.connections.is_flushed() || self.linger_until.is_none_or(|at| at <= Instant::now())
    }
}
