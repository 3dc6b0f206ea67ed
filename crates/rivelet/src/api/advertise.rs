//! The address that a listener gives out.

use std::net::{IpAddr, SocketAddr};

use rivelet_blob::{Address, DialPoint, DialProtocol, Incarnation};
use rivelet_proto::{Error, ErrorKind};

use crate::link::os::io_error;

/// Each of `points` for each of `protocols`, as far as an address has room.
pub(super) fn address(
    incarnation: Incarnation,
    mut points: Vec<DialPoint>,
    protocols: &[DialProtocol],
) -> Result<Address, Error> {
    if protocols.len() > 1 {
        points.truncate(Address::MAX_DIAL_POINTS / protocols.len());
    }
    let mut all = Vec::new();
    for &protocol in protocols {
        all.extend(points.iter().map(|it| it.clone().with_protocol(protocol)));
    }
    Ok(Address::new(incarnation, all)?)
}

/// The points that were `given`, with port 0 filled in, or else those at which `bound` can be reached.
pub(super) fn points(bound: SocketAddr, given: Vec<DialPoint>) -> Result<Vec<DialPoint>, Error> {
    if !given.is_empty() {
        let with_port = |point: DialPoint| {
            if point.port() == 0 {
                DialPoint::new(point.host(), bound.port())
            } else {
                Ok(point)
            }
        };
        return Ok(given.into_iter().map(with_port).collect::<Result<_, _>>()?);
    }
    if !bound.ip().is_unspecified() {
        return Ok(vec![bound.into()]);
    }
    let interfaces =
        if_addrs::get_if_addrs().map_err(|error| io_error("list the network interfaces", error))?;
    let up = interfaces
        .iter()
        .filter(|interface| interface.is_oper_up() || interface.is_loopback());
    let points = usable(bound, up.map(if_addrs::Interface::ip));
    if points.is_empty() {
        let text = format!("no network interface is up, so nothing could reach {bound}");
        return Err(Error::new(ErrorKind::Io, text));
    }
    Ok(points)
}

/// The addresses at which a wildcard listener can be reached. Loopback is of use only on this host,
/// so it comes last, and a link-local address means nothing without the dialler's own interface.
fn usable(wildcard: SocketAddr, addresses: impl Iterator<Item = IpAddr>) -> Vec<DialPoint> {
    let mut usable = Vec::from_iter(addresses.filter(|address| match address {
        IpAddr::V4(v4) => !v4.is_link_local(),
        IpAddr::V6(v6) => wildcard.is_ipv6() && !v6.is_unicast_link_local(),
    }));
    usable.sort_by_key(|address| (address.is_loopback(), address.is_ipv6()));
    usable.truncate(Address::MAX_DIAL_POINTS);
    usable
        .into_iter()
        .map(|address| SocketAddr::new(address, wildcard.port()).into())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcard_advertises_each_usable_address_with_loopback_last() {
        let host = [
            "127.0.0.1",
            "::1",
            "2001:db8::1",
            "fe80::1",
            "169.254.0.9",
            "192.0.2.1",
        ];
        let advertised = |wildcard: &str| {
            let points = usable(
                wildcard.parse().unwrap(),
                host.iter().map(|text| text.parse().unwrap()),
            );
            Vec::from_iter(points.iter().map(DialPoint::to_string))
        };
        assert_eq!(advertised("0.0.0.0:9"), ["192.0.2.1:9", "127.0.0.1:9"]);
        assert_eq!(
            advertised("[::]:9"),
            ["192.0.2.1:9", "[2001:db8::1]:9", "127.0.0.1:9", "[::1]:9"]
        );
    }
}
