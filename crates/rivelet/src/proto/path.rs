use std::fmt;
use std::str::FromStr;

use super::error::{Error, ErrorKind};

/// Why a transport is skipped by a peer that does not name it.
pub(crate) const NOT_ALLOWED: &str = "it is not among the transports that it allows";

/// A way for a connection's traffic to travel. Its text is its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// UCX, on shared memory. Where [`Self::Verbs`] is not allowed it may also use RDMA, and named
    /// alone, UCX's own TCP transport.
    Ucx,
    /// RDMA verbs.
    Verbs,
    /// The TCP connection that was dialled.
    Tcp,
    /// Reliable UDP. Naming it makes listeners take UDP too, and handshakes run on it.
    Rudp,
}

impl Transport {
    /// What an endpoint allows unless told otherwise, best first.
    pub const AUTO: &[Self] = &[Self::Ucx, Self::Verbs, Self::Tcp];

    pub(crate) const ALL: &[Self] = &[Self::Ucx, Self::Verbs, Self::Tcp, Self::Rudp];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "ucx",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::Rudp => "rudp",
        }
    }

    /// Reads `auto`, or names with commas between them.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] for a name that is not a transport's.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, Error> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::AUTO.to_vec());
        }
        text.split(',').map(str::parse).collect()
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL
            .iter()
            .find(|known| known.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            let text = format!(
                "{text:?} is not a transport: use auto, or a list of ucx, verbs, tcp and rudp"
            );
            Error::new(ErrorKind::Invalid, text)
        })
    }
}

/// How a connection's traffic travels, and what was passed over.
///
/// It prints as one line, such as `ucx (posix, cma); verbs skipped: no RDMA device`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    pub(crate) lane: Lane,
    pub(crate) skipped: Vec<Skipped>,
}

impl Path {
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
    pub(crate) transport: Transport,
    pub(crate) details: Vec<String>,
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
    pub(crate) transport: Transport,
    pub(crate) by_peer: bool,
    pub(crate) reason: String,
}

impl Skipped {
    /// The transport.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Whether the reason is the peer's.
    pub fn by_peer(&self) -> bool {
        self.by_peer
    }

    /// Why, already escaped if it came from the peer.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by = if self.by_peer { " by the peer" } else { "" };
        write!(f, "{} skipped{by}: {}", self.transport, self.reason)
    }
}
