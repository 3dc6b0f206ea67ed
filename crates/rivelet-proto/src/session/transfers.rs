//! This side's pulls, pushes and releases, cut into a bounded window of requests.

use std::collections::{BTreeMap, VecDeque};

use rivelet_blob::LeaseId;
use rivelet_core::Exposed;
use slab::Slab;

use super::packer::{Arrival, Bodies, Packer, Purpose};
use crate::Span;
use crate::error::Error;
use crate::frame::Record;
use crate::leases::Status;
use crate::link_io::MAX_BODY;
use crate::segments::TransferMemory;

/// The most requests that a side has unanswered.
pub(super) const MAX_REQUESTS: usize = 1024;
/// No request is made while this many bytes are unanswered.
const WINDOW: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Its key among the turns, while it has more to ask for.
    turn: u64,
    /// Whether it has made no request yet.
    fresh: bool,
    /// Its requests and outgoing bodies.
    outstanding: usize,
    result: Result<(), Error>,
    /// Whether anyone will ask for the result.
    wanted: bool,
}

impl Transfer {
    fn has_more(&self) -> bool {
        self.result.is_ok() && self.wanted && (self.fresh || !self.job.spans.is_empty())
    }

    fn is_finished(&self) -> bool {
        self.outstanding == 0 && !self.has_more()
    }
}

struct Request {
    transfer: TransferId,
    len: usize,
    /// For a read: what no `Data` has covered yet.
    unfilled: Option<Exposed>,
    is_read: bool,
    fetching: usize,
}

#[derive(Default)]
pub(super) struct Transfers {
    table: Slab<Transfer>,
    /// Those with more to ask for. They take turns, so that a small one passes a large one.
    turns: BTreeMap<u64, TransferId>,
    last_turn: u64,
    requests: Slab<Request>,
    requested_bytes: usize,
    pub(super) finished: Vec<TransferId>,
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
        let id = TransferId(
            self.table.insert(Transfer {
                len: job
                    .spans
                    .iter()
                    .map(|span| span.len)
                    .fold(0, u64::saturating_add),
                job,
                turn: 0,
                fresh: true,
                outstanding: 0,
                result: Ok(()),
                wanted: true,
            }),
        );
        self.give_turn(id);
        id
    }

    fn give_turn(&mut self, id: TransferId) {
        self.last_turn += 1;
        self.table[id.0].turn = self.last_turn;
        self.turns.insert(self.last_turn, id);
    }

    pub(super) fn take(
        &mut self,
        id: TransferId,
    ) -> Option<(Result<(), Error>, Option<TransferMemory>)> {
        self.table[id.0]
            .is_finished()
            .then(|| self.table.remove(id.0))
            .map(|done| (done.result, done.job.memory))
    }

    /// Asks for no more. The memory is freed when the requests already made have been answered.
    pub(super) fn cancel(&mut self, id: TransferId) {
        self.stop(id);
        self.table[id.0].wanted = false;
        self.settle(id);
    }

    fn stop(&mut self, id: TransferId) {
        self.turns.remove(&self.table[id.0].turn);
    }

    fn settle(&mut self, id: TransferId) {
        match &self.table[id.0] {
            transfer if !transfer.is_finished() => {}
            Transfer { wanted: true, .. } => self.finished.push(id),
            _ => drop(self.table.remove(id.0)),
        }
    }

    pub(super) fn pack(&mut self, packer: &mut Packer<'_>) -> Result<(), Error> {
        while let Some((_, &id)) = self.turns.first_key_value()
            && self.requests.len() < MAX_REQUESTS
            && self.requested_bytes < WINDOW
            && packer.fits_record()
        {
            let transfer = &mut self.table[id.0];
            let Some(request) =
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
            self.requested_bytes += request.len;
            self.requests.insert(request);
            if !transfer.has_more() {
                self.turns.pop_first();
            } else if self.turns.len() > 1 {
                self.turns.pop_first();
                self.give_turn(id);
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
        let unasked = || Error::violation("it sent data that was not asked for");
        let request = self.requests.get_mut(number.into()).ok_or_else(unasked)?;
        let unfilled = request
            .unfilled
            .take_if(|rest| data.len() <= rest.len())
            .ok_or_else(unasked)?;
        request.unfilled = Some(unfilled.slice(data.len()..)).filter(|rest| !rest.is_empty());
        let target = unfilled.slice(..data.len());
        drop(unfilled);
        request.fetching += 1;
        if bodies.land(
            data,
            [target],
            Purpose::PullIn { request: number },
            self.table[request.transfer.0].len,
        )? {
            self.handle_placed(number);
        }
        Ok(())
    }

    pub(super) fn handle_placed(&mut self, number: u16) {
        let request = &mut self.requests[number.into()];
        request.fetching -= 1;
        if request.fetching == 0 && request.unfilled.is_none() {
            self.end_request(number, Ok(()));
        }
    }

    pub(super) fn handle_status(&mut self, number: u16, status: Status) -> Result<(), Error> {
        // A read is either refused whole or answered with data. Accepting "done" for one would
        // hand over memory that was never written.
        let allowed = self.requests.get(number.into()).is_some_and(|request| {
            let untouched = request
                .unfilled
                .as_ref()
                .is_some_and(|rest| rest.len() == request.len);
            !request.is_read || (untouched && status != Status::DONE)
        });
        if !allowed {
            return Err(Error::violation("it answered a request that was not open"));
        }
        self.end_request(number, status.into_result());
        Ok(())
    }

    fn end_request(&mut self, number: u16, result: Result<(), Error>) {
        let Request {
            transfer: id, len, ..
        } = self.requests.remove(number.into());
        self.requested_bytes -= len;
        if result.is_err() && self.table[id.0].result.is_ok() {
            self.stop(id);
            self.table[id.0].result = result;
        }
        self.handle_sent(id);
    }

    pub(super) fn handle_sent(&mut self, id: TransferId) {
        self.table[id.0].outstanding -= 1;
        self.settle(id);
    }

    pub(super) fn shrink(&mut self) {
        self.table.shrink_to_fit();
        self.requests.shrink_to_fit();
        self.finished.shrink_to(4);
    }

    /// Ends every transfer, because the link is going. Those that the peer has not answered in
    /// full fail with `error`.
    pub(super) fn end_all(&mut self, error: &Error) {
        let unanswered = self.requests.drain().map(|request| request.transfer);
        for id in unanswered.chain(std::mem::take(&mut self.turns).into_values()) {
            let result = &mut self.table[id.0].result;
            *result = result.clone().and(Err(error.clone()));
        }
        self.table.retain(|key, transfer| {
            transfer.outstanding = 0;
            self.finished.push(TransferId(key));
            transfer.wanted
        });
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
        transfer: id,
        len: 0,
        unfilled: None,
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
                unfilled: Some(target),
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
            packer.put_data(source.slice(..len), as_body, Purpose::PushOut(id), |data| {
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
