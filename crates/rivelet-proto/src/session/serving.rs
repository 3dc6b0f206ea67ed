//! The peer's requests for memory that this side has lent.

use std::collections::VecDeque;
use std::time::Instant;

use rivelet_blob::{Incarnation, LeaseId};
use rivelet_core::{Exposed, Frozen};

use super::bodies::{Arrival, Bodies, Holder, Purpose};
use super::packer::Packer;
use super::request_window::MAX_REQUESTS;
use crate::error::Error;
use crate::frame::Record;
use crate::leases::{LeaseTable, Status};
use crate::link_io::MAX_BODY;
use crate::segments::TransferMemory;

/// How much of the next answer is fetched into the cache while one is sent.
const PREFETCHED: u64 = 4096;

/// What is left to send of a read that was allowed.
struct Answer {
    request: u16,
    lease: LeaseId,
    offset: u64,
    len: u64,
}

/// Contiguous bytes of a lease.
enum Run {
    Frozen(Frozen),
    Exposed(Exposed),
}

impl Run {
    /// As much as can go now, and whether as the body.
    fn take_front(
        self,
        packer: &Packer<'_>,
        leases: &LeaseTable,
    ) -> Result<Option<(Frozen, bool)>, Error> {
        let source = match self {
            Self::Frozen(source) => {
                return Ok(match packer.plan(source.len()) {
                    Some((len, as_body)) if len == source.len() => Some((source, as_body)),
                    Some((len, as_body)) => Some((source.slice(..len), as_body)),
                    None => None,
                });
            }
            Self::Exposed(source) => source,
        };
        let Some((len, as_body)) = packer.plan(source.len()) else {
            return Ok(None);
        };
        if as_body && let Some(snapshot) = leases.snapshots().take_uncleared_within_cap(len) {
            let mut copy = snapshot.seal().expect("it has no other view");
            source.copy_out(0, copy.bytes_mut()?)?;
            return Ok(Some((copy.freeze(), true)));
        }
        // What goes in a frame holds no memory afterwards.
        let Some(len) = packer.plan_inline(len) else {
            return Ok(None);
        };
        let mut copy = vec![0; len];
        source.copy_out(0, &mut copy)?;
        Ok(Some((copy.into(), false)))
    }
}

pub(super) struct Serving {
    peer: Incarnation,
    leases: LeaseTable,
    answers: VecDeque<Answer>,
    statuses: VecDeque<(u16, Status)>,
    /// Requests whose last record has not been sent.
    open: usize,
}

impl Serving {
    pub(super) fn new(peer: Incarnation, leases: LeaseTable) -> Self {
        Self {
            peer,
            leases,
            answers: VecDeque::new(),
            statuses: VecDeque::new(),
            open: 0,
        }
    }

    #[inline]
    pub(super) fn leases(&self) -> &LeaseTable {
        &self.leases
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.open == 0
    }

    fn admit(&mut self, len: usize) -> Result<(), Error> {
        if self.open == MAX_REQUESTS || len > MAX_BODY {
            return Err(Error::violation(
                "it asked for more at once than is allowed",
            ));
        }
        self.open += 1;
        Ok(())
    }

    pub(super) fn handle_read(
        &mut self,
        request: u16,
        lease: LeaseId,
        offset: u64,
        len: u32,
    ) -> Result<(), Error> {
        self.admit(len as usize)?;
        match self
            .leases
            .begin_access(lease, self.peer, offset, len.into(), false)
        {
            Ok(()) if len == 0 => self.finish(request, lease),
            Ok(()) => self.answers.push_back(Answer {
                request,
                lease,
                offset,
                len: len.into(),
            }),
            Err(status) => self.statuses.push_back((request, status)),
        }
        Ok(())
    }

