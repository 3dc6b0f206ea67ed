use std::time::Duration;

use rivelet_proto::Limits;
use rivelet_proto::bond::MAX_RAILS;

/// The settings that the engine acts on. The builder's methods of the same names describe them.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) trusts_network: bool,
    pub(crate) limits: Limits,
    pub(crate) liveness_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) borrower_timeout: Duration,
    pub(crate) max_connections: usize,
    pub(crate) max_handshakes: usize,
    pub(crate) accept_backlog: usize,
    pub(crate) max_rails: usize,
    pub(crate) max_leases: usize,
    pub(crate) max_pinned: usize,
    pub(crate) receive_budget: Option<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            trusts_network: false,
            limits: Limits::default(),
            liveness_timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(10),
            borrower_timeout: Duration::from_secs(60),
            max_connections: 16_384,
            max_handshakes: 256,
            accept_backlog: 1024,
            max_rails: MAX_RAILS,
            max_leases: 1 << 20,
            max_pinned: 1 << 30,
            receive_budget: None,
        }
    }
}

impl Config {
    pub(crate) fn receive_budget(&self) -> usize {
        let for_large_limits =
            (self.limits.max_message.saturating_mul(3)).saturating_add(self.limits.window_bytes);
        self.receive_budget
            .unwrap_or(for_large_limits.max(256 << 20))
    }
}
