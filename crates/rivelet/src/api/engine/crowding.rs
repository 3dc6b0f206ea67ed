//! Which incoming handshake gives way when there is no room for all.
//!
//! Always turning the newcomer away would let strangers who never finish keep every client out.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use super::peer::Phase;
use super::{Engine, PeerKey};
use crate::proto::error::{Error, ErrorKind};

/// A handshake this young keeps its descriptor, or clients would only push each other out.
const GRACE: Duration = Duration::from_millis(250);

/// A handshake that has proved no secret.
#[derive(Clone, Copy)]
struct Unproven {
    key: PeerKey,
    since: Instant,
    host: IpAddr,
    has_greeted: bool,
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

impl Engine {
    fn unproven(&self) -> impl Iterator<Item = Unproven> {
        self.handshakes
            .iter()
            .filter_map(|&(since, key)| match &self.peers[key].phase {
                Phase::Greeting(setup) if !setup.handshake.is_proven() => Some(Unproven {
                    key,
                    since,
                    host: setup.wire.addresses().1.ip(),
                    has_greeted: setup.handshake.has_heard(),
                }),
                _ => None,
            })
    }

    /// Called when one has just begun, which gives way itself if all the others are proven.
    pub(super) fn limit_handshakes(&mut self) {
        let limit = self.settings.max_handshakes;
        if self.handshakes.len() > limit
            && let Some(victim) = most_crowded(self.unproven())
        {
            let text = format!("the listener has reached its limit of {limit} handshakes");
            self.refuse(victim.key, Error::new(ErrorKind::Limit, text));
        }
    }

    /// Takes descriptors back from those who were not let in. Returns whether it found any.
    pub(super) fn free_descriptors(&mut self) -> bool {
        if self.drop_refused_sockets() {
            return true;
        }
        let has_socket = |one: &Unproven| self.peers[one.key].udp.is_none();
        let victim = most_crowded(self.unproven().filter(has_socket));
        if let Some(victim) = victim.filter(|victim| victim.since.elapsed() >= GRACE) {
            let text = "the listener has run out of file descriptors";
            self.refuse(victim.key, Error::new(ErrorKind::Limit, text));
            self.drop_refused_sockets();
            return true;
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn victim(oldest_first: &[(&str, bool)]) -> PeerKey {
        let start = Instant::now();
        let all = oldest_first.iter().enumerate();
        let all = all.map(|(key, &(host, has_greeted))| Unproven {
            key,
            since: start + Duration::from_secs(key as u64),
            host: host.parse().unwrap(),
            has_greeted,
        });
        most_crowded(all).unwrap().key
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
