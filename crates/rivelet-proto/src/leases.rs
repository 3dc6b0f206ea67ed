//! The memory that an endpoint has lent, against which every request of every peer is checked.

use std::collections::HashMap;

use rivelet_blob::{Incarnation, LeaseId};
use rivelet_core::Pool;

use super::error::{Error, ErrorKind};
use super::lease_end::LeaseEnd;
use super::segments::{TransferMemory, fits};

/// The owner's answer to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    pub const DONE: Self = Self(0);
    pub const ENDED: Self = Self(1);
    pub const OTHER_PEER: Self = Self(2);
    pub const READ_ONLY: Self = Self(3);
    pub const OUT_OF_RANGE: Self = Self(4);
    pub const NOT_BORROWED: Self = Self(5);

    pub fn into_result(self) -> Result<(), Error> {
        let (kind, text) = match self {
            Self::DONE => return Ok(()),
            Self::ENDED => (ErrorKind::LeaseEnded, "the lease has ended"),
            Self::OTHER_PEER => (ErrorKind::Denied, "the memory was lent to another peer"),
            Self::READ_ONLY => (ErrorKind::Denied, "the memory was lent only for reading"),
            Self::OUT_OF_RANGE => (ErrorKind::OutOfRange, "a span lies outside the lease"),
            Self::NOT_BORROWED => (
                ErrorKind::Denied,
                "the lease is open to any peer, so only its owner can end it",
            ),
            _ => (ErrorKind::Denied, "the owner refused the request"),
        };
        Err(Error::new(kind, text))
    }
}

struct Lease {
    memory: TransferMemory,
    borrower: Option<Incarnation>,
    end: Option<LeaseEnd>,
    /// Requests that were let in and are not finished. An ended lease lets in no more.
    accesses: usize,
    /// Whether the owner still has a handle to it.
    owned: bool,
}

/// The most bytes of snapshots that are on their way to peers at once.
const MAX_SNAPSHOTS: usize = 32 << 20;

pub struct LeaseTable {
    table: HashMap<LeaseId, Lease>,
    /// Leases that have ended, or lost their last access after ending.
    changed: Vec<LeaseId>,
    /// Memory that peers may write cannot be borrowed, so a read of it is answered from a copy.
    pub(super) snapshots: Pool,
}

impl Default for LeaseTable {
    fn default() -> Self {
        Self {
            table: HashMap::new(),
            changed: Vec::new(),
            snapshots: Pool::new(MAX_SNAPSHOTS),
        }
    }
}

impl LeaseTable {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn insert(&mut self, id: LeaseId, memory: TransferMemory, borrower: Option<Incarnation>) {
        self.table.insert(
            id,
            Lease {
                memory,
                borrower,
                end: None,
                accesses: 0,
                owned: true,
            },
        );
    }

    pub fn memory(&self, id: LeaseId) -> Option<&TransferMemory> {
        self.table.get(&id).map(|lease| &lease.memory)
    }

    pub fn end_of(&self, id: LeaseId) -> Option<LeaseEnd> {
        self.table
            .get(&id)
            .map_or(Some(LeaseEnd::Withdrawn), |lease| lease.end)
    }

    /// Returns whether the lease was live.
    pub fn end(&mut self, id: LeaseId, why: LeaseEnd) -> bool {
        let live = self.table.get_mut(&id).filter(|lease| lease.end.is_none());
        live.map(|lease| {
            lease.end = Some(why);
            self.changed.push(id);
        })
        .is_some()
    }

    /// Returns how many were live.
    pub fn end_all(&mut self) -> usize {
        let ids = Vec::from_iter(self.table.keys().copied());
        ids.into_iter()
            .filter(|&id| self.end(id, LeaseEnd::Withdrawn))
            .count()
    }

    /// Ends the lease, and frees its memory as soon as nothing can touch it.
    pub fn disown(&mut self, id: LeaseId) {
        if self.take(id).is_none()
            && let Some(lease) = self.table.get_mut(&id)
        {
            lease.owned = false;
        }
    }

    /// Ends the lease, and returns its memory if nothing can touch it.
    pub fn take(&mut self, id: LeaseId) -> Option<TransferMemory> {
        self.end(id, LeaseEnd::Withdrawn);
        if self.table.get(&id)?.accesses > 0 {
            return None;
        }
        self.table.remove(&id).map(|lease| lease.memory)
    }

    #[inline]
    pub fn poll_changed(&mut self) -> Option<LeaseId> {
        self.changed.pop()
    }

    fn open_to(&mut self, id: LeaseId, peer: Incarnation) -> Result<&mut Lease, Status> {
        let lease = self
            .table
            .get_mut(&id)
            .filter(|lease| lease.end.is_none())
            .ok_or(Status::ENDED)?;
        if lease.borrower.is_some_and(|borrower| borrower != peer) {
            return Err(Status::OTHER_PEER);
        }
        Ok(lease)
    }

    /// Checks a request. If it is let in, the memory stays until [`Self::end_access`].
    pub fn begin_access(
        &mut self,
        id: LeaseId,
        peer: Incarnation,
        offset: u64,
        len: u64,
        write: bool,
    ) -> Result<&TransferMemory, Status> {
        let lease = self.open_to(id, peer)?;
        if write && matches!(lease.memory, TransferMemory::ReadOnly(_)) {
            return Err(Status::READ_ONLY);
        }
        if !fits(offset, len, lease.memory.len()) {
            return Err(Status::OUT_OF_RANGE);
        }
        lease.accesses += 1;
        Ok(&lease.memory)
    }

    /// Adds an access to a lease that has one, even if it has ended since.
    pub fn extend_access(&mut self, id: LeaseId) {
        if let Some(lease) = self.table.get_mut(&id) {
            lease.accesses += 1;
        }
    }

    pub fn end_access(&mut self, id: LeaseId) {
        let Some(lease) = self.table.get_mut(&id) else {
            return;
        };
        lease.accesses -= 1;
        if lease.accesses == 0 && !lease.owned {
            self.table.remove(&id);
        } else if lease.accesses == 0 && lease.end.is_some() {
            self.changed.push(id);
        }
    }

    pub fn release(&mut self, id: LeaseId, peer: Incarnation) -> Status {
        match self.open_to(id, peer) {
            Ok(Lease { borrower: None, .. }) => Status::NOT_BORROWED,
            Ok(_) => {
                self.end(id, LeaseEnd::Released);
                Status::DONE
            }
            Err(status) => status,
        }
    }
}
