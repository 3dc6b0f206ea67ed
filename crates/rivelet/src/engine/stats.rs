//! Snapshots of counters.

use std::net::SocketAddr;
use std::time::Duration;

use rivelet_blob::Incarnation;
use rivelet_proto::{ErrorKind, Traffic};

use crate::link::path::Path;

/// A connection's counters.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// What it has carried.
    pub traffic: Traffic,
    /// The smoothed round-trip time of a link that keeps one. Otherwise that of the last
    /// [`ping`](crate::Connection::ping), if there has been one.
    pub rtt: Option<Duration>,
    /// How many better transports were skipped that this host could have given. RDMA on a host that has
    /// no device is not one, nor shared memory to another host. The [`path`](crate::Connection::path) says why.
    pub fallbacks: usize,
    /// This side's pulls and pushes that are under way.
    pub transfers: usize,
}

/// A live connection, as [`Endpoint::connections`](crate::Endpoint::connections) lists it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectionSummary {
    /// The incarnation of the peer's endpoint.
    pub peer_id: Incarnation,
    /// The peer's end of the socket that was dialled.
    pub peer_addr: SocketAddr,
    /// This side's end of it.
    pub local_addr: SocketAddr,
    /// How its traffic travels now.
    pub path: Path,
    /// Its counters.
    pub stats: ConnectionStats,
}

/// An endpoint's counters.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct EndpointStats {
    /// Its live connections.
    pub connections: usize,
    /// What all its connections have carried, including those that are gone.
    pub traffic: Traffic,
    /// Connections that have opened on a worse path than this host could give.
    pub fallbacks: u64,
    /// Its leases that have not ended.
    pub leases: usize,
    /// Their sizes. Memory that is in several counts for each.
    pub lent_bytes: u64,
    /// Its pulls and pushes that are under way.
    pub transfers: usize,
    /// Handshakes at its listeners that failed.
    pub refused_handshakes: RefusedHandshakes,
    /// The bytes that are pinned for RDMA in the whole process, since a region belongs to no
    /// endpoint. What a fabric's library pins for itself is not among them.
    pub pinned_bytes: u64,
    /// The bytes that cannot be reused until silent peers have gone: the whole of each lease and buffer
    /// of which one could still touch a part.
    pub parked_bytes: usize,
    /// How much of its [`receive_budget`](crate::Builder::receive_budget) is granted to peers,
    /// whether or not their messages fill it.
    pub receive_budget_bytes: usize,
    /// The size of that budget.
    pub receive_budget_limit: usize,
    /// The bytes of its pool's blocks, idle or in use.
    pub pool_bytes: usize,
    /// Datagrams on its sockets that were short, foreign, stale or lying.
    pub dropped_datagrams: u64,
}

/// Incoming handshakes that failed, by cause. One in which the dialler sent nothing is taken for a
/// health probe, and is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RefusedHandshakes {
    /// The listener's filter refused, or the listener was closing.
    pub turned_away: u64,
    /// The two sides' credentials differed, or a certificate was refused.
    pub unauthenticated: u64,
    /// `max_connections`, `max_handshakes` or `accept_backlog` was reached.
    pub at_limit: u64,
    /// The dialler wanted an earlier incarnation.
    pub restarted: u64,
    /// The two sides share no version, or one lacks a required feature.
    pub incompatible: u64,
    /// No transport that both sides allow works between them.
    pub no_route: u64,
    /// The dialler broke the protocol, or is not a rivelet endpoint.
    pub protocol: u64,
    /// The connect timeout passed.
    pub timed_out: u64,
    /// The dialler left, or anything else.
    pub other: u64,
}

impl RefusedHandshakes {
    pub(super) fn count(&mut self, cause: ErrorKind) {
        *match cause {
            ErrorKind::Refused => &mut self.turned_away,
            ErrorKind::Unauthenticated => &mut self.unauthenticated,
            ErrorKind::Limit => &mut self.at_limit,
            ErrorKind::Restarted => &mut self.restarted,
            ErrorKind::Incompatible => &mut self.incompatible,
            ErrorKind::NoRoute => &mut self.no_route,
            ErrorKind::Protocol => &mut self.protocol,
            ErrorKind::TimedOut => &mut self.timed_out,
            _ => &mut self.other,
        } += 1;
    }
}
