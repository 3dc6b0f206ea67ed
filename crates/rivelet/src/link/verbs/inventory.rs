//! The ports that an endpoint may use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rivelet_core::sysfs::RdmaDevice;
use rivelet_proto::{Error, ErrorKind};
use rivelet_verbs::{Device, Domain, Port};

use super::link_error;

/// A crowd of connections shares one look at the ports for this long.
const FRESH: Duration = Duration::from_secs(1);

/// A port that could carry traffic.
pub(super) struct LocalPort {
    pub(super) port: Port,
    /// Whether it is on a NUMA node on which this process may run.
    pub(super) is_near: bool,
    /// Its network interfaces. On InfiniBand those are IPoIB's, which no GID names.
    pub(super) interfaces: Vec<String>,
}

struct Snapshot {
    taken: Instant,
    ports: Arc<[LocalPort]>,
    /// Keeps the cards open, since opening one takes milliseconds.
    _cards: Vec<Domain>,
}

pub(super) struct Inventory {
    /// Those of the only devices, ports or network interfaces to use, unless it is empty.
    wanted: Vec<String>,
    last: Mutex<Option<Snapshot>>,
}

impl Inventory {
    pub(super) fn new(wanted: Vec<String>) -> Self {
        Self {
            wanted,
            last: Mutex::new(None),
        }
    }

    /// At least one.
    pub(super) fn ports(&self) -> Result<Arc<[LocalPort]>, Error> {
        let mut last = self.last.lock();
        if let Some(last) = last.as_ref().filter(|it| it.taken.elapsed() < FRESH) {
            return Ok(last.ports.clone());
        }
        let _open_meanwhile = last.take();
        Ok(last.insert(self.look()?).ports.clone())
    }

    fn look(&self) -> Result<Snapshot, Error> {
        let names = Device::names().map_err(link_error)?;
        let wanted = &self.wanted;
        let device_of = |name: &String| name.split(':').next().unwrap_or_default().to_owned();
        let devices = Vec::from_iter(wanted.iter().map(device_of));
        // Only an interface's name makes it necessary to open the others.
        let is_any = devices.is_empty() || devices.iter().any(|it| !names.contains(it));
        let (mut working, mut cards, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for name in names.iter().filter(|it| is_any || devices.contains(it)) {
            let (domain, ports) = match ports_of(name) {
                Ok(found) => found,
                Err(error) => {
                    faults.push(error);
                    continue;
                }
            };
            let before = working.len();
            for local in (ports.into_iter())
                .filter(|it| wanted.is_empty() || wanted.iter().any(|name| it.is_named(name)))
            {
                match domain.device().check_connectable().and(local.port.check()) {
                    Ok(()) => working.push(local),
                    Err(error) => faults.push(error),
                }
            }
            // A software device opens quickly, and cannot be removed while it is open.
            if working.len() > before && !RdmaDevice::named(name).is_software() {
                cards.push(domain);
            }
        }
        if working.is_empty() {
            let (name, present) = (wanted.join(","), names.join(", "));
            let text = format!(
                "no RDMA device, port or interface is called {name:?}; this machine has {present}"
            );
            let fault = faults.into_iter().next().map(link_error);
            return Err(fault.unwrap_or(Error::new(ErrorKind::NoRoute, text)));
        }
        // Among equals, each process begins with another.
        let first = std::process::id() as usize % working.len();
        working.rotate_left(first);
        Ok(Snapshot {
            taken: Instant::now(),
            ports: working.into(),
            _cards: cards,
        })
    }
}

fn ports_of(name: &str) -> Result<(Domain, Vec<LocalPort>), rivelet_verbs::Error> {
    let (domain, card) = (Domain::shared_on(name)?, RdmaDevice::named(name));
    let (is_near, interfaces) = (card.is_near(), card.interfaces());
    let describe = |port: Port| {
        let of_card = interfaces.iter().filter(|it| it.1 == port.number());
        let of_gids = port.gids().iter().filter_map(|it| it.netdev_name());
        LocalPort {
            interfaces: (of_card.map(|it| &*it.0).chain(of_gids).map(str::to_owned)).collect(),
            is_near,
            port,
        }
    };
    let ports = domain.device().ports()?.into_iter().map(describe).collect();
    Ok((domain, ports))
}

impl LocalPort {
    fn is_named(&self, name: &str) -> bool {
        name == self.port.device_name()
            || name == self.port.name()
            || self.interfaces.iter().any(|it| it == name)
    }
}
