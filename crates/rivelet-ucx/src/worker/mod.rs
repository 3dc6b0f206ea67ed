//! A worker, and all that is done through one.

mod active;
mod endpoint;
mod inbox;
mod request;
mod table;

use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::{fmt, slice};

use ucx1_sys::{
    ucp_worker_attr_field, ucp_worker_attr_t, ucp_worker_h, ucp_worker_params_field,
    ucp_worker_params_t, ucs_thread_mode_t,
};

pub use self::active::{Offer, Protocol};
use self::endpoint::Endpoint;
pub use self::endpoint::EndpointId;
use self::inbox::Notice;
use self::request::Requests;
pub use self::request::{Parked, Posted};
use self::table::Table;
use crate::error::set_up;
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
    inbox: inbox::Pinned,
    endpoints: Table<Endpoint>,
    requests: Requests,
    context: Context,
}

// SAFETY: the worker is made in UCX's serialised mode, in which any one thread at a time may use
// it, and the pointers that it holds lead only to its own state.
unsafe impl Send for Worker {}

/// How many times an ending worker polls for its cancelled requests. Some never complete.
const FINAL_POLLS: usize = 1000;

impl Worker {
    /// Makes a worker that takes active messages with the given `ids`.
    pub fn new(context: &Context, ids: RangeInclusive<u16>) -> Result<Self, Error> {
        let mut params = ucp_worker_params_t::empty();
        params.field_mask = ucp_worker_params_field::UCP_WORKER_PARAM_FIELD_THREAD_MODE
            .0
            .into();
        params.thread_mode = ucs_thread_mode_t::UCS_THREAD_MODE_SERIALIZED;
        let mut raw = null_mut();
        // SAFETY: the context is live and locked.
        set_up("make a worker", || unsafe {
            sys::ucp_worker_create(context.0.raw.lock().0, &params, &mut raw)
        })?;

        let mut worker = Self {
            raw,
            fd: -1,
            inbox: inbox::Pinned::new(ids.clone()),
            ids,
            max_header: 0,
            endpoints: Table::default(),
            requests: Requests::default(),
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
        if sys::is_exiting() {
            return false;
        }
        let raw = self.raw;
        // SAFETY: the worker is live, and `&mut self` keeps other threads out.
        let step = |_| unsafe { ucx1_sys::ucp_worker_progress(raw) } > 0;
        let happened = self.inbox.deliver_to(&mut handle, || (0..tries).any(step));
        if self.inbox.has_notices() {
            self.report_notices(&mut handle);
            return true;
        }
        happened
    }

    fn report_notices(&mut self, handle: &mut dyn FnMut(Event<'_>)) {
        while let Some(notice) = self.inbox.next_notice() {
            match notice {
                Notice::Message { id, header, data } => handle(Event::Message {
                    id,
                    header: &header,
                    data: &data,
                }),
                Notice::Offer { id, header, offer } => handle(Event::Offer {
                    id,
                    header: &header,
                    offer,
                }),
                Notice::Completed { slot, status } => {
                    let (token, result) = self.requests.complete(slot, status);
                    handle(Event::Completed { token, result });
                }
                Notice::Failed { raw, status } => {
                    if let Some(endpoint) = self.mark_failed(raw, status) {
                        handle(Event::Failed {
                            endpoint,
                            error: status.into_error("reach the peer"),
                        });
                    }
                }
            }
        }
    }

    /// Asks for the descriptor to become readable at the next event. Returns false if the worker
    /// needs [`Self::progress`] first.
    ///
    /// While a send waits for room in a peer's shared-memory queue, arming fails although progress
    /// does nothing. Nap then, or the caller spins.
    pub fn arm(&mut self) -> Result<bool, Error> {
        if self.inbox.has_notices() {
            return Ok(false);
        }
        // SAFETY: the worker is live, and its context has the wake-up feature.
        match unsafe { sys::ucp_worker_arm(self.raw) } {
            Status::BUSY => Ok(false),
            status => status.check("arm a worker").map(|()| true),
        }
    }

    /// Ends the worker as dropping it does, but keeps the buffers of unfinished sends.
    ///
    /// On shared memory nothing can stop a live peer from reading those. Hold the result until the
    /// peer is dead or has destroyed its own worker, and it will read only the original bytes.
    pub fn destroy(mut self) -> Parked {
        self.tear_down()
    }

    fn tear_down(&mut self) -> Parked {
        // An exiting process keeps its worker, and with it every buffer.
        let Some(_running) = sys::hold_exit().filter(|_| !self.raw.is_null()) else {
            return Parked::default();
        };
        self.inbox.stop_taking_messages();
        for endpoint in self.endpoints.keys() {
            self.close(EndpointId(endpoint));
        }
        for offer in self.inbox.offers() {
            self.decline(offer);
        }
        for _ in 0..FINAL_POLLS {
            if !self.progress(|_| {}) && self.requests.is_empty() {
                break;
            }
        }
        self.requests.abandon();
        let context = self.context.0.raw.lock();
        // SAFETY: the context is locked, and the null below keeps the worker from being used again.
        unsafe { ucx1_sys::ucp_worker_destroy(self.raw) };
        drop(context);
        self.raw = null_mut();
        self.requests.take_parked(self.context.0.peers_write)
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
