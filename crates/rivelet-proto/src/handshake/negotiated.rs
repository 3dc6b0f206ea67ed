use std::time::Duration;

use crate::Limits;

/// The shortest liveness timeout. It bounds how often a peer can make us send heartbeats.
pub const MIN_LIVENESS: Duration = Duration::from_millis(100);

/// What a handshake settles for a session.
#[derive(Clone, Copy, Debug)]
pub struct Negotiated {
    /// The highest that both sides speak.
    pub version: u16,
    /// The bits that both sides set. A record that needs one may be sent only if it is here.
    pub features: u64,
    pub limits: Limits,
    /// How long the peer may be silent.
    pub liveness: Duration,
    /// How long the peer lets us be silent.
    pub peer_liveness: Duration,
}

impl Negotiated {
    /// Whether both sides trust the network, so that the session goes in the clear.
    pub fn is_trusted(&self) -> bool {
        self.features & super::greeting::TRUSTED_NETWORK != 0
    }

    /// That of two sides of this release which have the same settings.
    pub fn symmetric(limits: Limits, liveness: Duration) -> Self {
        Self {
            version: super::greeting::MAX_VERSION,
            features: 0,
            limits,
            liveness,
            peer_liveness: liveness,
        }
    }
}
