use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use rivelet_blob::{Address, DialPoint, DialProtocol, Incarnation};
use rivelet_proto::Error;

use crate::link::providers::Providers;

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
    /// The points to try, in the order of the protocols that `providers` dial with. An address says
    /// which protocol each of its points takes, and a plain host and port may take any.
    pub(super) fn usable_by(self, providers: &Providers) -> Result<Self, Error> {
        let mut points = Vec::new();
        for protocol in providers.dial_protocols() {
            let usable = self
                .points
                .iter()
                .filter(|point| self.expected.is_none() || point.protocol() == protocol);
            points.extend(usable.map(|point| point.clone().with_protocol(protocol)));
        }
        if points.is_empty() {
            let error = providers.no_common_protocol();
            return Err(error.context(format_args!("cannot connect to {}", self.name())));
        }
        Ok(Self { points, ..self })
    }

    pub(super) fn name(&self) -> String {
        let all = Vec::from_iter(self.points.iter().map(DialPoint::to_string));
        let distinct = all
            .iter()
            .enumerate()
            .filter(|(at, name)| !all[..*at].contains(name));
        Vec::from_iter(distinct.map(|(_, name)| name.as_str())).join(" or ")
    }

    /// The destinations that need no lookup, and the points that do, grouped by name and port.
    pub(super) fn split(&self) -> (Vec<(DialProtocol, SocketAddr)>, Vec<Vec<DialPoint>>) {
        let (mut destinations, mut names) = (Vec::new(), Vec::<Vec<DialPoint>>::new());
        for point in &self.points {
            let is_same =
                |other: &DialPoint| (other.host(), other.port()) == (point.host(), point.port());
            if let Some(address) = numeric(point) {
                destinations.push((point.protocol(), address));
            } else if let Some(group) = names.iter_mut().find(|group| is_same(&group[0])) {
                group.push(point.clone());
            } else {
                names.push(vec![point.clone()]);
            }
        }
        (destinations, names)
    }
}

pub(super) fn numeric(point: &DialPoint) -> Option<SocketAddr> {
    let host = point.host().parse::<IpAddr>().ok()?;
    Some(SocketAddr::new(host, point.port()))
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
        Self(Ok(Points {
            points: address.dial_points().to_vec(),
            expected: Some(address.incarnation()),
        }))
    }
}

impl From<Address> for Target {
    fn from(address: Address) -> Self {
        (&address).into()
    }
}
