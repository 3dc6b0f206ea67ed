//! The link on UCX. A frame is an eager active message, and a frame with a body is the header of a
//! rendezvous one.
//!
//! Each link has a worker of its own, because a peer that dies while writing to a shared-memory
//! queue blocks that queue for good.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Once;

use parking_lot::Mutex;
use rivelet_core::drive::Arm;
use rivelet_core::sysfs::RdmaDevice;
use rivelet_core::{Buffer, log};
use rivelet_proto::link_io::{
    BodyId, Inbound, LinkProfile, MAX_BODY, MAX_FRAME_WITH_BODY, MIN_FRAME_WITH_BODY, OfferedBody,
    OutgoingBody,
};
use rivelet_proto::{Error, ErrorKind};
use rivelet_ucx::{
    Context, EndpointId, Event, Lane, Offer, Posted, Protocol, Status, Worker, WorkerAddress,
};
use slab::Slab;

use super::poller::Poller;
use super::registry::{Provider, Transport};
use super::{Effort, Exposure, FabricLink, FabricProvider, Link, LinkSettings, Parked, Role};

const ROUTE: &str = "ucx";
const ROUTE_ON_TCP: &str = "ucx-tcp";

const MESSAGE_ID: u16 = 0;
/// The token of a frame with no body. Every other token is a body's id.
const FRAME: u64 = u64::MAX;
/// Longer frames never go at once from borrowed bytes, so trying would be wasted.
const MAX_BORROWED: usize = 256;
const MAX_QUEUED: usize = 2;

#[cold]
fn link_error(error: impl Into<rivelet_ucx::Error>) -> Error {
    let error = error.into();
    let kind = match error.status() {
        Some(Status::CONNECTION_RESET | Status::ENDPOINT_TIMEOUT) => ErrorKind::Disconnected,
        _ => ErrorKind::Fabric,
    };
    Error::new(kind, error.to_string())
}

pub(super) fn provider(settings: &LinkSettings, _: &Poller) -> Provider {
    Provider::Fabric(Box::new(UcxProvider {
        settings: settings.clone(),
        contexts: Mutex::default(),
        warned: Once::new(),
    }))
}

/// Which of UCX's transports a link may use.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reach {
    SharedMemory,
    SharedMemoryOrRdma,
    Tcp,
}

/// Links share a context if they agree in all of this.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ContextKey {
    reach: Reach,
    /// The one network interface that UCX's TCP transport may listen on.
    interface: Option<String>,
    /// A context that UCX 1.22 makes while `/dev/shm` is full never has shared memory, so it is not
    /// used once there is room again.
    is_shared_memory_low: bool,
}

struct UcxProvider {
    settings: LinkSettings,
    /// Each is made on first need.
    contexts: Mutex<HashMap<ContextKey, Context>>,
    warned: Once,
}

impl UcxProvider {
    fn reach(&self, route: &str) -> Reach {
        // On an RDMA device UCX pins more than an ordinary user may. So verbs has the device where it can.
        match route {
            ROUTE_ON_TCP => Reach::Tcp,
            _ if self.settings.transports.contains(&Transport::Verbs) => Reach::SharedMemory,
            _ => Reach::SharedMemoryOrRdma,
        }
    }

    fn make_worker(&self, reach: Reach, local: IpAddr) -> Result<Worker, Error> {
        let (key, mut contexts) = (self.context_key(reach, local)?, self.contexts.lock());
        if !contexts.contains_key(&key) {
            contexts.insert(key.clone(), self.make_context(&key)?);
        }
        let worker = Worker::new(&contexts[&key], MESSAGE_ID..=MESSAGE_ID).map_err(link_error)?;
        if worker.max_header() < MIN_FRAME_WITH_BODY {
            let text =
                "an RDMA port's MTU is too small for UCX; raise it, or name another `device`";
            return Err(Error::new(ErrorKind::NoRoute, text));
        }
        Ok(worker)
    }

