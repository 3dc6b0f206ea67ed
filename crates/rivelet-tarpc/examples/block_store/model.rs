//! The service, and a stand-in for the model whose results it caches.

use rivelet::{LeaseToken, NotHostMemory, Piece};

pub(crate) const BLOCK: usize = 32 << 10;
/// Every prompt has these blocks first, and then its own.
pub(crate) const PREFIX_BLOCKS: usize = 200;
pub(crate) const OWN_BLOCKS: usize = 300;
/// The prompt whose blocks are the prefix.
pub(crate) const PREFIX: u64 = u64::MAX;

#[tarpc::service]
pub(crate) trait BlockStore {
    /// Lends the caller a prompt's blocks, until the call's deadline.
    async fn fetch(prompt: u64) -> Result<LeaseToken, String>;
}

fn block_of(prompt: u64, index: usize) -> Vec<u8> {
    let stamp = [prompt, index as u64].map(u64::to_le_bytes).concat();
    stamp.repeat(BLOCK / stamp.len())
}

pub(crate) fn compute(prompt: u64, blocks: &mut [Piece]) -> Result<(), NotHostMemory> {
    for (index, block) in blocks.iter_mut().enumerate() {
        block.bytes_mut()?.copy_from_slice(&block_of(prompt, index));
    }
    Ok(())
}

pub(crate) fn is_right(prompt: u64, blocks: &[Piece]) -> bool {
    let prefix = (0..PREFIX_BLOCKS).map(|index| block_of(PREFIX, index));
    let expected = prefix.chain((0..OWN_BLOCKS).map(|index| block_of(prompt, index)));
    (blocks
        .iter()
        .map(|block| block.bytes().ok().map(<[u8]>::to_vec)))
    .eq(expected.map(Some))
}
