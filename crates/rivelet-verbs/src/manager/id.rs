//! One identifier of the connection manager, with an event channel of its own.

use std::ffi::CStr;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};

use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use rdma_mummy_sys::{
    ibv_get_device_name, ibv_qp_attr, rdma_accept, rdma_ack_cm_event, rdma_cm_event_type as kind,
    rdma_cm_id, rdma_conn_param, rdma_create_event_channel, rdma_create_id,
    rdma_destroy_event_channel, rdma_destroy_id, rdma_establish, rdma_event_channel,
    rdma_get_cm_event, rdma_init_qp_attr, rdma_migrate_id, rdma_port_space,
};
use rivelet_core::fork::ParentOnly;

use crate::sys::{set_nonblocking, zeroed};
use crate::{Device, Error, Fault};

/// Turns the result of a call that sets `errno` into ours.
pub(super) fn check(doing: impl FnOnce() -> String, code: i32) -> Result<(), Error> {
    let cause = io::Error::last_os_error();
    if code == 0 {
        Ok(())
    } else {
        Err(Error::os(doing(), cause))
    }
}

#[derive(Debug)]
struct Channel(NonNull<rdma_event_channel>);

impl Channel {
    fn new() -> Result<ParentOnly<Self>, Error> {
        // SAFETY: the call takes nothing.
        let Some(raw) = NonNull::new(unsafe { rdma_create_event_channel() }) else {
            let cause = io::Error::last_os_error();
            Device::names()?;
            return Err(Error::os(
                "open the RDMA connection manager, which needs librdmacm and the rdma_ucm module",
                cause,
            ));
        };
        let channel = ParentOnly::new(Self(raw));
        set_nonblocking(channel.as_fd()).map(|()| channel)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is alive, and owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, after its identifier.
        unsafe { rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

/// A copy of an event, which has been acknowledged.
pub(super) struct Event {
    pub(super) kind: u32,
    pub(super) status: i32,
    pub(super) private_data: Vec<u8>,
    /// How many reads this side may have under way, and how many it is asked to serve.
    pub(super) reads: (u8, u8),
    /// The new identifier of a connection request.
    pub(super) request: Option<Raw>,
}

/// Destroying it rejects a request, or disconnects.
#[derive(Debug)]
pub(super) struct Raw(NonNull<rdma_cm_id>);

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and all its events have been acknowledged.
        unsafe { rdma_destroy_id(self.0.as_ptr()) };
    }
}

#[derive(Debug)]
pub(crate) struct Id {
    // The fields are dropped in this order.
    raw: Raw,
    channel: ParentOnly<Channel>,
}

// SAFETY: librdmacm's handles belong to no thread.
unsafe impl Send for Id {}

impl Id {
    pub(super) fn new() -> Result<Self, Error> {
        let (channel, mut raw) = (Channel::new()?, null_mut());
        // SAFETY: the channel outlives the identifier.
        let code = unsafe {
            rdma_create_id(
                channel.0.as_ptr(),
                &mut raw,
                null_mut(),
                rdma_port_space::RDMA_PS_TCP,
            )
        };
        check(|| "make a connection identifier".to_owned(), code)?;
        Ok(Self {
            raw: Raw(NonNull::new(raw).expect("the call succeeded")),
            channel,
        })
    }

    /// Moves a request off its listener's channel, so that it can outlive the listener.
    pub(super) fn adopt(raw: Raw) -> Result<Self, Error> {
        let channel = Channel::new()?;
        let id = Self { raw, channel };
        // SAFETY: the channel outlives the identifier, whose one event has been acknowledged.
        let code = unsafe { rdma_migrate_id(id.as_ptr(), id.channel.0.as_ptr()) };
        check(|| "take a connection request".to_owned(), code).map(|()| id)
    }

    pub(super) fn as_ptr(&self) -> *mut rdma_cm_id {
        self.raw.0.as_ptr()
    }

    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: it is alive, and changes only during our own calls on it.
        unsafe { self.raw.0.as_ref() }
    }

    /// Empty until it is bound to a device.
    pub(crate) fn device_name(&self) -> String {
        // SAFETY: a context that is set stays open for as long as the identifier lives.
        let Some(context) = (unsafe { self.fields().verbs.as_ref() }) else {
            return String::new();
        };
        // SAFETY: an open context keeps its device, whose name is a C string.
        unsafe { CStr::from_ptr(ibv_get_device_name(context.device)) }
            .to_string_lossy()
            .into_owned()
    }

