//! The device's completion queue, and the descriptor that announces it.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use rdma_mummy_sys::{
    ibv_ack_cq_events, ibv_comp_channel, ibv_cq, ibv_create_comp_channel, ibv_create_cq,
    ibv_destroy_comp_channel, ibv_destroy_cq, ibv_get_cq_event, ibv_poll_cq, ibv_req_notify_cq,
    ibv_wc,
};

use crate::sys::set_nonblocking;
use crate::{Device, Error};

/// These are raw calls, because sideway's cannot arm a queue, and allocate at each poll.
pub(super) struct Channel {
    /// Null only while it is being made.
    queue: *mut ibv_cq,
    channel: NonNull<ibv_comp_channel>,
    /// Whether an event has been asked for and not yet read.
    pub(super) is_armed: bool,
    device: Device,
}

impl Channel {
    pub(super) fn new(device: &Device, capacity: i32) -> Result<Self, Error> {
        // SAFETY: the context is open.
        let channel = device.made("make a completion channel", unsafe {
            ibv_create_comp_channel(device.as_raw())
        })?;
        let mut this = Self {
            queue: null_mut(),
            channel,
            is_armed: false,
            device: device.clone(),
        };
        set_nonblocking(this.fd())?;
        // SAFETY: the context and the channel outlive the queue.
        let queue =
            unsafe { ibv_create_cq(device.as_raw(), capacity, null_mut(), channel.as_ptr(), 0) };
        this.queue = device.made("make a completion queue", queue)?.as_ptr();
        Ok(this)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.queue
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is alive, and owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }

    /// Fills the start of `entries`, and returns how many. `None` if the queue is broken.
    #[inline]
    pub(super) fn poll(&mut self, entries: &mut [ibv_wc]) -> Option<usize> {
        // SAFETY: the queue is alive, and the call writes at most the entries that it is told of.
        let count = unsafe { ibv_poll_cq(self.queue, entries.len() as i32, entries.as_mut_ptr()) };
        count.try_into().ok()
    }

    /// Reads the event that was asked for, if it has come. Only one is ever asked for at a time.
    pub(super) fn clear(&mut self) -> Result<(), Error> {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive, and the call writes only the two pointers.
        if unsafe { ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut context) } == 0 {
            // SAFETY: one event of this queue has just been read.
            unsafe { ibv_ack_cq_events(self.queue, 1) };
            self.is_armed = false;
            return Ok(());
        }
        match io::Error::last_os_error() {
            cause if cause.kind() == io::ErrorKind::WouldBlock => Ok(()),
            cause => Err(self.device.failure("read a completion event", cause)),
        }
    }

    /// Makes the next completion turn the descriptor readable.
    pub(super) fn arm(&mut self) -> Result<(), Error> {
        if !std::mem::replace(&mut self.is_armed, true) {
            // SAFETY: the queue is alive.
            self.device.check("arm a completion queue", unsafe {
                ibv_req_notify_cq(self.queue, 0)
            })?;
        }
        Ok(())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.queue.is_null() {
            // SAFETY: it is destroyed once. The call refuses while a queue pair still uses it.
            unsafe { ibv_destroy_cq(self.queue) };
        }
        // SAFETY: it is destroyed once. The call refuses while the queue lives.
        unsafe { ibv_destroy_comp_channel(self.channel.as_ptr()) };
    }
}
