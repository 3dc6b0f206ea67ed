//! How a connection's traffic travels.

use std::fmt;

use rivelet_proto::route::SkippedTransport;

use super::registry::Transport;

/// How a connection's traffic travels, and what was passed over.
///
/// It prints as one line, such as `ucx (posix, cma); verbs skipped: no RDMA device`.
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
            },
            skipped: skipped.collect(),
        }
    }

    /// The transport that carries messages.
    pub fn transport(&self) -> Transport {
        self.lane.transport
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

/// One transport in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    transport: Transport,
    details: Vec<String>,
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
            [] => self.transport.fmt(f),
            details => write!(f, "{} ({})", self.transport, details.join(", ")),
        }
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
