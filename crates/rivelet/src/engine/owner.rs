//! Which part of the engine a poller's token is for.

use super::connection::ConnectionId;
use super::draining::DrainingId;
use super::opening::{HandshakeId, ListenerId};
use super::table::{ID_BITS, Id};
use crate::link::poller::{OwnerKey, Token};

#[derive(Clone, Copy)]
pub(super) enum Owner {
    Open(ConnectionId),
    Handshake(HandshakeId),
    Acceptors(ListenerId),
    Draining(DrainingId),
    Offload,
}

impl Owner {
    pub(super) fn key(self) -> OwnerKey {
        let (kind, id): (u64, _) = match self {
            Self::Open(id) => (0, id.to_bits()),
            Self::Handshake(id) => (1, id.to_bits()),
            Self::Acceptors(id) => (2, id.to_bits()),
            Self::Draining(id) => (3, id.to_bits()),
            Self::Offload => (4, 0),
        };
        OwnerKey(kind << ID_BITS | id)
    }

    pub(super) fn token(self, slot: u8) -> Token {
        let owner = self.key();
        Token { owner, slot }
    }

    pub(super) fn of(token: Token) -> Self {
        let (kind, id) = (token.owner.0 >> ID_BITS, token.owner.0 % (1 << ID_BITS));
        match kind {
            0 => Self::Open(Id::from_bits(id)),
            1 => Self::Handshake(Id::from_bits(id)),
            2 => Self::Acceptors(Id::from_bits(id)),
            3 => Self::Draining(Id::from_bits(id)),
            _ => Self::Offload,
        }
    }
}
