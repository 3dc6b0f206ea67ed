//! A worker, and all that is done through one.

mod active;
mod am_handlers;
mod buffers;
mod closing;
mod completion;
mod endpoint;
mod event_sink;
mod events;
mod listener;
mod remote;
mod reply;
mod request;
mod socket;
mod stream;
mod table;
mod tagged;

use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::ptr::null_mut;
use std::rc::Rc;
use std::{fmt, slice};

use rivelet_core::drive::Arm;
use ucx1_sys::{
    ucp_ep_h, ucp_worker_attr_field, ucp_worker_attr_t, ucp_worker_h, ucp_worker_params_field,
    ucp_worker_params_t, ucs_thread_mode_t,
};

pub use self::active::{Offer, Outgoing, Protocol};
use self::am_handlers::AmHandlers;
pub(crate) use self::completion::Outcome;
use self::endpoint::Endpoint;
pub(crate) use self::endpoint::{Destination, EndpointParams};
pub use self::endpoint::{EndpointId, ErrorHandling};
use self::event_sink::EventSink;
pub(crate) use self::events::WorkerEvent;
use self::listener::Listener;
pub(crate) use self::listener::{ConnRequest, ListenerId};
use self::remote::UnpackedKey;
pub(crate) use self::remote::{AtomicOp, KeyId, Opcode};
pub(crate) use self::reply::ReplyEndpoint;
use self::request::Requests;
pub use self::request::{Parked, Posted};
pub(crate) use self::request::{PostedRequest, RequestId};
pub(crate) use self::table::{Key, Table};
pub(crate) use self::tagged::MatchId;
use crate::address::Process;
use crate::error::set_up;
use crate::resources;
use crate::sys::{self, Params};
use crate::{Context, Error, Status, Version, WorkerAddress};

/// Something that happened on a worker.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// An eager active message arrived. Messages can overtake each other.
    #[non_exhaustive]
    Message {
        /// Its id.
        id: u16,
        /// Its header.
        header: &'a [u8],
        /// Its data.
        data: &'a [u8],
    },
    /// The header of a rendezvous message arrived. Its sender waits until the offer is given to
    /// [`Worker::receive`] or [`Worker::decline`].
    #[non_exhaustive]
    Offer {
        /// Its id.
        id: u16,
        /// Its header.
        header: &'a [u8],
        /// The data that is still with the sender.
        offer: Offer,
    },
    /// A request that was [`Posted::Pending`] ended. If it succeeded, the worker has already dropped
    /// its buffers.
    #[non_exhaustive]
    Completed {
        /// The caller's name for the request.
        token: u64,
        /// How it ended.
        result: Result<(), Error>,
    },
    /// An endpoint's peer failed. All that is left to do with the endpoint is to close it.
    #[non_exhaustive]
    Failed {
        /// The endpoint.
        endpoint: EndpointId,
        /// Why.
        error: Error,
    },
}

/// A UCX worker, with its endpoints and requests.
///
/// It has no thread or lock of its own: nothing happens except in [`Self::progress`]. To sleep,
/// call that until it returns false, then [`Self::arm`], then wait for the descriptor from
/// [`AsFd`] to be readable.
pub struct Worker {
    raw: ucp_worker_h,
    fd: RawFd,
    ids: RangeInclusive<u16>,
    max_header: usize,
    sink: Rc<EventSink>,
    am_handlers: AmHandlers,
    endpoints: Table<Endpoint>,
    endpoint_ids: HashMap<ucp_ep_h, EndpointId>,
    listeners: Table<Listener>,
    /// Tagged messages that a probe has removed from UCX's queue of unexpected messages.
    claimed: Table<NonNull<c_void>>,
    keys: Table<Rc<UnpackedKey>>,
    /// The requests of closes that could not be forced, and of teardown flushes. Nobody waits for them.
    draining: Vec<NonNull<c_void>>,
    /// How many times in a row arming has failed with no progress in between.
    failed_arms: u8,
    /// Whether it has made progress since it was last armed.
    has_progressed: bool,
    /// Whether progress can open a descriptor that needs `FD_CLOEXEC`: a socket of TCP, or for the
    /// first peer, the keepalive timer of UCX 1.22.
    may_open_descriptors: bool,
    requests: Requests,
    context: Context,
}

