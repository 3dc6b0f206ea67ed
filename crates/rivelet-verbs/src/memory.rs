//! Memory that work owns while the device can touch it.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_mummy_sys::ibv_sge;
use rivelet_core::{Allocation, Exposed, Frozen, Piece, Region};
use smallvec::SmallVec;

use crate::registration::Pinned;
use crate::{Access, Domain, Error};

/// What the device is about to do to local memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DeviceUse {
    Read,
    Write,
}

impl DeviceUse {
    /// What it does for a peer that has `access`.
    pub(crate) fn for_peer(access: Access) -> Self {
        if access.changes_memory() {
            Self::Write
        } else {
            Self::Read
        }
    }
}

/// Bytes to register. Each kind converts to it, and so does a `Vec<u8>`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Memory {
    /// Sole access. The device may read and write it, and between uses so may its holder.
    Piece(Piece),
    /// Shared. The device may only read it.
    Frozen(Frozen),
    /// Shared. The device may read and write it, while other views take copies.
    Exposed(Exposed),
}

impl Memory {
    #[inline]
    pub(crate) fn extent(&self) -> NonNull<[u8]> {
        match self {
            Self::Piece(memory) => memory.as_raw(),
            Self::Frozen(memory) => memory.as_raw(),
            Self::Exposed(memory) => memory.as_raw(),
        }
    }

    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.extent().cast::<u8>().as_ptr().expose_provenance() as u64
    }

    pub(crate) fn allocation(&self) -> Allocation {
        match self {
            Self::Piece(memory) => memory.allocation(),
            Self::Frozen(memory) => memory.allocation(),
            Self::Exposed(memory) => memory.allocation(),
        }
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        !matches!(self, Self::Frozen(_))
    }

    #[inline]
    pub(crate) fn allows(&self, device_use: DeviceUse) -> Result<(), Error> {
        if device_use == DeviceUse::Write && !self.is_writable() {
            return Err(Error::Invalid("frozen memory cannot be written"));
        }
        Ok(())
    }
}

macro_rules! memory_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Memory {
            fn from(memory: $source) -> Self {
                Self::$variant(memory.into())
            }
        }
    )*};
}

memory_from!(Piece => Piece, Region => Piece, Vec<u8> => Piece, Frozen => Frozen, Exposed => Exposed);

/// Memory that a device can use. No peer can reach it, except through a
/// [grant](crate::QueuePair::grant), or as [the target of a read](Domain::register_read_target) on iWARP.
///
/// Posting it hands it over, and its [`Completion`](crate::Completion) hands it back.
pub struct Registered {
    /// Covers `memory`. It comes first, so that it is dropped first.
    pub(crate) pinned: Arc<Pinned>,
    memory: Memory,
    /// At most the length of `memory`.
    len: usize,
}

impl Registered {
    pub(crate) fn new(pinned: Arc<Pinned>, memory: Memory) -> Self {
        Self {
            pinned,
            len: memory.extent().len(),
            memory,
        }
    }

