//! The counters that a session cannot keep, and their sums.

use std::time::{Duration, Instant};

use super::peer::{Open, Phase};
use super::{Engine, PeerKey};
use crate::api::stats::{ConnectionStats, EndpointStats, RefusedHandshakes};
use crate::link::routes::pinned_bytes;
use crate::link::wire::Wire;
use crate::proto::traffic::Traffic;

#[derive(Default)]
pub(super) struct Meter {
    stalled: Duration,
    stalled_since: Option<Instant>,
    resent_bytes: u64,
    rtt: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Totals {
    /// Of connections that have been removed.
    pub(super) departed: Traffic,
    pub(super) fallbacks: u64,
    pub(super) refused: RefusedHandshakes,
}

impl Open {
    #[cold]
    pub(super) fn begin_stall(&mut self) {
        self.meter.stalled_since.get_or_insert_with(Instant::now);
    }

    #[inline]
    pub(super) fn end_stall_if_over(&mut self) {
        if let Some(since) = self.meter.stalled_since
            && !matches!(self.session.can_send(), Ok(false))
        {
            self.meter.stalled += since.elapsed();
            self.meter.stalled_since = None;
        }
    }

    pub(super) fn read_link_counters(&mut self) {
        let carrier = self.wire.as_mut().filter(|wire| wire.is_socket());
        if let Some(stats) = carrier.and_then(Wire::rudp).map(|link| link.stats()) {
            self.meter.resent_bytes = stats.resent_bytes;
            self.meter.rtt = stats.rtt.or(self.meter.rtt);
        }
    }

    pub(super) fn traffic(&mut self) -> Traffic {
        self.read_link_counters();
        let stalling = self.meter.stalled_since.map(|since| since.elapsed());
        Traffic {
            stalled: self.meter.stalled + stalling.unwrap_or_default(),
            resent_bytes: self.meter.resent_bytes,
            ..self.session.traffic()
        }
    }
}

impl Engine {
    pub(in crate::api) fn note_rtt(&mut self, key: PeerKey, rtt: Duration) {
        self.peers[key].open().meter.rtt = Some(rtt);
    }

    pub(in crate::api) fn connection_stats(&mut self, key: PeerKey) -> ConnectionStats {
        let open = self.peers[key].open();
        ConnectionStats {
            traffic: open.traffic(),
            rtt: open.meter.rtt,
            fallbacks: self.fabrics.fallbacks(&open.facts.path),
        }
    }

    pub(in crate::api) fn stats(&mut self) -> EndpointStats {
        let mut traffic = self.totals.departed;
        for (_, peer) in &mut self.peers {
            if let Phase::Open(open) = &mut peer.phase {
                traffic.add(open.traffic());
            }
        }
        EndpointStats {
            connections: self.connections,
            traffic,
            fallbacks: self.totals.fallbacks,
            refused_handshakes: self.totals.refused,
            pinned_bytes: pinned_bytes(),
            parked_bytes: self.fabrics.parked,
            receive_budget_bytes: self.budget.in_use(),
            pool_bytes: self.pool.size(),
            dropped_datagrams: self.dropped_datagrams(),
        }
    }
}
