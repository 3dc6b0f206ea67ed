//! A completion queue, and the queues that report to it.
//!
//! It owns them, and they own the memory of their work. So memory leaves in only two ways: in a
//! completion, or after the queue that could touch it has been destroyed.

mod channel;
mod connecting;
mod options;
mod pair;
mod receives;
mod reports;
mod sends;
mod state;
mod windows;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rdma_mummy_sys::ibv_wc;
use rivelet_core::fork::Process;
use rustix::event::{Timespec, epoll};
use slab::Slab;

use self::channel::Channel;
pub use self::options::PairOptions;
pub use self::pair::QueuePair;
use self::receives::SharedQueue;
use self::state::Pair;
use crate::error::in_range;
use crate::manager::Id;
use crate::sys::{Deadline, next_serial, zeroed};
use crate::{Buffers, Completion, Domain, Error, Failure, Fault};

/// How many completions are taken from the device at once.
const BATCH: usize = 16;
/// The epoll key of the completion channel. A connection's is its pair's slot.
const CHANNEL: u64 = u64::MAX;

/// Names a queue pair of a [`CompletionQueue`]. No other ever has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PairId {
    slot: u32,
    serial: u64,
}

/// Names a shared receive queue of a [`CompletionQueue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedQueueId {
    index: u32,
    /// That of its completion queue.
    serial: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Send,
    Receive,
    Shared,
}

/// A request, as the device names it. A failed completion says nothing else that can be trusted.
#[derive(Clone, Copy)]
struct WorkId {
    side: Side,
    /// The slot of a pair, or the index of a shared queue.
    owner: u32,
    number: u32,
}

impl WorkId {
    #[inline]
    fn pack(self) -> u64 {
        (self.side as u64) << 62 | u64::from(self.owner) << 32 | u64::from(self.number)
    }

    #[inline]
    fn unpack(id: u64) -> Self {
        let side = match id >> 62 {
            0 => Side::Send,
            1 => Side::Receive,
            _ => Side::Shared,
        };
        Self {
            side,
            owner: (id >> 32) as u32 & (u32::MAX >> 2),
            number: id as u32,
        }
    }
}

/// A completion queue that owns its queue pairs and shared receive queues.
///
/// It is a plain state object with no thread or lock: [poll](Self::poll) it, or
/// [wait](Self::wait), or [arm](Self::arm) it and sleep on its descriptor, or make it
/// [`AsyncQueue`](crate::AsyncQueue) for futures. Dropping it destroys its queues before it frees their memory.
pub struct CompletionQueue {
    // The fields are dropped in this order, which is the one that the device needs.
    pairs: Slab<Pair>,
    shared: Vec<SharedQueue>,
    channel: Channel,
    domain: Domain,

    process: Process,
    serial: u64,
    /// Slots by queue pair number, for receives of a shared queue.
    slots: HashMap<u32, usize>,
    /// How many more completions its queues may reserve, so that the device's never overflows.
    unreserved: u32,
    ready: VecDeque<Completion>,
    entries: Box<[ibv_wc; BATCH]>,
    /// Whether some pair has a fault and is not destroyed yet.
    has_faults: bool,
    /// Whether a completion has come since arming, so that the descriptor is probably readable.
    has_fired: bool,
    epoll: OwnedFd,
}

