use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;

use rivelet_core::Exposed;
use rivelet_core::drive::Arm;

use crate::Error;
use crate::doorbell::Doorbell;
use crate::duplex::Duplex;
use crate::layout::{Header, LINE, MAX_RECORD, WORD};
use crate::mapping::Mapping;

/// One end of a channel. Records arrive once, whole and in order, even after their sender has died.
///
/// A forked child must not use it.
#[derive(Debug)]
pub struct Channel {
    duplex: Duplex<Mapping, Doorbell>,
    has_peer_gone: bool,
}

impl Channel {
    pub(crate) fn new(duplex: Duplex<Mapping, Doorbell>) -> Self {
        Self {
            duplex,
            has_peer_gone: false,
        }
    }

    /// Sends `parts` as one record, and returns whether there was room. `tag` travels with it.
    ///
    /// # Errors
    ///
    /// The peer has corrupted the ring, or the system has no memory for it.
    ///
    /// # Panics
    ///
    /// If the parts add up to more than [`MAX_RECORD`].
    #[inline(always)]
    pub fn send<const N: usize>(&mut self, tag: u8, parts: [&[u8]; N]) -> Result<bool, Error> {
        let is_sent = self.feed(tag, parts)?;
        self.duplex.announce();
        Ok(is_sent)
    }

    /// Like [`Self::send`], but leaves a peer that sleeps to be woken by the next of those.
    ///
    /// # Errors
    ///
    /// As [`Self::send`].
    #[inline(always)]
    pub fn feed<const N: usize>(&mut self, tag: u8, parts: [&[u8]; N]) -> Result<bool, Error> {
        let len = parts.iter().map(|part| part.len()).sum();
        assert!(len <= MAX_RECORD, "a record is over MAX_RECORD");
        self.duplex.write(tag, parts, len)
    }

    /// Whether a record has arrived. It is the cheapest thing to spin on.
    #[inline(always)]
    pub fn has_record(&self) -> bool {
        self.duplex.has_record()
    }

    /// The next record, which stays the next until it is read or skipped.
    ///
    /// # Errors
    ///
    /// The peer has corrupted the ring.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Record<'_>>, Error> {
        let (header, duplex) = (self.duplex.peek()?, &mut self.duplex);
        Ok(header.map(|header| Record { duplex, header }))
    }

    /// Prepares for a sleep. After [`Arm::Sleep`], the descriptor becomes readable when a record
    /// arrives, when there is room for the last that found none, or when the peer goes.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] once [`Self::acknowledge`] has found the peer gone and no record is left, or the peer has corrupted the ring.
    pub fn arm(&mut self) -> Result<Arm, Error> {
        match (self.duplex.arm()?, !self.has_peer_gone) {
            (false, _) => Ok(Arm::Ready),
            (true, true) => Ok(Arm::Sleep(None)),
            (true, false) => Err(Error::Closed),
        }
    }

    /// Call this when the descriptor is readable. Returns false if it will stay so, since the peer has gone.
    pub fn acknowledge(&mut self) -> bool {
        self.has_peer_gone |= !self.duplex.bell().clear();
        !self.has_peer_gone
    }

    /// Undoes [`Self::arm`], which saves the peer a system call.
    #[inline(always)]
    pub fn disarm(&mut self) {
        self.duplex.disarm();
    }

    /// Frees what a burst made this side's ring take, if it has carried little since the last call.
    pub fn shrink(&mut self) {
        self.duplex.shrink();
    }

    /// The address range of the memory. The peer may write it at any time.
    pub fn as_raw(&self) -> NonNull<[u8]> {
        self.duplex.memory().as_raw()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.duplex.bell().as_fd()
    }
}

/// Whether a copy should leave its target in the processor's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// It will be read soon.
    Keep,
    /// It is part of more than the cache holds.
    Bypass,
}

/// A record that is still in the ring.
#[derive(Debug)]
pub struct Record<'a> {
    duplex: &'a mut Duplex<Mapping, Doorbell>,
    header: Header,
}

impl Record<'_> {
    /// The tag that it was sent with.
    #[inline(always)]
    pub fn tag(&self) -> u8 {
        self.header.tag()
    }

    /// How many bytes it has, which is at most [`MAX_RECORD`].
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.header.len()
    }

    /// Replaces the contents of `target` with its bytes, and moves on to the next record.
    #[inline(always)]
    pub fn read_to_vec(self, target: &mut Vec<u8>) {
        /// A copy of this fixed size needs no call.
        const REST_OF_LINE: usize = LINE - WORD;

        let (memory, len) = (self.duplex.memory(), self.size());
        let at = self.duplex.payload_at(self.header);
        target.clear();
        target.reserve(len.max(REST_OF_LINE));
        // SAFETY: there is room for either copy, and either fills `len` bytes.
        unsafe {
            if len <= REST_OF_LINE {
                memory.read(at, target.as_mut_ptr(), REST_OF_LINE);
            } else {
                memory.read(at, target.as_mut_ptr(), len);
            }
            target.set_len(len);
        }
        self.skip();
    }

    /// Copies the `range` of its bytes to `target` at `offset`.
    ///
    /// # Panics
    ///
    /// If either has too few.
    #[inline]
    pub fn copy_to(&self, range: Range<usize>, target: &Exposed, offset: usize, caching: Caching) {
        assert!(range.start <= range.end && range.end <= self.size());
        let (at, len) = (
            self.duplex.payload_at(self.header) + range.start,
            range.len(),
        );
        target.with_raw(offset, len, |target| {
            let (memory, target) = (self.duplex.memory(), target.as_ptr().cast());
            // SAFETY: `with_raw` gives `len` bytes that nothing else in this process touches meanwhile.
            unsafe {
                match caching {
                    Caching::Keep => memory.read(at, target, len),
                    Caching::Bypass => memory.read_streaming(at, target, len),
                }
            }
        });
    }

    /// Moves on to the next record.
    #[inline(always)]
    pub fn skip(self) {
        self.duplex.consume(self.header);
    }
}
