//! What the rings need of their memory. A real mapping has it, and so does the model checker's.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;

/// Every position is an offset in bytes, and that of a word is aligned.
pub(crate) trait Memory {
    fn load(&self, at: usize, order: Ordering) -> u64;

    fn store(&self, at: usize, value: u64, order: Ordering);

    fn swap(&self, at: usize, value: u64) -> u64;

    /// Orders earlier stores before later loads.
    fn fence(&self);

    fn write(&self, at: usize, bytes: &[u8]);

    /// Makes sure that pages back the range.
    fn populate(&self, range: Range<usize>) -> io::Result<()>;

    /// Frees the pages that lie wholly in the range.
    fn release(&self, range: Range<usize>);
}
