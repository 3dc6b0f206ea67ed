//! The live connections, by peer.

use std::collections::BTreeMap;

use rivelet_blob::Incarnation;

use super::connection::ConnectionId;

/// A connection's place in the directory. Later connections to a peer have greater ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Listing(Incarnation, u64);

#[derive(Default)]
pub(super) struct Directory {
    listed: BTreeMap<Listing, ConnectionId>,
    live: usize,
    last_serial: u64,
}

impl Directory {
    pub(super) fn handle_opened(&mut self, peer: Incarnation, id: ConnectionId) -> Listing {
        self.live += 1;
        self.last_serial += 1;
        let listing = Listing(peer, self.last_serial);
        self.listed.insert(listing, id);
        listing
    }

    pub(super) fn handle_ended(&mut self, listing: Listing) {
        self.live -= 1;
        self.listed.remove(&listing);
    }

    /// How many connections have opened and not ended.
    pub(super) fn live(&self) -> usize {
        self.live
    }

    /// The newest connection to `peer` that is usable. Any newer one is unlisted, for good.
    pub(super) fn newest_usable(
        &mut self,
        peer: Incarnation,
        is_usable: impl Fn(ConnectionId) -> bool,
    ) -> Option<ConnectionId> {
        loop {
            let mut of_peer = (self.listed).range(Listing(peer, 0)..=Listing(peer, u64::MAX));
            let (&listing, &id) = of_peer.next_back()?;
            if is_usable(id) {
                return Some(id);
            }
            self.listed.remove(&listing);
        }
    }
}
