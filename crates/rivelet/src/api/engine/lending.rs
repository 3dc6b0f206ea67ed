//! The owner's side of leases: lifetimes, and waiting for their end.

use std::time::Instant;

use rivelet_blob::{Incarnation, LeaseId, LeaseToken};
use rivelet_core::drive::Signal;

use super::{Engine, Timer, random};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::leases::{LeaseEnd, Leases};
use crate::proto::run::Held;

/// Made only for a lease that has a lifetime or a waiter.
#[derive(Default)]
pub(super) struct LeaseWatch {
    changed: Signal,
    expiry: Option<Instant>,
    reclaim_by: Option<Instant>,
}

impl Engine {
    /// Takes the memory only if it succeeds.
    pub(in crate::api) fn lend(
        &mut self,
        memory: &mut Option<Held>,
        borrower: Option<Incarnation>,
    ) -> Result<LeaseToken, Error> {
        self.check_running()?;
        let limit = self.settings.max_leases;
        if self.leases.len() >= limit {
            let text = format!("the endpoint has reached its limit of {limit} leases");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        let id = LeaseId::from_bytes(random()?);
        let memory = memory.take().expect("the caller gives memory");
        let token = LeaseToken::new(self.incarnation, id, memory.len())
            .with_writable(matches!(memory, Held::Writable(_)));
        self.leases.insert(id, memory, borrower);
        Ok(token)
    }

    pub(in crate::api) fn leases(&self) -> &Leases {
        &self.leases
    }

    /// Returns whether the lease is still live.
    pub(in crate::api) fn set_expiry(&mut self, id: LeaseId, at: Instant) -> bool {
        let live = self.leases.end_of(id).is_none();
        if live {
            self.timers.set(
                Timer::Expiry(id),
                &mut self.lease_watches.entry(id).or_default().expiry,
                Some(at),
            );
        }
        live
    }

    pub(super) fn expire(&mut self, id: LeaseId) {
        self.leases.end(id, LeaseEnd::Expired);
        self.notify_changed_leases();
    }

    pub(in crate::api) fn withdraw(&mut self, id: LeaseId) {
        self.leases.end(id, LeaseEnd::Withdrawn);
        self.notify_changed_leases();
    }

    /// Returns the memory if nothing can touch it. If not, the lease's signal is notified by `deadline`.
    pub(in crate::api) fn reclaim(&mut self, id: LeaseId, deadline: Instant) -> Option<Held> {
        let memory = self.leases.take(id);
        match memory {
            Some(_) => self.forget_watch(id),
            None => self.timers.set(
                Timer::Reclaim(id),
                &mut self.lease_watches.entry(id).or_default().reclaim_by,
                Some(deadline),
            ),
        }
        memory
    }

    pub(in crate::api) fn disown(&mut self, id: LeaseId) {
        self.leases.disown(id);
        self.forget_watch(id);
    }

    fn forget_watch(&mut self, id: LeaseId) {
        if let Some(mut watch) = self.lease_watches.remove(&id) {
            self.timers.set(Timer::Expiry(id), &mut watch.expiry, None);
            self.timers
                .set(Timer::Reclaim(id), &mut watch.reclaim_by, None);
        }
        self.notify_changed_leases();
    }

    /// The signal for a lease's end, and for its last request finishing after that.
    pub(in crate::api) fn lease_changed(&mut self, id: LeaseId) -> Option<&mut Signal> {
        match self.leases.end_of(id) {
            None => Some(&mut self.lease_watches.entry(id).or_default().changed),
            Some(_) => self
                .lease_watches
                .get_mut(&id)
                .map(|watch| &mut watch.changed),
        }
    }

    #[inline(never)]
    pub(super) fn notify_lease(&mut self, id: LeaseId) {
        if let Some(watch) = self.lease_watches.get_mut(&id) {
            watch.changed.notify();
        }
    }

    #[inline]
    pub(super) fn notify_changed_leases(&mut self) {
        while let Some(id) = self.leases.poll_changed() {
            self.notify_lease(id);
        }
    }
}
