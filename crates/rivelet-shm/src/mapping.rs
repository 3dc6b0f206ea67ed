//! A sealed memfd, mapped. The peer can write any of it at any time, so no reference to its bytes is
//! ever made: words are atomics, and the rest is copied.

use std::arch::asm;
use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{self, AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::Error;
use crate::layout::{LINE, MIN_RING, SIZE, Side, WORD};
use crate::memory::Memory;

/// Without the first, the peer could cut the file short and so cause `SIGBUS`.
const SEALS: SealFlags = SealFlags::SHRINK
    .union(SealFlags::GROW)
    .union(SealFlags::SEAL);

#[derive(Debug)]
pub(crate) struct Mapping(NonNull<u8>);

// SAFETY: it owns its pages, and every access already allows for others at the same time.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// New memory, and its descriptor for the peer.
    pub(crate) fn create() -> Result<(Self, OwnedFd), Error> {
        let make = || {
            let file =
                fs::memfd_create("rivelet", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, SIZE as u64)?;
            fs::fcntl_add_seals(&file, SEALS).map(|()| file)
        };
        let file = make().map_err(Error::io("make shared memory"))?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps a descriptor that a peer has sent.
    pub(crate) fn adopt(file: OwnedFd) -> Result<Self, Error> {
        // Only a memfd has seals, so the later calls reach no file system that could block. One on
        // huge pages gives `SIGBUS` where the peer has punched a hole.
        let is_sound = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SEALS))
            && fs::fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
            && fs::fstat(&file).is_ok_and(|file| file.st_size == SIZE as i64);
        if !is_sound {
            return Err(Error::Violation(
                "sent something other than sealed memory of the right size",
            ));
        }
        Self::map(&file)
    }

    fn map(file: impl AsFd) -> Result<Self, Error> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the place, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), SIZE, access, MapFlags::SHARED, file, 0) }
            .map_err(Error::io("map shared memory"))?;
        let mapping = Self(NonNull::new(start.cast()).expect("nothing is mapped at 0"));
        for range in [Side::Maker, Side::Acceptor].map(|side| side.ring()..side.ring() + MIN_RING) {
            (mapping.populate(0..WORD).and(mapping.populate(range)))
                .map_err(Error::io("allocate shared memory"))?;
        }
        Ok(mapping)
    }

    pub(crate) fn as_raw(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.0, SIZE)
    }

    #[inline(always)]
    fn range(&self, at: usize, len: usize) -> *mut u8 {
        assert!(len <= SIZE && at <= SIZE - len);
        // SAFETY: the assertion keeps it inside the mapping.
        unsafe { self.0.as_ptr().add(at) }
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: it is inside the mapping, which outlives the reference, and is aligned.
        unsafe { AtomicU64::from_ptr(self.range(at & !(WORD - 1), WORD).cast()) }
    }

    /// Copies out `len` bytes, which then no longer change.
    ///
    /// # Safety
    ///
    /// `target` must be valid for writing that many.
    #[inline(always)]
    pub(crate) unsafe fn read(&self, at: usize, target: *mut u8, len: usize) {
        // SAFETY: the source is in the mapping, the caller vouches for the target, and any bytes will do.
        unsafe { target.copy_from_nonoverlapping(self.range(at, len), len) };
        // SAFETY: it does nothing. The compiler must assume that it changed any memory, and so cannot
        // serve a later read of the copy from the mapping.
        unsafe { asm!("/* {0} */", in(reg) target, options(nostack, preserves_flags)) };
    }

    /// Like [`Self::read`], and where the processor can, past its cache. That spares reading the
    /// target's old bytes from memory.
    ///
    /// # Safety
    ///
    /// As [`Self::read`].
    pub(crate) unsafe fn read_streaming(&self, at: usize, target: *mut u8, len: usize) {
        let front = target.align_offset(LINE).min(len);
        let lines = if cfg!(target_arch = "x86_64") {
            (len - front) / LINE * LINE
        } else {
            0
        };
        let back = front + lines;
        // SAFETY: the three parts make up the target, and the middle one is whole, aligned lines.
        unsafe {
            self.read(at, target, front);
            self.read(at + back, target.add(back), len - back);
            #[cfg(target_arch = "x86_64")]
            if lines > 0 {
                stream_lines(self.range(at + front, lines), target.add(front), lines);
            }
        }
    }

    fn advise(&self, range: Range<usize>, advice: Advice) -> rustix::io::Result<()> {
        let start = self.range(range.start, range.len()).cast::<c_void>();
        // SAFETY: the range is in the mapping, whose contents may change at any time anyway.
        unsafe { mm::madvise(start, range.len(), advice) }
    }
}

