//! Messages on their way out, and the credit that they spend.

use std::collections::VecDeque;

use super::packer::{Packer, Purpose};
use crate::proto::error::Error;
use crate::proto::message::{Message, Undelivered};
use crate::proto::port::MAX_FRAME;
use crate::proto::record::{self, Credit, Data, FRAME_HEAD, MESSAGE_HEAD, RECORD_HEAD, Record};
use crate::proto::settings::Limits;

/// The largest message that travels as one record.
pub(super) const MAX_WHOLE: usize = MAX_FRAME - FRAME_HEAD - MESSAGE_HEAD;

enum Entry {
    Small(Batch),
    Large(Message),
}

/// Small messages, already as the records that will carry them.
#[derive(Default)]
struct Batch {
    records: Vec<u8>,
    ids: Vec<u64>,
}

impl Batch {
    fn messages(&self) -> impl Iterator<Item = Message> {
        let mut records = &self.records[..];
        self.ids
            .iter()
            .map(move |&id| match Record::read(&mut records) {
                Some(Record::Message {
                    tag,
                    header,
                    payload,
                }) => Message::new(header, payload).with_tag(tag).with_id(id),
                _ => unreachable!("a batch holds a record for each id"),
            })
    }
}

pub(super) struct Outbox {
    limits: Limits,
    queue: VecDeque<Entry>,
    /// Sent batches, kept for their memory.
    spares: Vec<Batch>,
    /// The part of the front message that is next to go, and the offset in it, once it has begun.
    cursor: Option<(usize, usize)>,
    accepted: u64,
    accepted_bytes: u64,
    /// Messages that were handed to the link whole.
    sent: u64,
    peer: Credit,
}

impl Outbox {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            queue: VecDeque::new(),
            spares: Vec::new(),
            cursor: None,
            accepted: 0,
            accepted_bytes: 0,
            sent: 0,
            peer: Credit::default(),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub(super) fn fills_a_frame(&self) -> bool {
        self.queue.len() > 1 || matches!(self.queue.front(), Some(Entry::Large(_)))
    }

    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.accepted - self.peer.taken < self.limits.window_messages as u64
            && self.accepted_bytes - self.peer.taken_bytes < self.limits.window_bytes as u64
    }

    #[inline]
    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// How many messages it has accepted, and their bytes.
    pub(super) fn accepted(&self) -> (u64, u64) {
        (self.accepted, self.accepted_bytes)
    }

    /// Copies a small message, and takes a large one.
    #[inline]
    pub(super) fn push(&mut self, message: &mut Message, size: usize) {
        self.accepted += 1;
        self.accepted_bytes += size as u64;
        if size > MAX_WHOLE {
            return self.queue.push_back(Entry::Large(std::mem::take(message)));
        }
        self.copy_to_batch(message, size);
    }

    #[inline(always)]
    fn copy_to_batch(&mut self, message: &Message, size: usize) {
        if !matches!(self.queue.back(), Some(Entry::Small(batch)) if batch.records.len() + size <= MAX_WHOLE)
        {
            self.queue
                .push_back(Entry::Small(self.spares.pop().unwrap_or_default()));
        }
        if let Some(Entry::Small(batch)) = self.queue.back_mut() {
            write_whole(message, size, &mut batch.records);
            batch.ids.push(message.id());
        }
    }

    /// Copies messages for as long as they are small, within the limits and have credit. Returns how many.
    pub(super) fn push_small(&mut self, messages: &[Message]) -> usize {
        let mut count = 0;
        while let Some(message) = messages.get(count)
            && let Ok(size @ ..=MAX_WHOLE) = self.limits.check(message)
            && self.has_credit()
        {
            self.accepted += 1;
            self.accepted_bytes += size as u64;
            self.copy_to_batch(message, size);
            count += 1;
        }
        count
    }

    /// Accepts a message and writes it to `frame`, without queueing it. The queue must be empty.
    #[inline]
    pub(super) fn pass_through(&mut self, message: &Message, size: usize, frame: &mut Vec<u8>) {
        self.accepted += 1;
        self.accepted_bytes += size as u64;
        self.sent += 1;
        write_whole(message, size, frame);
    }

    #[inline]
    pub(super) fn pack(&mut self, packer: &mut Packer<'_>) -> Result<(), Error> {
        while let Some(entry) = self.queue.front_mut() {
            match entry {
                Entry::Small(batch) if batch.records.len() <= packer.room() => {
                    packer.frame.append(&mut batch.records);
                    self.sent += batch.ids.drain(..).len() as u64;
                    self.spares.push(std::mem::take(batch));
                }
                Entry::Small(_) => break,
                Entry::Large(message) => match pack_in_parts(message, &mut self.cursor, packer)? {
                    true => self.sent += 1,
                    false => break,
                },
            }
            self.queue.pop_front();
        }
        Ok(())
    }

    pub(super) fn handle_credit(&mut self, credit: Credit) -> Result<(), Error> {
        let plausible = (self.peer.received..=self.sent).contains(&credit.received)
            && (self.peer.taken..=credit.received).contains(&credit.taken)
            && (self.peer.taken_bytes..=self.accepted_bytes).contains(&credit.taken_bytes);
        if !plausible {
            return Err(Error::violation(
                "it confirmed messages that were never sent",
            ));
        }
        self.peer = credit;
        Ok(())
    }

    pub(super) fn confirm(&mut self, received: u64) {
        self.peer.received = received.clamp(self.peer.received, self.sent);
    }

    pub(super) fn take_undelivered(&mut self) -> Undelivered {
        let mut unsent = Vec::new();
        for entry in self.queue.drain(..) {
            match entry {
                Entry::Small(batch) => unsent.extend(batch.messages()),
                Entry::Large(message) => unsent.push(message),
            }
        }
        Undelivered {
            unconfirmed: self.sent - self.peer.received,
            unsent,
        }
    }

    pub(super) fn shrink(&mut self) {
        self.queue.shrink_to(4);
        self.spares = Vec::new();
    }
}

#[inline(always)]
fn write_whole(message: &Message, size: usize, frame: &mut Vec<u8>) {
    let header = message.header();
    record::begin_message(message.tag, header, size - header.len(), frame);
    frame.extend_from_slice(message.payload());
    message
        .later_parts()
        .iter()
        .for_each(|part| frame.extend_from_slice(part));
}

/// Packs what fits of a large message, and returns whether that was the last of it.
#[expect(
    clippy::redundant_closure,
    reason = "the variant alone is not general over lifetimes"
)]
fn pack_in_parts(
    message: &mut Message,
    cursor: &mut Option<(usize, usize)>,
    packer: &mut Packer<'_>,
) -> Result<bool, Error> {
    if cursor.is_none() {
        if packer.room() < RECORD_HEAD + message.header.len() {
            return Ok(false);
        }
        packer.put(Record::Begin {
            tag: message.tag,
            header: message.header(),
            len: message.payload_len() as u64,
        });
    }
    let (index, offset) = cursor.get_or_insert_default();
    while let Some(part) = message.part_mut(*index) {
        if *offset == part.len() {
            (*index, *offset) = (*index + 1, 0);
            continue;
        }
        let Some((len, as_body)) = packer.plan(part.len() - *offset) else {
            return Ok(false);
        };
        let range = *offset..*offset + len;
        if as_body {
            packer.put_data(
                part.share().slice(range),
                true,
                Purpose::MessageOut,
                |data| Record::Part(data),
            )?;
        } else {
            packer.put(Record::Part(Data::Inline(&part[range])));
        }
        *offset += len;
    }
    *cursor = None;
    Ok(true)
}