    fn context_key(&self, reach: Reach, local: IpAddr) -> Result<ContextKey, Error> {
        // UCX's TCP transport would listen on every interface, and the environment can switch it on.
        let may_use_tcp = reach == Reach::Tcp || std::env::var_os("UCX_TLS").is_some();
        let is_device_named = self.settings.device.is_some() && reach != Reach::SharedMemory;
        let interface = if may_use_tcp && !is_device_named {
            Some(interface_of(local)?)
        } else {
            None
        };
        Ok(ContextKey {
            reach,
            interface,
            is_shared_memory_low: rivelet_ucx::is_shared_memory_low(),
        })
    }

    fn make_context(&self, key: &ContextKey) -> Result<Context, Error> {
        let (settings, interface) = (&self.settings, key.interface.as_deref());
        let mut builder = Context::builder().small_queues();
        match (key.reach, settings.device.as_deref().or(interface)) {
            (Reach::SharedMemory, _) => {
                builder = builder.shared_memory();
                if let Some(interface) = interface {
                    builder = builder.devices(interface);
                }
            }
            (Reach::Tcp, Some(name)) => builder = builder.tcp(name),
            (Reach::SharedMemoryOrRdma, Some(name)) => {
                // Naming any device hides the RDMA ports that are not named with it.
                let mut devices = RdmaDevice::all();
                devices.retain(|device| interface.is_some() || device.name() == name);
                let mut names = Vec::from_iter(devices.iter().flat_map(RdmaDevice::ports));
                if interface.is_some() || names.is_empty() {
                    names.push(name.to_owned());
                }
                builder = builder.devices(&names.join(","));
            }
            (_, None) => {}
        }
        if key.reach == Reach::SharedMemoryOrRdma {
            if let Some(index) = settings.gid_index {
                builder = builder.gid_index(index);
            }
            if let Some(class) = settings.traffic_class {
                builder = builder.traffic_class(class);
            }
            if let Some(level) = settings.service_level {
                builder = builder.service_level(level);
            }
            if let Some(key) = settings.partition_key {
                builder = builder.partition_key(key);
            }
        }
        builder.build().map_err(link_error)
    }
}

impl FabricProvider for UcxProvider {
    /// UCX's own TCP transport is slower than a plain socket, so it is only for those who allow nothing else.
    fn routes(&self) -> Result<&'static [&'static str], String> {
        Ok(match self.settings.transports.len() {
            1 => &[ROUTE, ROUTE_ON_TCP],
            _ => &[ROUTE],
        })
    }

    /// The parameters are the network namespace as a little-endian `u64`, and the worker's address.
    fn open(
        &self,
        route: &str,
        local: IpAddr,
        _: Role,
    ) -> Result<(Box<dyn FabricLink>, Vec<u8>), Error> {
        let reach = self.reach(route);
        let (worker, rdma_failure) = match self.make_worker(reach, local) {
            // One port that UCX cannot use fails the whole worker.
            Err(error) if reach == Reach::SharedMemoryOrRdma && !RdmaDevice::all().is_empty() => {
                let worker = self.make_worker(Reach::SharedMemory, local)?;
                (self.warned).call_once(|| log!(WARN, "UCX goes without RDMA: {error}"));
                (worker, Some(error))
            }
            other => (other?, None),
        };
        let mut params = network_namespace().to_le_bytes().to_vec();
        params.extend(worker.address().map_err(link_error)?.to_bytes());
        let link = UcxLink {
            worker,
            rdma_failure,
            endpoint: None,
            offers: Slab::new(),
            queued: 0,
            is_on_shared_memory: false,
        };
        Ok((Box::new(link), params))
    }
}

/// The inode of this thread's network namespace, or 0 if that is unknown.
fn network_namespace() -> u64 {
    std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino())
}

/// The name of the network interface that has `address`.
fn interface_of(address: IpAddr) -> Result<String, Error> {
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|error| Error::io("list the network interfaces", error))?;
    for interface in interfaces {
        if interface.ip() == address || (interface.is_loopback() && address.is_loopback()) {
            return Ok(interface.name);
        }
    }
    let text = format!("no network interface has the address {address}");
    Err(Error::new(ErrorKind::NoRoute, text))
}

