//! The pairs of network interfaces on which a connection can have rails. All of it is too slow for the lock.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use if_addrs::IfAddr;
use rivelet_proto::handshake::{MAX_ADDRESSES_EACH, MAX_INTERFACES};

use super::os;

/// The most paths that a dialler tries, beside the one that it dialled.
const MAX_PATHS: usize = 15;

/// A way to reach a listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Via {
    pub(crate) peer: SocketAddr,
    /// The interface to leave by, unless that is left to the kernel.
    pub(crate) interface: Option<String>,
    /// Whether it shares an interface with an earlier one, and so helps only after a failure.
    pub(crate) is_spare: bool,
}

/// An address of this host.
struct Own {
    interface: String,
    ip: IpAddr,
    prefix: u8,
    can_be_rail: bool,
}

impl Own {
    fn is_on_link(&self, ip: IpAddr) -> bool {
        let shared_bits = match (self.ip, ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix.into()
    }
}

/// A bridge that has no card among its ports leads only to this host's containers.
fn is_container_bridge(name: &str) -> bool {
    let ports = Path::new("/sys/class/net").join(name).join("brif");
    ports.read_dir().is_ok_and(|ports| {
        let is_card = |port: &Path| port.join("device").exists() || port.join("bonding").exists();
        let mut ports = ports.flatten();
        !ports.any(|it| is_card(&Path::new("/sys/class/net").join(it.file_name())))
    })
}

/// With `devices`, only those that it names can be rails. A host that cannot list any has no further rails.
fn own_addresses(devices: &[String]) -> Vec<Own> {
    let describe = |it: if_addrs::Interface| Own {
        ip: it.ip(),
        prefix: match &it.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        can_be_rail: !it.is_loopback()
            && !it.is_link_local()
            && match devices {
                [] => !is_container_bridge(&it.name),
                named => named.contains(&it.name),
            },
        interface: it.name,
    };
    Vec::from_iter(if_addrs::get_if_addrs().into_iter().flatten().map(describe))
}

/// The addresses at which a listener takes rails, by interface. They are those of `offered`, if it has any.
pub(crate) fn of_listener(
    bound: SocketAddr,
    offered: Option<&[SocketAddr]>,
    devices: &[String],
) -> Vec<Vec<SocketAddr>> {
    if !bound.ip().is_unspecified() {
        return Vec::new();
    }
    let mut own = own_addresses(devices);
    own.retain(|it| {
        it.can_be_rail
            && (it.ip.is_ipv4() || bound.is_ipv6())
            && offered.is_none_or(|offered| offered.iter().any(|point| point.ip() == it.ip))
    });
    own.sort_by(|a, b| (&a.interface, a.ip).cmp(&(&b.interface, b.ip)));
    let addresses = |of_one: &[Own]| {
        let of_one = of_one.iter().take(MAX_ADDRESSES_EACH);
        Vec::from_iter(of_one.map(|it| SocketAddr::new(it.ip, bound.port())))
    };
    let interfaces = own.chunk_by(|a, b| a.interface == b.interface);
    Vec::from_iter(interfaces.take(MAX_INTERFACES).map(addresses))
}

/// The further paths to a listener that was `dialled` from `local`, and has those `interfaces`.
pub(crate) fn further_paths(
    (local, dialled): (IpAddr, SocketAddr),
    interfaces: &[Vec<SocketAddr>],
    devices: &[String],
) -> Vec<Via> {
    let source_for = |peer| Some(os::source_for(peer).ok()?.ip());
    pair(
        (local, dialled),
        interfaces,
        &own_addresses(devices),
        source_for,
    )
}

fn pair(
    (local, dialled): (IpAddr, SocketAddr),
    interfaces: &[Vec<SocketAddr>],
    own: &[Own],
    source_for: impl Fn(SocketAddr) -> Option<IpAddr>,
) -> Vec<Via> {
    // Behind a NAT or a relay, the listener's own addresses would lead to somebody else.
    let Some(first_far) = interfaces.iter().position(|it| it.contains(&dialled)) else {
        return Vec::new();
    };
    let with_ip = |ip| own.iter().find(|it| it.ip == ip);
    let first = (with_ip(local).map_or("", |it| &it.interface), first_far);
    let mut found = Vec::<((&str, usize), Via)>::new();
    for (far, addresses) in interfaces.iter().enumerate() {
        let is_elsewhere =
            |it: &&SocketAddr| it.port() == dialled.port() && with_ip(it.ip()).is_none();
        for &peer in addresses.iter().filter(is_elsewhere) {
            let on_link = Vec::from_iter(own.iter().filter(|it| it.is_on_link(peer.ip())));
            let routed = on_link.is_empty().then(|| with_ip(source_for(peer)?));
            for near in
                (on_link.iter().copied().chain(routed.flatten())).filter(|it| it.can_be_rail)
            {
                let ends = (&*near.interface, far);
                if ends != first && found.iter().all(|it| it.0 != ends) {
                    let via = Via {
                        peer,
                        interface: routed.is_none().then(|| near.interface.clone()),
                        is_spare: true,
                    };
                    found.push((ends, via));
                }
            }
        }
    }
    // A route may be only the default one, so pairs on one link have the first choice of interfaces.
    found.sort_by_key(|it| it.1.interface.is_none());
    let mut taken = vec![first];
    for (ends, via) in &mut found {
        via.is_spare = taken.iter().any(|it| it.0 == ends.0 || it.1 == ends.1);
        taken.extend((!via.is_spare).then_some(*ends));
    }
    found.sort_by_key(|it| it.1.is_spare);
    Vec::from_iter(found.into_iter().take(MAX_PATHS).map(|it| it.1))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The dialler's first address has the default route, and has dialled 10.0.0.2.
    fn paths(own: &[(&str, &str)], listener: &[&[&str]]) -> Vec<String> {
        let own = Vec::from_iter(own.iter().map(|&(interface, ip)| Own {
            interface: interface.to_owned(),
            ip: ip.parse().unwrap(),
            prefix: 24,
            can_be_rail: !ip.starts_with("127."),
        }));
        let at = |ip: &&str| SocketAddr::new(ip.parse().unwrap(), 9);
        let listener = Vec::from_iter(listener.iter().map(|it| it.iter().map(at).collect()));
        let ends = (own[0].ip, at(&"10.0.0.2"));
        let found = pair(ends, &listener, &own, |_| Some(own[0].ip));
        Vec::from_iter(found.iter().map(|it| {
            let spare = if it.is_spare { " spare" } else { "" };
            let interface = it.interface.as_deref().unwrap_or("routed");
            format!("{interface} {}{spare}", it.peer.ip())
        }))
    }

    const TWO_CARDS: &[(&str, &str)] = &[("a", "10.0.0.1"), ("b", "10.0.1.1")];

    #[test]
    fn each_further_pair_of_cards_is_one_rail() {
        let listener: &[&[&str]] = &[&["10.0.0.2", "10.0.0.3"], &["10.0.1.2", "10.0.1.3"]];
        assert_eq!(paths(TWO_CARDS, listener), ["b 10.0.1.2"]);
    }

    #[test]
    fn cards_on_one_subnet_pair_up_and_the_crossings_are_spare() {
        let own = [("a", "10.0.0.1"), ("b", "10.0.0.11")];
        assert_eq!(
            paths(&own, &[&["10.0.0.2"], &["10.0.0.12"]]),
            ["b 10.0.0.12", "b 10.0.0.2 spare", "a 10.0.0.12 spare"]
        );
    }

    #[test]
    fn address_that_only_the_default_route_reaches_is_spare() {
        let listener: &[&[&str]] = &[&["10.0.0.2"], &["172.17.0.1"]];
        assert_eq!(paths(TWO_CARDS, listener), ["routed 172.17.0.1 spare"]);
    }

    #[test]
    fn listener_cannot_send_the_dialler_to_its_own_host_or_past_a_nat() {
        let own = [("a", "10.0.0.1"), ("b", "172.17.0.1"), ("lo", "127.0.0.1")];
        let listener: &[&[&str]] = &[&["10.0.0.2"], &["172.17.0.1"], &["127.0.0.2"]];
        assert_eq!(paths(&own, listener), [""; 0]);
        assert_eq!(paths(TWO_CARDS, &[&["10.9.0.2"], &["10.0.1.2"]]), [""; 0]);
    }
}
