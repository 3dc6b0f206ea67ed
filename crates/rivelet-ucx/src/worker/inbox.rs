//! Where UCX's callbacks land.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;

use ucx1_sys::{ucp_ep, ucp_ep_h, ucp_worker_h};

use super::completion::Outcome;
use super::table::Table;
use super::{EndpointId, Event, Offer};
use crate::{Status, sys};

type Handler<'a> = dyn FnMut(Event<'_>) + 'a;

/// What a callback leaves for the worker to deal with once UCX has returned.
pub(super) enum Notice {
    /// A message that came while there was no handler, which the `self` transport can cause.
    Message {
        id: u16,
        header: Vec<u8>,
        data: Vec<u8>,
    },
    Offer {
        id: u16,
        header: Vec<u8>,
        offer: Offer,
    },
    Completed {
        slot: usize,
        status: Status,
        outcome: Outcome,
    },
    Streamed {
        endpoint: EndpointId,
    },
    Dialled {
        token: u64,
    },
    Failed {
        raw: ucp_ep_h,
        status: Status,
    },
}

/// Shared between a worker and its callbacks, which UCX runs only inside calls on that worker.
#[derive(Default)]
pub(super) struct Inbox {
    handler: Cell<Option<NonNull<Handler<'static>>>>,
    panic: Cell<Option<Box<dyn Any + Send>>>,
    /// Whether `panic` or `notices` may hold something, so that the hot path tests one flag.
    has_notices: Cell<bool>,
    notices: RefCell<VecDeque<Notice>>,
    /// UCX's descriptor and the data's length, for each offer that is not yet answered.
    pub(super) offered: RefCell<Table<(NonNull<c_void>, usize)>>,
    pub(super) refusing: Cell<bool>,
    /// The way back to the sender of the message that is being delivered, if it asked for a reply.
    /// UCX may destroy that endpoint as soon as the callback returns.
    pub(super) sender: Cell<Option<NonNull<ucp_ep>>>,
}

impl Inbox {
    /// Polls `worker` up to `tries` times, until it does something. Meanwhile messages go straight
    /// to `handler`.
    ///
    /// # Safety
    ///
    /// `worker` must be live, and used by no other thread.
    #[inline]
    pub(super) unsafe fn progress(
        &self,
        worker: ucp_worker_h,
        tries: u32,
        handler: &mut Handler<'_>,
    ) -> bool {
        if sys::is_off_limits() {
            return false;
        }
        // SAFETY: only the lifetime changes, and the pointer is removed again before it ends.
        let handler = unsafe {
            mem::transmute::<NonNull<Handler<'_>>, NonNull<Handler<'static>>>(handler.into())
        };
        self.handler.set(Some(handler));
        // SAFETY: the caller's promise.
        let happened = (0..tries).any(|_| unsafe { ucx1_sys::ucp_worker_progress(worker) } > 0);
        self.handler.set(None);
        happened
    }

    #[inline]
    pub(super) fn has_notices(&self) -> bool {
        self.has_notices.get()
    }

    /// First resumes the handler's panic, if one was caught.
    pub(super) fn next_notice(&self) -> Option<Notice> {
        if let Some(panic) = self.panic.take() {
            resume_unwind(panic);
        }
        let next = self.notices.borrow_mut().pop_front();
        self.has_notices.set(next.is_some());
        next
    }

    pub(super) fn push(&self, notice: Notice) {
        self.has_notices.set(true);
        self.notices.borrow_mut().push_back(notice);
    }

    /// UCX may give a closed endpoint's address to a new one, which must not inherit its failure.
    pub(super) fn forget_failures_of(&self, closed: ucp_ep_h) {
        self.notices
            .borrow_mut()
            .retain(|notice| !matches!(notice, Notice::Failed { raw, .. } if *raw == closed));
    }

    pub(super) fn offers(&self) -> Vec<Offer> {
        self.offered
            .borrow_mut()
            .iter_mut()
            .map(|(key, &mut (_, len))| Offer { key, len })
            .collect()
    }

    #[inline]
    pub(super) fn deliver(&self, event: Event<'_>) {
        let Some(mut handler) = self.handler.take() else {
            return self.keep(event);
        };
        // SAFETY: `progress` is still borrowing the handler, and taking it out made this the only call.
        match catch_unwind(AssertUnwindSafe(|| unsafe { handler.as_mut() }(event))) {
            Ok(()) => self.handler.set(Some(handler)),
            Err(panic) => {
                self.panic.set(Some(panic));
                self.has_notices.set(true);
            }
        }
    }

    #[cold]
    fn keep(&self, event: Event<'_>) {
        match event {
            Event::Message { id, header, data } => self.push(Notice::Message {
                id,
                header: header.into(),
                data: data.into(),
            }),
            Event::Offer { id, header, offer } => self.push(Notice::Offer {
                id,
                header: header.into(),
                offer,
            }),
            Event::Completed { .. } | Event::Failed { .. } => {}
        }
    }
}
