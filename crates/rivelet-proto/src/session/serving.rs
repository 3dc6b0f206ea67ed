//! The peer's requests for memory that this side has lent.

use std::collections::VecDeque;

use rivelet_blob::{Incarnation, LeaseId};

use super::packer::{Arrival, Bodies, Packer, Purpose};
use super::transfers::MAX_REQUESTS;
use crate::error::Error;
use crate::frame::Record;
use crate::leases::{LeaseTable, Status};
use crate::link_io::MAX_BODY;
use crate::segments::TransferMemory;

/// What is left to send of a read that was allowed.
struct Answer {
    request: u16,
    lease: LeaseId,
    offset: u64,
    len: u64,
}

pub(super) struct Serving {
    peer: Incarnation,
    answers: VecDeque<Answer>,
    statuses: VecDeque<(u16, Status)>,
    /// Requests whose last record has not been sent.
    open: usize,
}

impl Serving {
    pub(super) fn new(peer: Incarnation) -> Self {
        Self {
            peer,
            answers: VecDeque::new(),
            statuses: VecDeque::new(),
            open: 0,
        }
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
        leases: &mut LeaseTable,
    ) -> Result<(), Error> {
        self.admit(len as usize)?;
        match leases.begin_access(lease, self.peer, offset, len.into(), false) {
            Ok(_) if len == 0 => self.finish(request, lease, leases),
            Ok(_) => self.answers.push_back(Answer {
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
        leases: &mut LeaseTable,
        bodies: &mut Bodies,
    ) -> Result<(), Error> {
        self.admit(data.len())?;
        let len = data.len() as u64;
        match leases.begin_access(lease, self.peer, offset, len, true) {
            Ok(TransferMemory::Writable(segments)) => {
                if bodies.land(
                    data,
                    segments.cover(offset, len),
                    Purpose::PushIn { request, lease },
                )? {
                    self.finish(request, lease, leases);
                }
            }
            refused => {
                bodies.discard(data);
                self.statuses
                    .push_back((request, refused.err().unwrap_or(Status::READ_ONLY)));
            }
        }
        Ok(())
    }

    pub(super) fn handle_release(
        &mut self,
        request: u16,
        lease: LeaseId,
        leases: &mut LeaseTable,
    ) -> Result<(), Error> {
        self.admit(0)?;
        self.statuses
            .push_back((request, leases.release(lease, self.peer)));
        Ok(())
    }

    /// Ends an allowed request that is answered with a status.
    pub(super) fn finish(&mut self, request: u16, lease: LeaseId, leases: &mut LeaseTable) {
        leases.end_access(lease);
        self.statuses.push_back((request, Status::DONE));
    }

    pub(super) fn pack_statuses(&mut self, packer: &mut Packer<'_>) {
        while packer.fits_record()
            && let Some((request, status)) = self.statuses.pop_front()
        {
            packer.put(Record::Status { request, status });
            self.open -= 1;
        }
    }

    pub(super) fn pack_answers(
        &mut self,
        packer: &mut Packer<'_>,
        leases: &mut LeaseTable,
    ) -> Result<(), Error> {
        while let Some(answer) = self.answers.front_mut() {
            let Answer {
                request,
                lease,
                offset,
                len,
            } = *answer;
            let (bytes, as_body) = match leases.memory(lease).expect("an access keeps the lease") {
                TransferMemory::ReadOnly(segments) => {
                    let source = segments.contiguous(offset, len);
                    let Some((len, as_body)) = packer.plan(source.len()) else {
                        break;
                    };
                    (source.slice(..len), as_body)
                }
                TransferMemory::Writable(segments) => {
                    let source = segments.contiguous(offset, len);
                    let Some((len, as_body)) = packer.plan(source.len()) else {
                        break;
                    };
                    match as_body
                        .then(|| leases.snapshots.take_uncleared_within_cap(len))
                        .flatten()
                    {
                        Some(landing) => {
                            let mut copy = landing.seal().expect("it has no other view");
                            source.copy_out(0, copy.bytes_mut()?)?;
                            (copy.freeze(), true)
                        }
                        // What goes in a frame holds no memory afterwards.
                        None => {
                            let Some(len) = packer.plan_inline(len) else {
                                break;
                            };
                            let mut copy = vec![0; len];
                            source.copy_out(0, &mut copy)?;
                            (copy.into(), false)
                        }
                    }
                }
            };
            answer.offset += bytes.len() as u64;
            answer.len -= bytes.len() as u64;
            packer.put_data(bytes, as_body, Purpose::PullOut(lease), |data| {
                Record::Data { request, data }
            })?;
            if as_body {
                leases.extend_access(lease);
            }
            if answer.len == 0 {
                self.answers.pop_front();
                self.open -= 1;
                leases.end_access(lease);
            }
        }
        Ok(())
    }

    pub(super) fn shrink(&mut self) {
        self.answers.shrink_to(4);
        self.statuses.shrink_to(4);
    }

    /// Ends the accesses of reads that will never be answered.
    pub(super) fn end_all(&mut self, leases: &mut LeaseTable) {
        self.answers
            .drain(..)
            .for_each(|answer| leases.end_access(answer.lease));
        self.statuses.clear();
        self.open = 0;
    }
}
