//! The state behind an [`AsyncWorker`](crate::AsyncWorker)'s lock, as a source for the drive loop.

mod endpoints;
mod in_flight;
mod messages;
mod process_watch;
mod waiters;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rivelet_core::drive::{Arm, Source, Sweep};
use rivelet_core::log;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;

use self::endpoints::EndpointState;
pub(crate) use self::endpoints::{EndpointWaitKeys, UserData};
use self::in_flight::InFlight;
pub(crate) use self::in_flight::Owner;
use self::messages::MessageQueue;
pub(crate) use self::messages::{FilterAction, MessageFilter, Payload, QueuedMessage};
use self::process_watch::ProcessWatch;
pub(crate) use self::waiters::WaitKey;
use self::waiters::Waiters;
use crate::worker::WorkerEvent;
use crate::{EndpointId, Error, Status, Worker};

/// The key of the worker's descriptor in the epoll set. [`ProcessWatch`] numbers its pidfds from 0.
const WORKER_KEY: EventData = EventData::new_u64(u64::MAX);

pub(crate) struct Engine {
    pub(crate) worker: Worker,
    pub(crate) waiters: Waiters,
    /// Notified whenever the worker makes progress, for waits that UCX gives no event for.
    pub(crate) on_progress: WaitKey,
    pub(crate) messages: MessageQueue,
    /// The wait queue of each listener. A listener's token is its index.
    pub(crate) listeners: Slab<WaitKey>,
    /// The most unread bytes in the message queue or in one stream, and the most parked bytes.
    pub(crate) queue_limit: usize,
    endpoints: HashMap<EndpointId, EndpointState>,
    /// The requests that UCX has not completed. A request's token is its index.
    in_flight: Slab<InFlight>,
    /// Why an implicit operation failed, until a flush of the worker reports it.
    implicit_failure: Option<Error>,
    /// Backpressure: UCX has no flow control, so the only way to slow a sender is not to poll.
    is_paused: bool,
    process_watch: ProcessWatch,
    /// What the drive loop sleeps on: the peers' pidfds, and the worker's descriptor unless paused.
    epoll: OwnedFd,
}

impl Engine {
    pub(crate) fn new(
        worker: Worker,
        queue_limit: usize,
        filter: Option<MessageFilter>,
    ) -> Result<Self, Error> {
        let failed = |error| Error::system("watch a worker", error);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        epoll::add(&epoll, &worker, WORKER_KEY, EventFlags::IN).map_err(failed)?;
        let mut waiters = Waiters::default();
        Ok(Self {
            worker,
            on_progress: waiters.open(),
            messages: MessageQueue::new(waiters.open(), filter),
            waiters,
            listeners: Slab::new(),
            queue_limit,
            endpoints: HashMap::new(),
            in_flight: Slab::new(),
            implicit_failure: None,
            is_paused: false,
            process_watch: ProcessWatch::default(),
            epoll,
        })
    }

    /// Stops polling the worker, because a queue of unread bytes is full.
    fn pause(&mut self) {
        if !self.is_paused {
            log!(
                DEBUG,
                "a worker has paused: a queue of unread bytes is at its limit"
            );
            self.is_paused = true;
            self.set_worker_interest(EventFlags::empty());
        }
    }

    /// Ends a pause once no queue is full.
    fn try_resume(&mut self) {
        if self.is_paused && self.messages.size() < self.queue_limit && !self.has_full_stream() {
            log!(
                DEBUG,
                "a worker has resumed: no queue of unread bytes is at its limit"
            );
            self.is_paused = false;
            self.set_worker_interest(EventFlags::IN);
        }
    }

    fn set_worker_interest(&self, events: EventFlags) {
        // This fails only for a descriptor that was never added.
        let _ = epoll::modify(&self.epoll, &self.worker, WORKER_KEY, events);
    }

    fn handle_event(&mut self, event: WorkerEvent) {
        match event {
            WorkerEvent::Message(message) => self.messages.handle_message(
                message.as_event(),
                None,
                &self.endpoints,
                &mut self.in_flight,
            ),
            WorkerEvent::Completed(completion) => {
                let (token, result) = self.worker.complete(completion);
                self.complete(token, result);
            }
            WorkerEvent::Failed(failure) => {
                if let Some((endpoint, error)) = self.worker.mark_failed(failure) {
                    self.fail(endpoint, &error);
                }
            }
            WorkerEvent::StreamReadable { endpoint } => self.handle_stream_readable(endpoint),
            WorkerEvent::ConnRequested { token } => {
                if let Some(&key) = self.listeners.get(token as usize) {
                    self.waiters.notify(key);
                }
            }
        }
    }

    /// The worker must be idle, so that everything that those peers sent has been received.
    fn fail_dead_peers(&mut self) {
        let error = Status::CONNECTION_RESET.into_error("reach the peer");
        for endpoint in self.process_watch.take_dead() {
            self.fail(endpoint, &error);
        }
    }
}

impl Source for Engine {
    fn poll(&mut self, sweep: Sweep) -> bool {
        if sweep == Sweep::All {
            self.process_watch.poll(&self.epoll);
        }
        self.try_resume();
        let mut progress = (!self.is_paused && self.poll_messages()) || self.worker.has_events();
        let is_idle = !progress && !self.is_paused;
        if is_idle && self.process_watch.has_dead() {
            self.fail_dead_peers();
            progress = true;
        }
        if progress {
            while let Some(event) = self.worker.next_event() {
                self.handle_event(event);
            }
            self.finish_messages();
            self.waiters.notify(self.on_progress);
        }
        if self.waiters.has_scheduled_callbacks() {
            self.try_callbacks();
            progress = true;
        }
        progress
    }

    fn arm(&mut self) -> Arm {
        if self.waiters.has_scheduled_callbacks() || self.worker.has_events() {
            return Arm::Ready;
        }
        self.try_resume();
        if self.is_paused {
            return Arm::Sleep(None);
        }
        if self.process_watch.has_dead() {
            return Arm::Ready;
        }
        // A worker that cannot be armed can still be polled.
        self.worker.prepare_to_sleep().unwrap_or(Arm::Stalled)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
