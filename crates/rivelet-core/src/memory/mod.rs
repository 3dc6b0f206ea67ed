//! Memory that an operation can own.

mod allocation;
mod backing;
mod blocks;
mod buffer;
mod buffer_mut;
mod exposed;
mod frozen;
mod piece;
mod pool;
pub(crate) mod recycled;

use rustix::mm::{Advice, madvise};

pub use allocation::Allocation;
pub use blocks::{BlockError, BlockPool, TakeBlocks};
pub use buffer::Buffer;
pub use buffer_mut::BufferMut;
pub use exposed::Exposed;
pub use frozen::Frozen;
pub use piece::{Piece, Region};
pub use pool::Pool;

/// The memory is not the processor's to read, as when it is on a GPU.
///
/// Every region of this release is host memory, so nothing returns this yet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this memory is on a device, so the processor cannot read it directly")]
#[non_exhaustive]
pub struct NotHostMemory;

impl From<NotHostMemory> for std::io::Error {
    fn from(error: NotHostMemory) -> Self {
        Self::new(std::io::ErrorKind::Unsupported, error)
    }
}

/// The system refused an allocation, as it does at the limit of `ulimit -v`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot allocate {len} bytes: the process is out of memory")]
pub struct OutOfMemory {
    len: usize,
}

impl From<OutOfMemory> for std::io::Error {
    fn from(error: OutOfMemory) -> Self {
        Self::new(std::io::ErrorKind::OutOfMemory, error)
    }
}

/// Begins to bring a value into the cache.
#[doc(hidden)]
#[inline]
#[cfg_attr(
    not(target_arch = "x86_64"),
    expect(unused_variables, reason = "it does nothing")
)]
pub fn prefetch<T: ?Sized>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of_val(value)).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        let line = std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset);
        // SAFETY: every x86-64 has the instruction, which is only a hint.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line) };
    }
}

fn try_zeroed(len: usize) -> Result<Vec<u8>, OutOfMemory> {
    (bytemuck::try_zeroed_vec(len).map(with_huge_pages)).map_err(|()| OutOfMemory { len })
}

/// Asks for transparent huge pages wherever a whole one fits. A copy then misses the TLB far less.
fn with_huge_pages(mut bytes: Vec<u8>) -> Vec<u8> {
    const HUGE_PAGE: usize = 2 << 20;

    let skipped = bytes.as_ptr().align_offset(HUGE_PAGE);
    let len = bytes.len().saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        let start = bytes[skipped..].as_mut_ptr().cast();
        // SAFETY: the range is inside `bytes`, and the advice changes none of them. A kernel that has
        // no such pages refuses it.
        let _ = unsafe { madvise(start, len, Advice::LinuxHugepage) };
    }
    bytes
}
