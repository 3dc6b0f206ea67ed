//! UCX's contexts, and a worker for each link.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Once;

use parking_lot::Mutex;
use rivelet_core::sysfs::RdmaDevice;
use rivelet_core::{Pool, log};
use rivelet_proto::link_io::MIN_FRAME_WITH_BODY;
use rivelet_proto::route::Attempt;
use rivelet_proto::{Error, ErrorKind};
use rivelet_ucx::{Context, Worker};

use super::staging::Staging;
use super::{MESSAGE_ID, UcxLink, link_error};
use crate::link::poller::Poller;
use crate::link::registry::{Provider, Transport};
use crate::link::{FabricLink, FabricProvider, LinkSettings, Setup};

const ROUTE: &str = "ucx";
const ROUTE_ON_TCP: &str = "ucx-tcp";
/// The most bytes of staging blocks that are kept for reuse.
const STAGING: usize = 16 << 20;

pub(in crate::link) fn provider(settings: &LinkSettings, _: &Poller) -> Provider {
    Provider::Fabric(Box::new(UcxProvider {
        settings: settings.clone(),
        contexts: Mutex::default(),
        staging: Pool::new(STAGING),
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
    staging: Pool,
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
            let text = format!(
                "UCX takes headers of only {} bytes; on RDMA, raise the port's MTU or name another `device`",
                worker.max_header()
            );
            return Err(Error::new(ErrorKind::NoRoute, text));
        }
        Ok(worker)
    }

    fn context_key(&self, reach: Reach, local: IpAddr) -> Result<ContextKey, Error> {
        // UCX's TCP transport would listen on every interface, and the environment can switch it on.
        let may_use_tcp = reach == Reach::Tcp || std::env::var_os("UCX_TLS").is_some();
        let is_device_named = !self.settings.devices.is_empty() && reach != Reach::SharedMemory;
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
        let named = Some(settings.devices.join(",")).filter(|it| !it.is_empty());
        match (key.reach, named.as_deref().or(interface)) {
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
                let wanted = Vec::from_iter(name.split(','));
                devices.retain(|device| interface.is_some() || wanted.contains(&device.name()));
                let mut names = Vec::from_iter(devices.iter().flat_map(RdmaDevice::ports));
                let others = wanted
                    .iter()
                    .filter(|&&name| devices.iter().all(|it| it.name() != name));
                names.extend(others.map(|&name| name.to_owned()));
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

    fn open(
        &self,
        attempt: &Attempt,
        &Setup { local, .. }: &Setup,
    ) -> Result<(Box<dyn FabricLink>, Vec<u8>), Error> {
        let reach = self.reach(attempt.route.name);
        let (worker, rdma_failure) = match self.make_worker(reach, local) {
            // One port that UCX cannot use fails the whole worker.
            Err(error) if reach == Reach::SharedMemoryOrRdma && !RdmaDevice::all().is_empty() => {
                let worker = self.make_worker(Reach::SharedMemory, local)?;
                (self.warned).call_once(|| log!(WARN, "UCX goes without RDMA: {error}"));
                (worker, Some(error))
            }
            other => (other?, None),
        };
        let link = UcxLink::new(worker, rdma_failure, Staging::new(self.staging.clone()));
        let params = link.params()?;
        Ok((Box::new(link), params))
    }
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
