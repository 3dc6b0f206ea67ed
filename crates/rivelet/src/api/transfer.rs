//! Reaching memory that a peer has lent.

use std::collections::VecDeque;

use rivelet_blob::LeaseToken;
use rivelet_core::Buffer;
use rivelet_core::drive::{Operation, Signal, Wait};
use rivelet_core::fork::Inherited;

use super::endpoint::Endpoint;
use super::engine::{Driver, Engine, PeerKey};
use super::memory::{Memory, MemoryMut, Restore, hold, hold_mut};
use crate::proto::error::{Error, ErrorKind, Failure};
use crate::proto::leases::Verdict;
use crate::proto::run::{Held, Run, Span, fits};
use crate::proto::session::{Order, TransferId};

/// Each of these needs a live connection to the token's owner, and begins at the call. Any number
/// can be under way, and they do not wait for messages.
///
/// Dropping a transfer's future asks for no more of it. Its memory is freed once the fabric has
/// finished with it, and some of a push may have been written.
impl Endpoint {
    /// Reads a whole lease into new memory. A pull that overlaps the lease's end gets the original
    /// bytes or an error.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotConnected`] without a connection to the owner, [`ErrorKind::LeaseEnded`] or
    /// [`ErrorKind::Denied`] from the owner, [`ErrorKind::TooLarge`] over
    /// [`max_pull`](crate::Builder::max_pull), [`ErrorKind::OutOfMemory`], or the connection's
    /// failure.
    pub fn pull(&self, token: &LeaseToken) -> Pull {
        let (size, limit) = (token.size(), self.0.settings.max_pull);
        let state = if size > limit as u64 {
            let text = format!(
                "a lease of {size} bytes is over the limit of {limit} for `pull`; use `pull_into`, or raise `max_pull`"
            );
            State::Refused(Error::new(ErrorKind::TooLarge, text), None)
        } else {
            match self.0.pool.landing(size as usize) {
                Ok(landing) => {
                    let memory = Held::Writable(Run::new(vec![landing]));
                    self.start_transfer(token, memory, [Span::new(0, 0, size)])
                }
                Err(error) => State::Refused(error.into(), None),
            }
        };
        // A failed pull drops its buffer unseen, for it may hold the pool's old bytes.
        let finish = |result: Result<(), Error>, memory: Option<Held>| {
            result?;
            let Some(Held::Writable(run)) = memory else {
                unreachable!("a pull holds writable memory")
            };
            let piece = run
                .into_pieces()
                .remove(0)
                .seal()
                .map_err(|_| still_in_use())?;
            Ok(piece.freeze().try_into()?)
        };
        Pull(Wait::new(
            self.0.driver.clone(),
            Transferring { state, finish },
        ))
    }

    /// Reads `spans` of a lease straight into `memory`, and gives that back. After a failure, some
    /// of the spans may have been filled.
    ///
    /// # Errors
    ///
    /// As [`Self::pull`], with [`ErrorKind::OutOfRange`] for a bad span and [`ErrorKind::TooLarge`]
    /// over [`max_spans`](crate::Builder::max_spans). The [`Failure`] gives the memory back.
    pub fn pull_into<M: MemoryMut>(
        &self,
        token: &LeaseToken,
        memory: M,
        spans: impl IntoIterator<Item: Into<Span>>,
    ) -> Transfer<M> {
        self.transfer(token, hold_mut(memory), spans)
    }

    /// Writes `spans` of a writable lease straight from `memory`, and gives that back. Once it has
    /// finished, the owner sees the bytes before any message that is sent later.
    ///
    /// # Errors
    ///
    /// As [`Self::pull_into`], and [`ErrorKind::Denied`] if the lease is not writable.
    pub fn push_from<M: Memory>(
        &self,
        token: &LeaseToken,
        memory: M,
        spans: impl IntoIterator<Item: Into<Span>>,
    ) -> Transfer<M> {
        self.transfer(token, hold(memory), spans)
    }

    /// Ends a lease that was made for this endpoint alone. Transfers from it that are still under
    /// way may fail.
    ///
    /// # Errors
    ///
    /// As [`Self::pull`], and [`ErrorKind::Denied`] if the lease was not made for this endpoint
    /// alone.
    pub fn release(&self, token: &LeaseToken) -> Release {
        let state = self.start_order(
            token,
            Order {
                lease: token.id(),
                memory: None,
                spans: VecDeque::new(),
            },
        );
        Release(Wait::new(
            self.0.driver.clone(),
            Transferring {
                state,
                finish: |result, _| result,
            },
        ))
    }

