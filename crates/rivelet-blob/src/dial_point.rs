use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;

/// The protocol that carries a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DialProtocol {
    /// TCP.
    Tcp,
    /// Reliable UDP.
    Rudp,
    /// A protocol of a later release, by its number. It survives a round trip and is not dialled.
    #[non_exhaustive]
    Unknown(u8),
}

impl DialProtocol {
    pub(crate) fn number(self) -> u8 {
        match self {
            Self::Tcp => 1,
            Self::Rudp => 2,
            Self::Unknown(number) => number,
        }
    }

    pub(crate) fn from_number(number: u8) -> Self {
        match number {
            1 => Self::Tcp,
            2 => Self::Rudp,
            _ => Self::Unknown(number),
        }
    }
}

/// A host and port at which an endpoint takes handshakes. Its text is `host:port`, with an IPv6
/// host in brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DialPoint {
    protocol: DialProtocol,
    host: String,
    port: u16,
}

impl DialPoint {
    /// A TCP dial point. `host` is a name of at most 255 bytes, or an IP address without brackets.
    ///
    /// # Errors
    ///
    /// [`DialPointError::Host`] if `host` is neither.
    pub fn new(host: &str, port: u16) -> Result<Self, DialPointError> {
        // The zone of a scoped IPv6 address names an interface, and there letter case matters.
        let (name, zone) = host.split_at(host.find('%').unwrap_or(host.len()));
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-._:%".contains(c);
        let valid = !name.is_empty()
            && host.len() <= usize::from(u8::MAX)
            && host.chars().all(allowed)
            && (!host.contains([':', '%']) || name.parse::<Ipv6Addr>().is_ok());
        if !valid {
            return Err(DialPointError::Host(host.to_owned()));
        }
        Ok(Self {
            protocol: DialProtocol::Tcp,
            host: name.to_ascii_lowercase() + zone,
            port,
        })
    }

    /// The same host and port, dialled with another protocol.
    #[must_use]
    pub fn with_protocol(self, protocol: DialProtocol) -> Self {
        Self { protocol, ..self }
    }

    /// The protocol to dial with.
    pub fn protocol(&self) -> DialProtocol {
        self.protocol
    }

    /// A name or an IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl From<SocketAddr> for DialPoint {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => address.ip().to_string(),
        };
        Self {
            protocol: DialProtocol::Tcp,
            host,
            port: address.port(),
        }
    }
}

impl FromStr for DialPoint {
    type Err = DialPointError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = crate::text::trim(text);
        let shape = || DialPointError::Shape(text.to_owned());
        let (host, port) = match text.strip_prefix('[') {
            Some(rest) => rest.split_once("]:").ok_or_else(shape)?,
            None => text
                .split_once(':')
                .filter(|(_, port)| !port.contains([':', '/']))
                .ok_or_else(shape)?,
        };
        Self::new(
            host,
            port.parse()
                .map_err(|_| DialPointError::Port(port.to_owned()))?,
        )
    }
}

impl fmt::Display for DialPoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// Text that is not a dial point.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DialPointError {
    /// It is not two parts around a colon.
    #[error("{0:?} is not HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400")]
    Shape(String),
    /// The host is not a name or an IP address.
    #[error("{0:?} is not a host name or an IP address")]
    Host(String),
    /// The port is not a number in range.
    #[error("{0:?} is not a port number from 0 to 65535")]
    Port(String),
}
