use std::fmt;
use std::time::{Duration, Instant};

use rivelet_blob::{Incarnation, LeaseId, LeaseToken};
use rivelet_core::drive::{Operation, Signal, Wait};
use rivelet_core::fork::Inherited;

use super::connection::Connection;
use super::deadline_after;
use super::endpoint::Endpoint;
use super::engine::{Driver, Engine};
use super::memory::{Memory, MemoryMut, Restore, hold, hold_mut};
use crate::proto::error::{Error, ErrorKind, Failure};
use crate::proto::leases::{LeaseEnd, Verdict};
use crate::proto::run::{Held, fits};

impl Endpoint {
    /// Lets any peer that shows the lease's token read `memory`.
    ///
    /// # Errors
    ///
    /// Gives the memory back at [`max_leases`](crate::Builder::max_leases), or once the endpoint
    /// has shut down.
    pub fn lend<M: Memory>(&self, memory: M) -> Result<Lease<M>, Failure<M>> {
        Lease::new(&self.0.driver, hold(memory), None)
    }

    /// Lets any peer that shows the lease's token read and write `memory`.
    ///
    /// # Errors
    ///
    /// As [`Self::lend`].
    pub fn lend_mut<M: MemoryMut>(&self, memory: M) -> Result<Lease<M>, Failure<M>> {
        Lease::new(&self.0.driver, hold_mut(memory), None)
    }
}

impl Connection {
    /// Lets this peer alone read `memory`, on this connection or a later one, until it releases it.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::lend`].
    pub fn lend<M: Memory>(&self, memory: M) -> Result<Lease<M>, Failure<M>> {
        Lease::new(&self.0.driver, hold(memory), Some(self.peer_id()))
    }

    /// Like [`Self::lend`], and the peer may also write.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::lend`].
    pub fn lend_mut<M: MemoryMut>(&self, memory: M) -> Result<Lease<M>, Failure<M>> {
        Lease::new(&self.0.driver, hold_mut(memory), Some(self.peer_id()))
    }
}

/// Memory that peers can reach with a token, until the lease ends.
///
/// Dropping it ends the lease, and frees the memory once nothing can touch it.
pub struct Lease<M> {
    driver: Driver,
    token: LeaseToken,
    restore: Restore<M>,
}

impl<M: Memory> Lease<M> {
    fn new(
        driver: &Driver,
        (memory, restore): (Held, Restore<M>),
        borrower: Option<Incarnation>,
    ) -> Result<Self, Failure<M>> {
        let mut memory = Some(memory);
        let lent = driver.with(|engine| engine.lend(&mut memory, borrower));
        match lent.unwrap_or_else(|error| Err(error.into())) {
            Ok(token) => Ok(Self {
                driver: driver.clone(),
                token,
                restore,
            }),
            Err(error) => Err(Failure::new(error, memory.and_then(restore))),
        }
    }

    /// What a peer needs to reach the memory.
    pub fn token(&self) -> &LeaseToken {
        &self.token
    }

    /// Makes the lease end after `lifetime` from now. Calling it again renews the lease, unless
    /// that has already ended.
    ///
    /// # Errors
    ///
    /// [`LeaseEnded`](crate::ErrorKind::LeaseEnded) if it is too late.
    pub fn expire_after(&self, lifetime: Duration) -> Result<(), Error> {
        let live = self
            .driver
            .with(|engine| engine.set_expiry(self.token.id(), deadline_after(lifetime)))?;
        if live {
            Ok(())
        } else {
            Verdict::ENDED.into_result()
        }
    }

    /// Waits for the lease to end. Dropping the future has no effect on it.
    pub fn ended(&self) -> Ended {
        Ended(Wait::new(self.driver.clone(), Ending(self.token.id())))
    }

