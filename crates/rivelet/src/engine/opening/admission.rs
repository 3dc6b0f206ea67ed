//! Which incoming handshake gives way when there is no room for all.
//!
//! Always turning the newcomer away would let strangers who never finish keep every client out.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use super::handshake::HandshakeId;

/// A handshake this young keeps its descriptor, or clients would only push each other out.
const GRACE: Duration = Duration::from_millis(250);

/// A handshake that has proved no credentials.
#[derive(Clone, Copy)]
pub(super) struct Unproven {
    pub(super) id: HandshakeId,
    pub(super) since: Instant,
    pub(super) host: IpAddr,
    pub(super) has_greeted: bool,
    pub(super) owns_descriptor: bool,
}

impl Unproven {
    /// One IPv6 host can send from a whole /64.
    fn crowd(&self) -> (IpAddr, bool) {
        let host = match self.host {
            IpAddr::V6(host) => Ipv6Addr::from_bits(host.to_bits() >> 64 << 64).into(),
            host => host,
        };
        (host, self.has_greeted)
    }
}

/// The oldest of the largest crowd: those from one host that are at one stage. So a flood pushes
/// out only its own kind.
fn most_crowded(oldest_first: impl Iterator<Item = Unproven>) -> Option<Unproven> {
    let mut crowds = HashMap::new();
    for one in oldest_first {
        crowds.entry(one.crowd()).or_insert((0usize, one)).0 += 1;
    }
    let largest = crowds
        .into_values()
        .max_by_key(|&(size, oldest)| (size, Reverse(oldest.since)));
    largest.map(|(_, oldest)| oldest)
}

/// The one that gives way when there are too many.
pub(super) fn over_limit(oldest_first: impl Iterator<Item = Unproven>) -> Option<HandshakeId> {
    Some(most_crowded(oldest_first)?.id)
}

/// The one that gives way when the process has run out of descriptors.
pub(super) fn out_of_descriptors(
    oldest_first: impl Iterator<Item = Unproven>,
) -> Option<HandshakeId> {
    let victim = most_crowded(oldest_first.filter(|one| one.owns_descriptor))?;
    (victim.since.elapsed() >= GRACE).then_some(victim.id)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn victim(oldest_first: &[(&str, bool)]) -> usize {
        let start = Instant::now();
        let all = oldest_first.iter().enumerate();
        let all = all.map(|(index, &(host, has_greeted))| Unproven {
            id: HandshakeId::from_bits(index as u64),
            owns_descriptor: true,
            since: start + Duration::from_secs(index as u64),
            host: host.parse().unwrap(),
            has_greeted,
        });
        over_limit(all).unwrap().index()
    }

    #[test]
    fn oldest_of_the_largest_crowd_gives_way() {
        let (a, b) = ("192.0.2.1", "192.0.2.2");
        assert_eq!(victim(&[(a, false), (b, false), (b, false)]), 1);
        assert_eq!(victim(&[(a, false), (a, true), (a, true)]), 1);
        assert_eq!(victim(&[(a, true), (a, false), (a, false)]), 1);
        assert_eq!(victim(&[(a, true), (b, true), (b, false)]), 0);
        let hosts = ["2001:db8:0:1::1", "2001:db8::1", "2001:db8::2:3"];
        assert_eq!(victim(&hosts.map(|host| (host, true))), 1);
    }
}
