//! Work that is too slow for the lock, or is not ours, and the channel by which its results return.

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, thread};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use rivelet_core::drive::after_unlock;
use rivelet_proto::bond::Slot;
use rivelet_proto::{Error, ErrorKind};
use rustix::event::{EventfdFlags, eventfd};

use super::connection::ConnectionId;
use super::draining::Destroyed;
use super::opening::OpeningEvent;
use super::owner::Owner;
use crate::link::FabricLink;
use crate::link::os::io_error;
use crate::link::poller::Poller;

/// The result of a job.
pub(super) enum Completion {
    Opening(OpeningEvent),
    Destroyed(Destroyed),
    /// The fabric of a rail has been destroyed.
    Fenced(ConnectionId, Slot),
    Nothing,
}

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs. Clones share one thread and one channel.
#[derive(Clone)]
pub(super) struct Offload(Arc<Inner>);

struct Inner {
    reporter: Reporter,
    completions: Receiver<Completion>,
    /// Jobs for the fabric thread, which is started for the first and ends when this is dropped.
    fabric_jobs: Mutex<Option<Sender<Job>>>,
    /// How many of that thread's jobs have not had their completions taken.
    unfinished: AtomicUsize,
}

/// Hands a result to the engine, and wakes it.
#[derive(Clone)]
pub(super) struct Reporter {
    completions: Sender<Completion>,
    event: Arc<OwnedFd>,
}

impl Reporter {
    pub(super) fn report(&self, completion: Completion) {
        // The channel fails only if the engine has gone, and the write only if it is already awake.
        let _ = self.completions.send(completion);
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }
}

impl Completion {
    fn is_of_fabric_job(&self) -> bool {
        match self {
            Self::Opening(event) => matches!(event, OpeningEvent::Fabric { .. }),
            Self::Destroyed(_) | Self::Fenced(..) | Self::Nothing => true,
        }
    }
}

impl Offload {
    pub(super) fn new(poller: &Poller) -> Result<Self, Error> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| io_error("make an eventfd", error))?;
        poller.add(event.as_fd(), Owner::Offload.token(0))?;
        // Each job belongs to a handshake or a connection, whose limits bound the channels.
        let (sender, completions) = crossbeam_channel::unbounded();
        Ok(Self(Arc::new(Inner {
            reporter: Reporter {
                completions: sender,
                event: Arc::new(event),
            },
            completions,
            fabric_jobs: Mutex::new(None),
            unfinished: 0.into(),
        })))
    }

    pub(super) fn reporter(&self) -> Reporter {
        self.0.reporter.clone()
    }

    /// Runs a job that makes or destroys a fabric, on the thread for those. It must not panic.
    pub(super) fn run_fabric_job(&self, job: impl FnOnce() -> Completion + Send + 'static) {
        self.0.unfinished.fetch_add(1, Relaxed);
        let (this, reporter) = (self.clone(), self.reporter());
        after_unlock(move || this.submit(Box::new(move || reporter.report(job()))));
    }

    /// Where the system refuses a thread, the job runs on this one.
    fn submit(&self, job: Job) {
        let mut jobs = self.0.fabric_jobs.lock();
        if jobs.is_none() {
            *jobs = spawn_fabric_thread().ok();
        }
        let refused = match &*jobs {
            Some(jobs) => jobs.send(job).err().map(|refused| refused.0),
            None => Some(job),
        };
        drop(jobs);
        if let Some(job) = refused {
            job();
        }
    }

    /// Destroys a fabric that has carried no session, and so has no memory to park.
    pub(super) fn discard(&self, fabric: Box<dyn FabricLink>) {
        self.run_fabric_job(move || {
            let _ = contain(|| Ok(fabric.destroy()));
            Completion::Nothing
        });
    }

    /// Whether no fabric is being made or destroyed.
    pub(super) fn is_idle(&self) -> bool {
        self.0.unfinished.load(Relaxed) == 0
    }

    /// The results so far. Call it when the poller reports [`Owner::Offload`].
    pub(super) fn take_completions(&self) -> Vec<Completion> {
        // It fails if an earlier call has already seen to this report.
        let _ = rustix::io::read(&self.0.reporter.event, &mut [0; 8]);
        let completions = Vec::from_iter(self.0.completions.try_iter());
        let finished = completions.iter().filter(|it| it.is_of_fabric_job());
        self.0.unfinished.fetch_sub(finished.count(), Relaxed);
        completions
    }
}

fn spawn_fabric_thread() -> io::Result<Sender<Job>> {
    let (sender, jobs) = crossbeam_channel::unbounded::<Job>();
    let thread = thread::Builder::new().name("rivelet-fabric".to_owned());
    thread.spawn(move || {
        for job in jobs {
            job();
        }
    })?;
    Ok(sender)
}

/// Turns a panic in a fabric's or a crypto provider's code, which the panic hook has reported, into an error.
pub(super) fn contain<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "its link panicked")))
}
