//! Choosing GIDs and an MTU for a pair of ports.
//!
//! Each side chooses alone, from its own port and the other's summary, so the ranking must give the
//! same pair from either end.

use std::cmp::Reverse;
use std::net::Ipv6Addr;

use crate::{AddressAttributes, Error, Gid, GidEntry, GidType, GlobalRoute, LinkLayer, Mtu, Port};

/// What a peer must know of a port to find a path to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortSummary {
    pub(crate) link_layer: LinkLayer,
    pub(crate) lid: u16,
    pub(crate) mtu: Mtu,
    pub(crate) gids: Vec<(Gid, GidType)>,
    pub(crate) needs_global_route: bool,
}

impl PortSummary {
    /// From what a peer has said. Only the first 256 GIDs are kept, which is all that a route can index.
    pub fn new(
        link_layer: LinkLayer,
        lid: u16,
        mtu: Mtu,
        gids: impl IntoIterator<Item = (Gid, GidType)>,
    ) -> Self {
        Self {
            link_layer,
            lid,
            mtu,
            gids: gids
                .into_iter()
                .take(256)
                .filter(|entry| !entry.0.is_zero())
                .collect(),
            needs_global_route: false,
        }
    }

    /// Leaves only one GID. A side that overrides the choice offers this, so that its peer agrees.
    #[must_use]
    pub fn with_only(self, entry: &GidEntry) -> Self {
        Self {
            gids: vec![(entry.gid, entry.kind)],
            ..self
        }
    }

    /// Lowers the MTU, for a path whose switches carry less than its ends.
    #[must_use]
    pub fn with_mtu_at_most(self, mtu: Mtu) -> Self {
        Self {
            mtu: self.mtu.min(mtu),
            ..self
        }
    }
}

/// The way from a local port to a peer's.
#[derive(Clone, Debug)]
pub struct Path {
    gid: Option<GidEntry>,
    mtu: Mtu,
    attributes: AddressAttributes,
}

impl Path {
    /// The local GID. Within one InfiniBand subnet only virtual functions need one.
    pub fn gid(&self) -> Option<&GidEntry> {
        self.gid.as_ref()
    }

    /// The smaller of the two ports' MTUs.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// What an address handle or a queue pair needs.
    pub fn attributes(&self) -> AddressAttributes {
        self.attributes
    }
}

/// Two GIDs can talk only if their classes are equal.
#[derive(PartialEq)]
struct GidClass {
    kind: GidType,
    is_ipv4: bool,
    is_link_local: bool,
}

fn class(gid: Gid, kind: GidType) -> GidClass {
    GidClass {
        kind,
        is_ipv4: Ipv6Addr::from(gid).to_ipv4_mapped().is_some(),
        is_link_local: gid.is_link_local(),
    }
}

fn describe(gids: impl Iterator<Item = (Gid, GidType)>) -> String {
    let mut classes = Vec::from_iter(gids.map(|(gid, kind)| {
        let GidClass {
            kind,
            is_ipv4,
            is_link_local,
        } = class(gid, kind);
        format!(
            "{kind} on {}{}",
            if is_link_local { "link-local " } else { "" },
            if is_ipv4 { "IPv4" } else { "IPv6" }
        )
    }));
    classes.sort();
    classes.dedup();
    if classes.is_empty() {
        "none".to_owned()
    } else {
        classes.join(" and ")
    }
}

/// Higher is better: RoCE v2, a routable address, IPv4, then the likeliest to share a subnet.
fn rank(ours: Gid, theirs: Gid, kind: GidType) -> impl Ord {
    let GidClass {
        is_ipv4,
        is_link_local,
        ..
    } = class(ours, kind);
    let [a, b] = [ours, theirs].map(|gid| u128::from_be_bytes(gid.octets()));
    (
        kind == GidType::RoceV2,
        !is_link_local,
        is_ipv4,
        (a ^ b).leading_zeros(),
        Reverse((a.min(b), a.max(b))),
    )
}

