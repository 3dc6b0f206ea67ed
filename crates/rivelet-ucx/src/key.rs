use rivelet_blob::{Envelope, FormatError, Problem};

use crate::Version;

const ENVELOPE: Envelope = Envelope::new("UCX memory key", *b"RVLK", 1);

/// How to reach a peer's [`Memory`](crate::Memory): its address, its size and UCX's remote key.
///
/// Like those of a [`WorkerAddress`](crate::WorkerAddress), its bytes carry a checksum and UCX's
/// version, which catch accidents and not forgery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryKey {
    pub(crate) version: Version,
    address: u64,
    size: usize,
    packed: Vec<u8>,
}

impl MemoryKey {
    /// Adopts a key that `ucp_rkey_pack` made in another program.
    ///
    /// # Safety
    ///
    /// `packed` must be a whole, undamaged key from this release of UCX, for memory that includes
    /// `size` bytes at `address`.
    pub unsafe fn from_raw(address: u64, size: usize, packed: Vec<u8>) -> Self {
        Self {
            version: Version::current(),
            address,
            size,
            packed,
        }
    }

    /// The key as UCX packed it, for a program that does not use this crate.
    pub fn as_raw(&self) -> &[u8] {
        &self.packed
    }

    /// Where the memory starts, in its owner's process.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// How many bytes the memory has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The form to send to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let [address, size] = [self.address, self.size as u64].map(u64::to_le_bytes);
        ENVELOPE.seal(&[&self.version.0[..], &address, &size, &self.packed].concat())
    }

    /// Reads what [`Self::to_bytes`] wrote.
    ///
    /// # Safety
    ///
    /// If the result is unpacked, the bytes must not have been forged.
    ///
    /// # Errors
    ///
    /// The bytes are of another format or a later version, cut short or damaged.
    pub unsafe fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::from_body(ENVELOPE.open(bytes)?).ok_or(ENVELOPE.error(Problem::Damaged))
    }

    fn from_body(body: &[u8]) -> Option<Self> {
        let (version, rest) = body.split_first_chunk()?;
        let (address, rest) = rest.split_first_chunk()?;
        let (size, packed) = rest.split_first_chunk()?;
        let [address, size] = [*address, *size].map(u64::from_le_bytes);
        if packed.is_empty() || address.checked_add(size).is_none() {
            return None;
        }
        Some(Self {
            version: Version(*version),
            address,
            size: size.try_into().ok()?,
            packed: packed.to_vec(),
        })
    }
}
