//! Bytes that every process can make again from a seed, and check as fast as it can compare.

use std::sync::LazyLock;

/// The longest run that [`bytes`] gives.
pub const MAX_LEN: usize = 3 << 20;
const OFFSETS: usize = 1 << 20;

static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut table = vec![0; OFFSETS + MAX_LEN];
    fastrand::Rng::with_seed(0).fill(&mut table);
    table
});

/// The first `len` bytes of the run that belongs to `seed`.
pub fn bytes(seed: u64, len: usize) -> &'static [u8] {
    &TABLE[fastrand::Rng::with_seed(seed).usize(..OFFSETS)..][..len]
}
