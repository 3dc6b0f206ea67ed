//! The link on UCX. A frame is an eager active message, and a frame with a body is the header of a
//! rendezvous one.
//!
//! Each link has a worker of its own, because a peer that dies while writing to a shared-memory
//! queue blocks that queue for good.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rivelet_core::Buffer;
use rivelet_core::drive::Arm;
use rivelet_ucx::{
    Context, EndpointId, Event, Lane, Offer, Posted, Protocol, Status, Worker, WorkerAddress,
};
use rustix::fs::statvfs;
use slab::Slab;

use super::routes::{FabricSettings, interface_of, rdma_ports};
use super::{Armed, Link, Parked, Routed};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::port::{Body, Cargo, Inbound, MAX_BODY, Shape, Ticket};

const MESSAGE_ID: u16 = 0;
/// The token of a frame with no body. All others are tickets.
const FRAME: u64 = u64::MAX;
/// Longer frames never go at once from borrowed bytes, so trying would be wasted.
const MAX_BORROWED: usize = 256;
const MAX_QUEUED: usize = 2;
const CRAMPED: u64 = 2 << 20;
/// UCX's name for that device.
const SHARED_MEMORY: &str = "memory";

impl From<rivelet_ucx::Error> for Error {
    #[cold]
    fn from(error: rivelet_ucx::Error) -> Self {
        let peer_is_gone = matches!(
            error.status(),
            Some(Status::CONNECTION_RESET | Status::ENDPOINT_TIMEOUT)
        );
        Self::new(
            if peer_is_gone {
                ErrorKind::Disconnected
            } else {
                ErrorKind::Fabric
            },
            error.to_string(),
        )
    }
}

/// Which of UCX's transports a link may use.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reach {
    SharedMemory,
    SharedMemoryOrRdma,
    Tcp,
}

/// An endpoint's contexts, made on first need. One that can use TCP is tied to an interface. One
/// that UCX 1.22 makes while `/dev/shm` is full never has shared memory, so it serves only then.
#[derive(Default)]
pub(super) struct Contexts(HashMap<(Reach, Option<String>, bool), Context>);

impl Contexts {
    /// Makes this side's half of a link, for a peer that was dialled from or at `local`.
    pub(super) fn open(
        &mut self,
        reach: Reach,
        local: IpAddr,
        settings: &FabricSettings,
    ) -> Result<(Box<dyn Routed>, Vec<u8>), Error> {
        // UCX's TCP transport would listen on every interface, and the environment can switch it on.
        let may_use_tcp = reach == Reach::Tcp || std::env::var_os("UCX_TLS").is_some();
        let interface = (may_use_tcp
            && (settings.device.is_none() || reach == Reach::SharedMemory))
            .then(|| interface_of(local))
            .transpose()?;
        let is_cramped = statvfs("/dev/shm").is_ok_and(|shm| shm.f_bavail * shm.f_frsize < CRAMPED);
        let key = (reach, interface, is_cramped);
        if !self.0.contains_key(&key) {
            self.0.insert(
                key.clone(),
                make_context(reach, key.1.as_deref(), settings)?,
            );
        }
        let worker = Worker::new(&self.0[&key], MESSAGE_ID..=MESSAGE_ID)?;
        let params = worker.address()?.to_bytes();
        Ok((
            Box::new(UcxLink {
                worker,
                endpoint: None,
                offers: Slab::new(),
                queued: 0,
                is_on_shared_memory: false,
            }),
            params,
        ))
    }
}

fn make_context(
    reach: Reach,
    interface: Option<&str>,
    settings: &FabricSettings,
) -> Result<Context, Error> {
    let (mut builder, on_tcp) = (Context::builder(), reach == Reach::Tcp);
    if reach == Reach::SharedMemory {
        builder = builder.shared_memory();
        if let Some(interface) = interface {
            builder = builder.set("NET_DEVICES", interface);
        }
        return Ok(builder.build()?);
    }
    match (settings.device.as_deref().or(interface), on_tcp) {
        (Some(interface), true) => builder = builder.tcp(interface),
        (Some(name), false) => {
            // Naming any device hides the RDMA ports that are not named with it.
            let wanted =
                |port: &String| interface.is_some() || port.split(':').next() == Some(name);
            let mut names = Vec::from_iter(rdma_ports().into_iter().filter(wanted));
            if interface.is_some() || names.is_empty() {
                names.push(name.to_owned());
            }
            builder = builder.set("NET_DEVICES", &names.join(","));
        }
        (None, _) => {}
    }
    for (key, value) in [
        ("GID_INDEX", settings.gid_index),
        ("IB_TRAFFIC_CLASS", settings.traffic_class),
        ("IB_SL", settings.service_level),
    ] {
        if let Some(value) = value.filter(|_| !on_tcp) {
            builder = builder.set(key, &value.to_string());
        }
    }
    Ok(builder.build()?)
}

