//! Equal blocks of one region, each of which returns when it is dropped.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::{OutOfMemory, Piece, Region};
use crate::defer::{self, Job, Scope};
use crate::drive::parker::Parker;
use crate::fork::{Inherited, Process};

/// Why there is no pool, or why it gave no blocks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BlockError {
    /// The blocks have no size, or there is not one of them.
    #[error("a pool needs at least one block, of at least one byte")]
    Empty,
    /// The system refused the region.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    /// The request could never be met.
    #[error("{wanted} blocks were asked for, and the whole pool has {capacity}")]
    #[non_exhaustive]
    TooMany {
        /// How many were asked for.
        wanted: usize,
        /// How many the pool has, free or not.
        capacity: usize,
    },
    /// [`BlockPool::try_take`] would have had to wait.
    #[error("too few blocks are free, or an earlier request waits for them")]
    WouldBlock,
    /// This is a forked child.
    #[error(transparent)]
    Inherited(#[from] Inherited),
}

/// Blocks of one size, in one [`Region`] that a device registers once. Clones are the same pool.
///
/// A block is a [`Piece`]. It returns by itself when it, and everything that was made from it, has
/// been dropped: in a cancelled future, an ended lease or a failed connection. So a
/// [frozen](Piece::freeze) block can be in many leases, and returns after the last.
///
/// Every block is zeroed as it is taken, so it shows nobody what it held before.
#[derive(Clone)]
pub struct BlockPool(Arc<Shared>);

struct Shared {
    /// It is never touched, and only gives the blocks their addresses.
    region: Piece,
    block_size: usize,
    /// A forked child leaves the state alone, since it may have been locked at the fork.
    process: Process,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The most recent last, since it is the likeliest to be in the cache.
    free: Vec<usize>,
    /// By ticket: how many blocks each wants.
    waiting: BTreeMap<u64, (usize, Waker)>,
    /// Blocks that are set aside for a waiter, so one that is not polled holds up no other.
    granted: HashMap<u64, Vec<usize>>,
    last_ticket: u64,
}

impl State {
    fn take_free(&mut self, count: usize) -> Option<Vec<usize>> {
        let rest = self.free.len().checked_sub(count)?;
        Some(self.free.drain(rest..).rev().collect())
    }

    fn take_in_turn(&mut self, count: usize) -> Option<Vec<usize>> {
        (self.waiting.is_empty() || count == 0).then(|| self.take_free(count))?
    }

    fn serve_waiters(&mut self) {
        while let Some((&ticket, &(count, _))) = self.waiting.first_key_value()
            && let Some(blocks) = self.take_free(count)
            && let Some((_, waker)) = self.waiting.remove(&ticket)
        {
            self.granted.insert(ticket, blocks);
            defer::run(Job::Wake(waker));
        }
    }
}

impl Shared {
    /// Wakers wait for the scope's end, which comes after the guard's.
    fn lock(&self) -> Result<(MutexGuard<'_, State>, Scope), Inherited> {
        self.process.check()?;
        Ok((self.state.lock(), Scope::enter()))
    }
}

/// A block that is out of its pool.
pub(super) struct Checkout {
    pool: Arc<Shared>,
    index: usize,
}

impl Drop for Checkout {
    fn drop(&mut self) {
        if let Ok((state, _)) = &mut self.pool.lock() {
            state.free.push(self.index);
            state.serve_waiters();
        }
    }
}

impl BlockPool {
    /// A pool of `count` blocks of `block_size` bytes. The system gives it pages as they are first used.
    ///
    /// # Errors
    ///
    /// [`BlockError::Empty`] or [`BlockError::OutOfMemory`].
    pub fn new(count: usize, block_size: usize) -> Result<Self, BlockError> {
        Self::over(
            Region::try_zeroed(count.saturating_mul(block_size))?,
            block_size,
        )
    }

    /// A pool of as many blocks as fit in `region`.
    ///
    /// # Errors
    ///
    /// [`BlockError::Empty`].
    pub fn over(region: Region, block_size: usize) -> Result<Self, BlockError> {
        let region = region.into_piece();
        let count = region.len().checked_div(block_size).filter(|&it| it > 0);
        let free = (0..count.ok_or(BlockError::Empty)?).rev().collect();
        Ok(Self(Arc::new(Shared {
            region,
            block_size,
            process: Process::current(),
            state: Mutex::new(State {
                free,
                ..State::default()
            }),
        })))
    }

    /// The bytes of each block.
    pub fn block_size(&self) -> usize {
        self.0.block_size
    }

    /// How many blocks it has, free or not.
    pub fn capacity(&self) -> usize {
        self.0.region.len() / self.0.block_size
    }

