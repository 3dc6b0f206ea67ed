//! A requester's calls, from their start to their result.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rivelet_core::Buffer;
use rivelet_core::drive::{Arm, Signal, Source, Sweep};

use crate::builder::FOREVER;
use crate::link::{Answers, Calling};
use crate::message::MAX_ITEMS;
use crate::poller::Poller;
use crate::{Builder, Error, ErrorKind, Request, Transport};

/// Later calls have higher numbers.
pub(super) type CallId = u64;

enum Phase {
    Connecting(Instant),
    Open(Box<dyn Calling>),
    Ended(Error),
}

/// A call that has a future.
struct Entry {
    xid: u32,
    deadline: Instant,
    result: Option<Result<Buffer, Error>>,
    finished: Signal,
}

pub(super) struct State {
    settings: Builder,
    server: String,
    poller: Poller,
    phase: Phase,
    pub(super) has_connected: Signal,
    last_id: CallId,
    entries: HashMap<CallId, Entry>,
    /// Calls that the link has not taken yet.
    waiting: BTreeMap<CallId, Request>,
    /// The XIDs of calls that wait or that the link still has, with or without a future.
    xids: HashMap<u32, CallId>,
    deadlines: BTreeSet<(Instant, CallId)>,
    /// The XIDs and deadlines of calls that the link still has, and that nobody waits for.
    abandoned: HashMap<u32, Instant>,
    answers: Answers,
}

impl State {
    pub(super) fn new(settings: Builder, server: String, deadline: Instant) -> Result<Self, Error> {
        Ok(Self {
            settings,
            server,
            poller: Poller::new()?,
            phase: Phase::Connecting(deadline),
            has_connected: Signal::default(),
            last_id: 0,
            entries: HashMap::new(),
            waiting: BTreeMap::new(),
            xids: HashMap::new(),
            deadlines: BTreeSet::new(),
            abandoned: HashMap::new(),
            answers: Answers::default(),
        })
    }

    pub(super) fn attach(&mut self, link: Result<Box<dyn Calling>, Error>) {
        if let Phase::Connecting(_) = self.phase {
            let watched = link.and_then(|link| self.poller.add(link.fd(), 0).map(|()| link));
            self.phase = watched.map_or_else(Phase::Ended, Phase::Open);
            self.has_connected.notify();
        }
    }

    pub(super) fn connected(&self) -> Option<Result<(), Error>> {
        match &self.phase {
            Phase::Connecting(_) => None,
            Phase::Open(_) => Some(Ok(())),
            Phase::Ended(error) => Some(Err(error.clone())),
        }
    }

    pub(super) fn dropped_replies(&self) -> u64 {
        self.answers.dropped
    }

    fn check(&self, request: &Request) -> Result<u32, Error> {
        self.connected().transpose()?;
        self.settings.check_size("call", request.bytes().len())?;
        match request.message.check()? {
            _ if request.results.len() > MAX_ITEMS => {
                Err(Error::invalid("a call can expect at most 8 direct results"))
            }
            xid if self.xids.contains_key(&xid) => Err(Error::invalid(format_args!(
                "another open call has the XID {xid:#x}"
            ))),
            xid => Ok(xid),
        }
    }

    pub(super) fn start(&mut self, request: Request) -> CallId {
        self.last_id += 1;
        let (id, timeout) = (
            self.last_id,
            request.timeout.unwrap_or(self.settings.call_timeout),
        );
        let mut entry = Entry {
            xid: 0,
            deadline: Instant::now() + timeout.min(FOREVER),
            result: None,
            finished: Signal::default(),
        };
        match self.check(&request) {
            Err(error) => entry.result = Some(Err(error)),
            Ok(xid) => {
                entry.xid = xid;
                self.xids.insert(xid, id);
                self.deadlines.insert((entry.deadline, id));
                self.waiting.insert(id, request);
            }
        }
        self.entries.insert(id, entry);
        self.send_waiting();
        id
    }

    fn send_waiting(&mut self) {
        while let (Phase::Open(link), Some(mut first)) =
            (&mut self.phase, self.waiting.first_entry())
        {
            let xid = self.entries[first.key()].xid;
            let sent = link.send(xid, first.get_mut());
            if let Ok(false) = sent {
                return;
            }
            drop(first.remove());
            if let Err(error) = sent {
                self.handle_answer(xid, Err(error));
            }
        }
    }

    fn handle_answer(&mut self, xid: u32, result: Result<Buffer, Error>) {
        if !self.abandoned.is_empty() {
            self.abandoned.remove(&xid);
        }
        if let Some(id) = self.xids.remove(&xid) {
            self.finish(id, result);
        }
    }