struct UcxLink {
    worker: Worker,
    endpoint: Option<EndpointId>,
    offers: Slab<Offer>,
    /// Frames without a body that wait in UCX.
    queued: usize,
    is_on_shared_memory: bool,
}

impl UcxLink {
    fn lanes(&self) -> Vec<Lane> {
        self.endpoint
            .and_then(|endpoint| self.worker.lanes(endpoint).ok())
            .unwrap_or_default()
    }

    #[inline(never)]
    fn fetch_bodies(&mut self, inbound: &mut dyn Inbound) -> Result<(), Error> {
        while let Some(placement) = inbound.next_placement() {
            let offer = self.offers.remove(placement.body);
            match placement.target {
                None => self.worker.decline(offer),
                Some((ticket, targets)) => {
                    if self.worker.receive(offer, targets, ticket.0 as u64)? == Posted::Done {
                        inbound.completed(ticket);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Link for UcxLink {
    fn shape(&self) -> Shape {
        Shape {
            min_body: 16 << 10,
            max_body: MAX_BODY,
            is_ordered: false,
        }
    }

    fn has_room(&self) -> bool {
        self.queued < MAX_QUEUED
    }

    /// On shared memory a frame that has been sent is in the peer's queue.
    fn is_flushed(&self) -> bool {
        self.is_on_shared_memory && self.queued == 0
    }

    fn send(&mut self, frame: &[u8], cargo: Option<Cargo>) -> Result<Option<Ticket>, Error> {
        let endpoint = self.endpoint.expect("a link is joined before it is used");
        if let Some(Cargo { ticket, bytes }) = cargo {
            let posted = self.worker.send(
                endpoint,
                MESSAGE_ID,
                frame.into(),
                bytes.try_into()?,
                Protocol::Rendezvous,
                ticket.0 as u64,
            )?;
            return Ok((posted == Posted::Done).then_some(ticket));
        }
        if frame.len() > MAX_BORROWED || !self.worker.try_send(endpoint, MESSAGE_ID, &[], frame)? {
            let posted = self.worker.send(
                endpoint,
                MESSAGE_ID,
                Buffer::new(),
                frame.into(),
                Protocol::Eager,
                FRAME,
            )?;
            self.queued += usize::from(posted == Posted::Pending);
        }
        Ok(None)
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, tries: u32) -> Result<bool, Error> {
        let mut failure = None;
        let progress = self.worker.spin(tries, |event| match event {
            Event::Message { data, .. } => _ = inbound.frame(data, None),
            Event::Offer { header, offer, .. } => {
                inbound.frame(
                    header,
                    Some(Body {
                        id: self.offers.insert(offer),
                        len: offer.size(),
                    }),
                );
            }
            Event::Completed {
                result: Err(error), ..
            }
            | Event::Failed { error, .. } => failure = Some(error),
            Event::Completed { token: FRAME, .. } => self.queued -= 1,
            Event::Completed { token, .. } => inbound.completed(Ticket(token as usize)),
            _ => {}
        });
        if !progress {
            return Ok(false);
        }
        match failure {
            Some(error) => Err(error.into()),
            None if self.offers.is_empty() => Ok(true),
            None => self.fetch_bodies(inbound).map(|()| true),
        }
    }

    fn arm(&mut self) -> Result<Armed, Error> {
        Ok(match self.worker.prepare_to_sleep()? {
            Arm::Sleep(_) => Armed::Readable,
            Arm::Ready => Armed::Ready,
            Arm::Stalled => Armed::Stalled,
        })
    }
}

impl Routed for UcxLink {
    fn fd(&self) -> BorrowedFd<'_> {
        self.worker.as_fd()
    }

    fn join(&mut self, params: &[u8]) -> Result<(), Error> {
        self.endpoint = Some(self.worker.connect(&WorkerAddress::from_bytes(params)?)?);
        self.is_on_shared_memory = (self.lanes().iter()).any(|lane| lane.device() == SHARED_MEMORY);
        Ok(())
    }

    fn is_on_shared_memory(&self) -> bool {
        self.is_on_shared_memory
    }

    fn details(&self) -> Vec<String> {
        let mut details = Vec::new();
        for lane in self.lanes() {
            let detail = match lane.device() {
                SHARED_MEMORY => lane.transport().to_owned(),
                device => format!("{} on {device}", lane.transport()),
            };
            if !details.contains(&detail) {
                details.push(detail);
            }
        }
        details
    }

    fn destroy(self: Box<Self>) -> Option<Parked> {
        let parked = self.worker.destroy();
        (parked.size() > 0).then(|| Parked {
            size: parked.size(),
            _memory: Box::new(parked),
        })
    }
}
