use std::fmt;

use crate::text::text_form;
use crate::{Envelope, FormatError, Incarnation, Problem};

const ENVELOPE: Envelope = Envelope::new("rivelet lease token", *b"RVLT", 2);
const WRITABLE: u8 = 1;

/// The secret that names a lease. `Debug` does not show it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LeaseId([u8; 16]);

impl LeaseId {
    /// Wraps bytes that the caller drew from a secure random source.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The secret itself.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0
    }
}

impl fmt::Debug for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LeaseId(..)")
    }
}

/// The right to reach memory that an endpoint has lent.
///
/// A token holds no fabric key, so it can pass through a third party and outlive a connection.
/// Its size and access are only hints: the owner checks each request against the lease itself.
/// Store it as opaque bytes or text of no fixed length.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LeaseToken {
    owner: Incarnation,
    id: LeaseId,
    size: u64,
    writable: bool,
}

impl LeaseToken {
    /// How the text form begins.
    pub const TEXT_PREFIX: &str = "rivelet-lease-";

    /// A token for `size` bytes that peers may read.
    pub fn new(owner: Incarnation, id: LeaseId, size: u64) -> Self {
        Self {
            owner,
            id,
            size,
            writable: false,
        }
    }

    /// The same token, saying whether peers may also write.
    #[must_use]
    pub fn with_writable(self, writable: bool) -> Self {
        Self { writable, ..self }
    }

    /// The endpoint that lent the memory.
    pub fn owner(&self) -> Incarnation {
        self.owner
    }

    /// The lease's secret name.
    pub fn id(&self) -> LeaseId {
        self.id
    }

    /// How many bytes are lent.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether peers may write as well as read.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The binary form.
    pub fn to_bytes(&self) -> Vec<u8> {
        let flags = if self.writable { WRITABLE } else { 0 };
        let (version, owner) = self.owner.to_stored();
        ENVELOPE
            .with_version(version)
            .seal(&[&owner[..], &self.id.0, &self.size.to_le_bytes(), &[flags]].concat())
    }

    /// Reads the binary form.
    ///
    /// # Errors
    ///
    /// The bytes are of another format or a later version, cut short or damaged.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        let (version, body) = ENVELOPE.open_any(bytes)?;
        Self::from_body(version, body).ok_or(ENVELOPE.error(Problem::Damaged))
    }

    fn from_body(version: u8, body: &[u8]) -> Option<Self> {
        let (owner, rest) = Incarnation::split_stored(version, body)?;
        let (id, rest) = rest.split_first_chunk()?;
        let (size, rest) = rest.split_first_chunk()?;
        let &[flags] = rest else { return None };
        Some(Self {
            owner,
            id: LeaseId(*id),
            size: u64::from_le_bytes(*size),
            writable: flags & WRITABLE != 0,
        })
    }
}

text_form!(LeaseToken, ENVELOPE);
