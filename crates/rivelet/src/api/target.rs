use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use rivelet_blob::{Address, DialPoint, DialProtocol, Incarnation};

use crate::proto::error::{Error, ErrorKind};

/// Where to connect: `host:port`, a socket address, an [`Address`] or the text of one.
///
/// Converting text never fails; `connect` reports what was wrong with it. Parse it to learn sooner.
#[derive(Clone, Debug)]
pub struct Target(pub(super) Result<Points, Error>);

#[derive(Clone, Debug)]
pub(super) struct Points {
    points: Vec<DialPoint>,
    pub(super) expected: Option<Incarnation>,
}

impl Points {
    pub(super) fn name(&self) -> String {
        Vec::from_iter(self.points.iter().map(DialPoint::to_string)).join(" or ")
    }

    /// The addresses, if no name has to be looked up.
    pub(super) fn numeric(&self) -> Option<Vec<SocketAddr>> {
        self.points
            .iter()
            .map(|point| {
                Some(SocketAddr::new(
                    point.host().parse::<IpAddr>().ok()?,
                    point.port(),
                ))
            })
            .collect()
    }

    /// Looks every name up, which may block. It fails only if none gives an address.
    pub(super) fn resolve(&self) -> Result<Vec<SocketAddr>, Error> {
        let (mut addresses, mut failure) = (Vec::new(), None);
        for point in &self.points {
            match resolve(point) {
                Ok(found) => addresses.extend(found),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure
            .filter(|_| addresses.is_empty())
            .map_or(Ok(addresses), Err)
    }
}

pub(super) fn resolve(point: &DialPoint) -> Result<Vec<SocketAddr>, Error> {
    let found = (point.host(), point.port()).to_socket_addrs();
    found.map(Vec::from_iter).map_err(|error| {
        Error::new(
            ErrorKind::Unreachable,
            format!("the name {} is unknown: {error}", point.host()),
        )
    })
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // The text of an address has no colon, and all of ours begin alike.
        let target = if !text.contains(':') && text.to_ascii_lowercase().contains("rivelet-") {
            Self::from(text.parse::<Address>()?)
        } else {
            Self::from(text.parse::<DialPoint>()?)
        };
        target.0.map(|points| Self(Ok(points)))
    }
}

impl From<&str> for Target {
    fn from(text: &str) -> Self {
        text.parse().unwrap_or_else(|error| Self(Err(error)))
    }
}

impl From<&String> for Target {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<String> for Target {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<DialPoint> for Target {
    fn from(point: DialPoint) -> Self {
        Self(Ok(Points {
            points: vec![point],
            expected: None,
        }))
    }
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        DialPoint::from(address).into()
    }
}

impl From<&Address> for Target {
    fn from(address: &Address) -> Self {
        let points = Vec::from_iter(
            address
                .dial_points()
                .iter()
                .filter(|point| point.protocol() == DialProtocol::Tcp)
                .cloned(),
        );
        if points.is_empty() {
            return Self(Err(Error::new(
                ErrorKind::Incompatible,
                "the address can be dialled only in ways that this release does not know; upgrade rivelet",
            )));
        }
        Self(Ok(Points {
            points,
            expected: Some(address.incarnation()),
        }))
    }
}

impl From<Address> for Target {
    fn from(address: Address) -> Self {
        (&address).into()
    }
}
