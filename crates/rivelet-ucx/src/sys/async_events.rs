//! Keeps the bundled UCX from freeing a queue pair twice.
//!
//! `uct_ib_device_async_event_dispatch` queues a pair's cleanup each time that the device reports
//! `IBV_EVENT_QP_LAST_WQE_REACHED`, and a device may report that more than once. So each device's
//! asynchronous events are read here, and UCX is given all but the repeats.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{dangling_mut, null_mut};
use std::sync::OnceLock;

use rdma_mummy_sys::{
    ibv_ack_async_event, ibv_async_event_element_t, ibv_context, ibv_event_type as kind,
    ibv_get_async_event,
};

use super::devices::{Component, OpenDomain, uct_ib_component};
use super::ucs_async_remove_handler;
use crate::Status;

/// `UCS_ASYNC_MODE_THREAD_SPINLOCK` and `UCS_EVENT_SET_EVREAD`, with which UCX sets its own handler.
const ON_ITS_THREAD: c_uint = 1;
const READABLE: u8 = 1;

const LAST_WQE_REACHED: u32 = kind::IBV_EVENT_QP_LAST_WQE_REACHED as u32;
/// The events whose element is a queue pair.
const OF_A_PAIR: [u32; 8] = [
    kind::IBV_EVENT_QP_FATAL as u32,
    kind::IBV_EVENT_QP_REQ_ERR as u32,
    kind::IBV_EVENT_QP_ACCESS_ERR as u32,
    kind::IBV_EVENT_COMM_EST as u32,
    kind::IBV_EVENT_SQ_DRAINED as u32,
    kind::IBV_EVENT_PATH_MIG as u32,
    kind::IBV_EVENT_PATH_MIG_ERR as u32,
    LAST_WQE_REACHED,
];
/// Those whose element is another queue. The rest have a port's number.
const OF_A_QUEUE: [u32; 3] = [
    kind::IBV_EVENT_CQ_ERR as u32,
    kind::IBV_EVENT_SRQ_ERR as u32,
    kind::IBV_EVENT_SRQ_LIMIT_REACHED as u32,
];

/// The start of `uct_ib_md_t`, in UCX 1.12's `uct/ib/base/ib_md.h`.
#[repr(C)]
pub(super) struct MemoryDomain {
    before_device: [*mut c_void; 5],
    device: Device,
}

/// The start of `uct_ib_device_t`.
#[repr(C)]
struct Device {
    context: *mut ibv_context,
}

/// `ibv_async_event`, whose binding has an enum that a newer library can overstep.
#[repr(C)]
struct VerbsEvent {
    element: ibv_async_event_element_t,
    kind: u32,
}

/// `uct_ib_async_event_t`.
#[repr(C)]
struct UcxEvent {
    kind: u32,
    subject: Subject,
}

#[repr(C)]
union Subject {
    port_num: u8,
    qp_num: u32,
    cookie: *mut c_void,
}

unsafe extern "C" {
    fn ucs_async_set_event_handler(
        mode: c_uint,
        fd: c_int,
        events: u8,
        handler: unsafe extern "C" fn(c_int, u8, *mut Device),
        argument: *mut Device,
        context: *mut c_void,
    ) -> Status;
    fn uct_ib_handle_async_event(device: *mut Device, event: *mut UcxEvent);
}

static ORIGINAL: OnceLock<OpenDomain> = OnceLock::new();

pub(super) fn install() {
    // SAFETY: this runs once, before any context exists to read the field.
    unsafe {
        let field = &raw mut uct_ib_component.md_open;
        ORIGINAL.get_or_init(|| field.read());
        field.write(open_domain);
    }
}

/// UCX removes whichever handler the descriptor has before it closes the device.
unsafe extern "C" fn open_domain(
    component: *mut Component,
    name: *const c_char,
    config: *const c_void,
    domain: *mut *mut MemoryDomain,
) -> Status {
    // SAFETY: the arguments are UCX's own, for a function of this type.
    let status = unsafe { ORIGINAL.wait()(component, name, config, domain) };
    if status == Status::OK {
        // SAFETY: the domain and its device are open, and nothing else has them yet.
        unsafe {
            let device = &raw mut (**domain).device;
            let fd = (*(*device).context).async_fd;
            // It has none if `IB_ASYNC_EVENTS` is off, and UCX also works where none can be set.
            if ucs_async_remove_handler(fd, 1) == Status::OK {
                ucs_async_set_event_handler(
                    ON_ITS_THREAD,
                    fd,
                    READABLE,
                    forward,
                    device,
                    null_mut(),
                );
            }
        }
    }
    status
}

unsafe extern "C" fn forward(_fd: c_int, _events: u8, device: *mut Device) {
    let element = ibv_async_event_element_t { qp: null_mut() };
    let mut event = VerbsEvent { element, kind: 0 };
    // SAFETY: the device is open while it has a handler, and `event` has the layout that the call writes.
    if unsafe { ibv_get_async_event((*device).context, (&raw mut event).cast()) } != 0 {
        return;
    }
    // SAFETY: the event has just been read, and is acknowledged once, after its last use.
    unsafe {
        if let Some(mut event) = translate_unless_repeated(&event) {
            uct_ib_handle_async_event(device, &raw mut event);
        }
        ibv_ack_async_event((&raw mut event).cast());
    }
}

/// # Safety
///
/// The event must be one of UCX's device that is not yet acknowledged, which keeps its element alive.
unsafe fn translate_unless_repeated(event: &VerbsEvent) -> Option<UcxEvent> {
    let (kind, mut subject) = (event.kind, Subject { cookie: null_mut() });
    // SAFETY: the kind says which field of the element is set. UCX leaves a pair's `qp_context` null and
    // never reads it, so it can mark the pair, and only UCX's one event thread does that.
    unsafe {
        if OF_A_PAIR.contains(&kind) {
            let pair = event.element.qp;
            if kind == LAST_WQE_REACHED
                && !(&raw mut (*pair).qp_context)
                    .replace(dangling_mut())
                    .is_null()
            {
                return None;
            }
            subject.qp_num = (*pair).qp_num;
        } else if OF_A_QUEUE.contains(&kind) {
            subject.cookie = event.element.cq.cast();
        } else {
            subject.port_num = event.element.port_num as u8;
        }
    }
    Some(UcxEvent { kind, subject })
}

#[cfg(test)]
mod tests {
    use rdma_mummy_sys::ibv_qp;

    use super::*;

    #[test]
    fn only_a_pairs_repeated_last_wqe_event_is_dropped() {
        // SAFETY: a pair has only integers and pointers.
        let mut pairs = [7, 8].map(|qp_num| ibv_qp {
            qp_num,
            ..unsafe { std::mem::zeroed() }
        });
        let mut pass = |index: usize, kind| {
            let element = ibv_async_event_element_t {
                qp: &raw mut pairs[index],
            };
            // SAFETY: the pair is alive, and an event of a pair has its number.
            unsafe {
                translate_unless_repeated(&VerbsEvent { element, kind }).map(|it| it.subject.qp_num)
            }
        };
        let fatal = kind::IBV_EVENT_QP_FATAL as u32;
        assert_eq!(pass(0, fatal), Some(7));
        assert_eq!(pass(0, LAST_WQE_REACHED), Some(7));
        assert_eq!(pass(0, LAST_WQE_REACHED), None);
        assert_eq!(pass(0, fatal), Some(7));
        assert_eq!(pass(1, LAST_WQE_REACHED), Some(8));
    }
}
