use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::backing::{Backing, Extent, Storage};
use super::blocks::Checkout;
use super::{Allocation, Exposed, Frozen, NotHostMemory, OutOfMemory, try_zeroed, with_huge_pages};

/// Memory that fabrics can reach without a copy. It belongs to no endpoint, and lives until its
/// last piece is dropped.
#[derive(Debug)]
pub struct Region(Piece);

impl Region {
    /// Adopts any owner of bytes, such as a `Vec<u8>` or a writable mapping. For memory that is
    /// read-only, see [`Frozen::from_owner`].
    pub fn new<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        Self(Piece::whole(Backing::new::<T>(
            Storage::writable(owner),
            Weak::new(),
        )))
    }

    /// Allocates `len` zero bytes, on huge pages where they are many and the system allows it.
    pub fn zeroed(len: usize) -> Self {
        Self::new(with_huge_pages(vec![0u8; len]))
    }

    /// Like [`Self::zeroed`], for a size that a peer chose.
    ///
    /// # Errors
    ///
    /// The system refused the memory.
    pub fn try_zeroed(len: usize) -> Result<Self, OutOfMemory> {
        try_zeroed(len).map(Self::new)
    }

    /// The whole region as one piece.
    pub fn into_piece(self) -> Piece {
        self.0
    }

    /// Cuts the region into pieces of `size` bytes, in order. The last may be shorter.
    ///
    /// # Panics
    ///
    /// If `size` is 0.
    pub fn split(self, size: usize) -> Vec<Piece> {
        assert!(size > 0, "a piece must have at least one byte");
        let mut rest = self.0;
        let count = rest.len().div_ceil(size);
        (0..count)
            .map(|_| rest.split_to(size.min(rest.len())))
            .collect()
    }
}

/// Sole access to part of a [`Region`].
pub struct Piece {
    pub(super) backing: Arc<Backing>,
    /// Overlaps the extent of no other piece. Writable, unless the piece is inside a [`Frozen`].
    pub(super) extent: Extent,
    /// Returns a [`BlockPool`](super::BlockPool)'s block, once every piece of that has gone.
    pub(super) checkout: Option<Arc<Checkout>>,
}

impl Piece {
    pub(super) fn whole(backing: Backing) -> Self {
        Self {
            extent: backing.storage().extent,
            backing: Arc::new(backing),
            checkout: None,
        }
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
    pub fn bytes(&self) -> Result<&[u8], NotHostMemory> {
        // SAFETY: `backing` keeps the memory alive, and no other piece overlaps this one.
        Ok(unsafe { self.extent.as_raw().as_ref() })
    }

    /// The bytes, to change.
    ///
    /// # Errors
    ///
    /// The memory is a device's.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8], NotHostMemory> {
        // SAFETY: as in `bytes`; and `Frozen::thaw` lets no piece of read-only memory out.
        Ok(unsafe { self.extent.as_raw().as_mut() })
    }

    /// Takes the first `len` bytes away, as a piece of their own.
    ///
    /// # Panics
    ///
    /// If the piece is shorter than `len`.
    #[must_use]
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = self.extent.slice(..len);
        self.extent = self.extent.slice(len..);
        Self {
            backing: self.backing.clone(),
            extent: front,
            checkout: self.checkout.clone(),
        }
    }

    /// Gives up writing, so that the piece can be shared.
    pub fn freeze(self) -> Frozen {
        Frozen::new(self)
    }

    /// Gives up references, so that a fabric can write to the piece.
    pub fn expose(self) -> Exposed {
        Exposed::new(self)
    }

    /// The whole region that it is part of.
    pub fn allocation(&self) -> Allocation {
        Allocation(self.backing.clone())
    }

    /// The address range, for a fabric that holds the piece while it reads or writes it.
    #[inline]
    pub fn as_raw(&self) -> NonNull<[u8]> {
        self.extent.as_raw()
    }

    /// Takes back the `T` that the region adopted.
    ///
    /// # Errors
    ///
    /// Gives the piece back while another of the region exists, or if the owner is no `T`.
    pub fn into_owner<T: 'static>(self) -> Result<T, Self> {
        if !self.backing.is_owned_by::<T>() {
            return Err(self);
        }
        match Arc::try_unwrap(self.backing) {
            Ok(backing) => Ok(backing.into_owner().expect("the type was checked")),
            Err(backing) => Err(Self {
                backing,
                extent: self.extent,
                checkout: self.checkout,
            }),
        }
    }
}

impl From<Region> for Piece {
    fn from(region: Region) -> Self {
        region.0
    }
}

impl From<Vec<u8>> for Piece {
    fn from(bytes: Vec<u8>) -> Self {
        Region::new(bytes).0
    }
}

impl fmt::Debug for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Piece({} bytes)", self.len())
    }
}