    fn transfer<M: Memory>(
        &self,
        token: &LeaseToken,
        (memory, restore): (Held, Restore<M>),
        spans: impl IntoIterator<Item: Into<Span>>,
    ) -> Transfer<M> {
        let state = self.start_transfer(token, memory, spans);
        Transfer(Wait::new(
            self.0.driver.clone(),
            Transferring {
                state,
                finish: GiveBack(restore),
            },
        ))
    }

    fn start_transfer(
        &self,
        token: &LeaseToken,
        memory: Held,
        spans: impl IntoIterator<Item: Into<Span>>,
    ) -> State {
        match self.check_spans(token, &memory, spans.into_iter().map(Into::into)) {
            Ok(spans) => self.start_order(
                token,
                Order {
                    lease: token.id(),
                    memory: Some(memory),
                    spans,
                },
            ),
            Err(error) => State::Refused(error, Some(memory)),
        }
    }

    /// The owner checks too, but only a check before the first request keeps a bad push from being
    /// half written.
    fn check_spans(
        &self,
        token: &LeaseToken,
        memory: &Held,
        spans: impl Iterator<Item = Span>,
    ) -> Result<VecDeque<Span>, Error> {
        if matches!(memory, Held::ReadOnly(_)) && !token.is_writable() {
            Verdict::READ_ONLY.into_result()?;
        }
        let limit = self.0.settings.max_spans;
        let mut checked = VecDeque::new();
        for (index, span) in spans.enumerate() {
            if index >= limit {
                return Err(Error::new(
                    ErrorKind::TooLarge,
                    format!("a transfer is limited to {limit} spans"),
                ));
            }
            for (what, offset, size) in [
                ("lease", span.remote, token.size()),
                ("local memory", span.local, memory.len()),
            ] {
                if !fits(offset, span.len, size) {
                    let text = format!(
                        "span {index}, of {} bytes at {offset}, lies outside the {what}, which has {size}",
                        span.len
                    );
                    return Err(Error::new(ErrorKind::OutOfRange, text));
                }
            }
            checked.extend(Some(span).filter(|span| span.len > 0));
        }
        Ok(checked)
    }

    fn start_order(&self, token: &LeaseToken, mut order: Order) -> State {
        let started = self.0.driver.with(|engine| {
            let key = engine.connection_to(token.owner())?;
            let order = Order {
                lease: order.lease,
                memory: order.memory.take(),
                spans: std::mem::take(&mut order.spans),
            };
            Ok(State::Started(key, engine.start_transfer(key, order)))
        });
        started
            .unwrap_or_else(|error| Err(error.into()))
            .unwrap_or_else(|error| State::Refused(error, order.memory))
    }
}

fn still_in_use() -> Error {
    Error::new(
        ErrorKind::Disconnected,
        "the connection ended while the peer could still touch the memory",
    )
}

rivelet_core::future! {
    /// The future of [`Endpoint::pull`].
    Pull(Transferring<Plain<Buffer>>) -> Result<Buffer, Error>
}

rivelet_core::future! {
    /// The future of [`Endpoint::pull_into`] and [`Endpoint::push_from`].
    Transfer<M: Memory>(Transferring<GiveBack<M>>) -> Result<M, Failure<M>>
}

rivelet_core::future! {
    /// The future of [`Endpoint::release`].
    Release(Transferring<Plain<()>>) -> Result<(), Error>
}

enum State {
    Refused(Error, Option<Held>),
    Started(PeerKey, TransferId),
}

/// Makes a future's output from a transfer's result and memory.
trait Finish: Unpin {
    type Output;

    fn finish(&self, result: Result<(), Error>, memory: Option<Held>) -> Self::Output;
}

type Plain<T> = fn(Result<(), Error>, Option<Held>) -> Result<T, Error>;

impl<T> Finish for Plain<T> {
    type Output = Result<T, Error>;

    fn finish(&self, result: Result<(), Error>, memory: Option<Held>) -> Self::Output {
        self(result, memory)
    }
}

struct GiveBack<M>(Restore<M>);

impl<M> Finish for GiveBack<M> {
    type Output = Result<M, Failure<M>>;

    fn finish(&self, result: Result<(), Error>, memory: Option<Held>) -> Self::Output {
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
            State::Started(key, id) => engine.take_transfer(*key, *id)?,
        };
        Some(self.finish.finish(result, memory))
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        let State::Started(key, id) = self.state else {
            return None;
        };
        Some(engine.transfer_finished(key, id))
    }

    fn cancel(&mut self, _: &Driver, engine: &mut Engine) {
        if let State::Started(key, id) = self.state {
            engine.cancel_transfer(key, id);
        }
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        let memory = match &mut self.state {
            State::Refused(_, memory) => memory.take(),
            State::Started(..) => None,
        };
        self.finish.finish(Err(error.into()), memory)
    }
}
