use std::ffi::c_void;
use std::ops::RangeBounds;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;

use super::backing::Extent;
use super::{Allocation, NotHostMemory, Piece};

/// Copies through a call that the compiler cannot see into. A device or a C library takes no lock of
/// ours, so it may write either range meanwhile, and the compiler must not reason from their bytes.
///
/// # Safety
///
/// Both ranges must be valid for `len` bytes, and must not overlap.
#[inline]
unsafe fn copy_opaquely(target: *mut u8, source: *const u8, len: usize) {
    static COPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memcpy;
    // SAFETY: the static is always readable, and the ranges are the caller's promise.
    unsafe { (&raw const COPY).read_volatile()(target.cast(), source.cast(), len) };
}

/// Shared access to a [`Piece`], or part of one, that a fabric may write at any moment.
///
/// It gives out copies and never references. A copy made during a write may mix old and new bytes.
#[derive(Clone)]
pub struct Exposed {
    /// The lock keeps this process's own copies from racing with each other.
    piece: Arc<Mutex<Piece>>,
    extent: Extent,
}

impl Exposed {
    pub(super) fn new(piece: Piece) -> Self {
        Self {
            extent: piece.extent,
            piece: Arc::new(Mutex::new(piece)),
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

    /// Copies `source` to the bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// The memory is a device's.
    ///
    /// # Panics
    ///
    /// If they do not fit.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<(), NotHostMemory> {
        let target = self.extent.slice(offset..).slice(..source.len());
        let _guard = self.piece.lock();
        // SAFETY: the piece is alive and writable. No reference to it exists, so `source` is elsewhere.
        unsafe { copy_opaquely(target.start.as_ptr(), source.as_ptr(), target.len) };
        Ok(())
    }

    /// Fills `target` with the bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// The memory is a device's.
    ///
    /// # Panics
    ///
    /// If there are too few.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<(), NotHostMemory> {
        let source = self.extent.slice(offset..).slice(..target.len());
        let _guard = self.piece.lock();
        // SAFETY: the piece is alive. No reference to it exists, so `target` is elsewhere.
        unsafe { copy_opaquely(target.as_mut_ptr(), source.start.as_ptr(), source.len) };
        Ok(())
    }

    /// Gives `access` the address range of `len` bytes from `offset` on. This process makes no copy to
    /// or from the piece meanwhile, so `access` must not either.
    ///
    /// # Panics
    ///
    /// If there are too few.
    #[inline]
    pub fn with_raw(&self, offset: usize, len: usize, access: impl FnOnce(NonNull<[u8]>)) {
        let range = self.extent.slice(offset..).slice(..len);
        let _guard = self.piece.lock();
        access(range.as_raw());
    }

    /// Reads once from `fd` straight to the bytes from `offset` on, and returns how many came.
    ///
    /// # Errors
    ///
    /// That of the read.
    ///
    /// # Panics
    ///
    /// If `offset` is out of bounds.
    pub fn read_from(&self, offset: usize, fd: impl AsFd) -> io::Result<usize> {
        let target = self.extent.slice(offset..);
        let fd = fd.as_fd();
        let _guard = self.piece.lock();
        // SAFETY: the piece is alive and writable, and the kernel writes only inside the range.
        let count = unsafe { libc::read(fd.as_raw_fd(), target.start.as_ptr().cast(), target.len) };
        usize::try_from(count).map_err(|_| io::Error::last_os_error())
    }

    /// Takes back the whole piece that was exposed.
    ///
    /// # Errors
    ///
    /// Gives this view back while another exists.
    pub fn seal(self) -> Result<Piece, Self> {
        match Arc::try_unwrap(self.piece) {
            Ok(piece) => Ok(piece.into_inner()),
            Err(piece) => Err(Self {
                piece,
                extent: self.extent,
            }),
        }
    }

    /// The whole region that it is part of.
    pub fn allocation(&self) -> Allocation {
        self.piece.lock().allocation()
    }

    /// The address range of the whole piece, all of which this view keeps from being reused.
    #[doc(hidden)]
    pub fn piece_range(&self) -> NonNull<[u8]> {
        self.piece.lock().as_raw()
    }

    /// The address range, for a fabric to read or write. It is valid for as long as this view lives.
    #[inline]
    pub fn as_raw(&self) -> NonNull<[u8]> {
        self.extent.as_raw()
    }
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exposed({} bytes)", self.len())
    }
}
