use std::sync::Arc;

use rivelet_core::{Buffer, Exposed, Piece};

use super::target::lend;
use super::{Driver, Request, Target};
use crate::engine::{Owner, WaitKey};
use crate::worker::{AtomicOp, KeyId, Opcode};
use crate::{EndpointId, Error, MemoryKey, Worker};

/// A peer's [`Memory`](crate::Memory), as one endpoint reaches it.
///
/// Offsets count from the memory's start, and each range is checked before anything is sent.
/// Operations take effect in any order, unless a [fence](crate::AsyncWorker::fence) or a flush is
/// between them. They go on if this is dropped.
#[derive(Debug)]
pub struct RemoteMemory(Arc<Unpacked>);

#[derive(Debug)]
struct Unpacked {
    driver: Driver,
    endpoint: EndpointId,
    key: KeyId,
    size: usize,
}

/// A change to one word of a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Adds to it, wrapping round.
    Add(W),
    /// Keeps only these bits.
    And(W),
    /// Sets these bits.
    Or(W),
    /// Flips these bits.
    Xor(W),
    /// Replaces it.
    Swap(W),
    /// Replaces it with `new` if it is `expected`.
    CompareSwap {
        /// What it must be.
        expected: W,
        /// What it then becomes.
        new: W,
    },
}

/// `u32` or `u64`.
pub trait Word: Packed + Copy + Send + 'static {}

impl Word for u32 {}
impl Word for u64 {}

/// A word in the first bytes of a `u64`. It cannot be named outside the crate, which seals [`Word`].
pub trait Packed {
    #[doc(hidden)]
    fn pack(self) -> u64;
    #[doc(hidden)]
    fn unpack(packed: u64) -> Self;
}

impl Packed for u64 {
    fn pack(self) -> u64 {
        self
    }

    fn unpack(packed: u64) -> Self {
        packed
    }
}

impl Packed for u32 {
    /// With the word in both halves, the byte order does not matter.
    fn pack(self) -> u64 {
        u64::from(self) << 32 | u64::from(self)
    }

    fn unpack(packed: u64) -> Self {
        let [a, b, c, d, ..] = packed.to_ne_bytes();
        Self::from_ne_bytes([a, b, c, d])
    }
}

impl RemoteMemory {
    pub(super) fn unpack(
        driver: &Driver,
        endpoint: EndpointId,
        key: &MemoryKey,
    ) -> Result<Self, Error> {
        Ok(Self(Arc::new(Unpacked {
            key: driver.with(|engine| engine.worker.unpack(endpoint, key))??,
            driver: driver.clone(),
            endpoint,
            size: key.size(),
        })))
    }

    /// How many bytes it has.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Writes `data` at `offset`. It is complete when `data` is free, and has arrived only after a flush.
    pub fn put(&self, offset: usize, data: impl Into<Buffer>) -> Request<()> {
        let data = data.into();
        let post = |worker: &mut Worker, token| worker.put((self.0.key, offset), data, token);
        Request::start(&self.0.driver, Owner::Endpoint(self.0.endpoint), post, drop)
    }

    /// Like [`Self::put`], but only a flush completes it, and reports its failure.
    ///
    /// # Errors
    ///
    /// It could not start: the range is outside the memory, the worker has too many requests, or
    /// the endpoint has failed.
    pub fn put_implicit(&self, offset: usize, data: impl Into<Buffer>) -> Result<(), Error> {
        let data = data.into();
        let post = |worker: &mut Worker, token| worker.put((self.0.key, offset), data, token);
        self.0
            .driver
            .with(|engine| engine.start_implicit(self.0.endpoint, post))?
    }

    /// Fills `buffer`, a `Vec<u8>` or a [`Piece`], with the bytes from `offset` on.
    pub fn get<B: Target + Into<Piece>>(&self, offset: usize, buffer: B) -> Request<B> {
        let (mut views, mut take_back) = lend(buffer);
        let post =
            |worker: &mut Worker, token| worker.get((self.0.key, offset), views.remove(0), token);
        Request::start(
            &self.0.driver,
            Owner::Endpoint(self.0.endpoint),
            post,
            move |_| take_back(),
        )
    }

    /// Like [`Self::get`], but only a flush completes it, and reports its failure. Keep another
    /// view of `target` to read after that.
    ///
    /// # Errors
    ///
    /// As [`Self::put_implicit`].
    pub fn get_implicit(&self, offset: usize, target: Exposed) -> Result<(), Error> {
        let post = |worker: &mut Worker, token| worker.get((self.0.key, offset), target, token);
        self.0
            .driver
            .with(|engine| engine.start_implicit(self.0.endpoint, post))?
    }

    /// Changes the word at `offset`, and gives what it was before. The word's address in the peer
    /// must be a multiple of its size. It is atomic only against other operations through UCX.
    ///
    /// From UCX 1.16 on, the endpoint must have [`ErrorHandling::None`](crate::ErrorHandling::None).
    ///
    /// The three bitwise changes are tries of compare-and-swap, which go on only while the request
    /// is waited for or has a callback. A fence or a flush covers only the try that is under way.
    pub fn atomic<W: Word>(&self, offset: usize, change: Atomic<W>) -> Request<W> {
        let (memory, mut guess) = (self.0.clone(), W::unpack(0));
        let (owner, at) = (Owner::Endpoint(memory.endpoint), (memory.key, offset));
        let post = move |guess| {
            move |worker: &mut Worker, token| worker.atomic(at, &change.step(guess), token)
        };
        let wait_key = memory
            .driver
            .with(|engine| engine.start(owner, post(guess)))
            .unwrap_or(WaitKey::NONE);
        Request::exclusive(&self.0.driver, wait_key, move |engine| {
            // The retries need the remote key, so the request owns a reference to it.
            let _key_owner = &memory;
            while let Some(outcome) = engine.waiters.take_result(wait_key) {
                let found = W::unpack(outcome?.word);
                let is_cas_loop = matches!(change, Atomic::And(_) | Atomic::Or(_) | Atomic::Xor(_));
                if !is_cas_loop || found.pack() == guess.pack() {
                    return Ok(Some(found));
                }
                guess = found;
                engine.start_on(wait_key, owner, post(guess));
            }
            Ok(None)
        })
    }
}

impl<W: Word> Atomic<W> {
    /// The operation to post. A bitwise change becomes one round of a compare-and-swap loop, in which
    /// `guess` is the expected value.
    ///
    /// GCC 12.2 compiles UCX's own bitwise operations so that they ignore their operand, and
    /// nothing tells how a peer was built.
    fn step(self, guess: W) -> AtomicOp {
        let guess = guess.pack();
        let (opcode, operand, swap) = match self {
            Self::Add(word) => (Opcode::UCP_ATOMIC_OP_ADD, word.pack(), 0),
            Self::Swap(word) => (Opcode::UCP_ATOMIC_OP_SWAP, word.pack(), 0),
            Self::CompareSwap { expected, new } => {
                (Opcode::UCP_ATOMIC_OP_CSWAP, expected.pack(), new.pack())
            }
            Self::And(word) => (Opcode::UCP_ATOMIC_OP_CSWAP, guess, guess & word.pack()),
            Self::Or(word) => (Opcode::UCP_ATOMIC_OP_CSWAP, guess, guess | word.pack()),
            Self::Xor(word) => (Opcode::UCP_ATOMIC_OP_CSWAP, guess, guess ^ word.pack()),
        };
        AtomicOp {
            opcode,
            width: size_of::<W>(),
            operand,
            swap,
        }
    }
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        self.driver
            .with_if_usable(|engine| engine.worker.forget_key(self.key));
    }
}