    pub(crate) fn port(&self) -> u8 {
        self.fields().port_num
    }

    pub(super) fn local_addr(&self) -> SocketAddr {
        socket_addr((&raw const self.fields().route.addr.src_addr_union).cast())
    }

    pub(super) fn peer_addr(&self) -> SocketAddr {
        socket_addr((&raw const self.fields().route.addr.dst_addr_union).cast())
    }

    pub(super) fn poll_event(&self) -> Result<Option<Event>, Error> {
        let mut raw = null_mut();
        // SAFETY: the channel is alive, and the call writes only the pointer.
        let code = unsafe { rdma_get_cm_event(self.channel.0.as_ptr(), &mut raw) };
        if code != 0 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock {
            return Ok(None);
        }
        check(|| "hear from the connection manager".to_owned(), code)?;
        // SAFETY: an event is valid until it is acknowledged, and in this port space has `conn`.
        let (event, offer) = unsafe { (&*raw, (*raw).param.conn) };
        let private_data = NonNull::new(offer.private_data.cast::<u8>().cast_mut());
        let private_data = private_data.map_or(Vec::new(), |start| {
            let bytes = NonNull::slice_from_raw_parts(start, offer.private_data_len.into());
            // SAFETY: the event owns this many bytes there.
            unsafe { bytes.as_ref() }.to_vec()
        });
        let copy = Event {
            kind: event.event,
            status: event.status,
            private_data,
            reads: (offer.initiator_depth, offer.responder_resources),
            request: NonNull::new(event.id)
                .filter(|_| event.event == kind::RDMA_CM_EVENT_CONNECT_REQUEST)
                .map(Raw),
        };
        // SAFETY: it is acknowledged once, and not used again.
        unsafe { rdma_ack_cm_event(raw) };
        Ok(Some(copy))
    }

    /// Why the connection has ended, if it has.
    pub(crate) fn poll_end(&self) -> Option<Fault> {
        loop {
            match self.poll_event().transpose()?.map(|event| event.kind) {
                Ok(kind::RDMA_CM_EVENT_ESTABLISHED) => {}
                // The pair stays on the old port. Linux's RPC client disconnects too.
                Ok(kind::RDMA_CM_EVENT_ADDR_CHANGE) => return Some(Fault::AddressMoved),
                Ok(kind::RDMA_CM_EVENT_DEVICE_REMOVAL) => return Some(Fault::DeviceRemoved),
                _ => return Some(Fault::Disconnected),
            }
        }
    }

    /// The attributes, and their mask, that take a queue pair to `qp_state`.
    pub(crate) fn attributes(&self, qp_state: u32) -> Result<(ibv_qp_attr, i32), Error> {
        let (mut attributes, mut mask) = (
            ibv_qp_attr {
                qp_state,
                ..zeroed()
            },
            0,
        );
        // SAFETY: the identifier is alive, and the call writes only the two values.
        let code = unsafe { rdma_init_qp_attr(self.as_ptr(), &mut attributes, &mut mask) };
        check(
            || format!("set up the connection with {}", self.peer_addr()),
            code,
        )
        .map(|()| (attributes, mask))
    }

    pub(crate) fn establish(&self) -> Result<(), Error> {
        // SAFETY: the identifier is alive.
        let code = unsafe { rdma_establish(self.as_ptr()) };
        check(
            || format!("confirm the connection with {}", self.peer_addr()),
            code,
        )
    }

    /// # Safety
    ///
    /// The offer's private data must be readable.
    pub(crate) unsafe fn accept(&self, mut offer: rdma_conn_param) -> Result<(), Error> {
        // SAFETY: the identifier is alive, and the caller vouches for the offer.
        let code = unsafe { rdma_accept(self.as_ptr(), &mut offer) };
        check(
            || format!("accept the connection from {}", self.peer_addr()),
            code,
        )
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// `raw` points into an identifier. An InfiniBand address, which we never ask for, reads as unspecified.
fn socket_addr(raw: *const nix::libc::sockaddr) -> SocketAddr {
    // SAFETY: it is a whole `sockaddr_storage`.
    let any = unsafe { SockaddrStorage::from_raw(raw, None) };
    let known = any.and_then(|any| {
        any.as_sockaddr_in()
            .map(|&v4| v4.into())
            .or_else(|| any.as_sockaddr_in6().map(|&v6| v6.into()))
    });
    known.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
}
