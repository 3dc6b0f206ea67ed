//! How a connection's traffic travels.

use std::fmt;
use std::net::SocketAddr;

use rivelet_proto::route::SkippedTransport;

use super::registry::Transport;

/// How a connection's traffic travels, and what was passed over.
///
/// It prints as one line, such as `tcp, encrypted; verbs skipped: no RDMA device`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    lanes: Vec<Lane>,
    skipped: Vec<Skipped>,
}

impl Path {
    /// The names are those of routes that this endpoint offered.
    pub(crate) fn new(
        transport: &str,
        details: Vec<String>,
        privacy: Privacy,
        skipped: Vec<SkippedTransport>,
    ) -> Self {
        let known = |name| Transport::named(name).expect("routes come from the registry");
        let skipped = skipped.into_iter().map(|skipped| Skipped {
            transport: known(skipped.transport),
            cause: skipped,
        });
        Self {
            lanes: vec![Lane::new(known(transport), details, privacy)],
            skipped: skipped.collect(),
        }
    }

    /// The same on other lanes, if there are any.
    pub(crate) fn with_lanes(&self, lanes: Vec<Lane>) -> Self {
        match lanes.is_empty() {
            true => self.clone(),
            false => Self {
                lanes,
                skipped: self.skipped.clone(),
            },
        }
    }

    /// The transport that carries messages.
    pub fn transport(&self) -> Transport {
        self.lanes[0].transport
    }

    /// Whether messages and lent bytes are encrypted. They are not on shared memory, which nobody else
    /// can see; on UCX; or where both sides [trust the network](crate::Builder::trusted_network).
    pub fn is_encrypted(&self) -> bool {
        self.lanes[0].is_encrypted()
    }

    /// The lanes in use. There is always at least one.
    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    /// What either side would have used, and why it could not.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lanes[0].fmt(f)?;
        (self.lanes[1..].iter()).try_for_each(|lane| write!(f, " + {lane}"))?;
        self.skipped
            .iter()
            .try_for_each(|skipped| write!(f, "; {skipped}"))
    }
}

/// What others on the network see of a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Privacy {
    OnThisHost,
    Encrypted,
    EncryptedFabric,
    InTheClear,
}

/// One transport in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    transport: Transport,
    details: Vec<String>,
    privacy: Privacy,
}

impl Lane {
    pub(super) fn new(transport: Transport, details: Vec<String>, privacy: Privacy) -> Self {
        Self {
            transport,
            details,
            privacy,
        }
    }

    /// As [`Path::is_encrypted`].
    pub fn is_encrypted(&self) -> bool {
        matches!(self.privacy, Privacy::Encrypted | Privacy::EncryptedFabric)
    }

    /// The transport.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// What the transport runs on, in its own words: for UCX on shared memory, `posix` and `cma`.
    pub fn details(&self) -> &[String] {
        &self.details
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.details[..] {
            [] => write!(f, "{}", self.transport)?,
            details => write!(f, "{} ({})", self.transport, details.join(", "))?,
        }
        f.write_str(match self.privacy {
            Privacy::OnThisHost => "",
            Privacy::Encrypted => ", encrypted",
            Privacy::EncryptedFabric => {
                ", encrypted (on a trusted network, bulk would move with no copy and no cipher)"
            }
            Privacy::InTheClear => ", in the clear",
        })
    }
}

/// A snapshot of one of the links between which a connection shares its traffic.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rail {
    /// Its transport, and on RDMA its port.
    pub lane: Lane,
    /// This side's end of its socket, or on RDMA of the socket on which it was set up.
    pub local_addr: SocketAddr,
    /// The peer's end of that.
    pub peer_addr: SocketAddr,
    /// Whether it carries traffic. Otherwise it stands by, since there are rails on a better transport.
    pub is_active: bool,
    /// The bytes that it has been given, with the protocol's own and without those of TLS.
    pub bytes_sent: u64,
    /// The same, of those that it has brought.
    pub bytes_received: u64,
}

/// A transport that was passed over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    transport: Transport,
    cause: SkippedTransport,
}

impl Skipped {
    /// The transport.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Whether the reason is the peer's.
    pub fn by_peer(&self) -> bool {
        self.cause.by_peer
    }

    /// Why, already escaped if it came from the peer.
    pub fn reason(&self) -> &str {
        &self.cause.reason
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}
