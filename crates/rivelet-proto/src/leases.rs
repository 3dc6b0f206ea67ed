//! The memory that an endpoint has lent, against which every request of every peer is checked.

use std::collections::hash_map::{Entry, HashMap};
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};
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

/// Is told how a lease ends.
pub type Witness = Arc<OnceLock<LeaseEnd>>;

struct Lease {
    memory: TransferMemory,
    borrower: Option<Incarnation>,
    end: Option<LeaseEnd>,
    /// A copy of that which outlasts the lease, once anyone has asked for one.
    witness: Option<Witness>,
    /// Requests that were let in and are not finished. An ended lease lets in no more.
    accesses: usize,
    /// Whether the owner still has a handle to it. Without, it is freed when it has ended and has no access.
    owned: bool,
}

/// The most bytes of snapshots that are on their way to peers at once.
const MAX_SNAPSHOTS: usize = 32 << 20;

/// Lease ids are random, and no peer can choose one, so their bytes serve as their hash.
#[derive(Default)]
struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        for word in bytes.as_chunks().0 {
            self.0 = self.0.rotate_left(7) ^ u64::from_ne_bytes(*word);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[derive(Default)]
struct State {
    table: HashMap<LeaseId, Lease, BuildHasherDefault<IdHasher>>,
    changed: Vec<Change>,
    live: Lent,
}

/// A lease that has ended, or lost its last access after ending; and the one peer that it was for.
pub type Change = (LeaseId, Option<Incarnation>);

/// The leases that have not ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lent {
    pub leases: usize,
    pub bytes: u64,
}

struct Inner {
    state: Mutex<State>,
    /// Whether `changed` has any, which is asked after every poll.
    has_changed: AtomicBool,
    snapshots: Pool,
}

/// Clones are the same table. Its lock is never held while bytes are copied.
#[derive(Clone)]
pub struct LeaseTable(Arc<Inner>);

impl Default for LeaseTable {
    fn default() -> Self {
        Self(Arc::new(Inner {
            state: Mutex::default(),
            has_changed: false.into(),
            snapshots: Pool::new(MAX_SNAPSHOTS),
        }))
    }
}

impl State {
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
}

impl LeaseTable {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    /// Returns whether the lease was live.
    fn end_in(&self, state: &mut State, id: LeaseId, why: LeaseEnd) -> bool {
        let Some(lease) = state.table.get_mut(&id).filter(|it| it.end.is_none()) else {
            return false;
        };
        lease.end = Some(why);
        if let Some(witness) = &lease.witness {
            witness.get_or_init(|| why);
        }
        state.live.leases -= 1;
        state.live.bytes -= lease.memory.len();
        self.note_change(state, id);
        true
    }

    /// The lease must have ended. It is freed if nobody needs it any more.
    fn note_change(&self, state: &mut State, id: LeaseId) {
        let lease = &state.table[&id];
        state.changed.push((id, lease.borrower));
        self.0.has_changed.store(true, Relaxed);
        if lease.accesses == 0 && !lease.owned {
            state.table.remove(&id);
        }
    }

    /// Memory that peers may write cannot be borrowed, so a read of it is answered from a copy.
    pub(super) fn snapshots(&self) -> &Pool {
        &self.0.snapshots
    }

    pub fn len(&self) -> usize {
        self.lock().table.len()
    }

    pub fn insert(&self, id: LeaseId, memory: TransferMemory, borrower: Option<Incarnation>) {
        let lease = Lease {
            memory,
            borrower,
            end: None,
            witness: None,
            accesses: 0,
            owned: true,
        };
        let mut state = self.lock();
        state.live.leases += 1;
        state.live.bytes += lease.memory.len();
        state.table.insert(id, lease);
    }

    pub fn witness(&self, id: LeaseId) -> Witness {
        match self.lock().table.get_mut(&id) {
            Some(Lease {
                end: None, witness, ..
            }) => witness.get_or_insert_default().clone(),
            lease => Arc::new((lease.and_then(|it| it.end).unwrap_or(LeaseEnd::Withdrawn)).into()),
        }
    }