/// Copies without a call where there are few bytes, as two runs that may overlap.
///
/// # Safety
///
/// `target` must be valid for writing `bytes`, and lie apart from them.
#[inline(always)]
unsafe fn copy(bytes: &[u8], target: *mut u8) {
    let (source, len) = (bytes.as_ptr(), bytes.len());
    let both_ends = |run: usize| {
        // SAFETY: each caller below has `run <= len`.
        unsafe {
            target.copy_from_nonoverlapping(source, run);
            (target.add(len - run)).copy_from_nonoverlapping(source.add(len - run), run);
        }
    };
    match len {
        0 => {}
        // SAFETY: the caller vouches for it. Runs that overlap would stall on words just written.
        12 => unsafe { target.copy_from_nonoverlapping(source, 12) },
        8..=16 => both_ends(8),
        17..=32 => both_ends(16),
        // SAFETY: the caller vouches for it.
        _ => unsafe { target.copy_from_nonoverlapping(source, len) },
    }
}

/// Copies with non-temporal stores, which are all done when it returns.
///
/// # Safety
///
/// Both must be valid for `len` bytes. That must be at least a line, and `target` whole lines.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_lines(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the memory, and every x86-64 has these instructions.
    unsafe {
        asm!(
            "2:",
            "movdqu {a}, [{source} + {at}]",
            "movdqu {b}, [{source} + {at} + 16]",
            "movdqu {c}, [{source} + {at} + 32]",
            "movdqu {d}, [{source} + {at} + 48]",
            "movntdq [{target} + {at}], {a}",
            "movntdq [{target} + {at} + 16], {b}",
            "movntdq [{target} + {at} + 32], {c}",
            "movntdq [{target} + {at} + 48], {d}",
            "add {at}, 64",
            "cmp {at}, {len}",
            "jb 2b",
            "sfence",
            source = in(reg) source,
            target = in(reg) target,
            len = in(reg) len,
            at = inout(reg) 0usize => _,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            options(nostack),
        );
    }
}

impl Memory for Mapping {
    #[inline(always)]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline(always)]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    fn swap(&self, at: usize, value: u64) -> u64 {
        self.word(at).swap(value, Ordering::Relaxed)
    }

    #[inline(always)]
    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }

    #[inline(always)]
    fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: the target is in the mapping, to which no reference exists, so `bytes` are elsewhere.
        unsafe { copy(bytes, self.range(at, bytes.len())) };
    }

    fn populate(&self, range: Range<usize>) -> io::Result<()> {
        let start = range.start - range.start % page_size();
        match self.advise(start..range.end, Advice::LinuxPopulateWrite) {
            // Linux before 5.14 lacks the advice.
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            // This stands for the signal that touching the page would have raised.
            Err(Errno::FAULT) => Err(Errno::NOMEM.into()),
            Err(error) => Err(error.into()),
        }
    }

    fn release(&self, range: Range<usize>) {
        let page = page_size();
        let pages = range.start.next_multiple_of(page)..range.end - range.end % page;
        if !pages.is_empty() {
            // If it fails, the pages only stay.
            let _ = self.advise(pages, Advice::LinuxRemove);
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every reference to a word borrows this value.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), SIZE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memfd(size: usize, seals: SealFlags) -> OwnedFd {
        let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, size as u64).unwrap();
        fs::fcntl_add_seals(&file, seals).unwrap();
        file
    }

    #[test]
    fn only_sealed_memory_of_the_right_size_is_mapped() {
        assert!(Mapping::adopt(memfd(SIZE, SEALS)).is_ok());
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE as u64).unwrap();
        for unsound in [
            memfd(SIZE, SEALS - SealFlags::SHRINK),
            memfd(SIZE - 4096, SEALS),
            file.into(),
            io::pipe().unwrap().0.into(),
        ] {
            assert!(matches!(Mapping::adopt(unsound), Err(Error::Violation(_))));
        }
        let read_only = memfd(SIZE, SEALS | SealFlags::WRITE);
        assert!(matches!(Mapping::adopt(read_only), Err(Error::Io { .. })));
    }

    #[test]
    fn peer_cannot_shrink_the_memory_and_a_hole_reads_as_zero() {
        let (mapping, file) = Mapping::create().unwrap();
        assert_eq!(fs::ftruncate(&file, 0), Err(Errno::PERM));
        mapping.store(SIZE - WORD, 7, Ordering::Relaxed);
        let punch = fs::FallocateFlags::PUNCH_HOLE | fs::FallocateFlags::KEEP_SIZE;
        fs::fallocate(&file, punch, 0, SIZE as u64).unwrap();
        assert_eq!(mapping.load(SIZE - WORD, Ordering::Relaxed), 0);
    }
}
