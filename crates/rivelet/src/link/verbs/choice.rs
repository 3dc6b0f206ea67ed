//! Which device and port a connection uses.

use std::net::IpAddr;

use rivelet_verbs::{Device, Error as VerbsError, Gid, Port};

use crate::proto::error::{Error, ErrorKind};

/// Of the working ports that `name` allows, the one that has the dialled link's `local` address, or
/// else the first. A name is that of a device, of a port or of a network interface.
pub(super) fn choose(name: Option<&str>, local: IpAddr) -> Result<(Device, Port), Error> {
    let names = Device::names()?;
    let (mut working, mut fault) = (Vec::new(), None::<VerbsError>);
    for device in names.iter().map(|name| Device::open(name)) {
        match device.and_then(|device| Ok((device.ports()?, device))) {
            Err(error) => _ = fault.get_or_insert(error),
            Ok((ports, device)) => {
                let is_named = |port: &Port, name: &str| {
                    name == device.name()
                        || name == port.name()
                        || port
                            .gids()
                            .iter()
                            .any(|entry| entry.netdev_name() == Some(name))
                };
                for port in ports
                    .into_iter()
                    .filter(|port| name.is_none_or(|name| is_named(port, name)))
                {
                    match port.check() {
                        Ok(()) => working.push((device.clone(), port)),
                        Err(error) => _ = fault.get_or_insert(error),
                    }
                }
            }
        }
    }
    let lacks_address = |(_, port): &(Device, Port)| {
        port.gids()
            .iter()
            .all(|entry| entry.gid() != Gid::from(local))
    };
    working.into_iter().min_by_key(lacks_address).ok_or_else(|| {
        fault.map_or_else(
            || {
                let (name, present) = (name.unwrap_or_default(), names.join(", "));
                Error::new(ErrorKind::NoRoute, format!("no RDMA device, port or interface is called {name:?}; this machine has {present}"))
            },
            Error::from,
        )
    })
}
