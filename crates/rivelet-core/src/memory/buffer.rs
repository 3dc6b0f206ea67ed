use std::ops::Deref;
use std::{fmt, mem};

use bytes::Bytes;

use super::recycled::{self, Recycled};
use super::{Frozen, NotHostMemory};
use crate::defer::{self, Job};

const INLINE: usize = 32;

/// Immutable bytes that an operation can own.
///
/// Copies of up to 32 bytes are inline and of up to 8 KiB are in recycled memory, so neither
/// allocates in a steady state. A `Vec`, a [`Bytes`] or a [`Frozen`] is taken over without a copy.
pub struct Buffer(Repr);

/// Every field is a whole, aligned word. Buffers are moved often, and a wide read of narrow writes
/// stalls the processor.
enum Repr {
    Inline { len: usize, bytes: [u8; INLINE] },
    Elsewhere(Elsewhere),
}

/// Apart from `Repr`, so that using or dropping inline bytes takes one test and no jump table.
#[derive(Clone)]
enum Elsewhere {
    Recycled(Recycled),
    Foreign(Foreign),
    Frozen(Frozen),
}

impl Elsewhere {
    #[inline(never)]
    fn clone_to_buffer(&self) -> Buffer {
        Buffer(Repr::Elsewhere(self.clone()))
    }

    #[inline(never)]
    fn as_slice(&self) -> &[u8] {
        match self {
            Self::Recycled(bytes) => &bytes.0,
            Self::Foreign(bytes) => &bytes.0,
            Self::Frozen(bytes) => bytes.host_bytes(),
        }
    }
}

/// A `Bytes` may have any owner, whose destructor must not run under a driver's lock.
#[derive(Clone)]
struct Foreign(Bytes);

impl Drop for Foreign {
    fn drop(&mut self) {
        defer::run(Job::DropBytes(mem::take(&mut self.0)));
    }
}

impl Buffer {
    /// No bytes.
    #[inline]
    pub const fn new() -> Self {
        Self(Repr::Inline {
            len: 0,
            bytes: [0; INLINE],
        })
    }

    /// A copy of `source`.
    #[inline]
    pub fn copy_from_slice(source: &[u8]) -> Self {
        let mut buffer = Self::new();
        buffer.assign(source);
        buffer
    }

    /// Replaces the contents with a copy of `source`, which spares a hot path a move.
    #[doc(hidden)]
    #[inline]
    pub fn assign(&mut self, source: &[u8]) {
        match &mut self.0 {
            Repr::Inline { len, bytes } if source.len() <= INLINE => {
                *len = source.len();
                if !source.is_empty() {
                    bytes[..source.len()].copy_from_slice(source);
                }
            }
            _ => self.assign_elsewhere(source),
        }
    }

    #[inline(never)]
    fn assign_elsewhere(&mut self, source: &[u8]) {
        *self = match source.len() {
            ..=recycled::LARGEST => Self(Repr::Elsewhere(Elsewhere::Recycled(Recycled::copy_of(
                source,
            )))),
            _ => source.to_vec().into(),
        };
    }

    /// As [`Frozen::piece_range`], or else that of its own bytes.
    #[doc(hidden)]
    pub fn piece_range(&self) -> std::ptr::NonNull<[u8]> {
        match &self.0 {
            Repr::Elsewhere(Elsewhere::Frozen(frozen)) => frozen.piece_range(),
            _ => (**self).into(),
        }
    }

    /// A view that can be sliced and shared. Asking again costs nothing.
    pub fn share(&mut self) -> Frozen {
        let frozen = Frozen::from(mem::take(self));
        self.0 = Repr::Elsewhere(Elsewhere::Frozen(frozen.clone()));
        frozen
    }
}

impl Clone for Buffer {
    #[inline(always)]
    fn clone(&self) -> Self {
        match self.0 {
            Repr::Inline { len, bytes } => Self(Repr::Inline { len, bytes }),
            Repr::Elsewhere(ref bytes) => bytes.clone_to_buffer(),
        }
    }
}

impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Repr::Inline { len, bytes } => &bytes[..*len],
            Repr::Elsewhere(bytes) => bytes.as_slice(),
        }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for Buffer {
    fn eq(&self, other: &T) -> bool {
        **self == *other.as_ref()
    }
}

impl Eq for Buffer {}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.get(..=INLINE) {
            Some(_) => write!(
                f,
                "b\"{}\".. ({} bytes)",
                self[..INLINE].escape_ascii(),
                self.len()
            ),
            None => write!(f, "b\"{}\"", self.escape_ascii()),
        }
    }
}

impl From<Bytes> for Buffer {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        Self(Repr::Elsewhere(Elsewhere::Foreign(Foreign(bytes))))
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        match bytes.len() {
            ..=recycled::LARGEST => Self(Repr::Elsewhere(Elsewhere::Recycled(Recycled(bytes)))),
            _ => Self(Repr::Elsewhere(Elsewhere::Frozen(bytes.into()))),
        }
    }
}

impl From<String> for Buffer {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<&[u8]> for Buffer {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self::copy_from_slice(bytes)
    }
}

impl From<&str> for Buffer {
    #[inline]
    fn from(text: &str) -> Self {
        Self::copy_from_slice(text.as_bytes())
    }
}

impl<const N: usize> From<[u8; N]> for Buffer {
    #[inline]
    fn from(bytes: [u8; N]) -> Self {
        Self::copy_from_slice(&bytes)
    }
}

impl<const N: usize> From<&[u8; N]> for Buffer {
    #[inline]
    fn from(bytes: &[u8; N]) -> Self {
        Self::copy_from_slice(bytes)
    }
}

impl TryFrom<Frozen> for Buffer {
    type Error = NotHostMemory;

    fn try_from(frozen: Frozen) -> Result<Self, NotHostMemory> {
        frozen.bytes()?;
        Ok(Self(Repr::Elsewhere(Elsewhere::Frozen(frozen))))
    }
}

impl From<Buffer> for Frozen {
    fn from(buffer: Buffer) -> Self {
        match buffer.0 {
            Repr::Elsewhere(Elsewhere::Frozen(frozen)) => frozen,
            other => Self::from_owner(Buffer(other)),
        }
    }
}

/// Copies nothing.
impl From<Buffer> for Bytes {
    fn from(mut buffer: Buffer) -> Self {
        match &mut buffer.0 {
            Repr::Elsewhere(Elsewhere::Foreign(bytes)) => mem::take(&mut bytes.0),
            _ => Self::from_owner(buffer),
        }
    }
}
