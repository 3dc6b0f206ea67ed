//! The side that connects.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::ptr::null_mut;
use std::time::Duration;

use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use rdma_mummy_sys::{
    rdma_cm_event_type as kind, rdma_conn_param, rdma_connect, rdma_resolve_addr,
    rdma_resolve_route,
};

use super::id::{Event, Id, check};
use crate::sys::Deadline;
use crate::{Device, Error};

/// InfiniBand's reason for a rejection that came from the listener's own program.
const BY_CONSUMER: i32 = 28;
const NO_DEVICE: &str = "no RDMA device has a route there; use an address of the peer's RDMA interface, which loopback is not";

/// The way to a listener. Make a queue pair on its device and port, and
/// [dial](crate::QueuePair::dial) with that.
#[derive(Debug)]
pub struct Route(pub(crate) Id);

impl Route {
    /// Finds the device and the path that reach `address`, waiting for at most `timeout`.
    ///
    /// # Errors
    ///
    /// [`Error::Unreachable`], which says why, or that there is no RDMA device.
    pub fn resolve(address: SocketAddr, timeout: Duration) -> Result<Self, Error> {
        let (id, raw, deadline) = (
            Id::new()?,
            SockaddrStorage::from(address),
            Deadline::after(timeout),
        );
        let millis = || deadline.left().as_millis().clamp(1, 60_000) as i32;
        let step = |code| match code {
            0 => id.next_step(address, deadline),
            _ => Err(Error::Unreachable {
                address,
                why: NO_DEVICE,
            }),
        };
        // SAFETY: the identifier is alive, and the call only reads the address.
        step(unsafe {
            rdma_resolve_addr(id.as_ptr(), null_mut(), raw.as_ptr().cast_mut(), millis())
        })?;
        // SAFETY: the identifier is alive.
        step(unsafe { rdma_resolve_route(id.as_ptr(), millis()) })?;
        Ok(Self(id))
    }

    /// Opens the device that it starts from.
    ///
    /// # Errors
    ///
    /// As [`Device::open`].
    pub fn device(&self) -> Result<Device, Error> {
        Device::open(&self.0.device_name())
    }

    /// The number of the port that it starts from.
    pub fn port(&self) -> u8 {
        self.0.port()
    }
}

/// A listener's acceptance.
pub(crate) struct Dialled {
    pub(crate) answer: Vec<u8>,
    /// On iWARP the kernel has readied the queue pair already.
    pub(crate) needs_states: bool,
}

impl Id {
    /// # Safety
    ///
    /// The offer's private data must be readable.
    pub(crate) unsafe fn dial(
        &self,
        mut offer: rdma_conn_param,
        deadline: Deadline,
    ) -> Result<Dialled, Error> {
        let address = self.peer_addr();
        // SAFETY: the identifier is alive, and the caller vouches for the offer.
        let code = unsafe { rdma_connect(self.as_ptr(), &mut offer) };
        check(|| format!("connect to {address} over RDMA"), code)?;
        let event = self.next_step(address, deadline)?;
        Ok(Dialled {
            needs_states: event.kind == kind::RDMA_CM_EVENT_CONNECT_RESPONSE,
            answer: event.private_data,
        })
    }

    /// Waits for the event that ends a step of connecting.
    fn next_step(&self, address: SocketAddr, deadline: Deadline) -> Result<Event, Error> {
        let why = loop {
            let Some(event) = self.poll_event()? else {
                if deadline.sleep_on(self.as_fd()) {
                    continue;
                }
                break "nothing answered in time";
            };
            match event.kind {
                kind::RDMA_CM_EVENT_ADDR_RESOLVED
                | kind::RDMA_CM_EVENT_ROUTE_RESOLVED
                | kind::RDMA_CM_EVENT_CONNECT_RESPONSE
                | kind::RDMA_CM_EVENT_ESTABLISHED => return Ok(event),
                // iWARP gives an error number in place of a reason.
                kind::RDMA_CM_EVENT_REJECTED
                    if event.status == BY_CONSUMER
                        || (event.status < 0 && !event.private_data.is_empty()) =>
                {
                    return Err(Error::Rejected {
                        address,
                        private_data: event.private_data,
                    });
                }
                kind::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    return Err(Error::DeviceRemoved(self.device_name()));
                }
                kind::RDMA_CM_EVENT_REJECTED => {
                    break "connection refused; is the server running, and listening for RDMA there?";
                }
                kind::RDMA_CM_EVENT_ADDR_ERROR | kind::RDMA_CM_EVENT_ROUTE_ERROR => {
                    break NO_DEVICE;
                }
                kind::RDMA_CM_EVENT_ADDR_CHANGE => {}
                _ => break "the peer's device did not answer",
            }
        };
        Err(Error::Unreachable { address, why })
    }
}
