//! This side's pulls, pushes and releases, cut into a bounded window of requests.

use std::collections::VecDeque;

use rivelet_blob::LeaseId;
use rivelet_core::Exposed;
use slab::Slab;

use super::bodies::{Arrival, Bodies, Holder, Purpose};
use super::packer::Packer;
use super::request_window::RequestWindow;
use super::turns::{Turn, Turns};
use crate::Span;
use crate::error::Error;
use crate::frame::Record;
use crate::leases::Status;
use crate::link_io::MAX_BODY;
use crate::segments::TransferMemory;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransferId(pub usize);

/// What to do with a lease.
pub struct TransferRequest {
    pub lease: LeaseId,
    /// Writable memory is pulled into and read-only memory is pushed from. With none, the lease is released.
    pub memory: Option<TransferMemory>,
    /// Each lies inside `memory`, and none is empty.
    pub spans: VecDeque<Span>,
}

struct Transfer {
    job: TransferRequest,
    len: u64,
    turn: Turn,
    /// Whether it has made no request yet.
    fresh: bool,
    /// Its requests, and the bodies that have its memory.
    outstanding: usize,
    result: Result<(), Error>,
    /// Whether anyone will ask for the result.
    wanted: bool,
    is_finished: bool,
}

impl Transfer {
    fn has_more(&self) -> bool {
        self.result.is_ok() && (self.fresh || !self.job.spans.is_empty())
    }
}

struct Request {
    /// Nothing once that has failed. The answer is then discarded.
    transfer: Option<TransferId>,
    /// Its place in the window.
    serial: u32,
    len: usize,
    /// For a read: how much no `Data` has covered yet, and where that goes.
    unfilled: usize,
    target: Option<Exposed>,
    is_read: bool,
    fetching: usize,
}

#[derive(Default)]
pub(super) struct Transfers {
    table: Slab<Transfer>,
    /// Those with more to ask for.
    turns: Turns,
    requests: Slab<Request>,
    window: RequestWindow,
    pub(super) finished: Vec<TransferId>,
    /// Of pulls and pushes.
    pub(super) under_way: usize,
    pub(super) failed: u64,
}