// SAFETY: libibverbs' handles belong to no thread, and these are used only through `&mut`.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// A queue with room for `capacity` completions. Each pair takes its send and receive depths
    /// out of that, and each shared queue its depth.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] past the device's limit, or the device's or the system's refusal.
    pub fn new(domain: &Domain, capacity: u32) -> Result<Self, Error> {
        let size = in_range(
            "a capacity of",
            capacity,
            1,
            domain.limits().max_completions,
        )?;
        let queue = Self {
            pairs: Slab::new(),
            shared: Vec::new(),
            channel: Channel::new(domain.device(), size)?,
            domain: domain.clone(),
            process: Process::current(),
            serial: next_serial(),
            slots: HashMap::new(),
            unreserved: capacity,
            ready: VecDeque::new(),
            entries: Box::new([zeroed(); BATCH]),
            has_faults: false,
            has_fired: false,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|cause| Error::os("make an epoll set", cause))?,
        };
        queue.add_descriptor(queue.channel.fd(), CHANNEL)?;
        Ok(queue)
    }

    /// The domain in which its work's memory must be registered.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    fn reserve(&mut self, completions: u32) -> Result<(), Error> {
        self.unreserved = self
            .unreserved
            .checked_sub(completions)
            .ok_or(Error::Invalid(
                "the completion queue's capacity is less than the depths of its queues",
            ))?;
        Ok(())
    }

    /// Makes a queue pair, which can take receives at once.
    ///
    /// # Errors
    ///
    /// An option is out of range, this queue has no room for its depths, or the device refuses.
    pub fn create_pair(&mut self, options: PairOptions) -> Result<PairId, Error> {
        self.create_pair_in(&self.domain.clone(), options)
    }

    /// Makes a queue pair in a [sibling](Domain::sibling) of this queue's domain. Its work and its peer
    /// reach only the memory that is registered there.
    ///
    /// # Errors
    ///
    /// As [`Self::create_pair`], and if `domain` is no sibling, or the pair is to share receives.
    pub fn create_pair_in(
        &mut self,
        domain: &Domain,
        options: PairOptions,
    ) -> Result<PairId, Error> {
        if domain.device().as_raw() != self.domain.device().as_raw() {
            return Err(Error::Invalid(
                "the domain is no sibling of the completion queue's",
            ));
        } else if options.shared_queue.is_some() && !domain.is(&self.domain) {
            return Err(Error::Invalid(
                "a pair must be in the domain of its shared queue",
            ));
        }
        let shared = options
            .shared_queue
            .map(|id| self.shared_index(id))
            .transpose()?;
        let shared = shared.map(|index| self.shared[index].raw);
        let id = PairId {
            slot: self.pairs.vacant_key() as u32,
            serial: next_serial(),
        };
        let pair = Pair::new(domain, id, self.channel.as_ptr(), shared, options)?;
        let (number, reserved) = (pair.number, pair.reserved());
        let slot = self.pairs.insert(pair);
        let initialised = QueuePair { queue: self, slot }.initialise();
        if let Err(error) = initialised.and_then(|()| self.reserve(reserved)) {
            self.pairs.remove(slot);
            return Err(error);
        }
        self.slots.insert(number, slot);
        Ok(id)
    }

    /// One of its queue pairs, until that is [closed](QueuePair::close).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it is closed, or is another queue's.
    #[inline]
    pub fn pair(&mut self, id: PairId) -> Result<QueuePair<'_>, Error> {
        self.process
            .check()
            .map_err(rivelet_core::drive::Unusable::from)?;
        let slot = id.slot as usize;
        match self.pairs.get(slot) {
            Some(pair) if pair.id == id => Ok(QueuePair { queue: self, slot }),
            _ => Err(Error::Invalid(
                "the queue pair is closed, or is of another completion queue",
            )),
        }
    }

    /// Makes a queue of receives for [several pairs](PairOptions::shared_queue). It lasts as long as this.
    ///
    /// # Errors
    ///
    /// As [`Self::create_pair`].
    pub fn create_shared_queue(
        &mut self,
        depth: u32,
        max_scatter: u32,
    ) -> Result<SharedQueueId, Error> {
        let shared = SharedQueue::new(&self.domain, depth, max_scatter)?;
        self.reserve(depth)?;
        self.shared.push(shared);
        Ok(SharedQueueId {
            index: self.shared.len() as u32 - 1,
            serial: self.serial,
        })
    }

    fn shared_index(&self, id: SharedQueueId) -> Result<usize, Error> {
        if id.serial != self.serial {
            return Err(Error::Invalid(
                "the shared queue is of another completion queue",
            ));
        }
        Ok(id.index as usize)
    }

    /// Posts a receive to a shared queue. Its completion names the pair that took it.
    ///
    /// # Errors
    ///
    /// As [`QueuePair::stage_receive`], and if `queue` is another's.
    pub fn post_shared_receive(
        &mut self,
        queue: SharedQueueId,
        buffers: impl Into<Buffers>,
        token: u64,
    ) -> Result<(), Failure<Buffers>> {
        let id = WorkId {
            side: Side::Shared,
            owner: queue.index,
            number: 0,
        };
        match self.shared_index(queue) {
            Ok(index) => self.shared[index].post(&self.domain, id, buffers.into(), token),
            Err(error) => Err(Failure::new(error, buffers.into())),
        }
    }

    /// The next completion, if there is one now. On a card it makes no system call, except one
    /// after each [`arm`](Self::arm).
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        // A forked child shares the queue's memory, and would take its parent's completions.
        if self.ready.is_empty() && self.process.check().is_ok() {
            self.fetch();
        }
        self.ready.pop_front()
    }

    /// The next completion that has been taken from the device already. They are taken in batches.
    #[inline]
    pub fn poll_ready(&mut self) -> Option<Completion> {
        self.ready.pop_front()
    }

    /// Looks for the ends of the connection manager's connections, which costs a system call.
    /// Arming does it too, so only a caller that never sleeps needs this.
    pub fn poll_connections(&mut self) {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let ready = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        for event in ready.map(|(ready, _)| ready).unwrap_or_default() {
            match event.data.u64() {
                CHANNEL => self.clear_channel(),
                slot => self.hear_manager(slot as usize),
            }
        }
    }

    fn clear_channel(&mut self) {
        self.has_fired = false;
        if self.channel.clear().is_err() {
            self.lose_device();
        }
    }

    /// Prepares for a sleep on its descriptor, and returns true; or returns false if there is a
    /// completion already.
    pub fn arm(&mut self) -> bool {
        self.poll_connections();
        if self.channel.arm().is_err() {
            self.lose_device();
        }
        self.has_fired = false;
        self.fetch();
        self.ready.is_empty()
    }

    /// Sleeps until there is a completion, or for `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Option<Completion> {
        let deadline = Deadline::after(timeout);
        while self.ready.is_empty() && self.arm() && deadline.sleep_on(self.as_fd()) {}
        self.poll()
    }

    fn add_descriptor(&self, fd: BorrowedFd<'_>, key: u64) -> Result<(), Error> {
        epoll::add(
            &self.epoll,
            fd,
            epoll::EventData::new_u64(key),
            epoll::EventFlags::IN,
        )
        .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    /// Gives a pair the connection that it has made, whose end will stop it.
    fn watch(&mut self, slot: usize, connection: Id) -> Result<(), Error> {
        self.add_descriptor(connection.as_fd(), slot as u64)?;
        let pair = &mut self.pairs[slot];
        pair.connection = Some(connection);
        pair.is_ready = true;
        Ok(())
    }

    fn hear_manager(&mut self, slot: usize) {
        if let Some(fault) = self
            .pairs
            .get(slot)
            .and_then(|pair| pair.connection.as_ref()?.poll_end())
        {
            self.stop(slot, fault);
        }
    }

    #[cold]
    fn lose_device(&mut self) {
        // Its descriptor would stay readable for good.
        let _ = epoll::delete(&self.epoll, self.channel.fd());
        for (_, pair) in &mut self.pairs {
            pair.fault.get_or_insert(Fault::DeviceRemoved);
        }
        self.has_faults = true;
    }
}

/// Readable, after [`CompletionQueue::arm`], when there may be a completion.
impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({} pairs)", self.pairs.len())
    }
}
