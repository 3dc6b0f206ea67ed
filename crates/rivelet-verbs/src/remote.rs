//! How a peer names this side's memory, and what it may do there.

use std::ops::BitOr;

use rdma_mummy_sys::ibv_access_flags;

/// The key that a device checks when a peer reaches for memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteKey(pub u32);

/// A place in a peer's memory. The wire has just these two fields, so they are public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The key that opens it.
    pub key: RemoteKey,
    /// Its address in the peer.
    pub address: u64,
}

impl RemoteAddress {
    /// The place `bytes` further on. The peer's device refuses one that is out of range.
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self {
            address: self.address.wrapping_add(bytes),
            ..self
        }
    }
}

/// What a peer may do to memory. Join several with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub(crate) u32);

impl Access {
    /// Read it.
    pub const READ: Self = Self(ibv_access_flags::IBV_ACCESS_REMOTE_READ.0);
    /// Write it.
    pub const WRITE: Self = Self(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0);
    /// Compare-and-swap and fetch-and-add.
    pub const ATOMIC: Self = Self(ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC.0);

    pub(crate) fn changes_memory(self) -> bool {
        self != Self::READ
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
