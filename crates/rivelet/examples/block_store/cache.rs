//! Blocks in one region, lent to readers and taken back to be reused.

use std::time::Duration;

use anyhow::{Result, anyhow};
use rivelet::{Connection, Error, Frozen, Lease, LeaseToken, Piece, Region};

pub(crate) const BLOCK: usize = 32 << 10;
pub(crate) const BLOCKS_PER_PROMPT: usize = 1024;
/// How many fit in 1 GiB. Prompts whose numbers differ by this compete for one entry.
pub(crate) const PROMPTS: u64 = 32;

/// How long a reader that has died or stopped can keep a lease, or hold up an eviction.
const PATIENCE: Duration = Duration::from_secs(60);

/// Stands in for what the model would compute.
pub(crate) fn block_of(prompt: u64, index: usize) -> Vec<u8> {
    let stamp = [prompt, index as u64].map(u64::to_le_bytes).concat();
    stamp.repeat(BLOCK / stamp.len())
}

pub(crate) struct Cache(Vec<Entry>);

struct Entry {
    prompt: u64,
    blocks: Vec<Frozen>,
    leases: Vec<Lease<Vec<Frozen>>>,
}

impl Cache {
    /// A full cache. An RDMA device registers the region once, whichever of its blocks are lent.
    pub(crate) fn new() -> Result<Self> {
        let mut free = Region::zeroed(PROMPTS as usize * BLOCKS_PER_PROMPT * BLOCK).split(BLOCK);
        // As an allocator would leave them after a day's work.
        fastrand::shuffle(&mut free);
        let entries =
            (0..PROMPTS).map(|prompt| Entry::compute(prompt, free.drain(..BLOCKS_PER_PROMPT)));
        entries.collect::<Result<_>>().map(Self)
    }

    pub(crate) fn lend(&mut self, prompt: u64, reader: &Connection) -> Result<LeaseToken> {
        let entry = &mut self.0[(prompt % PROMPTS) as usize];
        if entry.prompt != prompt {
            *entry = Entry::compute(prompt, entry.evict()?)?;
        }
        (entry.leases).retain(|lease| lease.ended().wait_timeout(Duration::ZERO).is_none());
        let lease = reader.lend(entry.blocks.clone()).map_err(Error::from)?;
        lease.expire_after(PATIENCE)?;
        Ok(entry.leases.push_mut(lease).token().clone())
    }
}

impl Entry {
    fn compute(prompt: u64, blocks: impl IntoIterator<Item = Piece>) -> Result<Self> {
        let fill = |(index, mut block): (usize, Piece)| {
            block.bytes_mut()?.copy_from_slice(&block_of(prompt, index));
            Ok(block.freeze())
        };
        Ok(Self {
            prompt,
            blocks: blocks
                .into_iter()
                .enumerate()
                .map(fill)
                .collect::<Result<_>>()?,
            leases: Vec::new(),
        })
    }

    /// Ends every lease, and waits for what is already on its way to a reader. A block cannot be
    /// thawed, and so cannot be overwritten, while anything can still read it.
    fn evict(&mut self) -> Result<Vec<Piece>> {
        for lease in self.leases.drain(..) {
            lease.reclaim(PATIENCE).wait().map_err(Error::from)?;
        }
        let thaw = |block: Frozen| {
            block
                .thaw()
                .map_err(|_| anyhow!("a block is still being read"))
        };
        self.blocks.drain(..).map(thaw).collect()
    }
}
