//! Both roles on a reliable queue pair.

mod calling;
mod exposure;
mod listener;
mod offer;
mod placing;
mod serving;

use std::os::fd::{AsFd, BorrowedFd};

use rivelet_core::{Exposed, Frozen, Pool, Region};
use rivelet_rpcrdma::{Header, PrivateData};
use rivelet_verbs::{
    Completion, CompletionQueue, Domain, Failure, Fault, Memory, PairId, PairOptions, QueuePair,
    Registered, RemoteKey, Work,
};

pub(crate) use self::calling::dial;
pub(crate) use self::listener::listen;
use crate::{Builder, Error, ErrorKind};

/// Linux's server sends this much whatever its client has said.
const MIN_RECEIVE: usize = 4096;
/// The most bytes of chunk buffers that a requester, or a whole responder, keeps for reuse.
const POOL_SIZE: usize = 16 << 20;
/// The most completions in one poll.
const BATCH: usize = 64;

impl From<rivelet_verbs::Error> for Error {
    fn from(error: rivelet_verbs::Error) -> Self {
        use rivelet_verbs::Error::{DeviceRemoved, Rejected, Stopped, Unreachable};
        let kind = match error {
            Unreachable { .. } | Rejected { .. } => ErrorKind::Unreachable,
            Stopped(_) | DeviceRemoved(_) => ErrorKind::Disconnected,
            _ => ErrorKind::Fabric,
        };
        Self::new(kind, error)
    }
}

impl<T> From<Failure<T>> for Error {
    fn from(failure: Failure<T>) -> Self {
        rivelet_verbs::Error::from(failure).into()
    }
}

/// A queue pair, and the buffers that its messages pass through.
struct Channel {
    queue: CompletionQueue,
    id: PairId,
    send_depth: usize,
    idle: Vec<Registered>,
    /// Where a message is put together.
    scratch: Vec<u8>,
    pool: Pool,
}

impl Channel {
    /// Posts `receives`, so that they are there before the connection is.
    fn new(
        domain: &Domain,
        options: PairOptions,
        settings: &Builder,
        receives: u32,
        pool: Pool,
    ) -> Result<Self, Error> {
        let send_depth = (4 * settings.credits + 64).min(domain.limits().max_queue_depth);
        let mut queue = CompletionQueue::new(domain, send_depth + receives)?;
        let id = queue.create_pair(options.send_depth(send_depth).receive_depth(receives))?;
        let (size, sends) = (
            settings.inline_size.max(MIN_RECEIVE),
            settings.credits as usize,
        );
        let mut idle = domain
            .register(Region::try_zeroed(size * (sends + receives as usize))?)?
            .split(size);
        for buffer in idle.drain(sends..) {
            queue.pair(id)?.stage_receive(buffer, 0)?;
        }
        Ok(Self {
            queue,
            id,
            send_depth: send_depth as usize,
            idle,
            scratch: Vec::new(),
            pool,
        })
    }

    fn pair(&mut self) -> QueuePair<'_> {
        self.queue
            .pair(self.id)
            .expect("it lasts as long as its queue")
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }

    /// The next completion that succeeded. A failure is the connection's end.
    fn poll(&mut self) -> Result<Option<Completion>, Error> {
        match self.queue.poll() {
            Some(Completion {
                result: Err(fault), ..
            }) => Err(self.failure(fault)),
            other => Ok(other),
        }
    }

    fn failure(&mut self, fault: Fault) -> Error {
        rivelet_verbs::Error::from(self.pair().fault().unwrap_or(fault)).into()
    }

    /// A pair that refuses it has stopped, and says why after the messages that it still has.
    fn repost(&mut self, receive: Registered) {
        let _ = self.pair().stage_receive(receive, 0);
    }

    /// Whether a message can be staged after `requests` others.
    fn can_send(&mut self, requests: usize) -> bool {
        !self.idle.is_empty() && self.pair().send_room() > requests
    }

    /// The message must be within the inline threshold, and there must be room.
    fn stage(
        &mut self,
        header: &Header,
        payload: &[u8],
        invalidate: Option<RemoteKey>,
    ) -> Result<(), Error> {
        self.scratch.clear();
        header.encode(&mut self.scratch);
        let mut buffer = self.idle.pop().expect("there was room");
        buffer.set_len(self.scratch.len() + payload.len());
        let (front, back) = buffer
            .bytes_mut()
            .expect("it is a piece")
            .split_at_mut(self.scratch.len());
        front.copy_from_slice(&self.scratch);
        back.copy_from_slice(payload);
        Ok(self.pair().stage(match invalidate {
            Some(key) => Work::send_with_invalidate(buffer, key),
            None => Work::send(buffer),
        })?)
    }

    /// Nothing can move a chunk without pinning it, so this may take all that the limit leaves.
    fn or_any_pin(&self, cached: Result<Registered, Failure<Memory>>) -> Result<Registered, Error> {
        Ok(cached.or_else(|refused| self.queue.domain().register(refused.into_inner()))?)
    }

    fn pin_target(&self, target: Exposed) -> Result<Registered, Error> {
        match self.queue.domain() {
            domain if domain.limits().needs_open_read_targets => {
                Ok(domain.register_read_target(target)?)
            }
            domain => self.or_any_pin(domain.register_read_target(target)),
        }
    }

    fn pin_source(&self, bytes: Frozen) -> Result<Registered, Error> {
        let bytes = self.cheapest_to_pin(bytes)?;
        self.or_any_pin(self.queue.domain().register_cached(bytes))
    }

    /// The bytes themselves, or where that costs less, a copy in a block that stays registered.
    fn cheapest_to_pin(&self, bytes: Frozen) -> Result<Frozen, Error> {
        let domain = self.queue.domain();
        match domain.find_cached(bytes.clone()) {
            Err(memory) if !domain.is_worth_pinning(&memory) => self.copy_to_block(&bytes),
            _ => Ok(bytes),
        }
    }

    fn copy_to_block(&self, bytes: &Frozen) -> Result<Frozen, Error> {
        let block = self.pool.take_uncleared(bytes.len())?;
        let copied = bytes.bytes().and_then(|bytes| block.copy_in(0, bytes));
        copied.expect("a message is in host memory");
        Ok(block.seal().expect("it has no other view").freeze())
    }
}

fn private_data(settings: &Builder, can_invalidate: bool) -> PrivateData {
    let size = settings.inline_size;
    PrivateData::new(size, size, can_invalidate && settings.remote_invalidation)
        .expect("the size was checked")
}

/// The message in a receive's completion.
fn received(buffer: &Registered, len: usize) -> &[u8] {
    buffer
        .bytes()
        .and_then(|bytes| bytes.get(..len))
        .unwrap_or_default()
}
