//! What this side says of itself, and what it makes of the peer's greeting.

use std::net::SocketAddr;
use std::time::Duration;

use rivelet_blob::Incarnation;

use super::encoding::{Greeting, Nonce, Skip};
use super::opening::{CredentialKind, Role};
use super::rails::RailParams;
use crate::Limits;
use crate::error::{Error, ErrorKind};
use crate::handshake::MIN_LIVENESS;
use crate::handshake::Negotiated;
use crate::route::{Routes, SkippedTransport};

const MIN_VERSION: u16 = 2;
pub(super) const MAX_VERSION: u16 = 2;
/// The feature of sending in the clear after the handshake, which a side names if it trusts its network.
pub(super) const TRUSTED_NETWORK: u64 = 1;

/// The most bytes in an application's hello.
pub const MAX_HELLO: usize = 1024;

#[derive(Clone)]
pub struct LocalParams {
    pub incarnation: Incarnation,
    pub expected: Option<Incarnation>,
    pub nonce: Nonce,
    pub limits: Limits,
    pub liveness: Duration,
    pub routes: Routes,
    pub hello: Vec<u8>,
    pub credentials: CredentialKind,
    pub trusts_network: bool,
    /// A listener's own addresses, or those at which a dialler looks for the `expected` incarnation.
    pub addresses: Vec<SocketAddr>,
    pub rails: RailParams,
}

fn versions(min: u16, max: u16) -> String {
    match min == max {
        true => format!("version {min}"),
        false => format!("versions {min} to {max}"),
    }
}

/// The error of the side in `role`, for a peer that speaks only these versions.
pub(super) fn wrong_version(role: Role, min: u16, max: u16) -> Error {
    let text = format!(
        "the {} speaks protocol {} and the {} {}; upgrade the older",
        role.name(),
        versions(MIN_VERSION, MAX_VERSION),
        role.other().name(),
        versions(min, max),
    );
    Error::new(ErrorKind::Incompatible, text)
}

impl LocalParams {
    fn features(&self) -> u64 {
        if self.trusts_network {
            TRUSTED_NETWORK
        } else {
            0
        }
    }

    pub fn greeting(&self) -> Greeting {
        let skip = |skipped: &SkippedTransport| Skip {
            route: skipped.transport.to_owned(),
            reason: skipped.reason.clone(),
        };
        Greeting {
            min_version: MIN_VERSION,
            max_version: MAX_VERSION,
            features: self.features(),
            required: 0,
            expected: self.expected,
            nonce: self.nonce,
            max_message: self.limits.max_message as u64,
            window_bytes: self.limits.window_bytes as u64,
            window_messages: self.limits.window_messages as u64,
            liveness_ms: self.liveness.as_millis().try_into().unwrap_or(u32::MAX),
            routes: self
                .routes
                .available
                .iter()
                .map(|route| route.name.to_owned())
                .collect(),
            skipped: self.routes.unavailable.iter().map(skip).collect(),
            hello: self.hello.clone(),
            addresses: match self.expected {
                Some(_) => self.addresses.iter().map(SocketAddr::to_string).collect(),
                None => Vec::new(),
            },
            max_rails: self.rails.max,
            join: self.join_number(),
            interfaces: (self.rails.interfaces.iter())
                .map(|addresses| addresses.iter().map(SocketAddr::to_string).collect())
                .collect(),
        }
    }

    /// Checks the greeting of a peer that has proved to be `incarnation`.
    pub(super) fn check_peer(
        &self,
        role: Role,
        peer: &Greeting,
        incarnation: Incarnation,
    ) -> Result<(), Error> {
        if peer.min_version > MAX_VERSION || peer.max_version < MIN_VERSION {
            return Err(wrong_version(role, peer.min_version, peer.max_version));
        }
        let missing = peer.required & !self.features();
        if missing != 0 {
            let text = format!(
                "one side requires features {missing:#x} that the other lacks; upgrade the older"
            );
            return Err(Error::new(ErrorKind::Incompatible, text));
        }
        for (expected, found) in [
            (peer.expected, self.incarnation),
            (self.expected, incarnation),
        ] {
            if let Some(expected) = expected.filter(|&expected| expected != found) {
                let text = format!(
                    "the listener has restarted since this address was made (incarnation {found}, not {expected}); fetch its new address"
                );
                return Err(Error::new(ErrorKind::Restarted, text));
            }
        }
        if peer.window_bytes == 0 || peer.window_messages == 0 || peer.hello.len() > MAX_HELLO {
            return Err(Error::violation(
                "its greeting has an empty window or too long a hello",
            ));
        }
        Ok(())
    }

    /// Whether every address that the dialler knows is this listener's, and so can lead to no other.
    pub(super) fn has_every_address(&self, dialler: &Greeting) -> bool {
        let is_ours = |text: &String| text.parse().is_ok_and(|it| self.addresses.contains(&it));
        !dialler.addresses.is_empty() && dialler.addresses.iter().all(is_ours)
    }

    pub(super) fn negotiate(&self, peer: &Greeting) -> Negotiated {
        let smaller = |ours: usize, theirs: u64| theirs.min(ours as u64) as usize;
        Negotiated {
            version: MAX_VERSION.min(peer.max_version),
            features: self.features() & peer.features,
            limits: Limits {
                max_message: smaller(self.limits.max_message, peer.max_message),
                window_bytes: smaller(self.limits.window_bytes, peer.window_bytes),
                window_messages: smaller(self.limits.window_messages, peer.window_messages),
            },
            liveness: self.liveness,
            peer_liveness: Duration::from_millis(peer.liveness_ms.into()).max(MIN_LIVENESS),
        }
    }
}
