//! A responder's connections. Those that have been busy lately are polled, and the rest are armed.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rivelet_core::Buffer;
use rivelet_core::drive::{Arm, Signal, Source, Sweep};
use slab::Slab;

use crate::link::{CallKey, Listening, Serving};
use crate::poller::Poller;
use crate::{Builder, Error, ErrorKind, Message, Transport};

const LISTENER: usize = usize::MAX;
/// A connection that does nothing for between one and two of these is armed.
const COOLING: Duration = Duration::from_millis(1);
/// How long the listener rests after a failure, such as running out of descriptors.
const REST: Duration = Duration::from_millis(100);
const LINGER: Duration = Duration::from_secs(2);
/// The least time between two warnings, since strangers can cause them.
const WARNING_GAP: Duration = Duration::from_secs(1);

/// Which call of which connection.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    slot: usize,
    serial: u64,
    call: CallKey,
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
}

pub(super) struct State {
    pub(super) settings: Builder,
    poller: Poller,
    listener: Result<Box<dyn Listening>, Error>,
    /// When the listener is next to be looked at, if it may have something.
    accept_at: Option<Instant>,
    connections: Slab<Connection>,
    last_serial: u64,
    /// The slots that are polled, and whether each has done anything since the last cooling.
    hot: BTreeMap<usize, bool>,
    next_cooling: Instant,
    /// Each takes a credit of a live connection, which bounds them.
    arrivals: VecDeque<Arrival>,
    pub(super) has_arrivals: Signal,
    /// Once it has stopped listening: when replies that have not left are given up.
    linger_until: Option<Instant>,
    quiet_until: Instant,
    scratch: (Vec<usize>, Vec<(CallKey, Buffer)>),
}

impl State {
    pub(super) fn new(settings: Builder, listener: Box<dyn Listening>) -> Result<Self, Error> {
        let (poller, now) = (Poller::new()?, Instant::now());
        poller.add(listener.fd(), LISTENER)?;
        Ok(Self {
            settings,
            poller,
            listener: Ok(listener),
            accept_at: None,
            connections: Slab::new(),
            last_serial: 0,
            hot: BTreeMap::new(),
            next_cooling: now,
            arrivals: VecDeque::new(),
            has_arrivals: Signal::default(),
            linger_until: None,
            quiet_until: now,
            scratch: Default::default(),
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
        self.arrivals
            .pop_front()
            .map(Ok)
            .or_else(|| self.listener.as_ref().err().cloned().map(Err))
    }

    fn link_of(&mut self, origin: Origin) -> Option<&mut Box<dyn Serving>> {
        let connection = self
            .connections
            .get_mut(origin.slot)
            .filter(|found| found.serial == origin.serial)?;
        self.hot.insert(origin.slot, true);
        Some(&mut connection.link)
    }

    pub(super) fn reply(&mut self, origin: Origin, reply: Message) -> Result<(), Error> {
        self.linger_until = self.linger_until.map(|_| Instant::now() + LINGER);
        let gone = || Error::new(ErrorKind::Disconnected, "the call's connection has ended");
        self.link_of(origin)
            .ok_or_else(gone)?
            .reply(origin.call, reply)
    }

    pub(super) fn discard(&mut self, origin: Origin) {
        self.link_of(origin)
            .into_iter()
            .for_each(|link| link.discard(origin.call));
    }

    pub(super) fn disconnect(&mut self, origin: Origin) {
        if self.link_of(origin).is_some() {
            self.close(origin.slot);
        }
    }

    /// Its calls that nobody has taken go with it. A client sends again what it got no reply to.
    fn close(&mut self, slot: usize) {
        self.connections.remove(slot);
        self.hot.remove(&slot);
        self.arrivals.retain(|arrival| arrival.origin.slot != slot);
    }

    fn warn(&mut self, text: std::fmt::Arguments<'_>) {
        let now = Instant::now();
        if now < self.quiet_until {
            return tracing::debug!("{text}");
        }
        self.quiet_until = now + WARNING_GAP;
        tracing::warn!("{text}");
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
                return self.has_arrivals.notify();
            }
            Err(error) => {
                self.accept_at = Some(now + REST);
                return self.warn(format_args!("{error}"));
            }
        };
        self.accept_at = Some(now);
        let (slot, limit) = (self.connections.vacant_key(), self.settings.max_connections);
        if self.connections.len() >= limit {
            return self.warn(format_args!(
                "refused {peer}: there are {limit} connections, which is the limit"
            ));
        }
        match candidate(&self.settings)
            .and_then(|link| self.poller.add(link.fd(), slot).map(|()| link))
        {
            Err(error) => self.warn(format_args!("refused {peer}: {error}")),
            Ok(link) => {
                self.last_serial += 1;
                self.connections.insert(Connection {
                    link,
                    peer,
                    serial: self.last_serial,
                });
                self.hot.insert(slot, true);
            }
        }
    }

