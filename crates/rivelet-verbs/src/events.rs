//! What a device reports apart from completions.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rdma_mummy_sys::{
    ibv_ack_async_event, ibv_async_event_element_t, ibv_event_type as kind, ibv_get_async_event,
};

use crate::sys::{Deadline, set_nonblocking};
use crate::{Device, Error};

/// An asynchronous event. The completion queue also reports each that stops a queue pair with work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// The port with this number has become active.
    PortUp(u8),
    /// It has gone down.
    PortDown(u8),
    /// Its GIDs, LID, partition keys or subnet manager have changed.
    PortChanged(u8),
    /// The queue pair with this number refused a peer's key.
    AccessViolation(u32),
    /// It failed in some other way.
    PairFailed(u32),
    /// The device has failed, or is being removed.
    DeviceFailed,
    /// Any other value of rdma-core's `enum ibv_event_type`.
    #[non_exhaustive]
    Other(u32),
}

/// `ibv_async_event`, whose binding has an enum that a newer library can overstep.
#[repr(C)]
struct RawEvent {
    element: ibv_async_event_element_t,
    kind: u32,
}

impl Device {
    /// The next event, or `None` after `timeout`. Each goes to one caller among this device's
    /// clones, and concerns a port or something that was made from them.
    ///
    /// # Errors
    ///
    /// The device has been removed, or its events cannot be read.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<DeviceEvent>, Error> {
        let deadline = Deadline::after(timeout);
        set_nonblocking(self.as_fd())?;
        let element = ibv_async_event_element_t {
            qp: std::ptr::null_mut(),
        };
        let mut raw = RawEvent { element, kind: 0 };
        // SAFETY: the context is open, and `raw` has the layout that the call writes.
        while unsafe { ibv_get_async_event(self.as_raw(), (&raw mut raw).cast()) } != 0 {
            let cause = io::Error::last_os_error();
            if cause.kind() != io::ErrorKind::WouldBlock {
                return Err(self.failure("read an event", cause));
            }
            if !deadline.sleep_on(self.as_fd()) {
                return Ok(None);
            }
        }
        let is = |kinds: &[kind]| kinds.iter().any(|&kind| kind as u32 == raw.kind);
        // SAFETY: every byte of the union was initialised, and any bytes are an integer.
        let port = unsafe { raw.element.port_num } as u8;
        // SAFETY: it is called for events of a queue pair, whose destruction waits for the acknowledgement.
        let pair = || unsafe { (*raw.element.qp).qp_num };
        let event = match () {
            () if is(&[kind::IBV_EVENT_PORT_ACTIVE]) => DeviceEvent::PortUp(port),
            () if is(&[kind::IBV_EVENT_PORT_ERR]) => DeviceEvent::PortDown(port),
            () if is(&[
                kind::IBV_EVENT_GID_CHANGE,
                kind::IBV_EVENT_LID_CHANGE,
                kind::IBV_EVENT_PKEY_CHANGE,
                kind::IBV_EVENT_SM_CHANGE,
            ]) =>
            {
                DeviceEvent::PortChanged(port)
            }
            () if is(&[kind::IBV_EVENT_QP_ACCESS_ERR]) => DeviceEvent::AccessViolation(pair()),
            () if is(&[kind::IBV_EVENT_QP_FATAL, kind::IBV_EVENT_QP_REQ_ERR]) => {
                DeviceEvent::PairFailed(pair())
            }
            () if is(&[kind::IBV_EVENT_DEVICE_FATAL]) => DeviceEvent::DeviceFailed,
            () => DeviceEvent::Other(raw.kind),
        };
        // SAFETY: this is the event that was just read, acknowledged once.
        unsafe { ibv_ack_async_event((&raw mut raw).cast()) };
        Ok(Some(event))
    }
}

/// Readable when [`Device::next_event`] has something.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.as_raw()).async_fd) }
    }
}
