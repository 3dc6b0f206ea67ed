use std::fmt;
use std::time::{Duration, Instant};

use rivelet_blob::{Incarnation, LeaseId, LeaseToken};
use rivelet_core::drive::{Operation, Signal, Unusable, Wait};
use rivelet_proto::leases::{Status, Witness};
use rivelet_proto::segments::{TransferMemory, fits};
use rivelet_proto::{Error, ErrorKind, Failure, LeaseEnd};

use super::deadline_after;
use super::memory::{Memory, Restore};
use crate::engine::{Driver, Engine};

/// Memory that peers can reach with a token, until the lease ends.
///
/// Dropping it ends the lease, and frees the memory once nothing can touch it. A lease to one peer
/// also ends when that peer has had no connection for the [`borrower_timeout`](crate::Builder::borrower_timeout).
pub struct Lease<M> {
    driver: Driver,
    token: LeaseToken,
    restore: Restore<M>,
    is_detached: bool,
}

impl<M: Memory> Lease<M> {
    pub(super) fn new(
        driver: &Driver,
        (memory, restore): (TransferMemory, Restore<M>),
        borrower: Option<Incarnation>,
    ) -> Result<Self, Failure<M>> {
        let (size, is_writable) = (memory.len(), matches!(memory, TransferMemory::Writable(_)));
        let mut memory = Some(memory);
        let lent = driver.with(|engine| {
            let token = engine.new_token(size)?.with_writable(is_writable);
            if let Some(memory) = memory.take() {
                engine.leases_mut().insert(token.id(), memory, borrower);
            }
            Ok(token)
        });
        match lent.unwrap_or_else(|error| Err(error.into())) {
            Ok(token) => Ok(Self {
                driver: driver.clone(),
                token,
                restore,
                is_detached: false,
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
    /// [`LeaseEnded`](ErrorKind::LeaseEnded) if it is too late.
    pub fn expire_after(&self, lifetime: Duration) -> Result<(), Error> {
        let live = self.driver.with(|engine| {
            engine
                .leases_mut()
                .set_expiry(self.token.id(), deadline_after(lifetime))
        })?;
        if live {
            Ok(())
        } else {
            Status::ENDED.into_result()
        }
    }

    /// Leaves the lease with its endpoint for at most `lifetime` from now, and returns its token.
    ///
    /// The memory is freed when that has passed, or sooner if the one peer that it is lent to releases
    /// it or is lost. So a handler can answer with a token and keep nothing.
    pub fn detach(mut self, lifetime: Duration) -> LeaseToken {
        let (id, at) = (self.token.id(), deadline_after(lifetime));
        (self.driver).with_if_usable(|engine| engine.leases_mut().detach(id, at));
        self.is_detached = true;
        self.token.clone()
    }

    /// Waits for the lease to end. Dropping the future has no effect on it.
    pub fn ended(&self) -> Ended {
        let id = self.token.id();
        let witness = (self.driver).peek(|engine| engine.leases().table().witness(id));
        Ended(Wait::new(
            self.driver.clone(),
            Ending(id, witness.unwrap_or_default()),
        ))
    }

    /// Fills `target` with the lent bytes from `offset` on, without ending the lease. During a
    /// push the copy may mix old and new bytes.
    ///
    /// # Errors
    ///
    /// [`OutOfRange`](ErrorKind::OutOfRange) if the lease has too few bytes.
    pub fn copy_out(&self, offset: u64, mut target: &mut [u8]) -> Result<(), Error> {
        let len = target.len() as u64;
        if !fits(offset, len, self.token.size()) {
            return Status::OUT_OF_RANGE.into_result();
        }
        let views = |memory: &TransferMemory| match memory {
            TransferMemory::ReadOnly(segments) => {
                (segments.cover(offset, len).collect(), Vec::new())
            }
            TransferMemory::Writable(segments) => {
                (Vec::new(), segments.cover(offset, len).collect())
            }
        };
        let (frozen, exposed) = (self.driver)
            .peek(|engine| engine.leases().table().with_memory(self.token.id(), views))?;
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
    /// using it after `timeout`, the ended lease comes back, to be reclaimed again or dropped. Except on
    /// UCX, no peer can keep it for longer than the liveness timeout.
    ///
    /// The lease ends at this call. Dropping the future drops the lease.
    pub fn reclaim(self, timeout: Duration) -> Reclaim<M> {
        self.driver
            .with_if_usable(|engine| engine.leases_mut().withdraw(self.token.id()));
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
        if !self.is_detached {
            (self.driver).with_if_usable(|engine| engine.leases_mut().discard(self.token.id()));
        }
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

struct Ending(LeaseId, Witness);

impl Operation for Ending {
    type Source = Engine;
    type Handle = Driver;
    type Output = LeaseEnd;

    fn attempt(&mut self, _: &Driver, engine: &mut Engine) -> Option<LeaseEnd> {
        let end = engine.leases_mut().poll_end(self.0)?;
        Some(self.1.get().copied().unwrap_or(end))
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.leases_mut().changed(self.0)
    }

    fn fail(&mut self, _: Unusable) -> Self::Output {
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
        let Some(memory) = engine.leases_mut().reclaim(self.id, self.deadline) else {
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
        engine.leases_mut().changed(self.id)
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(Failure::new(error.into(), self.lease.take()))
    }
}
