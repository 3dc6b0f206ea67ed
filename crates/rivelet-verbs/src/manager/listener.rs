//! The side that is connected to.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use rdma_mummy_sys::{rdma_bind_addr, rdma_cm_event_type, rdma_listen, rdma_reject};

use super::id::{Id, check};
use super::private_len;
use crate::sys::Deadline;
use crate::{Device, Domain, Error};

/// The most requests that wait to be taken.
const BACKLOG: i32 = 1024;

/// Listens for RDMA connections. Its ports are apart from TCP's.
#[derive(Debug)]
pub struct Listener(Id);

impl Listener {
    /// Listens on an address of an RDMA device, or on a wildcard. Port 0 picks one.
    ///
    /// # Errors
    ///
    /// There is no RDMA device, or the address is taken or is not an RDMA interface's.
    pub fn bind(address: SocketAddr) -> Result<Self, Error> {
        let (id, raw) = (Id::new()?, SockaddrStorage::from(address));
        let doing =
            || format!("listen for RDMA on {address}, which must be free and an RDMA interface's");
        // SAFETY: the identifier is alive, and the call only reads the address.
        check(doing, unsafe {
            rdma_bind_addr(id.as_ptr(), raw.as_ptr().cast_mut())
        })?;
        // SAFETY: the identifier is alive.
        check(doing, unsafe { rdma_listen(id.as_ptr(), BACKLOG) })?;
        Ok(Self(id))
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// The next request, or `None` after `timeout`.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceRemoved`], or the connection manager's.
    pub fn next_request(&mut self, timeout: Duration) -> Result<Option<Request>, Error> {
        let deadline = Deadline::after(timeout);
        loop {
            let Some(event) = self.0.poll_event()? else {
                if deadline.sleep_on(self.as_fd()) {
                    continue;
                }
                return Ok(None);
            };
            if let Some(raw) = event.request {
                let (reads, served_reads) = event.reads;
                return Ok(Some(Request {
                    id: Id::adopt(raw)?,
                    private_data: event.private_data,
                    reads,
                    served_reads,
                }));
            } else if event.kind == rdma_cm_event_type::RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(Error::DeviceRemoved(self.0.device_name()));
            }
        }
    }
}

/// Readable when [`Listener::next_request`] may have something.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A peer that wants to connect. Make a queue pair on its device and port, and
/// [accept](crate::QueuePair::accept) it there. Dropping it rejects it.
#[derive(Debug)]
pub struct Request {
    pub(crate) id: Id,
    private_data: Vec<u8>,
    pub(crate) reads: u8,
    pub(crate) served_reads: u8,
}

impl Request {
    /// Opens the device that it came to.
    ///
    /// # Errors
    ///
    /// As [`Device::open`].
    pub fn device(&self) -> Result<Device, Error> {
        Device::open(&self.id.device_name())
    }

    /// The [shared domain](Domain::shared) of the device that it came to, which is seldom opened for that.
    ///
    /// # Errors
    ///
    /// As [`Domain::shared_on`].
    pub fn shared_domain(&self) -> Result<Domain, Error> {
        Domain::shared_on(&self.id.device_name())
    }

    /// The number of the port that it came to.
    pub fn port(&self) -> u8 {
        self.id.port()
    }

    /// Where it is from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.peer_addr()
    }

    /// What the peer sent with it, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Whether the peer will serve reads and atomics.
    pub fn allows_reads(&self) -> bool {
        self.reads > 0
    }

    /// Rejects it with up to 148 bytes of `private_data`.
    ///
    /// # Errors
    ///
    /// `private_data` is too long, or the connection manager refuses.
    pub fn reject(self, private_data: &[u8]) -> Result<(), Error> {
        let len = private_len(private_data, 148)?;
        // SAFETY: the identifier is alive, and the call only reads the bytes.
        let code = unsafe { rdma_reject(self.id.as_ptr(), private_data.as_ptr().cast(), len) };
        check(
            || format!("reject the connection from {}", self.peer_addr()),
            code,
        )
    }
}