    pub(super) fn handle_write(
        &mut self,
        request: u16,
        lease: LeaseId,
        offset: u64,
        data: Arrival<'_>,
        bodies: &mut Bodies,
    ) -> Result<(), Error> {
        self.admit(data.len())?;
        let len = data.len() as u64;
        if let Err(status) = self
            .leases
            .begin_access(lease, self.peer, offset, len, true)
        {
            bodies.discard(data);
            self.statuses.push_back((request, status));
            return Ok(());
        }
        let targets = self.leases.with_memory(lease, |memory| match memory {
            TransferMemory::Writable(segments) => Vec::from_iter(segments.cover(offset, len)),
            TransferMemory::ReadOnly(_) => unreachable!("a write to it is not let in"),
        });
        let holder = Holder::Lease(lease);
        if bodies.land(data, targets, Purpose::PushIn { request, holder }, 0)? {
            self.finish(request, lease);
        }
        Ok(())
    }

    pub(super) fn handle_release(&mut self, request: u16, lease: LeaseId) -> Result<(), Error> {
        self.admit(0)?;
        self.statuses
            .push_back((request, self.leases.release(lease, self.peer)));
        Ok(())
    }

    /// Ends an allowed request that is answered with a status.
    fn finish(&mut self, request: u16, lease: LeaseId) {
        self.leases.end_access(lease);
        self.answer(request, Status::DONE);
    }

    pub(super) fn answer(&mut self, request: u16, status: Status) {
        self.statuses.push_back((request, status));
    }

    /// Refuses what is left of the reads of leases that have ended, and recalls their bodies.
    pub(super) fn recall_ended(&mut self, now: Instant, bodies: &mut Bodies) {
        let has_ended = |lease| self.leases.end_of(lease).is_some();
        self.answers.retain(|answer| {
            let is_refused = has_ended(answer.lease);
            if is_refused {
                self.leases.end_access(answer.lease);
                self.statuses.push_back((answer.request, Status::ENDED));
            }
            !is_refused
        });
        bodies.recall(Some(now), |holder| holder.lease().is_some_and(has_ended));
    }

    pub(super) fn pack_statuses(&mut self, packer: &mut Packer<'_>) {
        while packer.fits_record()
            && let Some((request, status)) = self.statuses.pop_front()
        {
            packer.put(Record::Status { request, status });
            self.open -= 1;
        }
    }

    pub(super) fn pack_answers(&mut self, packer: &mut Packer<'_>) -> Result<(), Error> {
        while let Some(answer) = self.answers.front_mut() {
            let Answer {
                request,
                lease,
                offset,
                len,
            } = *answer;
            let source = self.leases.with_memory(lease, |memory| match memory {
                TransferMemory::ReadOnly(segments) => Run::Frozen(segments.contiguous(offset, len)),
                TransferMemory::Writable(segments) => {
                    Run::Exposed(segments.contiguous(offset, len))
                }
            });
            let Some((bytes, as_body)) = source.take_front(packer, &self.leases)? else {
                break;
            };
            answer.offset += bytes.len() as u64;
            answer.len -= bytes.len() as u64;
            let purpose = Purpose::PullOut(Holder::Lease(lease));
            packer.put_data(bytes, as_body, purpose, |data| Record::Data {
                request,
                data,
            })?;
            // A body holds an access, and the last takes over that of its request.
            match (as_body, answer.len == 0) {
                (true, false) => self.leases.extend_access(lease),
                (false, true) => self.leases.end_access(lease),
                _ => {}
            }
            if answer.len == 0 {
                self.answers.pop_front();
                self.open -= 1;
                if as_body {
                    self.prefetch();
                }
            }
        }
        Ok(())
    }

    /// The processor cannot guess where a scattered read goes next, and would wait at each block's start.
    fn prefetch(&self) {
        let Some(next) = self.answers.front() else {
            return;
        };
        self.leases.with_memory(next.lease, |memory| {
            if let TransferMemory::ReadOnly(segments) = memory {
                segments
                    .contiguous(next.offset, next.len.min(PREFETCHED))
                    .prefetch();
            }
        });
    }

    pub(super) fn shrink(&mut self) {
        self.answers.shrink_to(4);
        self.statuses.shrink_to(4);
    }

    /// Ends the accesses of reads that will never be answered.
    pub(super) fn end_all(&mut self) {
        self.answers
            .drain(..)
            .for_each(|answer| self.leases.end_access(answer.lease));
        self.statuses.clear();
        self.open = 0;
    }
}
