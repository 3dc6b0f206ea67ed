//! The handshake's messages: MessagePack maps in an envelope. A reader skips fields that it does
//! not know, so a later release can add them.

use rivelet_blob::{Envelope, Incarnation, Problem};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::opening::CredentialKind;
use crate::error::{Error, ErrorKind};

const ENVELOPE: Envelope = Envelope::new("rivelet handshake", *b"RVLH", 2);

pub type Nonce = [u8; 16];

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// From the dialler, first, in the clear.
    Open {
        credentials: CredentialKind,
        /// The connection to which it wants to add a rail.
        #[serde(default, with = "serde_bytes", skip_serializing_if = "Option::is_none")]
        joins: Option<Nonce>,
    },
    /// From the dialler, once the sides are authenticated.
    Hello(Greeting),
    /// The listener's answer.
    Welcome(Greeting),
    /// From the dialler: its ports, on a route that has a choice of those.
    Ports {
        route: String,
        #[serde(with = "serde_bytes")]
        ports: Vec<u8>,
    },
    /// From the listener: the pairs of ports to try, best first.
    Pairs { route: String, pairs: Vec<ByteBuf> },
    /// From the dialler: its half of a route to try.
    Offer {
        route: String,
        /// The index of the pair of ports.
        #[serde(default)]
        attempt: u8,
        #[serde(with = "serde_bytes")]
        params: Vec<u8>,
    },
    /// From the listener: its half.
    Answer {
        route: String,
        #[serde(default)]
        attempt: u8,
        #[serde(with = "serde_bytes")]
        params: Vec<u8>,
    },
    /// From the listener: the offered route does not work.
    Skip {
        route: String,
        #[serde(default)]
        attempt: u8,
        reason: String,
    },
    /// On the route being tried, in each direction: the other side's nonce.
    Probe(#[serde(with = "serde_bytes")] Nonce),
    /// From the dialler: the route to use, and those that it gave up on.
    Commit { route: String, skipped: Vec<Skip> },
    /// From the listener, last.
    Ready,
    /// From the dialler, at any time: it has given up, or has been answered at another address.
    Withdraw,
    /// From either side, in place of any other step.
    Refuse {
        cause: String,
        code: u32,
        text: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub min_version: u16,
    pub max_version: u16,
    /// What the sender can do, and what of that it cannot do without.
    pub features: u64,
    pub required: u64,
    /// The incarnation that the dialler's address named.
    pub expected: Option<Incarnation>,
    #[serde(with = "serde_bytes")]
    pub nonce: Nonce,
    pub max_message: u64,
    pub window_bytes: u64,
    pub window_messages: u64,
    pub liveness_ms: u32,
    /// The routes that the sender will try, best first, and those that it would if it could.
    pub routes: Vec<String>,
    pub skipped: Vec<Skip>,
    #[serde(with = "serde_bytes")]
    pub hello: Vec<u8>,
    /// From a dialler that expects an incarnation: every address at which it looks for that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// It is 0 for a sender that has no rails.
    #[serde(default)]
    pub max_rails: u8,
    /// From a dialler: the number of its join.
    #[serde(default)]
    pub join: u32,
    /// From a listener: the addresses at which it takes joins, by interface.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Skip {
    pub route: String,
    pub reason: String,
}

/// The names under which a refusal's cause travels.
const CAUSES: [(&str, ErrorKind); 8] = [
    ("refused", ErrorKind::Refused),
    ("restarted", ErrorKind::Restarted),
    ("incompatible", ErrorKind::Incompatible),
    ("no_route", ErrorKind::NoRoute),
    ("limit", ErrorKind::Limit),
    ("protocol", ErrorKind::Protocol),
    ("timed_out", ErrorKind::TimedOut),
    ("secret", ErrorKind::Unauthenticated),
];

pub(super) fn cause_name(kind: ErrorKind) -> &'static str {
    CAUSES
        .iter()
        .find(|cause| cause.1 == kind)
        .unwrap_or(&CAUSES[0])
        .0
}

pub(super) fn cause_kind(name: &str) -> ErrorKind {
    CAUSES
        .iter()
        .find(|cause| cause.0 == name)
        .unwrap_or(&CAUSES[0])
        .1
}

impl Step {
    pub fn to_frame(&self) -> Vec<u8> {
        self.to_frame_in(None)
    }

    /// A refusal is the same in every version of the envelope, so it can go in the peer's.
    pub(super) fn to_frame_in(&self, version: Option<u8>) -> Vec<u8> {
        let envelope = version.map_or(ENVELOPE, |version| ENVELOPE.with_version(version));
        envelope.seal(&rmp_serde::to_vec_named(self).expect("a step has only plain fields"))
    }

    /// The version of a frame that is whole, if that is not ours.
    pub(super) fn foreign_version(frame: &[u8]) -> Option<u8> {
        match ENVELOPE.open(frame).err()?.problem() {
            Problem::Version(version) => Some(version),
            _ => None,
        }
    }

    pub fn from_frame(frame: &[u8]) -> Result<Self, Error> {
        let body = (ENVELOPE.open(frame))
            .map_err(|error| Error::new(ErrorKind::Protocol, error.to_string()))?;
        let mut input = rmp_serde::Deserializer::from_read_ref(body);
        input.set_max_depth(16);
        Self::deserialize(&mut input)
            .map_err(|_| Error::violation("it sent a handshake step that cannot be read"))
    }
}
