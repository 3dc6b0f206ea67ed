//! What a handshake says of rails.

use std::net::SocketAddr;

use super::encoding::{Greeting, Nonce};
use super::greeting::LocalParams;
use super::opening::Role;
use crate::bond::MAX_RAILS;
use crate::route::Route;

/// The most interfaces that a listener names, and the most addresses of each.
pub const MAX_INTERFACES: usize = 16;
pub const MAX_ADDRESSES_EACH: usize = 4;

/// What a join names its connection by: the listener's nonce in the first handshake. It proves nothing.
pub type Tag = Nonce;

/// The default is that of a side which has no rails.
#[derive(Clone, Default)]
pub struct RailParams {
    pub max: u8,
    /// For a dialler: the connection that it joins, and how many joins it has begun on that.
    pub joins: Option<(Tag, u32)>,
    /// For a listener: the addresses at which it takes joins, by interface.
    pub interfaces: Vec<Vec<SocketAddr>>,
}

#[derive(Clone, Debug)]
pub struct RailAgreement {
    pub max: usize,
    pub tag: Tag,
    /// The number of the join, which is 0 in a first handshake.
    pub number: u32,
    pub route: Route,
    /// Whether both sides allow the control link to carry the session.
    pub allows_control: bool,
    /// The listener's, on the dialler's side.
    pub interfaces: Vec<Vec<SocketAddr>>,
}

impl LocalParams {
    /// Nothing, unless both sides have rails.
    pub(super) fn agree_on_rails(
        &self,
        role: Role,
        peer: &Greeting,
        route: Route,
    ) -> Option<RailAgreement> {
        let max = usize::from(self.rails.max.min(peer.max_rails)).min(MAX_RAILS);
        let is_shared =
            |it: &Route| it.is_control && peer.routes.iter().any(|name| name == it.name);
        let addresses = |texts: &Vec<String>| {
            let texts = texts.iter().take(MAX_ADDRESSES_EACH);
            Vec::from_iter(texts.filter_map(|it| it.parse().ok()))
        };
        let (tag, number, interfaces) = match role {
            Role::Dialler => (peer.nonce, self.join_number(), &peer.interfaces[..]),
            Role::Listener => (self.nonce, peer.join, &[][..]),
        };
        (max > 0).then(|| RailAgreement {
            max,
            tag,
            number,
            route,
            allows_control: self.routes.available.iter().any(is_shared),
            interfaces: Vec::from_iter(interfaces.iter().take(MAX_INTERFACES).map(addresses)),
        })
    }

    pub(super) fn join_number(&self) -> u32 {
        self.rails.joins.map_or(0, |it| it.1)
    }
}
