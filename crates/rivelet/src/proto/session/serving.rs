//! The peer's requests for memory that this side has lent.

use std::collections::VecDeque;

use rivelet_blob::{Incarnation, LeaseId};

use super::packer::{Arrival, Bodies, Packer, Purpose};
use super::transfers::MAX_REQUESTS;
use crate::proto::error::Error;
use crate::proto::leases::{Leases, Verdict};
use crate::proto::port::MAX_BODY;
use crate::proto::record::Record;
use crate::proto::run::Held;

/// What is left to send of a read that was granted.
struct Answer {
    request: u16,
    lease: LeaseId,
    offset: u64,
    len: u64,
}

pub(super) struct Serving {
    peer: Incarnation,
    answers: VecDeque<Answer>,
    verdicts: VecDeque<(u16, Verdict)>,
    /// Requests whose last record has not been sent.
    open: usize,
}

impl Serving {
    pub(super) fn new(peer: Incarnation) -> Self {
        Self {
            peer,
            answers: VecDeque::new(),
            verdicts: VecDeque::new(),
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
        leases: &mut Leases,
    ) -> Result<(), Error> {
        self.admit(len as usize)?;
        match leases.grant(lease, self.peer, offset, len.into(), false) {
            Ok(_) if len == 0 => self.finish(request, lease, leases),
            Ok(_) => self.answers.push_back(Answer {
                request,
                lease,
                offset,
                len: len.into(),
            }),
            Err(verdict) => self.verdicts.push_back((request, verdict)),
        }
        Ok(())
    }

    pub(super) fn handle_write(
        &mut self,
        request: u16,
        lease: LeaseId,
        offset: u64,
        data: Arrival<'_>,
        leases: &mut Leases,
        bodies: &mut Bodies,
    ) -> Result<(), Error> {
        self.admit(data.len())?;
        let len = data.len() as u64;
        match leases.grant(lease, self.peer, offset, len, true) {
            Ok(Held::Writable(run)) => {
                if bodies.land(
                    data,
                    run.cover(offset, len),
                    Purpose::PushIn { request, lease },
                )? {
                    self.finish(request, lease, leases);
                }
            }
            refused => {
                bodies.discard(data);
                self.verdicts
                    .push_back((request, refused.err().unwrap_or(Verdict::READ_ONLY)));
            }
        }
        Ok(())
    }

    pub(super) fn handle_release(
        &mut self,
        request: u16,
        lease: LeaseId,
        leases: &mut Leases,
    ) -> Result<(), Error> {
        self.admit(0)?;
        self.verdicts
            .push_back((request, leases.release(lease, self.peer)));
        Ok(())
    }

    /// Ends a granted request that is answered with a verdict.
    pub(super) fn finish(&mut self, request: u16, lease: LeaseId, leases: &mut Leases) {
        leases.ungrant(lease);
        self.verdicts.push_back((request, Verdict::DONE));
    }

    pub(super) fn pack_verdicts(&mut self, packer: &mut Packer<'_>) {
        while packer.fits_record()
            && let Some((request, verdict)) = self.verdicts.pop_front()
        {
            packer.put(Record::Verdict { request, verdict });
            self.open -= 1;
        }
    }

    pub(super) fn pack_answers(
        &mut self,
        packer: &mut Packer<'_>,
        leases: &mut Leases,
    ) -> Result<(), Error> {
        while let Some(answer) = self.answers.front_mut() {
            let Answer {
                request,
                lease,
                offset,
                len,
            } = *answer;
            let (bytes, as_body) = match leases.memory(lease).expect("a grant keeps the lease") {
                Held::ReadOnly(run) => {
                    let source = run.contiguous(offset, len);
                    let Some((len, as_body)) = packer.plan(source.len()) else {
                        break;
                    };
                    (source.slice(..len), as_body)
                }
                Held::Writable(run) => {
                    let source = run.contiguous(offset, len);
                    let Some((len, as_body)) = packer.plan(source.len()) else {
                        break;
                    };
                    match as_body
                        .then(|| leases.snapshots.landing_within_cap(len))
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
                leases.extend_grant(lease);
            }
            if answer.len == 0 {
                self.answers.pop_front();
                self.open -= 1;
                leases.ungrant(lease);
            }
        }
        Ok(())
    }

    pub(super) fn shrink(&mut self) {
        self.answers.shrink_to(4);
        self.verdicts.shrink_to(4);
    }

    /// Gives up the grants of reads that will never be answered.
    pub(super) fn end_all(&mut self, leases: &mut Leases) {
        self.answers
            .drain(..)
            .for_each(|answer| leases.ungrant(answer.lease));
        self.verdicts.clear();
        self.open = 0;
    }
}
