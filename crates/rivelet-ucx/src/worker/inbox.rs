//! Where UCX's callbacks land.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ops::{Deref, RangeInclusive};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::rc::Rc;
use std::{mem, slice};

use ucx1_sys::{
    size_t, ucp_am_handler_param_field, ucp_am_handler_param_t, ucp_am_recv_attr_t,
    ucp_am_recv_callback_t, ucp_am_recv_param_t, ucp_ep_h, ucp_worker_h,
};

use super::table::Table;
use super::{Event, Offer};
use crate::error::set_up;
use crate::sys::{self, Params};
use crate::{Error, Status};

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
    refusing: Cell<bool>,
}

/// The argument of the callback for one message id.
struct Port {
    id: u16,
    inbox: Rc<Inbox>,
}

/// An inbox and its ports, at addresses that do not change.
pub(super) struct Pinned {
    inbox: Rc<Inbox>,
    ports: Rc<[Port]>,
}

impl Pinned {
    pub(super) fn new(ids: RangeInclusive<u16>) -> Self {
        let inbox = Rc::<Inbox>::default();
        Self {
            ports: ids
                .map(|id| Port {
                    id,
                    inbox: inbox.clone(),
                })
                .collect(),
            inbox,
        }
    }

    /// # Safety
    ///
    /// `worker` must be live, and be destroyed before `self` is dropped.
    pub(super) unsafe fn listen(&self, worker: ucp_worker_h) -> Result<(), Error> {
        use ucp_am_handler_param_field as Field;

        type Callback = unsafe extern "C" fn(
            *const Port,
            *const u8,
            size_t,
            *mut c_void,
            size_t,
            *const ucp_am_recv_param_t,
        ) -> Status;
        let mut params = ucp_am_handler_param_t::empty();
        params.field_mask = (Field::UCP_AM_HANDLER_PARAM_FIELD_ID
            | Field::UCP_AM_HANDLER_PARAM_FIELD_CB
            | Field::UCP_AM_HANDLER_PARAM_FIELD_ARG)
            .0
            .into();
        // SAFETY: the two signatures differ only in pointer types and in how a status is spelt.
        params.cb = unsafe { mem::transmute::<Callback, ucp_am_recv_callback_t>(on_message) };
        for port in self.ports.iter().rev() {
            params.id = port.id.into();
            params.arg = std::ptr::from_ref(port).cast_mut().cast();
            // SAFETY: by the caller's promise, the port outlives the worker.
            set_up("take active messages", || unsafe {
                sys::ucp_worker_set_am_recv_handler(worker, &params)
            })?;
        }
        Ok(())
    }

    pub(super) fn as_ptr(&self) -> *const Inbox {
        Rc::as_ptr(&self.inbox)
    }
}

impl Deref for Pinned {
    type Target = Inbox;

    #[inline]
    fn deref(&self) -> &Inbox {
        &self.inbox
    }
}

impl Inbox {
    /// Runs `call`, during which messages go straight to `handler`. `call` must not unwind.
    #[inline]
    pub(super) fn deliver_to<T>(&self, handler: &mut Handler<'_>, call: impl FnOnce() -> T) -> T {
        // SAFETY: only the lifetime changes, and the pointer is removed again before it ends.
        let handler = unsafe {
            mem::transmute::<NonNull<Handler<'_>>, NonNull<Handler<'static>>>(handler.into())
        };
        self.handler.set(Some(handler));
        let result = call();
        self.handler.set(None);
        result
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

    pub(super) fn stop_taking_messages(&self) {
        self.refusing.set(true);
    }

    pub(super) fn offers(&self) -> Vec<Offer> {
        self.offered
            .borrow_mut()
            .iter_mut()
            .map(|(key, &mut (_, len))| Offer { key, len })
            .collect()
    }

    #[inline]
    fn deliver(&self, event: Event<'_>) {
        let Some(mut handler) = self.handler.take() else {
            return self.keep(event);
        };
        // SAFETY: `deliver_to` is still borrowing the handler, and taking it out made this the only call.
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

/// # Safety
///
/// Unless `len` is 0, `start` must point to `len` bytes that outlive `'a`.
#[inline]
unsafe fn bytes<'a>(start: *const u8, len: size_t) -> &'a [u8] {
    // UCX passes null for no bytes.
    if len == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start, len as usize) }
}

unsafe extern "C" fn on_message(
    port: *const Port,
    header: *const u8,
    header_len: size_t,
    data: *mut c_void,
    len: size_t,
    params: *const ucp_am_recv_param_t,
) -> Status {
    // SAFETY: the port outlives the worker, and the rest is valid until this callback returns.
    let (Port { id, inbox }, header, flags) =
        unsafe { (&*port, bytes(header, header_len), (*params).recv_attr) };
    let is_rendezvous = flags & ucp_am_recv_attr_t::UCP_AM_RECV_ATTR_FLAG_RNDV as u64 != 0;
    match NonNull::new(data).filter(|_| is_rendezvous) {
        Some(_) if inbox.refusing.get() => Status::CANCELED,
        Some(descriptor) => {
            let len = len as usize;
            let key = inbox.offered.borrow_mut().insert((descriptor, len));
            inbox.deliver(Event::Offer {
                id: *id,
                header,
                offer: Offer { key, len },
            });
            // This status keeps the descriptor alive until it is received or released.
            Status::IN_PROGRESS
        }
        None => {
            // SAFETY: an eager message's data is valid until this callback returns.
            let data = unsafe { bytes(data.cast(), len) };
            inbox.deliver(Event::Message {
                id: *id,
                header,
                data,
            });
            Status::OK
        }
    }
}
