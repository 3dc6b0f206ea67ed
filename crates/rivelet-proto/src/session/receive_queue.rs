//! Messages on their way in, and the credit that taking them returns.

use std::collections::VecDeque;

use rivelet_core::{Buffer, Exposed, Pool};

use super::bodies::{Arrival, Bodies, Purpose};
use super::quota::Quota;
use super::send_queue::MAX_WHOLE;
use crate::Limits;
use crate::budget::cost;
use crate::error::Error;
use crate::frame::Credit;
use crate::message::Message;

/// A message that is not whole yet, or is behind one that is not.
struct Pending {
    message: Message,
    payload: Option<Exposed>,
    /// Bodies that are still being fetched.
    fetching: usize,
    cost: u64,
}

/// A received message has its payload in one part.
#[inline(always)]
fn received_size(message: &Message) -> u64 {
    (message.header.len() + message.payload.len()) as u64
}

pub(super) struct ReceiveQueue {
    limits: Limits,
    pub(super) quota: Quota,
    ready: VecDeque<Message>,
    pending: VecDeque<Pending>,
    /// Bytes of the last pending message that no `Part` has brought yet.
    missing: usize,
    begun: u64,
    begun_bytes: u64,
    /// Messages that are whole, and of those, what the application has taken.
    received: u64,
    taken: u64,
    taken_bytes: u64,
    /// What the peer was last told.
    reported: Credit,
    /// How many messages the peer waits to have confirmed.
    pub(super) to_confirm: u64,
}

impl ReceiveQueue {
    pub(super) fn new(limits: Limits, quota: Quota) -> Self {
        Self {
            limits,
            reported: Credit {
                quota: quota.limit(),
                ..Credit::default()
            },
            quota,
            ready: VecDeque::new(),
            pending: VecDeque::new(),
            missing: 0,
            to_confirm: 0,
            begun: 0,
            begun_bytes: 0,
            received: 0,
            taken: 0,
            taken_bytes: 0,
        }
    }

    #[inline]
    pub(super) fn received(&self) -> u64 {
        self.received
    }

    /// How many messages the application has taken, and their bytes.
    pub(super) fn taken(&self) -> (u64, u64) {
        (self.taken, self.taken_bytes)
    }

    /// Whether every message that has begun is whole.
    #[inline]
    pub(super) fn is_whole(&self) -> bool {
        self.pending.is_empty()
    }