struct UcxLink {
    worker: Worker,
    /// Why the worker has only shared memory, if it was meant to have RDMA too.
    rdma_failure: Option<Error>,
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
                Some((id, targets)) => {
                    let posted = self.worker.receive(offer, targets, id.0 as u64);
                    if posted.map_err(link_error)? == Posted::Done {
                        inbound.completed(id);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Link for UcxLink {
    fn profile(&self) -> LinkProfile {
        LinkProfile {
            min_body: 16 << 10,
            max_body: MAX_BODY,
            max_frame_with_body: self.worker.max_header().min(MAX_FRAME_WITH_BODY),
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

    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        let Some(OutgoingBody { id, bytes }) = body else {
            return self.send(frame);
        };
        let posted = self
            .worker
            .send(
                self.endpoint.expect("a link is joined before it is used"),
                MESSAGE_ID,
                frame.into(),
                bytes.try_into()?,
                Protocol::Rendezvous,
                id.0 as u64,
            )
            .map_err(link_error)?;
        if posted == Posted::Done {
            inbound.completed(id);
        }
        Ok(())
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Error> {
        let endpoint = self.endpoint.expect("a link is joined before it is used");
        let is_sent = frame.len() <= MAX_BORROWED
            && (self.worker.try_send(endpoint, MESSAGE_ID, &[], frame)).map_err(link_error)?;
        if !is_sent {
            let posted = self
                .worker
                .send(
                    endpoint,
                    MESSAGE_ID,
                    Buffer::new(),
                    frame.into(),
                    Protocol::Eager,
                    FRAME,
                )
                .map_err(link_error)?;
            self.queued += usize::from(posted == Posted::Pending);
        }
        Ok(())
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error> {
        let mut failure = None;
        let progress = self.worker.spin(effort.tries(), |event| match event {
            Event::Message { data, .. } => _ = inbound.frame(data, None),
            Event::Offer { header, offer, .. } => {
                inbound.frame(
                    header,
                    Some(OfferedBody {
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
            Event::Completed { token, .. } => inbound.completed(BodyId(token as usize)),
            _ => {}
        });
        if !progress {
            return Ok(false);
        }
        match failure {
            Some(error) => Err(link_error(error)),
            None if self.offers.is_empty() => Ok(true),
            None => self.fetch_bodies(inbound).map(|()| true),
        }
    }

    fn arm(&mut self) -> Result<Arm, Error> {
        self.worker.prepare_to_sleep().map_err(link_error)
    }
}

impl FabricLink for UcxLink {
    fn fd(&self) -> BorrowedFd<'_> {
        self.worker.as_fd()
    }

    fn join(&mut self, params: &[u8]) -> Result<(), Error> {
        let (namespace, address) = params
            .split_first_chunk()
            .ok_or_else(|| Error::violation("its UCX parameters are too short"))?;
        #[expect(unsafe_code, reason = "UCX trusts its peers")]
        // SAFETY: the handshake has admitted the peer, and to name UCX is to trust admitted peers.
        let address = unsafe { WorkerAddress::from_bytes(address) }?;
        let endpoint = self.worker.connect(&address).map_err(link_error);
        self.endpoint = Some(endpoint.map_err(|error| self.rdma_failure.take().unwrap_or(error))?);
        self.is_on_shared_memory = self.lanes().iter().any(Lane::is_shared_memory);

        // A peer on shared memory is woken through an abstract Unix socket, which does not reach into
        // another network namespace. The probe cannot tell: it passes whenever both sides are awake.
        let (ours, theirs) = (network_namespace(), u64::from_le_bytes(*namespace));
        if self.is_on_shared_memory && ours != theirs && ours != 0 && theirs != 0 {
            let text = "shared memory cannot wake a process in another network namespace";
            return Err(Error::new(ErrorKind::NoRoute, text));
        }
        Ok(())
    }

    fn is_local(&self) -> bool {
        self.is_on_shared_memory
    }

    fn exposure(&self) -> Exposure {
        if self.is_local() {
            Exposure::None
        } else {
            Exposure::Always
        }
    }

    fn details(&self) -> Vec<String> {
        let mut details = Vec::new();
        for lane in self.lanes() {
            let detail = if lane.is_shared_memory() {
                lane.transport().to_owned()
            } else {
                format!("{} on {}", lane.transport(), lane.device())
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