// SAFETY: the worker is made in UCX's serialised mode, in which any one thread at a time may use
// it, and the pointers that it holds lead only to its own state.
unsafe impl Send for Worker {}

/// Arming fails both when the worker has events and when a send is blocked on a peer's full queue.
/// Only the second persists, so this many failures in a row mean a stall.
const FAILED_ARMS_BEFORE_STALL: u8 = 8;

impl Worker {
    /// Makes a worker that takes active messages with the given `ids`.
    ///
    /// # Errors
    ///
    /// UCX cannot make one, as for lack of descriptors, shared memory or lockable memory.
    pub fn new(context: &Context, ids: RangeInclusive<u16>) -> Result<Self, Error> {
        Self::with_client_id(context, ids, 0)
    }

    pub(crate) fn with_client_id(
        context: &Context,
        ids: RangeInclusive<u16>,
        client_id: u64,
    ) -> Result<Self, Error> {
        use ucp_worker_params_field as Field;

        resources::check_descriptors("make a UCX worker")?;
        // While the context is locked, none of its other workers can take the same room.
        let shared = context.0.raw.lock();
        resources::check_locked_memory("make a UCX worker", context.0.pinned_per_worker)?;
        let mut params = ucp_worker_params_t::empty();
        params.field_mask = (Field::UCP_WORKER_PARAM_FIELD_THREAD_MODE
            | Field::UCP_WORKER_PARAM_FIELD_CLIENT_ID)
            .0
            .into();
        params.client_id = client_id;
        params.thread_mode = ucs_thread_mode_t::UCS_THREAD_MODE_SERIALIZED;
        let mut raw = null_mut();
        // SAFETY: the context is live and locked.
        let create = || unsafe { sys::ucp_worker_create(shared.0, &params, &mut raw) };
        set_up("make a worker", || sys::closing_on_exec(create)).map_err(resources::explain)?;
        drop(shared);

        let sink = Rc::<EventSink>::default();
        let am_handlers = AmHandlers::new(ids.clone(), &sink);
        let mut worker = Self {
            raw,
            fd: -1,
            ids,
            max_header: 0,
            endpoints: Table::default(),
            endpoint_ids: HashMap::new(),
            listeners: Table::default(),
            claimed: Table::default(),
            keys: Table::default(),
            draining: Vec::new(),
            failed_arms: 0,
            has_progressed: false,
            may_open_descriptors: true,
            requests: Requests::new(Rc::as_ptr(&sink), context.0.peers_may_write),
            am_handlers,
            sink,
            context: context.clone(),
        };
        // SAFETY: the worker is live.
        set_up("get a worker's descriptor", || unsafe {
            sys::ucp_worker_get_efd(raw, &mut worker.fd)
        })?;
        worker.max_header = worker
            .query(ucp_worker_attr_field::UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)?
            .max_am_header as usize;
        // UCX 1.22 makes a worker even if no transport opens, and then gives this limit.
        if worker.max_header == 0 {
            return Err(resources::explain(Error::Ucx {
                doing: "make a worker",
                status: Status::NO_RESOURCE,
                detail: "no transport can carry its messages".to_owned(),
            }));
        }
        // SAFETY: the worker is live, and `Drop` destroys it before its fields.
        unsafe { worker.am_handlers.install(raw) }?;
        Ok(worker)
    }

    fn query(&self, field: ucp_worker_attr_field) -> Result<ucp_worker_attr_t, Error> {
        let mut attributes = ucp_worker_attr_t::empty();
        attributes.field_mask = field.0.into();
        // SAFETY: the worker is live, and UCX writes only the field that is asked for.
        set_up("describe a worker", || unsafe {
            sys::ucp_worker_query(self.raw, &mut attributes)
        })?;
        Ok(attributes)
    }

    /// What a peer needs to connect to this worker.
    ///
    /// # Errors
    ///
    /// UCX cannot pack it.
    pub fn address(&self) -> Result<WorkerAddress, Error> {
        let found = self.query(ucp_worker_attr_field::UCP_WORKER_ATTR_FIELD_ADDRESS)?;
        // SAFETY: UCX has just allocated an address of this length.
        let packed =
            unsafe { slice::from_raw_parts(found.address.cast(), found.address_length as usize) }
                .to_vec();
        // SAFETY: the address is this worker's, and has been copied.
        unsafe { ucx1_sys::ucp_worker_release_address(self.raw, found.address) };
        Ok(WorkerAddress {
            version: Version::current(),
            ids: self.ids.clone(),
            process: Process::current(),
            packed,
        })
    }

