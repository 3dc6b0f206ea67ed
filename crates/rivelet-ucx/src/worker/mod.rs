//! A worker, and all that is done through one.

mod active;
mod closing;
mod completion;
mod endpoint;
mod happening;
mod held;
mod inbox;
mod listener;
mod ports;
mod remote;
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
pub(crate) use self::completion::Outcome;
use self::endpoint::Endpoint;
pub use self::endpoint::{EndpointId, ErrorHandling};
pub(crate) use self::endpoint::{Peer, Style};
pub(crate) use self::happening::{Happening, Sender};
use self::listener::Listener;
pub(crate) use self::listener::{Caller, ListenerId};
use self::remote::UnpackedKey;
pub(crate) use self::remote::{AtomicOp, KeyId, Opcode};
use self::request::Requests;
pub use self::request::{Parked, Posted};
pub(crate) use self::request::{RequestId, Started};
pub(crate) use self::table::{Key, Table};
pub(crate) use self::tagged::MatchId;
use crate::address::Process;
use crate::error::set_up;
use crate::room;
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
    inbox: ports::Pinned,
    endpoints: Table<Endpoint>,
    endpoint_ids: HashMap<ucp_ep_h, EndpointId>,
    listeners: Table<Listener>,
    /// Tagged messages that a probe has taken out of UCX's queue.
    matches: Table<NonNull<c_void>>,
    keys: Table<Rc<UnpackedKey>>,
    /// Closes that could not be forced, and that nobody waits for.
    draining: Vec<NonNull<c_void>>,
    /// How often arming has failed since the worker last did anything.
    refusals: u8,
    /// Whether it has done anything since it was last armed, such as taking a TCP connection.
    has_worked: bool,
    requests: Requests,
    context: Context,
}

// SAFETY: the worker is made in UCX's serialised mode, in which any one thread at a time may use
// it, and the pointers that it holds lead only to its own state.
unsafe impl Send for Worker {}

/// UCX refuses to arm both when it has work and when a send waits for room. Only the second lasts.
const REFUSALS_BEFORE_STALL: u8 = 8;

impl Worker {
    /// Makes a worker that takes active messages with the given `ids`.
    ///
    /// # Errors
    ///
    /// UCX cannot make one, as for lack of descriptors or shared memory.
    pub fn new(context: &Context, ids: RangeInclusive<u16>) -> Result<Self, Error> {
        Self::with_client_id(context, ids, 0)
    }

    pub(crate) fn with_client_id(
        context: &Context,
        ids: RangeInclusive<u16>,
        client_id: u64,
    ) -> Result<Self, Error> {
        use ucp_worker_params_field as Field;

        room::check_descriptors("make a UCX worker")?;
        let mut params = ucp_worker_params_t::empty();
        params.field_mask = (Field::UCP_WORKER_PARAM_FIELD_THREAD_MODE
            | Field::UCP_WORKER_PARAM_FIELD_CLIENT_ID)
            .0
            .into();
        params.client_id = client_id;
        params.thread_mode = ucs_thread_mode_t::UCS_THREAD_MODE_SERIALIZED;
        let mut raw = null_mut();
        // SAFETY: the context is live and locked.
        let create =
            || unsafe { sys::ucp_worker_create(context.0.raw.lock().0, &params, &mut raw) };
        set_up("make a worker", || sys::closing_on_exec(create)).map_err(room::explain)?;

        let inbox = ports::Pinned::new(ids.clone());
        let mut worker = Self {
            raw,
            fd: -1,
            ids,
            max_header: 0,
            endpoints: Table::default(),
            endpoint_ids: HashMap::new(),
            listeners: Table::default(),
            matches: Table::default(),
            keys: Table::default(),
            draining: Vec::new(),
            refusals: 0,
            has_worked: false,
            requests: Requests::new(inbox.as_ptr(), context.0.peers_write),
            inbox,
            context: context.clone(),
        };
        // SAFETY: the worker is live.
        set_up("get a worker's descriptor", || unsafe {
            sys::ucp_worker_get_efd(raw, &mut worker.fd)
        })?;
        worker.max_header = worker
            .query(ucp_worker_attr_field::UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)?
            .max_am_header as usize;
        // SAFETY: the worker is live, and `Drop` destroys it before the inbox.
        unsafe { worker.inbox.listen(raw) }?;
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
        let mut happened = unsafe { self.inbox.progress(self.raw, tries, &mut handle) };
        if self.inbox.has_notices() {
            self.report_notices(&mut handle);
            happened = true;
        }
        self.note_progress(happened)
    }

    #[inline]
    fn note_progress(&mut self, happened: bool) -> bool {
        if happened {
            self.refusals = 0;
            self.has_worked = true;
        }
        happened
    }

    fn report_notices(&mut self, handle: &mut dyn FnMut(Event<'_>)) {
        while let Some(happening) = self.next_happening(handle) {
            match happening {
                Happening::Completed { token, result } => handle(Event::Completed {
                    token,
                    result: result.map(drop),
                }),
                Happening::Failed { endpoint, error } => handle(Event::Failed { endpoint, error }),
                Happening::Streamed { .. } | Happening::Dialled { .. } => {}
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
        if self.inbox.has_notices() {
            return Ok(false);
        }
        if self.context.0.has_tcp && std::mem::take(&mut self.has_worked) {
            sys::close_members_on_exec(self.fd);
        }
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
        self.refusals = if self.arm()? {
            0
        } else {
            self.refusals.saturating_add(1)
        };
        Ok(match self.refusals {
            0 => Arm::Sleep(None),
            1..REFUSALS_BEFORE_STALL => Arm::Ready,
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