    /// How many bytes work uses, from its start. At first that is all of them.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether work uses none of it.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many bytes it has.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.memory.extent().len()
    }

    /// Sets how many bytes work uses. The others keep their contents.
    ///
    /// # Panics
    ///
    /// If `len` is over the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "{len} is over the capacity");
        self.len = len;
    }

    /// The bytes in use, unless the memory is [`Exposed`].
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        let all = match &self.memory {
            Memory::Piece(piece) => piece.bytes(),
            Memory::Frozen(frozen) => frozen.bytes(),
            Memory::Exposed(_) => return None,
        };
        Some(&all.ok()?[..self.len])
    }

    /// The bytes in use, to change, if the memory is a [`Piece`].
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.memory {
            Memory::Piece(piece) => Some(&mut piece.bytes_mut().ok()?[..self.len]),
            _ => None,
        }
    }

    /// Cuts all of it into parts of `size` bytes, which share its registration. The last may be shorter.
    ///
    /// # Panics
    ///
    /// If `size` is 0.
    pub fn split(mut self, size: usize) -> Vec<Self> {
        let starts = (0..self.capacity()).step_by(size);
        Vec::from_iter(starts.map(|_| self.split_to(size.min(self.capacity()))))
    }

    /// Takes the first `len` bytes away, as a part that shares its registration. Work then uses all of each.
    ///
    /// # Panics
    ///
    /// If `len` is over the capacity.
    #[must_use]
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = match &mut self.memory {
            Memory::Piece(rest) => rest.split_to(len).into(),
            Memory::Frozen(rest) => std::mem::replace(rest, rest.slice(len..))
                .slice(..len)
                .into(),
            Memory::Exposed(rest) => std::mem::replace(rest, rest.slice(len..))
                .slice(..len)
                .into(),
        };
        self.len = self.capacity();
        Self::new(self.pinned.clone(), front)
    }

    /// Whether it can have a window, which takes a device with those, and pages that can be written.
    pub fn can_be_granted(&self) -> bool {
        self.pinned.allows_windows
    }

    /// Gives up the registration.
    pub fn into_memory(self) -> Memory {
        self.memory
    }

    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.memory.address()
    }

    #[inline]
    pub(crate) fn check(&self, domain: &Domain, device_use: DeviceUse) -> Result<(), Error> {
        if !self.pinned.domain.is(domain) {
            return Err(Error::Invalid(
                "the memory is registered in another protection domain",
            ));
        }
        self.memory.allows(device_use)
    }
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registered({} of {:?})", self.len, self.memory)
    }
}

/// A scatter list, made from one [`Registered`] or a `Vec` of them. A list of one allocates nothing.
#[derive(Debug, Default)]
pub struct Buffers(SmallVec<[Registered; 1]>);

/// InfiniBand's longest message.
const MAX_MESSAGE: usize = 1 << 31;

impl Buffers {
    /// Takes the last buffer.
    #[inline]
    pub fn pop(&mut self) -> Option<Registered> {
        self.0.pop()
    }

    /// Returns their total length, if the device may use them as one list.
    #[inline]
    pub(crate) fn check(
        &self,
        domain: &Domain,
        device_use: DeviceUse,
        max_scatter: u32,
    ) -> Result<usize, Error> {
        if self.len() > max_scatter as usize {
            return Err(Error::Invalid(
                "the scatter list is longer than the queue's `max_scatter`",
            ));
        }
        let mut total = 0usize;
        for buffer in self.iter() {
            buffer.check(domain, device_use)?;
            total = total.saturating_add(buffer.len);
        }
        if total > MAX_MESSAGE {
            return Err(Error::Invalid("one work request can move at most 2 GiB"));
        }
        Ok(total)
    }

    /// Appends a list that has been checked, and returns how many entries that took.
    #[inline]
    pub(crate) fn describe(&self, entries: &mut Vec<ibv_sge>) -> i32 {
        let before = entries.len();
        // Some devices take a length of 0 to mean 2 GiB.
        let used = self.iter().filter(|buffer| !buffer.is_empty());
        entries.extend(used.map(|buffer| ibv_sge {
            addr: buffer.address(),
            length: buffer.len as u32,
            lkey: buffer.pinned.local_key,
        }));
        (entries.len() - before) as i32
    }
}

impl Deref for Buffers {
    type Target = [Registered];

    #[inline]
    fn deref(&self) -> &[Registered] {
        &self.0
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Registered] {
        &mut self.0
    }
}

impl From<Registered> for Buffers {
    #[inline]
    fn from(buffer: Registered) -> Self {
        Self(SmallVec::from_buf([buffer]))
    }
}

impl From<Vec<Registered>> for Buffers {
    fn from(buffers: Vec<Registered>) -> Self {
        Self(buffers.into())
    }
}

impl From<Buffers> for Vec<Registered> {
    fn from(buffers: Buffers) -> Self {
        buffers.0.into_vec()
    }
}