    /// Moves everything on by one bounded step, and returns whether anything happened.
    ///
    /// A panic in `handle` is held until UCX has returned, and then resumed.
    #[inline]
    pub fn progress(&mut self, handle: impl FnMut(Event<'_>)) -> bool {
        self.spin(1, handle)
    }

    /// Like [`Self::progress`], but tries up to `tries` times until something happens. The tighter
    /// loop notices a message sooner.
    #[inline]
    pub fn spin(&mut self, tries: u32, mut handle: impl FnMut(Event<'_>)) -> bool {
        // SAFETY: the worker is live, and `&mut self` keeps other threads out.
        let mut happened = unsafe { self.sink.progress(self.raw, tries, &mut handle) };
        if self.sink.has_events() {
            self.report_events(&mut handle);
            happened = true;
        }
        self.note_progress(happened)
    }

    #[inline]
    fn note_progress(&mut self, happened: bool) -> bool {
        if happened {
            self.failed_arms = 0;
            self.has_progressed = true;
        }
        happened
    }

    /// Gives `handle` the queued events.
    fn report_events(&mut self, handle: &mut dyn FnMut(Event<'_>)) {
        while let Some(event) = self.next_event() {
            match event {
                WorkerEvent::Message(message) => handle(message.as_event()),
                WorkerEvent::Completed(completion) => {
                    let (token, result) = self.complete(completion);
                    let result = result.map(|_outcome| ());
                    handle(Event::Completed { token, result });
                }
                WorkerEvent::Failed(failure) => {
                    if let Some((endpoint, error)) = self.mark_failed(failure) {
                        handle(Event::Failed { endpoint, error });
                    }
                }
                // Only an `AsyncWorker` has streams and listeners.
                WorkerEvent::StreamReadable { .. } | WorkerEvent::ConnRequested { .. } => {}
            }
        }
    }

    /// Asks for the descriptor to become readable at the next event. Returns false if the worker
    /// needs [`Self::progress`] first.
    ///
    /// While a send waits for room in a peer's shared-memory queue, arming fails although progress
    /// does nothing. Nap then, or the caller spins.
    ///
    /// # Errors
    ///
    /// UCX's.
    pub fn arm(&mut self) -> Result<bool, Error> {
        sys::check_process()?;
        if self.sink.has_events() {
            return Ok(false);
        }
        if self.may_open_descriptors && std::mem::take(&mut self.has_progressed) {
            self.may_open_descriptors = self.context.0.has_tcp;
            sys::close_members_on_exec(self.fd);
        }
        let Some(_exit_guard) = sys::block_exit() else {
            return Ok(true);
        };
        // SAFETY: the worker is live, and its context has the wake-up feature.
        match unsafe { sys::ucp_worker_arm(self.raw) } {
            Status::BUSY => Ok(false),
            status => status.check("arm a worker").map(|()| true),
        }
    }

    /// Like [`Self::arm`], for the drive loop of `rivelet-core`: it tells a worker that has work
    /// from one whose sends are waiting for room.
    ///
    /// # Errors
    ///
    /// UCX's.
    pub fn prepare_to_sleep(&mut self) -> Result<Arm, Error> {
        self.failed_arms = if self.arm()? {
            0
        } else {
            self.failed_arms.saturating_add(1)
        };
        Ok(match self.failed_arms {
            0 => Arm::Sleep(None),
            1..FAILED_ARMS_BEFORE_STALL => Arm::Ready,
            _ => Arm::Stalled,
        })
    }

    /// Frees the oldest buffers of failed requests, until at most `limit` bytes are parked.
    pub(crate) fn trim_parked(&mut self, limit: usize) {
        self.requests.trim_parked(limit);
    }
}

impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: UCX keeps the descriptor open for as long as the worker lives.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.tear_down();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("ids", &self.ids)
            .finish_non_exhaustive()
    }
}
