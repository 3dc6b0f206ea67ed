//! Which routes an endpoint can offer, and opening its half of one.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use super::Routed;
use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::Route;
use crate::proto::path::{Path, Skipped, Transport};

const UCX: &str = "ucx";
const UCX_ON_TCP: &str = "ucx-tcp";
const VERBS: &str = "verbs";

/// Where a fabric's traffic goes, apart from the address that is dialled.
#[derive(Clone, Debug, Default)]
pub(crate) struct FabricSettings {
    pub(crate) device: Option<String>,
    pub(crate) gid_index: Option<u8>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
}

pub(crate) struct Fabrics {
    transports: Vec<Transport>,
    #[cfg_attr(not(any(feature = "ucx", feature = "verbs")), expect(dead_code))]
    settings: FabricSettings,
    #[cfg(feature = "ucx")]
    ucx: super::ucx::Contexts,
    /// Bytes that are parked for peers that may still touch them, and the most that may be.
    pub(crate) parked: usize,
    max_pinned: usize,
    warned: bool,
}

impl Fabrics {
    pub(crate) fn new(
        transports: Vec<Transport>,
        settings: FabricSettings,
        max_pinned: usize,
    ) -> Self {
        Self {
            transports,
            settings,
            #[cfg(feature = "ucx")]
            ucx: Default::default(),
            parked: 0,
            max_pinned,
            warned: false,
        }
    }

    /// The routes to try, best first, and the allowed transports that have none.
    pub(crate) fn routes(&self, dialled: Transport) -> (Vec<Route>, Vec<Skipped>) {
        let (mut routes, mut unavailable) = (Vec::new(), Vec::new());
        for &transport in &self.transports {
            let names: Result<&[&str], _> = match transport {
                Transport::Ucx if !cfg!(feature = "ucx") => Err("built without the `ucx` feature"),
                // UCX's own TCP transport is slower than a plain socket, so it is the last resort.
                Transport::Ucx if self.transports.len() == 1 => Ok(&[UCX, UCX_ON_TCP]),
                Transport::Ucx => Ok(&[UCX]),
                Transport::Tcp if dialled != transport => {
                    Err("the connection was dialled over rudp")
                }
                Transport::Rudp if dialled != transport => {
                    Err("the connection was dialled over tcp")
                }
                Transport::Tcp => Ok(&["tcp"]),
                Transport::Rudp => Ok(&["rudp"]),
                Transport::Verbs if rdma_ports().is_empty() => Err("no RDMA device"),
                Transport::Verbs if !cfg!(feature = "verbs") => {
                    Err("built without the `verbs` feature")
                }
                Transport::Verbs => Ok(&[VERBS]),
            };
            match names {
                Ok(names) => routes.extend(names.iter().map(|name| Route {
                    name,
                    transport,
                    is_dialled: transport == dialled,
                })),
                Err(reason) => unavailable.push(Skipped {
                    transport,
                    by_peer: false,
                    reason: reason.to_owned(),
                }),
            }
        }
        (routes, unavailable)
    }

    /// Makes this side's half of a route, and describes it for the peer.
    #[cfg_attr(not(any(feature = "ucx", feature = "verbs")), expect(unused_variables))]
    pub(super) fn open(
        &mut self,
        route: &str,
        local: IpAddr,
    ) -> Result<(Box<dyn Routed>, Vec<u8>), Error> {
        if self.parked >= self.max_pinned {
            let text = format!(
                "{} bytes are held for peers that stopped answering, and the pinned limit is {}",
                self.parked, self.max_pinned
            );
            return Err(Error::new(ErrorKind::Limit, text));
        }
        match route {
            #[cfg(feature = "ucx")]
            UCX | UCX_ON_TCP => {
                use super::ucx::Reach;

                // On an RDMA device UCX pins far more than an ordinary user may, and one port that
                // it cannot use costs it shared memory too. So verbs has the device where it can.
                let reach = match route {
                    UCX_ON_TCP => Reach::Tcp,
                    _ if self.transports.contains(&Transport::Verbs) => Reach::SharedMemory,
                    _ => Reach::SharedMemoryOrRdma,
                };
                self.ucx.open(reach, local, &self.settings)
            }
            #[cfg(feature = "verbs")]
            VERBS => super::verbs::open(local, &self.settings),
            _ => Err(Error::new(
                ErrorKind::NoRoute,
                "this build has no link for it",
            )),
        }
    }

    /// How many transports that this side prefers to the path's were skipped.
    pub(crate) fn fallbacks(&self, path: &Path) -> usize {
        let is_skipped = |transport| {
            path.skipped
                .iter()
                .any(|skipped| skipped.transport == transport)
        };
        let preferred = self
            .transports
            .iter()
            .take_while(|&&transport| transport != path.transport());
        preferred
            .filter(|&&transport| is_skipped(transport))
            .count()
    }

    /// Warns, once, of a connection that runs on a socket although this host has RDMA.
    pub(super) fn note_fallback(&mut self, skipped: &[Skipped]) {
        let is_fabric =
            |skipped: &&Skipped| matches!(skipped.transport, Transport::Ucx | Transport::Verbs);
        let reasons = Vec::from_iter(skipped.iter().filter(is_fabric).map(Skipped::to_string));
        if !self.warned && !reasons.is_empty() && !rdma_ports().is_empty() {
            self.warned = true;
            tracing::warn!(
                "this host has an RDMA device, but a connection does not use it: {}",
                reasons.join("; ")
            );
        }
    }
}

/// What the whole process has pinned for verbs.
pub(crate) fn pinned_bytes() -> u64 {
    #[cfg(feature = "verbs")]
    return rivelet_verbs::pinned_bytes();
    #[cfg(not(feature = "verbs"))]
    0
}

/// The inode of the network namespace in which this thread makes its links.
pub(crate) fn network_namespace() -> Option<u64> {
    Some(fs::metadata("/proc/thread-self/ns/net").ok()?.ino())
}

/// Every RDMA port of this host, as `device:port`.
pub(super) fn rdma_ports() -> Vec<String> {
    let list = |path| fs::read_dir(path).into_iter().flatten().flatten();
    let ports = list("/sys/class/infiniband".into()).flat_map(|device: fs::DirEntry| {
        let ports = list(device.path().join("ports"));
        ports.map(move |port| {
            format!(
                "{}:{}",
                device.file_name().display(),
                port.file_name().display()
            )
        })
    });
    ports.collect()
}

/// The name of the network interface that has `address`.
#[cfg(feature = "ucx")]
pub(super) fn interface_of(address: IpAddr) -> Result<String, Error> {
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|error| Error::io("list the network interfaces", error))?;
    let has_it = |interface: &if_addrs::Interface| {
        interface.ip() == address || (interface.is_loopback() && address.is_loopback())
    };
    let found = interfaces
        .into_iter()
        .find(has_it)
        .map(|interface| interface.name);
    found.ok_or_else(|| {
        Error::new(
            ErrorKind::NoRoute,
            format!("no network interface has the address {address}"),
        )
    })
}
