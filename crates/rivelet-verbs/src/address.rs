//! Where packets go: the attributes of an address handle.

use rdma_mummy_sys::{ibv_ah_attr, ibv_global_route};

use crate::error::in_range;
use crate::{Error, Gid, gid_as_raw};

/// The global route header, which RoCE always needs and InfiniBand needs between subnets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalRoute {
    destination: Gid,
    source_index: u8,
    flow_label: u32,
    hop_limit: u8,
    traffic_class: u8,
}

impl GlobalRoute {
    /// From the GID at `source_index` of the local table, which is at most 255. The hop limit is
    /// 64, and the flow label and traffic class are 0.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] for a larger index.
    pub fn new(destination: Gid, source_index: u32) -> Result<Self, Error> {
        let source_index = in_range("source GID index", source_index, 0, u8::MAX.into())?;
        Ok(Self {
            destination,
            source_index,
            flow_label: 0,
            hop_limit: 64,
            traffic_class: 0,
        })
    }

    /// Sets the flow label, which has 20 bits. Switches use it to spread flows over their links.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] for more.
    pub fn with_flow_label(self, label: u32) -> Result<Self, Error> {
        Ok(Self {
            flow_label: in_range("flow label", label, 0, (1 << 20) - 1)?,
            ..self
        })
    }

    /// Sets how many routers a packet may cross.
    #[must_use]
    pub fn with_hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }

    /// Sets the traffic class, which on RoCE v2 holds the DSCP and ECN bits.
    #[must_use]
    pub fn with_traffic_class(self, traffic_class: u8) -> Self {
        Self {
            traffic_class,
            ..self
        }
    }

    /// The peer's GID.
    pub fn destination(&self) -> Gid {
        self.destination
    }
}

/// How to reach one peer port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressAttributes {
    port: u8,
    lid: u16,
    service_level: u8,
    global: Option<GlobalRoute>,
}

impl AddressAttributes {
    /// From the local port with this number, which starts at 1, to the peer's LID, which is 0 on Ethernet.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] for port 0.
    pub fn new(port: u8, destination_lid: u16) -> Result<Self, Error> {
        Ok(Self {
            port: in_range("port", port.into(), 1, u8::MAX.into())?,
            lid: destination_lid,
            service_level: 0,
            global: None,
        })
    }

    /// Sets the service level, from 0 to 15.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] for more.
    pub fn with_service_level(self, level: u8) -> Result<Self, Error> {
        Ok(Self {
            service_level: in_range("service level", level.into(), 0, 15)?,
            ..self
        })
    }

    /// Adds or replaces the global route header.
    #[must_use]
    pub fn with_global_route(self, route: GlobalRoute) -> Self {
        Self {
            global: Some(route),
            ..self
        }
    }

    /// The global route header, if there is one.
    pub fn global_route(&self) -> Option<GlobalRoute> {
        self.global
    }

    /// C's form.
    pub fn as_raw(&self) -> ibv_ah_attr {
        let none = GlobalRoute {
            destination: Gid::default(),
            source_index: 0,
            flow_label: 0,
            hop_limit: 0,
            traffic_class: 0,
        };
        let GlobalRoute {
            destination,
            source_index,
            flow_label,
            hop_limit,
            traffic_class,
        } = self.global.unwrap_or(none);
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: gid_as_raw(destination),
                flow_label,
                sgid_index: source_index,
                hop_limit,
                traffic_class,
            },
            dlid: self.lid,
            sl: self.service_level,
            src_path_bits: 0,
            static_rate: 0,
            is_global: self.global.is_some().into(),
            port_num: self.port,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Mtu, gid_from_raw};

    #[test]
    fn every_field_reaches_the_c_form() {
        let gid = "2001:db8::7".parse().unwrap();
        let plain = AddressAttributes::new(2, 0x1234)
            .unwrap()
            .with_service_level(15)
            .unwrap();
        assert_eq!(plain.as_raw().is_global, 0);
        let route = GlobalRoute::new(gid, 255)
            .unwrap()
            .with_flow_label(0xf_ffff)
            .unwrap()
            .with_hop_limit(9)
            .with_traffic_class(106);
        let ibv_ah_attr {
            grh,
            dlid,
            sl,
            is_global,
            port_num,
            ..
        } = plain.with_global_route(route).as_raw();
        assert_eq!((port_num, dlid, sl, is_global), (2, 0x1234, 15, 1));
        assert_eq!(
            (
                gid_from_raw(grh.dgid),
                grh.sgid_index,
                grh.flow_label,
                grh.hop_limit,
                grh.traffic_class
            ),
            (gid, 255, 0xf_ffff, 9, 106)
        );
    }

    #[test]
    fn values_out_of_range_are_refused() {
        let (attributes, route) = (
            AddressAttributes::new(1, 0).unwrap(),
            GlobalRoute::new(Gid::default(), 0).unwrap(),
        );
        assert_eq!(
            AddressAttributes::new(0, 0).unwrap_err().to_string(),
            "port 0 is not from 1 to 255"
        );
        assert_eq!(
            attributes.with_service_level(16).unwrap_err().to_string(),
            "service level 16 is not from 0 to 15"
        );
        assert!(
            route.with_flow_label(1 << 20).is_err()
                && GlobalRoute::new(Gid::default(), 256).is_err()
        );
        assert!(Mtu::at_most(255).is_err());
        assert_eq!(
            [256, 1500, 4096, 9000].map(|bytes| Mtu::at_most(bytes).unwrap().bytes()),
            [256, 1024, 4096, 4096]
        );
    }
}