    /// How many blocks are free.
    pub fn available(&self) -> usize {
        self.0.lock().map_or(0, |locked| locked.0.free.len())
    }

    /// Takes `count` blocks, waiting until that many are free. Calls that wait are served in the order
    /// in which they began to. Dropping the future takes none.
    ///
    /// # Errors
    ///
    /// [`BlockError::TooMany`] if the pool has fewer in all.
    pub fn take(&self, count: usize) -> TakeBlocks {
        TakeBlocks {
            pool: self.clone(),
            count,
            ticket: None,
        }
    }

    /// Like [`Self::take`], but fails with [`BlockError::WouldBlock`] in place of waiting.
    ///
    /// # Errors
    ///
    /// That, or any error of [`Self::take`].
    pub fn try_take(&self, count: usize) -> Result<Vec<Piece>, BlockError> {
        self.check(count)?;
        let taken = self.0.lock()?.0.take_in_turn(count);
        Ok(self.check_out(taken.ok_or(BlockError::WouldBlock)?))
    }

    fn check(&self, wanted: usize) -> Result<(), BlockError> {
        match self.capacity() {
            capacity if wanted > capacity => Err(BlockError::TooMany { wanted, capacity }),
            _ => Ok(()),
        }
    }

    fn check_out(&self, indices: Vec<usize>) -> Vec<Piece> {
        let Shared {
            region, block_size, ..
        } = &*self.0;
        let block = |index| {
            let pool = self.0.clone();
            // An index is out of the free list once at a time, so this piece overlaps no other.
            let mut block = Piece {
                backing: region.backing.clone(),
                extent: region
                    .extent
                    .slice(index * block_size..)
                    .slice(..*block_size),
                checkout: Some(Arc::new(Checkout { pool, index })),
            };
            block.bytes_mut().expect("a pool holds host memory").fill(0);
            block
        };
        indices.into_iter().map(block).collect()
    }
}

impl fmt::Debug for BlockPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (free, all, size) = (self.available(), self.capacity(), self.block_size());
        write!(
            f,
            "BlockPool({free} of {all} blocks of {size} bytes are free)"
        )
    }
}

/// The future of [`BlockPool::take`].
#[derive(Debug)]
#[must_use = "await this, or call `wait`"]
pub struct TakeBlocks {
    pool: BlockPool,
    count: usize,
    /// Its place, while it waits.
    ticket: Option<u64>,
}

impl TakeBlocks {
    /// Blocks this thread until it is done.
    ///
    /// # Errors
    ///
    /// As [`BlockPool::take`].
    pub fn wait(mut self) -> Result<Vec<Piece>, BlockError> {
        (self.wait_timeout(Duration::MAX)).expect("only a deadline ends a wait early")
    }

    /// Blocks this thread for at most `timeout`. After `None` it keeps its place.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<Vec<Piece>, BlockError>> {
        let (parker, deadline) = (Parker::current(), Instant::now().checked_add(timeout));
        let waker = Waker::from(parker.clone());
        loop {
            match self.attempt(&waker).transpose() {
                None if deadline.is_none_or(|at| Instant::now() < at) => {
                    parker.sleep(None, deadline)
                }
                outcome => return outcome,
            }
        }
    }

    fn attempt(&mut self, waker: &Waker) -> Result<Option<Vec<Piece>>, BlockError> {
        self.pool.check(self.count)?;
        let waker = waker.clone();
        let mut locked = self.pool.0.lock()?;
        let state = &mut *locked.0;
        let taken = match self.ticket {
            Some(ticket) => state.granted.remove(&ticket),
            None => state.take_in_turn(self.count),
        };
        let Some(indices) = taken else {
            state.last_ticket += 1;
            let ticket = *self.ticket.get_or_insert(state.last_ticket);
            if let Some((_, old)) = state.waiting.insert(ticket, (self.count, waker)) {
                defer::run(Job::DropWaker(old));
            }
            return Ok(None);
        };
        drop(locked);
        self.ticket = None;
        Ok(Some(self.pool.check_out(indices)))
    }
}

impl Future for TakeBlocks {
    type Output = Result<Vec<Piece>, BlockError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        (self.attempt(cx.waker()).transpose()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for TakeBlocks {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket
            && let Ok((state, _)) = &mut self.pool.0.lock()
        {
            if let Some((_, waker)) = state.waiting.remove(&ticket) {
                defer::run(Job::DropWaker(waker));
            }
            let unused = state.granted.remove(&ticket);
            state.free.extend(unused.into_iter().flatten());
            state.serve_waiters();
        }
    }
}
