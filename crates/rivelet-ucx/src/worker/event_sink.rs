//! The state that UCX's callbacks write to.
//!
//! An active message goes straight to the handler of the poll that is under way. Every other event
//! is queued, and handled once UCX has returned.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;

use ucx1_sys::{ucp_ep, ucp_ep_h, ucp_worker_h};

use super::events::{CopiedMessage, WorkerEvent};
use super::table::Table;
use super::{Event, Offer};
use crate::sys;

type Handler<'a> = dyn FnMut(Event<'_>) + 'a;

/// A rendezvous offer that has been neither received nor declined.
#[derive(Clone, Copy)]
pub(super) struct OpenOffer {
    /// UCX's data descriptor.
    pub(super) descriptor: NonNull<c_void>,
    pub(super) len: usize,
}

/// Shared between a worker and its callbacks, which UCX runs only inside calls on that worker.
#[derive(Default)]
pub(super) struct EventSink {
    /// Set during [`Self::progress`], and taken out for the length of each call to it.
    handler: Cell<Option<NonNull<Handler<'static>>>>,
    /// The handler's panic, which must not unwind through UCX.
    panic: Cell<Option<Box<dyn Any + Send>>>,
    /// Whether `panic` or `events` may hold something, so that the hot path tests one flag.
    has_events: Cell<bool>,
    events: RefCell<VecDeque<WorkerEvent>>,
    pub(super) open_offers: RefCell<Table<OpenOffer>>,
    /// Set during teardown, so that no new rendezvous begins.
    pub(super) rejects_offers: Cell<bool>,
    /// The `reply_ep` of the message that is being delivered, if it asked for a reply. UCX may
    /// destroy that endpoint as soon as the callback returns.
    pub(super) reply_endpoint: Cell<Option<NonNull<ucp_ep>>>,
}

impl EventSink {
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
        let Some(_exit_guard) = sys::block_exit() else {
            return false;
        };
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
    pub(super) fn has_events(&self) -> bool {
        self.has_events.get()
    }

    /// Takes the oldest event. It first resumes the handler's panic, if one was caught.
    pub(super) fn pop(&self) -> Option<WorkerEvent> {
        if let Some(panic) = self.panic.take() {
            resume_unwind(panic);
        }
        let next = self.events.borrow_mut().pop_front();
        self.has_events.set(next.is_some());
        next
    }

    pub(super) fn push(&self, event: WorkerEvent) {
        self.has_events.set(true);
        self.events.borrow_mut().push_back(event);
    }

    /// UCX may give a closed endpoint's address to a new one, which must not inherit its failure.
    pub(super) fn forget_failures_of(&self, closed: ucp_ep_h) {
        self.events.borrow_mut().retain(
            |event| !matches!(event, WorkerEvent::Failed(failure) if failure.raw == closed),
        );
    }

    pub(super) fn offers(&self) -> Vec<Offer> {
        self.open_offers
            .borrow_mut()
            .iter_mut()
            .map(|(key, open)| Offer { key, len: open.len })
            .collect()
    }

    /// Gives an active message to the handler, or queues a copy if there is none.
    #[inline]
    pub(super) fn deliver(&self, event: Event<'_>) {
        let Some(mut handler) = self.handler.take() else {
            self.queue_copy(event);
            return;
        };
        // SAFETY: `progress` is still borrowing the handler, and taking it out made this the only call.
        match catch_unwind(AssertUnwindSafe(|| unsafe { handler.as_mut() }(event))) {
            Ok(()) => self.handler.set(Some(handler)),
            Err(panic) => {
                self.panic.set(Some(panic));
                self.has_events.set(true);
            }
        }
    }

    #[cold]
    fn queue_copy(&self, event: Event<'_>) {
        let copy = match event {
            Event::Message { id, header, data } => CopiedMessage::Eager {
                id,
                header: header.into(),
                data: data.into(),
            },
            Event::Offer { id, header, offer } => CopiedMessage::Rendezvous {
                id,
                header: header.into(),
                offer,
            },
            Event::Completed { .. } | Event::Failed { .. } => return,
        };
        self.push(WorkerEvent::Message(copy));
    }
}
