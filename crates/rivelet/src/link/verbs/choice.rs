//! Which device and port a connection uses.

use std::net::IpAddr;

use rivelet_proto::{Error, ErrorKind};
use rivelet_verbs::{Device, Gid, Port};

use super::link_error;

/// A name is that of a device, of a port or of a network interface.
fn is_named(device: &Device, port: &Port, name: &str) -> bool {
    name == device.name()
        || name == port.name()
        || port.gids().iter().any(|it| it.netdev_name() == Some(name))
}

/// Of the working ports that `name` allows, the one that has the control link's `local` address, or
/// else the first.
pub(super) fn choose(name: Option<&str>, local: IpAddr) -> Result<(Device, Port), Error> {
    let names = Device::names().map_err(link_error)?;
    let (mut working, mut faults) = (Vec::new(), Vec::new());
    for device_name in &names {
        let opened = Device::open(device_name).and_then(|device| Ok((device.ports()?, device)));
        let (mut ports, device) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                faults.push(error);
                continue;
            }
        };
        ports.retain(|port| name.is_none_or(|name| is_named(&device, port, name)));
        for port in ports {
            match port.check() {
                Ok(()) => working.push((device.clone(), port)),
                Err(error) => faults.push(error),
            }
        }
    }
    let lacks_address =
        |(_, port): &(Device, Port)| port.gids().iter().all(|it| it.gid() != Gid::from(local));
    if let Some(best) = working.into_iter().min_by_key(lacks_address) {
        return Ok(best);
    }
    if let Some(fault) = faults.into_iter().next() {
        return Err(link_error(fault));
    }
    let (name, present) = (name.unwrap_or_default(), names.join(", "));
    let text =
        format!("no RDMA device, port or interface is called {name:?}; this machine has {present}");
    Err(Error::new(ErrorKind::NoRoute, text))
}