    pub fn contains(&self, id: LeaseId) -> bool {
        self.lock().table.contains_key(&id)
    }

    pub fn lent(&self) -> Lent {
        self.lock().live
    }

    /// Lets `view` take views of a lease that has a handle or an access.
    pub fn with_memory<T>(&self, id: LeaseId, view: impl FnOnce(&TransferMemory) -> T) -> T {
        view(&self.lock().table[&id].memory)
    }

    pub fn end_of(&self, id: LeaseId) -> Option<LeaseEnd> {
        (self.lock().table.get(&id)).map_or(Some(LeaseEnd::Withdrawn), |lease| lease.end)
    }

    /// Returns whether the lease was live.
    pub fn end(&self, id: LeaseId, why: LeaseEnd) -> bool {
        self.end_in(&mut self.lock(), id, why)
    }

    /// Returns how many were live.
    pub fn end_all(&self) -> usize {
        let ids = Vec::from_iter(self.lock().table.keys().copied());
        ids.into_iter()
            .filter(|&id| self.end(id, LeaseEnd::Withdrawn))
            .count()
    }

    /// The owner has no handle to it any more, so its memory is freed once it has ended and nothing can touch it.
    pub fn disown(&self, id: LeaseId) {
        if let Entry::Occupied(mut lease) = self.lock().table.entry(id) {
            lease.get_mut().owned = false;
            if lease.get().accesses == 0 && lease.get().end.is_some() {
                lease.remove();
            }
        }
    }

    /// Ends the lease, and returns its memory if nothing can touch it.
    pub fn take(&self, id: LeaseId) -> Option<TransferMemory> {
        self.end(id, LeaseEnd::Withdrawn);
        match self.lock().table.entry(id) {
            Entry::Occupied(lease) if lease.get().accesses == 0 => Some(lease.remove().memory),
            _ => None,
        }
    }

    #[inline]
    pub fn has_changed(&self) -> bool {
        self.0.has_changed.load(Relaxed)
    }

    pub fn take_changed(&self) -> Vec<Change> {
        let mut state = self.lock();
        self.0.has_changed.store(false, Relaxed);
        std::mem::take(&mut state.changed)
    }

    /// Checks a request. If it is let in, the memory stays until [`Self::end_access`].
    pub fn begin_access(
        &self,
        id: LeaseId,
        peer: Incarnation,
        offset: u64,
        len: u64,
        write: bool,
    ) -> Result<(), Status> {
        let mut state = self.lock();
        let lease = state.open_to(id, peer)?;
        if write && matches!(lease.memory, TransferMemory::ReadOnly(_)) {
            return Err(Status::READ_ONLY);
        }
        if !fits(offset, len, lease.memory.len()) {
            return Err(Status::OUT_OF_RANGE);
        }
        lease.accesses += 1;
        Ok(())
    }

    /// Adds an access to a lease that has one, even if it has ended since.
    pub fn extend_access(&self, id: LeaseId) {
        if let Some(lease) = self.lock().table.get_mut(&id) {
            lease.accesses += 1;
        }
    }

    /// The access must hold no view of the memory any more.
    pub fn end_access(&self, id: LeaseId) {
        let mut state = self.lock();
        let Some(lease) = state.table.get_mut(&id) else {
            return;
        };
        lease.accesses -= 1;
        if lease.accesses == 0 && lease.end.is_some() {
            self.note_change(&mut state, id);
        }
    }

    pub fn release(&self, id: LeaseId, peer: Incarnation) -> Status {
        let mut state = self.lock();
        match state.open_to(id, peer) {
            Ok(Lease { borrower: None, .. }) => Status::NOT_BORROWED,
            Ok(_) => {
                self.end_in(&mut state, id, LeaseEnd::Released);
                Status::DONE
            }
            Err(status) => status,
        }
    }
}
