use std::fmt;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::backing::{Backing, Extent, Storage};
use super::{Allocation, NotHostMemory, Piece};

/// Shared, read-only access to a [`Piece`] or part of one. Clones copy nothing.
#[derive(Clone)]
pub struct Frozen {
    piece: Arc<Piece>,
    extent: Extent,
}

impl Frozen {
    pub(super) fn new(piece: Piece) -> Self {
        Self {
            extent: piece.extent,
            piece: Arc::new(piece),
        }
    }

    /// Adopts read-only memory, such as a mapped file. It can never be thawed.
    pub fn from_owner<T: AsRef<[u8]> + Send + 'static>(owner: T) -> Self {
        Self::new(Piece::whole(Backing::new::<T>(
            Storage::read_only(owner),
            Weak::new(),
        )))
    }

    /// How many bytes it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.extent.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes.
    ///
    /// # Errors
    ///
    /// The memory is a device's.
    #[inline]
    pub fn bytes(&self) -> Result<&[u8], NotHostMemory> {
        Ok(self.host_bytes())
    }

    #[inline]
    pub(super) fn host_bytes(&self) -> &[u8] {
        // SAFETY: `piece` keeps the memory alive, and nothing can write it while it is shared.
        unsafe { self.extent.as_raw().as_ref() }
    }

    /// Begins to bring the bytes into the cache.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch(&self) {
        super::prefetch(self.host_bytes());
    }

    /// Another view of part of the same bytes.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    #[must_use]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self {
            piece: self.piece.clone(),
            extent: self.extent.slice(range),
        }
    }

    /// Takes back the whole piece that was frozen.
    ///
    /// # Errors
    ///
    /// Gives this view back while another exists, and for read-only memory.
    pub fn thaw(self) -> Result<Piece, Self> {
        if !self.piece.backing.storage().writable {
            return Err(self);
        }
        Arc::try_unwrap(self.piece).map_err(|piece| Self {
            piece,
            extent: self.extent,
        })
    }

    /// The whole region that it is part of.
    pub fn allocation(&self) -> Allocation {
        self.piece.allocation()
    }

    /// The address range of the whole piece, all of which this view keeps from being reused.
    #[doc(hidden)]
    pub fn piece_range(&self) -> NonNull<[u8]> {
        self.piece.as_raw()
    }

    /// The address range, for a fabric to read. It is valid for as long as this view lives.
    #[inline]
    pub fn as_raw(&self) -> NonNull<[u8]> {
        self.extent.as_raw()
    }
}

impl From<Piece> for Frozen {
    fn from(piece: Piece) -> Self {
        Self::new(piece)
    }
}

impl From<Vec<u8>> for Frozen {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(bytes.into())
    }
}

impl From<Bytes> for Frozen {
    fn from(bytes: Bytes) -> Self {
        Self::from_owner(bytes)
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frozen({} bytes)", self.len())
    }
}
