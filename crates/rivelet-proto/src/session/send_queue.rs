//! Messages on their way out, and the credit that they spend.

use std::collections::VecDeque;

use super::bodies::Purpose;
use super::packer::Packer;
use crate::Limits;
use crate::budget::{INITIAL_QUOTA, cost};
use crate::error::Error;
use crate::frame::{self, Credit, Data, FRAME_HEAD, MESSAGE_HEAD, RECORD_HEAD, Record};
use crate::link_io::MAX_FRAME;
use crate::message::{Message, Undelivered};

/// The largest message that travels as one record.
pub(super) const MAX_WHOLE: usize = MAX_FRAME - FRAME_HEAD - MESSAGE_HEAD;

// So only a large message ever has to be invited.
const _: () = assert!(cost(MAX_WHOLE as u64) <= INITIAL_QUOTA);

enum Entry {
    Small(Batch),
    Large(Message),
}

/// Small messages, already as the records that will carry them.
#[derive(Default)]
struct Batch {
    records: Vec<u8>,
    ids: Vec<u64>,
    cost: u64,
}

impl Batch {
    /// The first messages that `quota` pays for: how many, the bytes of their records, and their cost.
    fn affordable(&self, quota: u64) -> (usize, usize, u64) {
        if self.cost <= quota {
            return (self.ids.len(), self.records.len(), self.cost);
        }
        let (mut count, mut len, mut total) = (0, 0, 0);
        while let Some(size) = first_size(&self.records[len..])
            && total + cost(size as u64) <= quota
        {
            count += 1;
            len += MESSAGE_HEAD + size;
            total += cost(size as u64);
        }
        (count, len, total)
    }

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

fn first_size(mut records: &[u8]) -> Option<usize> {
    frame::read_message(&mut records).map(|(_, header, payload)| header.len() + payload.len())
}

/// How the message at the front of the queue stands with the peer's quota.
enum Front {
    /// Nothing has been said of it.
    Usual,
    /// The peer has been told that it is blocked.
    Blocked,
    /// It goes without quota.
    Invited,
    /// It went by invitation, and nothing follows it until the peer confirms or evicts it.
    Kept(Message),
}

pub(super) struct SendQueue {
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
    /// The cost of the messages that have begun, and the quota that was returned.
    spent: u64,
    /// The cost of those that have not.
    backlog: u64,
    front: Front,
    is_recalled: bool,
    /// How many messages the peer has been asked to confirm, and at how many to ask again.
    asked: u64,
    ask_at: Option<u64>,
}

impl SendQueue {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            queue: VecDeque::new(),
            spares: Vec::new(),
            cursor: None,
            accepted: 0,
            accepted_bytes: 0,
            sent: 0,
            peer: Credit {
                quota: INITIAL_QUOTA,
                ..Credit::default()
            },
            spent: 0,
            backlog: 0,
            front: Front::Usual,
            is_recalled: false,
            asked: 0,
            ask_at: None,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty() && matches!(self.front, Front::Usual)
    }

    #[inline]
    fn unspent(&self) -> u64 {
        self.peer.quota.saturating_sub(self.spent)
    }

    /// Whether it waits for the peer to make room, or to confirm.
    pub(super) fn awaits_peer(&self) -> bool {
        matches!(self.front, Front::Blocked | Front::Kept(_)) || self.peer.received < self.asked
    }

    pub(super) fn confirmed(&self) -> u64 {
        self.peer.received
    }

    /// Returns whether that has to be asked yet.
    pub(super) fn ask_for_confirmation(&mut self, count: u64) -> bool {
        if count > self.asked {
            self.ask_at = Some(self.ask_at.map_or(count, |earlier| earlier.min(count)));
        }
        self.ask_at.is_some_and(|count| count <= self.sent)
    }

    #[inline]
    pub(super) fn pack_confirm(&mut self, packer: &mut Packer<'_>) {
        if self.ask_at.take_if(|count| *count <= self.sent).is_some() {
            self.asked = self.sent;
            packer.put(Record::Confirm(self.asked));
        }
    }

