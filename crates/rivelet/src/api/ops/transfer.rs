//! Reaching memory that a peer has lent.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rivelet_blob::LeaseToken;
use rivelet_core::drive::{Operation, Signal, Unusable, Wait};
use rivelet_core::{Buffer, Pool};
use rivelet_proto::segments::{Segments, TransferMemory};
use rivelet_proto::session::{TransferId, TransferRequest};
use rivelet_proto::{Error, ErrorKind, Failure, Span};

use super::spans::check_spans;
use crate::api::deadline_after;
use crate::api::memory::{Memory, Restore};
use crate::engine::{ConnectionId, Driver, Engine, OpenConnection, Shared};

/// An endpoint's settings of the same names.
#[derive(Clone, Copy, Debug)]
pub(in crate::api) struct TransferLimits {
    pub(in crate::api) max_spans: usize,
    pub(in crate::api) max_pull: usize,
}

rivelet_core::future! {
    /// The future of [`pull`](crate::Endpoint::pull).
    Pull(Transferring<Plain<Buffer>>) -> Result<Buffer, Error>
}

impl Pull {
    pub(in crate::api) fn start(
        driver: &Driver,
        limits: TransferLimits,
        token: &LeaseToken,
        pool: &Pool,
    ) -> Self {
        let state = match allocate(token.size(), limits.max_pull, pool) {
            Ok(memory) => {
                let whole = [Span::new(0, 0, token.size())].into_iter();
                State::start(driver, limits, token, memory, whole)
            }
            Err(error) => State::Refused(error, None),
        };
        let finish = into_buffer;
        Self(Wait::new(driver.clone(), Transferring { state, finish }))
    }
}