impl Port {
    /// What to tell a peer.
    pub fn summary(&self) -> PortSummary {
        let gids = self.gids.iter().map(|entry| (entry.gid, entry.kind));
        PortSummary {
            needs_global_route: self.needs_global_route,
            ..PortSummary::new(self.link_layer, self.lid, self.mtu, gids)
        }
    }

    /// Chooses the GIDs and the MTU for a peer's port. `gid_index` overrides the local GID.
    ///
    /// # Errors
    ///
    /// [`Error::LinkLayerMismatch`], [`Error::GidMismatch`], [`Error::UnknownGid`], or as
    /// [`Self::check`].
    pub fn path_to(&self, peer: &PortSummary, gid_index: Option<u32>) -> Result<Path, Error> {
        self.check()?;
        if self.link_layer != peer.link_layer {
            return Err(Error::LinkLayerMismatch(self.link_layer, peer.link_layer));
        }
        let ours = self
            .gids
            .iter()
            .filter(|entry| gid_index.is_none_or(|index| index == entry.index));
        if let Some(index) = gid_index
            && ours.clone().next().is_none()
        {
            return Err(Error::UnknownGid {
                port: self.name(),
                index,
            });
        }
        let pairs = ours
            .clone()
            .flat_map(|entry| peer.gids.iter().map(move |&(gid, kind)| (entry, gid, kind)));
        let is_infiniband = self.link_layer == LinkLayer::InfiniBand;
        let best = pairs
            .filter(|&(entry, gid, kind)| {
                is_infiniband || class(entry.gid, entry.kind) == class(gid, kind)
            })
            .max_by_key(|&(entry, gid, kind)| (rank(entry.gid, gid, kind), Reverse(entry.index)));
        let Some((entry, destination, _)) = best else {
            return Err(Error::GidMismatch {
                ours: describe(ours.map(|entry| (entry.gid, entry.kind))),
                theirs: describe(peer.gids.iter().copied()),
            });
        };

        let mut path = Path {
            gid: None,
            mtu: self.mtu.min(peer.mtu),
            attributes: AddressAttributes::new(self.number, peer.lid)?,
        };
        let same_subnet = entry.gid.octets()[..8] == destination.octets()[..8];
        let is_needed = self.needs_global_route || peer.needs_global_route;
        if !is_infiniband || !same_subnet || is_needed || gid_index.is_some() {
            path.attributes = path
                .attributes
                .with_global_route(GlobalRoute::new(destination, entry.index)?);
            path.gid = Some(entry.clone());
        }
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GidType::{InfiniBand, RoceV1, RoceV2};
    use crate::PortState;

    fn port(gids: &[(u32, &str, GidType)]) -> Port {
        let entry = |&(index, gid, kind): &(u32, &str, GidType)| GidEntry {
            index,
            port: 1,
            gid: gid.parse().unwrap(),
            kind,
            netdev_index: None,
            netdev_name: None,
        };
        let link_layer = if gids[0].2 == InfiniBand {
            LinkLayer::InfiniBand
        } else {
            LinkLayer::Ethernet
        };
        Port {
            device: "card".into(),
            number: 1,
            state: PortState::Active,
            link_layer,
            lid: 0,
            mtu: Mtu::at_most(4096).unwrap(),
            megabits: 0,
            gids: gids.iter().map(entry).collect(),
            needs_global_route: false,
            partition_keys: 1,
        }
    }

    fn chosen(from: &Port, to: &PortSummary, index: Option<u32>) -> (u32, Gid) {
        let path = from.path_to(to, index).unwrap();
        (
            path.gid().unwrap().index(),
            path.attributes().global_route().unwrap().destination(),
        )
    }

    #[test]
    fn both_ends_choose_routable_roce_v2_on_their_shared_subnet() {
        let a = port(&[
            (0, "fe80::1", RoceV1),
            (1, "fe80::1", RoceV2),
            (2, "192.0.2.1", RoceV1),
            (3, "198.51.100.1", RoceV2),
            (7, "192.0.2.1", RoceV2),
            (8, "2001:db8::1", RoceV2),
        ]);
        let b = port(&[
            (1, "fe80::2", RoceV2),
            (4, "2001:db8::2", RoceV2),
            (5, "192.0.2.2", RoceV2),
            (6, "192.0.2.2", RoceV1),
        ]);
        assert_eq!(
            chosen(&a, &b.summary(), None),
            (7, "192.0.2.2".parse().unwrap())
        );
        assert_eq!(
            chosen(&b, &a.summary(), None),
            (5, "192.0.2.1".parse().unwrap())
        );

        // An override on one side carries the other with it.
        assert_eq!(
            chosen(&a, &b.summary(), Some(8)),
            (8, "2001:db8::2".parse().unwrap())
        );
        assert_eq!(chosen(&b, &a.summary().with_only(&a.gids[5]), None).0, 4);
        assert!(matches!(
            a.path_to(&b.summary(), Some(4)),
            Err(Error::UnknownGid { index: 4, .. })
        ));
        assert_eq!(
            a.path_to(
                &b.summary().with_mtu_at_most(Mtu::at_most(1500).unwrap()),
                None
            )
            .unwrap()
            .mtu()
            .bytes(),
            1024
        );
    }

    #[test]
    fn mismatch_says_what_each_side_has() {
        let ours = port(&[(0, "fe80::1", RoceV2), (1, "192.0.2.1", RoceV2)]);
        let error = ours
            .path_to(
                &port(&[
                    (0, "192.0.2.2", RoceV1),
                    (1, "2001:db8::2", GidType::from(9)),
                ])
                .summary(),
                None,
            )
            .unwrap_err();
        let expected = "this side has RoCE v2 on IPv4 and RoCE v2 on link-local IPv6, and the peer RoCE v1 on IPv4 and unknown 9 on IPv6";
        assert!(error.to_string().ends_with(expected), "{error}");
        assert!(matches!(
            ours.path_to(&port(&[(0, "fe80::2", InfiniBand)]).summary(), None),
            Err(Error::LinkLayerMismatch(..))
        ));
    }

    #[test]
    fn virtual_function_has_a_global_route_both_ways() {
        let raw = rdma_mummy_sys::ibv_port_attr {
            state: 4,
            flags: 1,
            ..crate::sys::zeroed()
        };
        let gids = port(&[(0, "fe80::1", InfiniBand)]).gids;
        let function = Port::from_raw("card", 1, &raw, gids);
        let other = port(&[(0, "fe80::2", InfiniBand)]);
        let sent = crate::PairAddress::new(function.summary(), 1, 1)
            .unwrap()
            .to_bytes();
        let received = crate::PairAddress::from_bytes(&sent).unwrap();
        assert_eq!(
            chosen(&function, &other.summary(), None).1,
            other.gids[0].gid
        );
        assert_eq!(
            chosen(&other, received.port(), None).1,
            function.gids[0].gid
        );
    }

    #[test]
    fn infiniband_needs_a_global_route_only_between_subnets() {
        let ours = port(&[(0, "fe80::1", InfiniBand)]);
        let near = ours
            .path_to(
                &Port {
                    lid: 7,
                    ..port(&[(0, "fe80::2", InfiniBand)])
                }
                .summary(),
                None,
            )
            .unwrap();
        assert_eq!(
            (
                near.gid(),
                near.attributes().as_raw().dlid,
                near.attributes().global_route()
            ),
            (None, 7, None)
        );
        assert_eq!(
            chosen(
                &ours,
                &port(&[(0, "fec0:0:0:1::2", InfiniBand)]).summary(),
                None
            )
            .0,
            0
        );
    }
}