    #[inline]
    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline]
    pub(super) fn ready_len(&self) -> usize {
        self.ready.len()
    }

    /// It changes whenever more of any message arrives.
    pub(super) fn progress(&self) -> (u64, usize) {
        (self.begun, self.missing)
    }

    pub(super) fn is_mid_message(&self) -> bool {
        self.missing > 0
    }

    #[inline(always)]
    fn admit(&mut self, header: &[u8], payload_len: u64) -> Result<(), Error> {
        let size = payload_len.saturating_add(header.len() as u64);
        if size > self.limits.max_message as u64 || header.len() > Message::MAX_HEADER {
            return Err(Error::violation("it sent a message that is over the limit"));
        }
        if self.begun - self.reported.taken >= self.limits.window_messages as u64
            || self.begun_bytes - self.reported.taken_bytes >= self.limits.window_bytes as u64
        {
            return Err(Error::violation("it sent a message without credit"));
        }
        if self.missing > 0 {
            return Err(Error::violation("it began a message inside another"));
        }
        self.quota.spend(cost(size))?;
        self.begun += 1;
        self.begun_bytes += size;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn handle_whole(
        &mut self,
        tag: u16,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), Error> {
        self.admit(header, payload.len() as u64)?;
        let message = if self.pending.is_empty() {
            self.received += 1;
            self.ready.push_back_mut(Message::default())
        } else {
            &mut self
                .pending
                .push_back_mut(Pending {
                    message: Message::default(),
                    payload: None,
                    fetching: 0,
                    cost: cost((header.len() + payload.len()) as u64),
                })
                .message
        };
        message.tag = tag;
        message.header.assign(header);
        message.payload.assign(payload);
        Ok(())
    }

    pub(super) fn handle_begin(
        &mut self,
        tag: u16,
        header: &[u8],
        len: u64,
        pool: &Pool,
    ) -> Result<(), Error> {
        if len.saturating_add(header.len() as u64) <= MAX_WHOLE as u64 {
            return Err(Error::violation("it sent a small message in parts"));
        }
        self.admit(header, len)?;
        self.missing = len as usize;
        let message = Message::new(header, Buffer::new()).with_tag(tag);
        let pending = self.pending.push_back_mut(Pending {
            message,
            payload: None,
            fetching: 0,
            cost: cost(header.len() as u64 + len),
        });
        pending.payload = Some(pool.take_uncleared(self.missing)?);
        Ok(())
    }

    /// Parts follow each other with no gap, so a whole message shows none of the pool's old bytes.
    pub(super) fn handle_part(
        &mut self,
        data: Arrival<'_>,
        bodies: &mut Bodies,
    ) -> Result<(), Error> {
        let Some(Pending {
            payload: Some(payload),
            fetching,
            ..
        }) = self
            .pending
            .back_mut()
            .filter(|_| data.len() <= self.missing)
        else {
            return Err(Error::violation(
                "it sent more of a message than it announced",
            ));
        };
        let start = payload.len() - self.missing;
        self.missing -= data.len();
        if !bodies.land(
            data,
            [payload.slice(start..start + data.len())],
            Purpose::MessageIn(self.begun - 1),
            payload.len() as u64,
        )? {
            *fetching += 1;
        }
        self.release()
    }

    pub(super) fn handle_placed(&mut self, number: u64) -> Result<(), Error> {
        self.pending[(number - self.received) as usize].fetching -= 1;
        self.release()
    }

    /// Moves messages that have become whole, and have none before them, to the ready queue.
    fn release(&mut self) -> Result<(), Error> {
        let keep = usize::from(self.missing > 0);
        while self.pending.len() > keep
            && let Some(mut whole) = self.pending.pop_front_if(|front| front.fetching == 0)
        {
            if let Some(payload) = whole.payload {
                let piece = payload
                    .seal()
                    .expect("a link drops its views before it reports");
                whole.message.payload = piece.freeze().try_into()?;
            }
            self.ready.push_back(whole.message);
            self.quota.handle_whole_message();
            self.received += 1;
        }
        Ok(())
    }

    /// Counts the next message as taken, if there is one. [`Self::pop`] must follow.
    #[inline(always)]
    pub(super) fn claim(&mut self) -> bool {
        let Some(message) = self.ready.front() else {
            return false;
        };
        let size = received_size(message);
        self.count_taken(1, size, cost(size));
        true
    }

    #[inline(always)]
    fn count_taken(&mut self, count: u64, bytes: u64, cost: u64) {
        self.taken += count;
        self.taken_bytes += bytes;
        if self.quota.free(cost) {
            std::hint::cold_path();
            self.quota.set_awaited(false);
            self.quota.rebalance();
        }
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Message> {
        self.ready.pop_front()
    }

    pub(super) fn take_many(&mut self, into: &mut Vec<Message>, limit: usize) {
        let count = self.ready.len().min(limit);
        let (mut bytes, mut total_cost) = (0, 0);
        for size in self.ready.range(..count).map(received_size) {
            bytes += size;
            total_cost += cost(size);
        }
        into.extend(self.ready.drain(..count));
        self.count_taken(count as u64, bytes, total_cost);
    }

    /// A sender stops only at a full window, so a report at each quarter always reaches it.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        (self.taken - self.reported.taken) * 4 >= self.limits.window_messages as u64
            || (self.taken_bytes - self.reported.taken_bytes) * 4 >= self.limits.window_bytes as u64
            || self.quota.limit() != self.reported.quota
            || self.quota.has_records()
    }

    /// An invited message is confirmed only once it is taken.
    pub(super) fn confirmable(&self) -> u64 {
        self.received - u64::from(self.quota.has_whole_invited())
    }

    pub(super) fn owes_confirmation(&self) -> bool {
        self.reported.received < self.to_confirm && self.reported.received < self.confirmable()
    }

    pub(super) fn report(&mut self) -> Credit {
        self.reported = Credit {
            received: self.confirmable(),
            taken: self.taken,
            taken_bytes: self.taken_bytes,
            quota: self.quota.limit(),
        };
        self.reported
    }

    /// Drops an invited message that is whole, as if it had never been sent.
    pub(super) fn evict(&mut self) {
        if self.quota.has_whole_invited()
            && let Some(message) = self.ready.pop_back()
        {
            self.received -= 1;
            self.begun -= 1;
            self.begun_bytes -= message.size() as u64;
            self.quota.evict();
        }
    }

    /// Forgets what will never be whole or confirmed. The other messages stay, and so does their cost.
    pub(super) fn end(&mut self) {
        self.evict();
        let lost = self.pending.drain(..).map(|pending| pending.cost).sum();
        self.quota.end(lost);
    }

    pub(super) fn shrink(&mut self) {
        self.ready.shrink_to(4);
        self.pending.shrink_to(4);
    }
}
