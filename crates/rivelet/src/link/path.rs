//! How a connection's traffic travels.

use std::fmt;

use rivelet_proto::route::SkippedTransport;

use super::registry::Transport;

/// How a connection's traffic travels, and what was passed over.
///
/// It prints as one line, such as `tcp, encrypted; verbs skipped: no RDMA device`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    lane: Lane,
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
            lane: Lane {
                transport: known(transport),
                details,
                privacy,
            },
            skipped: skipped.collect(),
        }
    }

    /// The transport that carries messages.
    pub fn transport(&self) -> Transport {
        self.lane.transport
    }

    /// Whether messages and lent bytes are encrypted. They are not on shared memory, which nobody else
    /// can see; on UCX; or where both sides [trust the network](crate::Builder::trusted_network).
    pub fn is_encrypted(&self) -> bool {
        matches!(
            self.lane.privacy,
            Privacy::Encrypted | Privacy::EncryptedFabric
        )
    }

    /// The lanes in use. There is always at least one.
    pub fn lanes(&self) -> &[Lane] {
        std::slice::from_ref(&self.lane)
    }

    /// What either side would have used, and why it could not.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lane.fmt(f)?;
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
