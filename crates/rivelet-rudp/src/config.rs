use std::time::Duration;

use crate::CREDITS;
use crate::packet::{BASE_DATAGRAM, Connect, Mark, VERSION, status};

/// A connection's settings. Each setter brings its value into range.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Config {
    pub(crate) window: u16,
    pub(crate) max_datagram: u16,
    pub(crate) max_message: u32,
    pub(crate) send_buffer: usize,
    pub(crate) idle_timeout: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            window: CREDITS,
            max_datagram: Self::MAX_DATAGRAM as u16,
            max_message: 1 << 20,
            send_buffer: 4 << 20,
            idle_timeout: Some(Duration::from_secs(10)),
        }
    }
}

impl Config {
    /// The largest datagram that is ever sent or accepted: what a 9,000-byte frame holds over IPv6.
    pub const MAX_DATAGRAM: usize = 8952;

    /// The largest receive window.
    pub const MAX_WINDOW: u16 = 16_384;

    /// How many packets the peer may have unread or out of order here: 256 by default.
    pub fn window(self, packets: u16) -> Self {
        Self {
            window: packets.clamp(1, Self::MAX_WINDOW),
            ..self
        }
    }

    /// The largest datagram to probe the path for. It is at least 1,200 bytes, where a connection starts.
    pub fn max_datagram(self, bytes: usize) -> Self {
        Self {
            max_datagram: bytes.clamp(BASE_DATAGRAM, Self::MAX_DATAGRAM) as u16,
            ..self
        }
    }

    /// The largest message, in either direction: 1 MiB by default.
    pub fn max_message(self, bytes: u32) -> Self {
        Self {
            max_message: bytes,
            ..self
        }
    }

    /// `send` refuses while this many bytes are unacknowledged: 4 MiB by default.
    pub fn send_buffer(self, bytes: usize) -> Self {
        Self {
            send_buffer: bytes.max(1),
            ..self
        }
    }

    /// How long the peer may be silent, while connecting or after: 10 s by default. With `None` an
    /// idle connection sends no pings and never times out.
    pub fn idle_timeout(self, timeout: Option<Duration>) -> Self {
        Self {
            idle_timeout: timeout.map(|timeout| timeout.min(Duration::from_secs(u32::MAX.into()))),
            ..self
        }
    }

    pub(crate) fn terms(&self, identity: &Identity) -> Connect {
        Connect {
            version: VERSION,
            status: status::OK,
            mark: identity.mark,
            first: identity.first,
            window: self.window,
            max_datagram: self.max_datagram,
            max_message: self.max_message,
            nonce: identity.nonce,
            cookie: [0; 16],
            stamp: None,
        }
    }
}

/// The random numbers that tell one side of a connection from any other.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    mark: Mark,
    first: u32,
    nonce: [u8; 8],
}

impl Identity {
    /// From bytes of a secure random source. In order, big-endian, they are the id, the tag, the
    /// first sequence number and the nonce.
    pub fn from_random(bytes: [u8; 16]) -> Self {
        let all = u128::from_be_bytes(bytes);
        let mark = Mark {
            id: ((all >> 112) as u16).max(1),
            tag: (all >> 96) as u16,
        };
        Self {
            mark,
            first: (all >> 64) as u32,
            nonce: (all as u64).to_be_bytes(),
        }
    }

    /// What [`addressee`](crate::addressee) gives for this side's datagrams. If another connection
    /// on the socket has it, draw again.
    pub fn id(&self) -> u16 {
        self.mark.id
    }
}