fn allocate(size: u64, limit: usize, pool: &Pool) -> Result<TransferMemory, Error> {
    if size > limit as u64 {
        let text = format!(
            "a lease of {size} bytes is over the limit of {limit} for `pull`; use `pull_into`, or raise `max_pull`"
        );
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    let target = pool.take_uncleared(size as usize)?;
    Ok(TransferMemory::Writable(Segments::new(vec![target])))
}

/// A failed pull drops its buffer unseen, for that may hold the pool's old bytes.
fn into_buffer(result: Result<(), Error>, memory: Option<TransferMemory>) -> Result<Buffer, Error> {
    result?;
    let Some(TransferMemory::Writable(segments)) = memory else {
        unreachable!("a pull holds writable memory")
    };
    let sealed = segments.into_pieces().remove(0).seal();
    Ok(sealed.map_err(|_| still_in_use())?.freeze().try_into()?)
}

rivelet_core::future! {
    /// The future of [`pull_into`](crate::Endpoint::pull_into) and [`push_from`](crate::Endpoint::push_from).
    Transfer<M: Memory>(Transferring<GiveBack<M>>) -> Result<M, Failure<M>>
}

impl<M: Memory> Transfer<M> {
    pub(in crate::api) fn start(
        driver: &Driver,
        limits: TransferLimits,
        token: &LeaseToken,
        (memory, restore): (TransferMemory, Restore<M>),
        spans: impl IntoIterator<Item: Into<Span>>,
    ) -> Self {
        let spans = spans.into_iter().map(Into::into);
        let state = State::start(driver, limits, token, memory, spans);
        let finish = GiveBack(restore);
        Self(Wait::new(driver.clone(), Transferring { state, finish }))
    }
}

rivelet_core::future! {
    /// The future of [`release`](crate::Endpoint::release).
    Release(Transferring<Plain<()>>) -> Result<(), Error>
}

impl Release {
    pub(in crate::api) fn start(driver: &Driver, token: &LeaseToken) -> Self {
        let state = State::request(driver, token, None, VecDeque::new());
        let finish = |result, _| result;
        Self(Wait::new(driver.clone(), Transferring { state, finish }))
    }
}

/// Gives each of these futures its ways of giving up.
macro_rules! can_be_given_up {
    ($($name:ident$(<$param:ident>)?),*) => {$(
        impl$(<$param: Memory>)? $name$(<$param>)? {
            /// Makes it fail with [`TimedOut`](ErrorKind::TimedOut) if it is unfinished at `deadline`, whether or
            /// not it is being awaited. That is otherwise like [`Self::cancel`]. A later call replaces the deadline.
            pub fn deadline(self, deadline: Instant) -> Self {
                if_started(&self.0, |connection, shared, id| connection.set_transfer_deadline(shared, id, deadline));
                self
            }

            /// Sets a [deadline](Self::deadline) of `timeout` from now.
            pub fn timeout(self, timeout: Duration) -> Self {
                self.deadline(deadline_after(timeout))
            }

            /// Makes it fail with [`Cancelled`](ErrorKind::Cancelled), unless it has finished. Awaiting it then
            /// gives any memory back, once nothing can touch that. Except on UCX this needs no word from the
            /// owner. The connection lives, and what was already asked of the owner may still be done.
            pub fn cancel(self) -> Self {
                if_started(&self.0, |connection, shared, id| connection.cancel_transfer(shared, id));
                self
            }
        }
    )*};
}

can_be_given_up!(Pull, Transfer<M>, Release);

fn if_started<F: Finish>(
    wait: &Wait<Transferring<F>>,
    change: impl FnOnce(&mut OpenConnection<'_>, &mut Shared, TransferId),
) {
    let (transferring, driver) = wait.parts();
    if let State::Started(connection, id) = transferring.state {
        driver.with_if_usable(|engine| {
            let (mut connection, shared) = engine.connection(connection);
            change(&mut connection, shared, id);
        });
    }
}

enum State {
    Refused(Error, Option<TransferMemory>),
    Started(ConnectionId, TransferId),
    /// Its output has been given.
    Taken,
}

impl State {
    fn start(
        driver: &Driver,
        limits: TransferLimits,
        token: &LeaseToken,
        memory: TransferMemory,
        spans: impl Iterator<Item = Span>,
    ) -> Self {
        match check_spans(token, &memory, spans, limits.max_spans) {
            Ok(spans) => Self::request(driver, token, Some(memory), spans),
            Err(error) => Self::Refused(error, Some(memory)),
        }
    }

    fn request(
        driver: &Driver,
        token: &LeaseToken,
        mut memory: Option<TransferMemory>,
        spans: VecDeque<Span>,
    ) -> Self {
        let started = driver.with(|engine| {
            let id = engine.connection_to(token.owner())?;
            let request = TransferRequest {
                lease: token.id(),
                memory: memory.take(),
                spans,
            };
            let (mut connection, shared) = engine.connection(id);
            Ok(Self::Started(
                id,
                connection.start_transfer(shared, request),
            ))
        });
        match started {
            Ok(Ok(started)) => started,
            Ok(Err(error)) => Self::Refused(error, memory),
            Err(unusable) => Self::Refused(unusable.into(), memory),
        }
    }
}

fn still_in_use() -> Error {
    Error::new(
        ErrorKind::Disconnected,
        "the connection ended while the peer could still touch the memory",
    )
}

/// Makes a future's output from a transfer's result and memory.
trait Finish: Unpin {
    type Output;

    fn finish(&self, result: Result<(), Error>, memory: Option<TransferMemory>) -> Self::Output;
}

type Plain<T> = fn(Result<(), Error>, Option<TransferMemory>) -> Result<T, Error>;

impl<T> Finish for Plain<T> {
    type Output = Result<T, Error>;

    fn finish(&self, result: Result<(), Error>, memory: Option<TransferMemory>) -> Self::Output {
        self(result, memory)
    }
}

struct GiveBack<M>(Restore<M>);

impl<M> Finish for GiveBack<M> {
    type Output = Result<M, Failure<M>>;

    fn finish(&self, result: Result<(), Error>, memory: Option<TransferMemory>) -> Self::Output {
        match (result, memory.and_then(self.0)) {
            (Ok(()), Some(memory)) => Ok(memory),
            (result, memory) => Err(Failure::new(
                result.err().unwrap_or_else(still_in_use),
                memory,
            )),
        }
    }
}

struct Transferring<F> {
    state: State,
    finish: F,
}

impl<F: Finish> Operation for Transferring<F> {
    type Source = Engine;
    type Handle = Driver;
    type Output = F::Output;
    const STARTS_AT_ONCE: bool = true;

    fn attempt(&mut self, _: &Driver, engine: &mut Engine) -> Option<F::Output> {
        let (result, memory) = match &mut self.state {
            State::Refused(error, memory) => (Err(error.clone()), memory.take()),
            State::Started(connection, id) => {
                let (mut connection, shared) = engine.connection(*connection);
                connection.take_transfer(shared, *id)?
            }
            State::Taken => unreachable!("it is not attempted again"),
        };
        self.state = State::Taken;
        Some(self.finish.finish(result, memory))
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        let State::Started(connection, id) = self.state else {
            return None;
        };
        Some(engine.entry(connection).transfer_finished(id))
    }

    fn cancel(&mut self, _: &Driver, engine: &mut Engine) {
        if let State::Started(connection, id) = self.state {
            let (mut connection, shared) = engine.connection(connection);
            connection.abandon_transfer(shared, id);
        }
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        let memory = match &mut self.state {
            State::Refused(_, memory) => memory.take(),
            State::Started(..) | State::Taken => None,
        };
        self.finish.finish(Err(error.into()), memory)
    }
}