    fn finish(&mut self, id: CallId, result: Result<Buffer, Error>) {
        if let Some(entry) = self
            .entries
            .get_mut(&id)
            .filter(|entry| entry.result.is_none())
        {
            self.deadlines.remove(&(entry.deadline, id));
            entry.result = Some(result);
            entry.finished.notify();
        }
    }

    /// Ends the wait for a call that has no result.
    fn give_up(&mut self, id: CallId, why: &str) {
        let (xid, was_waiting) = (self.entries[&id].xid, self.waiting.remove(&id).is_some());
        let is_forgotten = match &mut self.phase {
            Phase::Open(link) if !was_waiting => link.abandon(xid),
            _ => true,
        };
        if is_forgotten {
            self.xids.remove(&xid);
        } else {
            self.abandoned.insert(xid, self.entries[&id].deadline);
        }
        let fate = if was_waiting {
            "it was never sent, for lack of credit"
        } else {
            "it may have run"
        };
        self.finish(
            id,
            Err(Error::new(
                ErrorKind::TimedOut,
                format_args!("the call to {} {why}; {fate}", self.server),
            )),
        );
        self.send_waiting();
    }

    pub(super) fn take(&mut self, id: CallId) -> Option<Result<Buffer, Error>> {
        self.entries[&id].result.as_ref()?;
        self.entries.remove(&id)?.result
    }

    pub(super) fn finished(&mut self, id: CallId) -> Option<&mut Signal> {
        Some(&mut self.entries.get_mut(&id)?.finished)
    }

    pub(super) fn cancel(&mut self, id: CallId) {
        if self.entries[&id].result.is_none() {
            self.give_up(id, "was cancelled");
        }
        self.entries.remove(&id);
    }

    fn end(&mut self, error: &Error) {
        let error = Error::new(
            error.kind(),
            format_args!("the connection to {} ended: {error}", self.server),
        );
        self.phase = Phase::Ended(error.clone());
        self.waiting.clear();
        self.abandoned.clear();
        for id in std::mem::take(&mut self.xids).into_values() {
            self.finish(id, Err(error.clone()));
        }
    }

    /// When to give the connection up, if calls wait for credit that only abandoned calls hold. A server
    /// may drop a call unanswered, and only a new connection gets that credit back.
    fn starved_at(&self) -> Option<Instant> {
        let in_flight = self.xids.len() - self.waiting.len();
        let is_starved = !self.waiting.is_empty() && in_flight == self.abandoned.len();
        is_starved.then(|| self.abandoned.values().max().copied())?
    }

    fn next_deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Connecting(deadline) => Some(deadline),
            _ => {
                let first = self.deadlines.first()?.0;
                Some(self.starved_at().map_or(first, |at| at.min(first)))
            }
        }
    }

    fn run_timers(&mut self, now: Instant) -> bool {
        let is_due = |state: &Self| state.next_deadline().is_some_and(|at| at <= now);
        let any = is_due(self);
        while is_due(self) {
            match self.deadlines.first() {
                _ if self.starved_at().is_some_and(|at| at <= now) => self.end(&Error::new(
                    ErrorKind::Disconnected,
                    "calls that the server never answered hold all its credit; connect again",
                )),
                Some(&(_, id)) => self.give_up(id, "got no reply in time"),
                None => self.attach(Err(Error::new(
                    ErrorKind::TimedOut,
                    format_args!(
                        "cannot connect to {}: nothing answered in time",
                        self.server
                    ),
                ))),
            }
        }
        any
    }
}

impl Source for State {
    fn poll(&mut self, sweep: Sweep) -> bool {
        let mut progress = false;
        if let Phase::Open(link) = &mut self.phase {
            // Reading a socket costs no more than asking whether it has changed.
            if self.settings.transport != Transport::Rdma
                || (sweep == Sweep::All && !self.poller.changed().is_empty())
            {
                link.wake();
            }
            let result = link.poll(&mut self.answers);
            progress = !matches!(result, Ok(false));
            let mut finished = std::mem::take(&mut self.answers.finished);
            for (xid, result) in finished.drain(..) {
                self.handle_answer(xid, result);
            }
            self.answers.finished = finished;
            match result {
                Ok(false) => {}
                Ok(true) => self.send_waiting(),
                Err(error) => self.end(&error),
            }
        }
        (sweep == Sweep::All && self.run_timers(Instant::now())) || progress
    }

    fn arm(&mut self) -> Arm {
        let has_changed = !self.poller.changed().is_empty();
        if let Phase::Open(link) = &mut self.phase {
            if has_changed {
                link.wake();
            }
            if !link.arm() {
                return Arm::Ready;
            }
        }
        Arm::Sleep(self.next_deadline())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn polls_per_round(&self) -> u32 {
        if self.settings.transport == Transport::Rdma {
            32
        } else {
            2
        }
    }
}
