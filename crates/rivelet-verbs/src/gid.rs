use rdma_mummy_sys::{ibv_gid, ibv_gid_entry};
use rivelet_blob::{Gid, GidType};

/// The GID as C's type.
pub fn gid_as_raw(gid: Gid) -> ibv_gid {
    ibv_gid { raw: gid.octets() }
}

/// A GID from C's type.
pub fn gid_from_raw(raw: ibv_gid) -> Gid {
    // SAFETY: both of the union's fields are 16 plain bytes.
    Gid::from_octets(unsafe { raw.raw })
}

/// An entry of a port's GID table. The table has holes, and its indexes differ between hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub(crate) index: u32,
    pub(crate) port: u8,
    pub(crate) gid: Gid,
    pub(crate) kind: GidType,
    pub(crate) netdev_index: Option<u32>,
    pub(crate) netdev_name: Option<String>,
}

impl GidEntry {
    pub(crate) fn from_raw(raw: &ibv_gid_entry) -> Self {
        let netdev_index = Some(raw.ndev_ifindex).filter(|&index| index != 0);
        let name = netdev_index.and_then(|index| nix::net::if_::if_indextoname(index).ok());
        Self {
            index: raw.gid_index,
            port: raw.port_num as u8,
            gid: gid_from_raw(raw.gid),
            kind: raw.gid_type.into(),
            netdev_index,
            netdev_name: name
                .map(|name| name.to_string_lossy().into_owned())
                .filter(|name| !name.is_empty()),
        }
    }

    /// Its place in the table.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The number of its port.
    pub fn port(&self) -> u8 {
        self.port
    }

    /// The GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The kind of network that it is on.
    pub fn gid_type(&self) -> GidType {
        self.kind
    }

    /// The index of the network interface that a RoCE GID belongs to.
    pub fn netdev_index(&self) -> Option<u32> {
        self.netdev_index
    }

    /// That interface's name, if it is visible in this network namespace.
    pub fn netdev_name(&self) -> Option<&str> {
        self.netdev_name.as_deref()
    }
}