    /// Fills `target` with the lent bytes from `offset` on, without ending the lease. During a
    /// push the copy may mix old and new bytes.
    ///
    /// # Errors
    ///
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange) if the lease has too few bytes.
    pub fn copy_out(&self, offset: u64, mut target: &mut [u8]) -> Result<(), Error> {
        let len = target.len() as u64;
        if !fits(offset, len, self.token.size()) {
            return Verdict::OUT_OF_RANGE.into_result();
        }
        let (frozen, exposed) =
            self.driver
                .peek(|engine| match engine.leases().memory(self.token.id()) {
                    Some(Held::ReadOnly(run)) => (run.cover(offset, len).collect(), Vec::new()),
                    Some(Held::Writable(run)) => (Vec::new(), run.cover(offset, len).collect()),
                    None => unreachable!("a lease keeps its memory while it has a handle"),
                })?;
        let mut next = |len| {
            target
                .split_off_mut(..len)
                .expect("the views cover the target")
        };
        for view in frozen {
            next(view.len()).copy_from_slice(view.bytes()?);
        }
        exposed
            .iter()
            .try_for_each(|view| Ok(view.copy_out(0, next(view.len()))?))
    }

    /// Ends the lease, and gives the memory back once nothing can touch it. If a peer is still
    /// using it after `timeout`, the ended lease comes back, to be reclaimed again or dropped.
    ///
    /// The lease ends at this call. Dropping the future drops the lease.
    pub fn reclaim(self, timeout: Duration) -> Reclaim<M> {
        self.driver.tidy(|engine| engine.withdraw(self.token.id()));
        Reclaim(Wait::new(
            self.driver.clone(),
            Reclaiming {
                id: self.token.id(),
                lease: Some(self),
                deadline: deadline_after(timeout),
            },
        ))
    }
}

impl<M> Drop for Lease<M> {
    fn drop(&mut self) {
        self.driver.tidy(|engine| engine.disown(self.token.id()));
    }
}

impl<M> fmt::Debug for Lease<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({} bytes)", self.token.size())
    }
}

rivelet_core::future! {
    /// The future of [`Lease::ended`].
    Ended(Ending) -> LeaseEnd
}

rivelet_core::future! {
    /// The future of [`Lease::reclaim`].
    Reclaim<M: Memory>(Reclaiming<M>) -> Result<M, Failure<Lease<M>>>
}

struct Ending(LeaseId);

impl Operation for Ending {
    type Source = Engine;
    type Handle = Driver;
    type Output = LeaseEnd;

    fn attempt(&mut self, _: &Driver, engine: &mut Engine) -> Option<LeaseEnd> {
        engine.leases().end_of(self.0)
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.lease_changed(self.0)
    }

    fn fail(&mut self, _: Inherited) -> Self::Output {
        LeaseEnd::Withdrawn
    }
}

struct Reclaiming<M> {
    id: LeaseId,
    /// On success it stays here, because dropping it takes the lock.
    lease: Option<Lease<M>>,
    deadline: Instant,
}

impl<M: Memory> Operation for Reclaiming<M> {
    type Source = Engine;
    type Handle = Driver;
    type Output = Result<M, Failure<Lease<M>>>;

    fn attempt(&mut self, _: &Driver, engine: &mut Engine) -> Option<Self::Output> {
        let Some(memory) = engine.reclaim(self.id, self.deadline) else {
            let error = || {
                Error::new(
                    ErrorKind::TimedOut,
                    "a peer is still using the lease's memory",
                )
            };
            return (Instant::now() >= self.deadline)
                .then(|| Err(Failure::new(error(), self.lease.take())));
        };
        let lost = || {
            Error::new(
                ErrorKind::Fabric,
                "a peer that failed may still write the lease's memory, so it can never be used again",
            )
        };
        Some((self.lease.as_ref()?.restore)(memory).ok_or_else(|| Failure::new(lost(), None)))
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.lease_changed(self.id)
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(Failure::new(error.into(), self.lease.take()))
    }
}