    /// Returns whether the poller showed anything.
    fn collect(&mut self) -> bool {
        let changed = self.poller.changed();
        for &key in &changed {
            if key == LISTENER {
                self.accept_at.get_or_insert_with(Instant::now);
            } else if let Some(connection) = self.connections.get_mut(key) {
                connection.link.wake();
                self.hot.insert(key, true);
            }
        }
        !changed.is_empty()
    }

    fn drive(&mut self, slot: usize) -> bool {
        let Connection { link, peer, serial } = &mut self.connections[slot];
        let (peer, serial) = (*peer, *serial);
        match link.poll(&mut self.scratch.1) {
            Ok(false) => return false,
            Ok(true) => {
                let arrival = |(call, bytes)| Arrival {
                    origin: Origin { slot, serial, call },
                    peer,
                    bytes,
                };
                self.arrivals.extend(self.scratch.1.drain(..).map(arrival));
                self.hot.insert(slot, true);
                if !self.arrivals.is_empty() {
                    self.has_arrivals.notify();
                }
            }
            Err(error) => {
                match error.kind() {
                    ErrorKind::Disconnected => {
                        tracing::debug!("the connection with {peer} ended: {error}")
                    }
                    _ => self.warn(format_args!("the connection with {peer} failed: {error}")),
                }
                self.scratch.1.clear();
                self.close(slot);
            }
        }
        true
    }
}

impl Source for State {
    fn poll(&mut self, sweep: Sweep) -> bool {
        if sweep == Sweep::All || self.settings.transport != Transport::Rdma {
            self.collect();
        }
        let mut slots = std::mem::take(&mut self.scratch.0);
        slots.extend(self.hot.keys());
        let mut progress = slots
            .drain(..)
            .fold(false, |progress, slot| self.drive(slot) | progress);
        self.scratch.0 = slots;

        if sweep == Sweep::All {
            let now = Instant::now();
            if self.accept_at.is_some_and(|at| at <= now) {
                self.accept(now);
                progress = true;
            }
            if now >= self.next_cooling {
                self.next_cooling = now + COOLING;
                self.hot.retain(|&slot, is_busy| {
                    std::mem::take(is_busy) || !self.connections[slot].link.arm()
                });
            }
        }
        progress
    }

    fn arm(&mut self) -> Arm {
        self.hot
            .retain(|&slot, _| !self.connections[slot].link.arm());
        if !self.hot.is_empty() || self.collect() {
            return Arm::Ready;
        }
        Arm::Sleep(
            self.accept_at
                .or(self.linger_until.filter(|&at| at > Instant::now())),
        )
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn polls_per_turn(&self) -> u32 {
        match self.settings.transport {
            Transport::Rdma => (32 / self.hot.len().max(1)).max(1) as u32,
            _ => 2,
        }
    }

    fn is_settled(&self) -> bool {
        self.connections
            .iter()
            .all(|(_, connection)| connection.link.is_flushed())
            || self.linger_until.is_none_or(|at| at <= Instant::now())
    }
}
