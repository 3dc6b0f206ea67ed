//! The state behind an [`AsyncWorker`](crate::AsyncWorker)'s lock, as a source for the drive loop.

mod board;
mod flights;
mod links;
mod mailbox;
mod vigil;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rivelet_core::drive::{Arm, Source, Sweep};
use rustix::event::epoll::{self, EventFlags};
use slab::Slab;

use self::board::Board;
pub(crate) use self::board::Topic;
use self::flights::Flight;
pub(crate) use self::flights::Owner;
use self::links::Link;
pub(crate) use self::links::UserData;
use self::mailbox::Mailbox;
pub(crate) use self::mailbox::{Arrival, Payload, Screen, Verdict};
use crate::worker::Happening;
use crate::{EndpointId, Error, Worker};

pub(crate) struct Engine {
    pub(crate) worker: Worker,
    pub(crate) board: Board,
    /// Notified whenever the worker does anything, for waits that UCX gives no event for.
    pub(crate) activity: Topic,
    pub(crate) mailbox: Mailbox,
    /// The topic of each listener. A listener's token is its index.
    pub(crate) listeners: Slab<Topic>,
    /// The most unread bytes in the mailbox or in one stream, and the most parked ones.
    pub(crate) queue_limit: usize,
    links: HashMap<EndpointId, Link>,
    /// The requests that UCX has. A request's token is its index.
    flights: Slab<Flight>,
    /// Why an implicit operation failed, until a flush of the worker reports it.
    unreported: Option<Error>,
    /// UCX has no flow control, so the only way to slow a sender is not to poll.
    is_paused: bool,
    watched: Slab<vigil::Watched>,
    watched_by_endpoint: HashMap<EndpointId, usize>,
    /// Endpoints whose peers have died, and which have not been failed yet.
    dead: Vec<EndpointId>,
    /// Watches peers' processes, and the worker's descriptor except during a pause.
    gate: OwnedFd,
}

impl Engine {
    pub(crate) fn new(
        worker: Worker,
        queue_limit: usize,
        screen: Option<Screen>,
    ) -> Result<Self, Error> {
        let gate = epoll::create(epoll::CreateFlags::CLOEXEC)
            .and_then(|gate| {
                epoll::add(&gate, &worker, vigil::WORKER, EventFlags::IN).map(|()| gate)
            })
            .map_err(|error| Error::system("watch a worker", error))?;
        let mut board = Board::default();
        Ok(Self {
            worker,
            activity: board.open(),
            mailbox: Mailbox::new(board.open(), screen),
            board,
            listeners: Slab::new(),
            queue_limit,
            links: HashMap::new(),
            flights: Slab::new(),
            unreported: None,
            is_paused: false,
            watched: Slab::new(),
            watched_by_endpoint: HashMap::new(),
            dead: Vec::new(),
            gate,
        })
    }

    fn set_paused(&mut self, is_paused: bool) {
        if std::mem::replace(&mut self.is_paused, is_paused) == is_paused {
            return;
        }
        tracing::debug!(is_paused, "a queue of unread bytes has crossed its limit");
        let events = if is_paused {
            EventFlags::empty()
        } else {
            EventFlags::IN
        };
        // This fails only for a descriptor that was never added.
        let _ = epoll::modify(&self.gate, &self.worker, vigil::WORKER, events);
    }

    /// Ends a pause once no queue is full. Returns whether the worker may be polled.
    fn may_poll(&mut self) -> bool {
        if self.is_paused {
            let is_full = self.mailbox.size >= self.queue_limit || self.has_full_stream();
            self.set_paused(is_full);
        }
        !self.is_paused
    }

    fn handle(&mut self, happening: Happening) {
        match happening {
            Happening::Completed { token, result } => self.land(token, result),
            Happening::Failed { endpoint, error } => self.fail(endpoint, &error),
            Happening::Streamed { endpoint } => self.note_bytes(endpoint),
            Happening::Dialled { token } => {
                if let Some(&topic) = self.listeners.get(token as usize) {
                    self.board.notify(topic);
                }
            }
        }
    }
}

impl Source for Engine {
    fn poll(&mut self, sweep: Sweep) -> bool {
        if sweep == Sweep::All {
            self.look_for_deaths();
        }
        let mut progress =
            (self.may_poll() && self.collect_messages()) || self.worker.has_notices();
        if !(progress || self.is_paused || self.dead.is_empty()) {
            self.bury_dead();
            progress = true;
        }
        if progress {
            while let Some(happening) = self.next_happening() {
                self.handle(happening);
            }
            self.sort_mail();
            self.board.notify(self.activity);
        }
        let has_due = self.board.has_due();
        if has_due {
            self.try_callbacks();
        }
        progress || has_due
    }

    fn arm(&mut self) -> Arm {
        if self.board.has_due() || self.worker.has_notices() {
            return Arm::Ready;
        }
        if !self.may_poll() {
            return Arm::Sleep(None);
        }
        if !self.dead.is_empty() {
            return Arm::Ready;
        }
        // A worker that cannot be armed can still be polled.
        self.worker.prepare_to_sleep().unwrap_or(Arm::Stalled)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.gate.as_fd()
    }
}
