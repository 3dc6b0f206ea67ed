//! Messages on their way in, and the credit that taking them returns.

use std::collections::VecDeque;

use rivelet_core::{Buffer, Exposed, Pool};

use super::packer::{Arrival, Bodies, Purpose};
use crate::proto::error::Error;
use crate::proto::message::Message;
use crate::proto::record::Credit;
use crate::proto::settings::Limits;

/// A message that is not whole yet, or is behind one that is not.
struct Pending {
    message: Message,
    payload: Option<Exposed>,
    /// Bodies that are still being fetched.
    fetching: usize,
}

pub(super) struct Inbox {
    limits: Limits,
    ready: VecDeque<Message>,
    pending: VecDeque<Pending>,
    /// Bytes of the last pending message that no `Part` has brought yet.
    missing: usize,
    begun: u64,
    begun_bytes: u64,
    progress: Credit,
    /// What the peer was last told.
    reported: Credit,
}

impl Inbox {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            ready: VecDeque::new(),
            pending: VecDeque::new(),
            missing: 0,
            begun: 0,
            begun_bytes: 0,
            progress: Credit::default(),
            reported: Credit::default(),
        }
    }

    #[inline]
    pub(super) fn received(&self) -> u64 {
        self.progress.received
    }

    /// How many messages the application has taken, and their bytes.
    pub(super) fn taken(&self) -> (u64, u64) {
        (self.progress.taken, self.progress.taken_bytes)
    }

    /// Whether every message that has begun is whole.
    #[inline]
    pub(super) fn is_whole(&self) -> bool {
        self.pending.is_empty()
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
            self.progress.received += 1;
            self.ready.push_back_mut(Message::default())
        } else {
            &mut self
                .pending
                .push_back_mut(Pending {
                    message: Message::default(),
                    payload: None,
                    fetching: 0,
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
        if len == 0 {
            return self.handle_whole(tag, header, &[]);
        }
        self.admit(header, len)?;
        self.missing = len as usize;
        let message = Message::new(header, Buffer::new()).with_tag(tag);
        self.pending.push_back(Pending {
            message,
            payload: Some(pool.landing(self.missing)?),
            fetching: 0,
        });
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
        )? {
            *fetching += 1;
        }
        self.release()
    }

    pub(super) fn handle_placed(&mut self, number: u64) -> Result<(), Error> {
        self.pending[(number - self.progress.received) as usize].fetching -= 1;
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
            self.progress.received += 1;
        }
        Ok(())
    }

    /// Counts the next message as taken, if there is one. [`Self::pop`] must follow.
    #[inline]
    pub(super) fn claim(&mut self) -> bool {
        let Some(message) = self.ready.front() else {
            return false;
        };
        self.progress.taken += 1;
        self.progress.taken_bytes += (message.header.len() + message.payload.len()) as u64;
        true
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Message> {
        self.ready.pop_front()
    }

    pub(super) fn take_many(&mut self, into: &mut Vec<Message>, limit: usize) {
        let count = self.ready.len().min(limit);
        let sizes = self.ready.range(..count).map(Message::size);
        self.progress.taken += count as u64;
        self.progress.taken_bytes += sizes.sum::<usize>() as u64;
        into.extend(self.ready.drain(..count));
    }

    /// A sender stops only at a full window, so a report at each quarter always reaches it.
    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        (self.progress.taken - self.reported.taken) * 4 >= self.limits.window_messages as u64
            || (self.progress.taken_bytes - self.reported.taken_bytes) * 4
                >= self.limits.window_bytes as u64
    }

    pub(super) fn report(&mut self) -> Credit {
        self.reported = self.progress;
        self.reported
    }

    /// Forgets what will never be whole. The messages that are ready stay.
    pub(super) fn drop_pending(&mut self) {
        self.pending.clear();
    }

    pub(super) fn shrink(&mut self) {
        self.ready.shrink_to(4);
        self.pending.shrink_to(4);
    }
}