    /// Whether a full frame could be sent now.
    #[inline]
    pub(super) fn fills_a_frame(&self) -> bool {
        (self.queue.len() > 1 || matches!(self.queue.front(), Some(Entry::Large(_))))
            && !matches!(self.front, Front::Blocked | Front::Kept(_))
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
            self.backlog += cost(size as u64);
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
            batch.cost += cost(size as u64);
            self.backlog += cost(size as u64);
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

    /// Counts a message as sent, if it can skip the queue.
    #[inline(always)]
    pub(super) fn pass_through(&mut self, header_len: usize, payload_len: usize) -> bool {
        let size = header_len + payload_len;
        let can_pass = size <= MAX_WHOLE.min(self.limits.max_message)
            && header_len <= Message::MAX_HEADER
            && self.is_empty()
            && self.has_credit()
            && self.spent + cost(size as u64) <= self.peer.quota;
        if can_pass {
            self.accepted += 1;
            self.accepted_bytes += size as u64;
            self.sent += 1;
            self.spent += cost(size as u64);
        }
        can_pass
    }

    #[inline]
    pub(super) fn pack(&mut self, packer: &mut Packer<'_>) -> Result<(), Error> {
        let lacking = match self.front {
            Front::Kept(_) => None,
            _ => self.pack_messages(packer)?,
        };
        if let (Some(next), Front::Usual) = (lacking, &self.front)
            && packer.fits_record()
        {
            self.front = Front::Blocked;
            packer.put(Record::Blocked {
                next,
                backlog: self.backlog,
            });
        }
        let has_no_use =
            lacking.is_some() || self.queue.is_empty() || matches!(self.front, Front::Kept(_));
        if self.is_recalled && has_no_use && packer.fits_record() {
            let amount = self.unspent().saturating_sub(INITIAL_QUOTA);
            self.spent += amount;
            self.is_recalled = false;
            packer.put(Record::Return(amount));
        }
        Ok(())
    }

    /// Returns the cost of the next message, if that is what stopped it.
    #[inline]
    fn pack_messages(&mut self, packer: &mut Packer<'_>) -> Result<Option<u64>, Error> {
        loop {
            let unspent = self.unspent();
            match self.queue.front_mut() {
                None => return Ok(None),
                Some(Entry::Small(batch)) => {
                    let (count, len, total) = batch.affordable(unspent);
                    if count == 0 {
                        return Ok(first_size(&batch.records).map(|size| cost(size as u64)));
                    }
                    if len > packer.room() {
                        return Ok(None);
                    }
                    packer.frame.extend_from_slice(&batch.records[..len]);
                    batch.records.drain(..len);
                    batch.ids.drain(..count);
                    batch.cost -= total;
                    if batch.ids.is_empty() {
                        self.spares.push(std::mem::take(batch));
                        self.queue.pop_front();
                    }
                    self.sent += count as u64;
                    self.spent += total;
                    self.backlog -= total;
                    self.front = Front::Usual;
                }
                Some(Entry::Large(message)) => {
                    let is_invited = matches!(self.front, Front::Invited);
                    if self.cursor.is_none() {
                        let total = cost(message.size() as u64);
                        if total > unspent && !is_invited {
                            return Ok(Some(total));
                        }
                        if !pack_begin(message, packer) {
                            return Ok(None);
                        }
                        self.spent += total;
                        self.backlog -= total;
                        if !is_invited {
                            self.front = Front::Usual;
                        }
                    }
                    if !pack_parts(message, self.cursor.get_or_insert_default(), packer)? {
                        return Ok(None);
                    }
                    let message = std::mem::take(message);
                    self.queue.pop_front();
                    self.cursor = None;
                    self.sent += 1;
                    if is_invited {
                        self.front = Front::Kept(message);
                        return Ok(None);
                    }
                }
            }
        }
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
        if !(self.peer.quota..u64::MAX / 2).contains(&credit.quota) {
            return Err(Error::violation("it gave a quota that cannot be"));
        }
        self.peer = credit;
        if matches!(self.front, Front::Kept(_)) && credit.received == self.sent {
            self.front = Front::Usual;
        }
        Ok(())
    }

    pub(super) fn handle_recall(&mut self) {
        self.is_recalled = true;
    }

    pub(super) fn handle_invite(&mut self) -> Result<(), Error> {
        match (&self.front, self.queue.front()) {
            (Front::Blocked, Some(Entry::Large(_))) => self.front = Front::Invited,
            _ => {
                return Err(Error::violation(
                    "it invited a message that was not blocked",
                ));
            }
        }
        Ok(())
    }

    pub(super) fn handle_evict(&mut self) -> Result<(), Error> {
        let Front::Kept(message) = &mut self.front else {
            return Err(Error::violation(
                "it evicted a message that was not invited",
            ));
        };
        let message = std::mem::take(message);
        self.sent -= 1;
        self.asked = self.asked.min(self.sent);
        self.peer.received = self.peer.received.min(self.sent);
        self.spent -= cost(message.size() as u64);
        self.backlog += cost(message.size() as u64);
        self.queue.push_front(Entry::Large(message));
        self.front = Front::Usual;
        Ok(())
    }

    pub(super) fn confirm(&mut self, received: u64) {
        self.peer.received = received.clamp(self.peer.received, self.sent);
    }

    pub(super) fn take_undelivered(&mut self) -> Undelivered {
        // A message that was kept may have been taken, so it is only counted.
        self.front = Front::Usual;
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
    frame::begin_message(message.tag, header, size - header.len(), frame);
    frame.extend_from_slice(message.payload());
    message
        .later_parts()
        .iter()
        .for_each(|part| frame.extend_from_slice(part));
}

/// Returns whether there was room.
fn pack_begin(message: &Message, packer: &mut Packer<'_>) -> bool {
    let fits = packer.room() >= RECORD_HEAD + message.header.len();
    if fits {
        packer.put(Record::Begin {
            tag: message.tag,
            header: message.header(),
            len: message.payload_len() as u64,
        });
    }
    fits
}

/// Packs what fits of a large message, and returns whether that was the last of it.
#[expect(
    clippy::redundant_closure,
    reason = "the variant alone is not general over lifetimes"
)]
fn pack_parts(
    message: &mut Message,
    (index, offset): &mut (usize, usize),
    packer: &mut Packer<'_>,
) -> Result<bool, Error> {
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
    Ok(true)
}
