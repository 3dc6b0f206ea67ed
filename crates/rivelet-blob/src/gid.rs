use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::text::trim;

/// The global identifier of an RDMA port: 16 bytes, laid out like an IPv6 address.
///
/// It prints as eight groups of four lower-case hex digits, and parses from any spelling of an IP
/// address. Serde uses the text in readable formats and the 16 bytes in binary ones.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// A GID from its bytes in network order.
    pub const fn from_octets(octets: [u8; 16]) -> Self {
        Self(octets)
    }

    /// The bytes in network order.
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// Whether all bytes are zero, which marks an unused entry of a GID table.
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// Whether no router forwards it: `fe80::/10`, or `169.254.0.0/16` mapped from IPv4.
    pub fn is_link_local(self) -> bool {
        match Ipv6Addr::from(self).to_canonical() {
            IpAddr::V4(v4) => v4.is_link_local(),
            IpAddr::V6(v6) => v6.is_unicast_link_local(),
        }
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(address: Ipv6Addr) -> Self {
        Self(address.octets())
    }
}

impl From<Gid> for Ipv6Addr {
    fn from(gid: Gid) -> Self {
        gid.0.into()
    }
}

/// Maps an IPv4 address to `::ffff:a.b.c.d`, as RoCE does.
impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().into(),
            IpAddr::V6(v6) => v6.into(),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            &Ipv6Addr::from(*self)
                .segments()
                .map(|group| format!("{group:04x}"))
                .join(":"),
        )
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

impl FromStr for Gid {
    type Err = GidError;

    fn from_str(text: &str) -> Result<Self, GidError> {
        trim(text)
            .parse::<IpAddr>()
            .map(Self::from)
            .map_err(|_| GidError::Gid(text.to_owned()))
    }
}

impl Serialize for Gid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            serde_bytes::serialize(&self.0, serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Gid {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if input.is_human_readable() {
            String::deserialize(input)?
                .parse()
                .map_err(serde::de::Error::custom)
        } else {
            serde_bytes::deserialize(input).map(Self)
        }
    }
}

/// The kind of network that a GID belongs to. Two ports can talk only through GIDs of one type.
///
/// Serde uses the text: `InfiniBand`, `RoCE v1`, `RoCE v2` or `unknown N`. Parsing ignores letter
/// case, spaces, `-` and `_`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum GidType {
    /// Native InfiniBand.
    InfiniBand,
    /// RDMA in Ethernet frames, which no router forwards.
    RoceV1,
    /// RDMA in UDP datagrams.
    RoceV2,
    /// A type that this release does not know, by its number.
    #[non_exhaustive]
    Unknown(u32),
}

/// To the value of rdma-core's `enum ibv_gid_type`.
impl From<GidType> for u32 {
    fn from(kind: GidType) -> Self {
        match kind {
            GidType::InfiniBand => 0,
            GidType::RoceV1 => 1,
            GidType::RoceV2 => 2,
            GidType::Unknown(value) => value,
        }
    }
}

/// From the value of rdma-core's `enum ibv_gid_type`.
impl From<u32> for GidType {
    fn from(number: u32) -> Self {
        match number {
            0 => Self::InfiniBand,
            1 => Self::RoceV1,
            2 => Self::RoceV2,
            _ => Self::Unknown(number),
        }
    }
}

impl fmt::Display for GidType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InfiniBand => f.pad("InfiniBand"),
            Self::RoceV1 => f.pad("RoCE v1"),
            Self::RoceV2 => f.pad("RoCE v2"),
            Self::Unknown(number) => f.pad(&format!("unknown {number}")),
        }
    }
}

impl FromStr for GidType {
    type Err = GidError;

    fn from_str(text: &str) -> Result<Self, GidError> {
        match trim(text)
            .replace([' ', '-', '_'], "")
            .to_ascii_lowercase()
            .as_str()
        {
            "infiniband" | "ib" => Ok(Self::InfiniBand),
            "rocev1" => Ok(Self::RoceV1),
            "rocev2" => Ok(Self::RoceV2),
            "ib/rocev1" => Err(GidError::AmbiguousType),
            other => other
                .strip_prefix("unknown")
                .and_then(|number| number.parse::<u32>().ok())
                .map(Self::from)
                .ok_or_else(|| GidError::Type(text.to_owned())),
        }
    }
}

impl From<GidType> for String {
    fn from(kind: GidType) -> Self {
        kind.to_string()
    }
}

impl TryFrom<String> for GidType {
    type Error = GidError;

    fn try_from(text: String) -> Result<Self, GidError> {
        text.parse()
    }
}

/// Text that is not a GID or a GID type.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GidError {
    /// Not a GID.
    #[error("{0:?} is not a GID: write it like an IP address, such as fe80::1 or 192.0.2.1")]
    Gid(String),
    /// Not a GID type.
    #[error("{0:?} is not a GID type: use InfiniBand, RoCE v1 or RoCE v2")]
    Type(String),
    /// The one label that sysfs gives to two types.
    #[error("\"IB/RoCE v1\" names two GID types: use RoCE v1 on an Ethernet port, else InfiniBand")]
    AmbiguousType,
}
