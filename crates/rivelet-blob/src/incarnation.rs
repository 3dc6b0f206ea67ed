use std::fmt;

use serde::{Deserialize, Serialize};

/// A number that is new each time an endpoint or worker starts, which tells it from an earlier one
/// at the same address.
///
/// An endpoint's is 128 bits of the hash of a key that it proves in every handshake, so no other can
/// claim it. Those of velo's workers, and of version 1 of addresses and tokens, are 64 random bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Incarnation(u128);

impl Incarnation {
    /// Wraps 64 bits that the caller drew at random.
    pub const fn new(value: u64) -> Self {
        Self(value as u128)
    }

    /// The inverse of [`Self::to_u128`].
    pub const fn from_u128(value: u128) -> Self {
        Self(value)
    }

    /// The low 64 bits, which are too few to know an endpoint by.
    pub const fn get(self) -> u64 {
        self.0 as u64
    }

    /// The whole number.
    pub const fn to_u128(self) -> u128 {
        self.0
    }

    /// The version of an address or a token that holds it, and its bytes there.
    pub(crate) fn to_stored(self) -> (u8, Vec<u8>) {
        match u64::try_from(self.0) {
            Ok(short) => (1, short.to_le_bytes().into()),
            Err(_) => (2, self.0.to_le_bytes().into()),
        }
    }

    /// Splits one off the body of an address or a token of `version`.
    pub(crate) fn split_stored(version: u8, body: &[u8]) -> Option<(Self, &[u8])> {
        if version == 1 {
            let (short, rest) = body.split_first_chunk()?;
            return Some((Self::new(u64::from_le_bytes(*short)), rest));
        }
        let (long, rest) = body.split_first_chunk()?;
        let value = u128::from_le_bytes(*long);
        (value > u64::MAX.into()).then_some((Self(value), rest))
    }
}

impl fmt::Display for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