impl Transfers {
    /// Whether nothing is under way. Results may still wait to be taken.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.turns.is_empty() && self.requests.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(super) fn start(&mut self, job: TransferRequest) -> TransferId {
        let id = TransferId(self.table.vacant_key());
        let len = (job.spans.iter().map(|span| span.len)).fold(0, u64::saturating_add);
        self.under_way += usize::from(job.memory.is_some());
        self.table.insert(Transfer {
            len,
            job,
            turn: self.turns.join(id, len),
            fresh: true,
            outstanding: 0,
            result: Ok(()),
            wanted: true,
            is_finished: false,
        });
        id
    }

    pub(super) fn take(
        &mut self,
        id: TransferId,
    ) -> Option<(Result<(), Error>, Option<TransferMemory>)> {
        self.table[id.0]
            .is_finished
            .then(|| self.table.remove(id.0))
            .map(|done| (done.result, done.job.memory))
    }

    /// Nobody will take it, so its memory is freed when it finishes. Returns whether it has.
    pub(super) fn disown(&mut self, id: TransferId) -> bool {
        self.table[id.0].wanted = false;
        self.take(id).is_some()
    }

    /// Fails a transfer that has not finished or failed. It then waits for no answer, but only for
    /// the link to let go of its memory.
    pub(super) fn fail(&mut self, id: TransferId, error: Error, bodies: &mut Bodies) {
        let transfer = &mut self.table[id.0];
        if transfer.is_finished || transfer.result.is_err() {
            return;
        }
        transfer.result = Err(error);
        self.turns.leave(transfer.turn);
        if transfer.outstanding > 0 {
            for (_, request) in (self.requests.iter_mut()).filter(|it| it.1.transfer == Some(id)) {
                (request.transfer, request.target) = (None, None);
                transfer.outstanding -= 1;
            }
            bodies.recall(None, |holder| holder == Holder::Transfer(id));
        }
        self.settle(id);
    }

    fn settle(&mut self, id: TransferId) {
        let transfer = &mut self.table[id.0];
        if transfer.is_finished || transfer.outstanding > 0 || transfer.has_more() {
            return;
        }
        transfer.is_finished = true;
        if transfer.job.memory.is_some() {
            self.under_way -= 1;
            self.failed += u64::from(transfer.result.is_err());
        }
        match transfer.wanted {
            true => self.finished.push(id),
            false => drop(self.table.remove(id.0)),
        }
    }

    pub(super) fn pack(&mut self, packer: &mut Packer<'_>) -> Result<(), Error> {
        while self.window.has_room()
            && packer.fits_record()
            && let Some(id) = self.turns.next()
        {
            let transfer = &mut self.table[id.0];
            let Some(mut request) =
                next_request(id, transfer, self.requests.vacant_key() as u16, packer)?
            else {
                break;
            };
            transfer.fresh = false;
            transfer.outstanding += 1;
            if let Some(span) = transfer.job.spans.front_mut() {
                let len = request.len as u64;
                *span = Span::new(span.remote + len, span.local + len, span.len - len);
                transfer.job.spans.pop_front_if(|span| span.len == 0);
            }
            request.serial = self.window.enter(request.len);
            self.requests.insert(request);
            self.turns.handle_used(transfer.turn);
            if !transfer.has_more() {
                self.turns.leave(transfer.turn);
            }
        }
        Ok(())
    }

    pub(super) fn handle_data(
        &mut self,
        number: u16,
        data: Arrival<'_>,
        bodies: &mut Bodies,
    ) -> Result<(), Error> {
        let request = (self.requests.get_mut(number.into()))
            .filter(|it| it.unfilled > 0 && data.len() <= it.unfilled)
            .ok_or_else(|| Error::violation("it sent data that was not asked for"))?;
        request.unfilled -= data.len();
        if let Some((id, mut target)) = request.transfer.zip(request.target.take()) {
            if request.unfilled > 0 {
                request.target = Some(target.slice(data.len()..));
                target = target.slice(..data.len());
            }
            let purpose = Purpose::PullIn {
                request: number,
                holder: Holder::Transfer(id),
            };
            let transfer = &mut self.table[id.0];
            if !bodies.land(data, [target], purpose, transfer.len)? {
                request.fetching += 1;
                transfer.outstanding += 1;
            }
        } else {
            bodies.discard(data);
        }
        self.end_if_answered(number);
        Ok(())
    }

    pub(super) fn handle_placed(&mut self, number: u16) {
        self.requests[number.into()].fetching -= 1;
        self.end_if_answered(number);
    }

    pub(super) fn handle_status(
        &mut self,
        number: u16,
        status: Status,
        bodies: &mut Bodies,
    ) -> Result<(), Error> {
        // Only its data can make a read succeed. Accepting "done" for one would hand over memory that
        // was never written.
        let request = (self.requests.get_mut(number.into()))
            .filter(|it| !it.is_read || (it.unfilled > 0 && status != Status::DONE))
            .ok_or_else(|| Error::violation("it answered a request that was not open"))?;
        request.unfilled = 0;
        if let (Some(id), Err(error)) = (request.transfer, status.into_result()) {
            self.fail(id, error, bodies);
        }
        self.end_if_answered(number);
        Ok(())
    }

    fn end_if_answered(&mut self, number: u16) {
        let request = &self.requests[number.into()];
        if request.unfilled == 0 && request.fetching == 0 {
            let Request {
                transfer, serial, ..
            } = self.requests.remove(number.into());
            self.window.leave(serial);
            transfer.into_iter().for_each(|id| self.handle_freed(id));
        }
    }

    /// One of its requests has ended, or a body has its memory no more.
    pub(super) fn handle_freed(&mut self, id: TransferId) {
        self.table[id.0].outstanding -= 1;
        self.settle(id);
    }

    pub(super) fn shrink(&mut self) {
        self.table.shrink_to_fit();
        self.requests.shrink_to_fit();
        self.window.shrink();
        self.finished.shrink_to(4);
    }

    /// Ends every transfer, because the link is going. Those that the peer has not answered in
    /// full fail with `error`.
    pub(super) fn end_all(&mut self, error: &Error) {
        let unanswered = self.requests.drain().filter_map(|request| request.transfer);
        for id in unanswered.chain(self.turns.drain()) {
            let result = &mut self.table[id.0].result;
            *result = result.clone().and(Err(error.clone()));
        }
        for key in Vec::from_iter(self.table.iter().map(|(key, _)| key)) {
            self.table[key].outstanding = 0;
            self.settle(TransferId(key));
        }
    }
}

/// Writes the transfer's next request, unless it has to wait for another frame.
fn next_request(
    id: TransferId,
    transfer: &mut Transfer,
    request: u16,
    packer: &mut Packer<'_>,
) -> Result<Option<Request>, Error> {
    let TransferRequest {
        lease,
        ref memory,
        ref spans,
    } = transfer.job;
    let mut made = Request {
        transfer: Some(id),
        serial: 0,
        len: 0,
        unfilled: 0,
        target: None,
        is_read: false,
        fetching: 0,
    };
    match (memory, spans.front()) {
        (None, _) => packer.put(Record::Release { request, lease }),
        // Even a transfer of nothing learns whether the lease lives.
        (Some(_), None) => packer.put(Record::Read {
            request,
            lease,
            offset: 0,
            len: 0,
        }),
        (Some(TransferMemory::Writable(segments)), Some(span)) => {
            let target = segments.contiguous(span.local, span.len.min(MAX_BODY as u64));
            packer.put(Record::Read {
                request,
                lease,
                offset: span.remote,
                len: target.len() as u32,
            });
            made = Request {
                len: target.len(),
                unfilled: target.len(),
                target: Some(target),
                is_read: true,
                ..made
            };
        }
        (Some(TransferMemory::ReadOnly(segments)), Some(span)) => {
            let source = segments.contiguous(span.local, span.len);
            let Some((len, as_body)) = packer.plan(source.len()) else {
                return Ok(None);
            };
            let offset = span.remote;
            let purpose = Purpose::PushOut(Holder::Transfer(id));
            packer.put_data(source.slice(..len), as_body, purpose, |data| {
                Record::Write {
                    request,
                    lease,
                    offset,
                    data,
                }
            })?;
            transfer.outstanding += usize::from(as_body);
            made.len = len;
        }
    }
    Ok(Some(made))
}
