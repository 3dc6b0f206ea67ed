//! The queue pair, and the buffers that packets pass through.

use rivelet_proto::Error;
use rivelet_verbs::{CompletionQueue, Domain, PairId, PairOptions, QueuePair, Registered, Work};

use super::buffers::{Batch, Sizing};
use super::credit::{Credit, MOST_RECEIVES};
use super::packet::Packet;
use super::{direct, link_error};

const SEND_DEPTH: u32 = 256;
/// A buffer comes back only with a completion, so one is asked for after this many, if there are enough.
const BUFFERS_FOR_COMPLETION: usize = 4;
/// An offer needs a grant and a send.
const REQUESTS_FOR_PACKET: usize = 2;
/// Reads leave this much of the send queue to packets.
const KEPT_FOR_PACKETS: usize = 2 * MOST_RECEIVES as usize;
/// The longest packet that is put together on the stack to go inline.
const MAX_INLINE: usize = 256;
/// The tokens of the buffers that a link always has, and of the others.
const FIRST: u64 = 0;
const FURTHER: u64 = 1;

pub(super) struct Rings {
    pub(super) queue: CompletionQueue,
    id: PairId,
    max_inline: usize,
    /// Buffers for sends, with their tokens.
    idle: Vec<(Registered, u64)>,
    sent_from_buffers: usize,
    sizing: Sizing,
    pub(super) credit: Credit,
    /// What the send queue took when it was last looked at.
    room: usize,
    /// The bytes of all packets, either way.
    pub(super) copied: u64,
}

impl Rings {
    /// Posts the receives that the peer's first credit stands for.
    pub(super) fn new(domain: &Domain, options: PairOptions) -> Result<Self, rivelet_verbs::Error> {
        let depth = u32::from(MOST_RECEIVES);
        let mut queue = CompletionQueue::new(domain, SEND_DEPTH + depth + direct::COMPLETIONS)?;
        let id = queue.create_pair(options.send_depth(SEND_DEPTH).receive_depth(depth))?;
        let Batch { sends, receives } = Batch::first(domain)?;
        let mut pair = queue.pair(id)?;
        for buffer in receives {
            pair.stage_receive(buffer, FIRST)?;
        }
        pair.submit();
        Ok(Self {
            max_inline: pair.max_inline().min(MAX_INLINE),
            room: pair.send_room(),
            queue,
            id,
            idle: sends.into_iter().map(|it| (it, FIRST)).collect(),
            sent_from_buffers: 0,
            sizing: Sizing::new(),
            credit: Credit::new(),
            copied: 0,
        })
    }

    #[inline]
    pub(super) fn pair(&mut self) -> QueuePair<'_> {
        self.pair_of(self.id)
    }

    #[inline]
    pub(super) fn pair_of(&mut self, id: PairId) -> QueuePair<'_> {
        self.queue.pair(id).expect("it lasts as long as its queue")
    }

    /// Gives the device all that has been staged, as one chain.
    #[inline]
    pub(super) fn submit(&mut self) {
        let mut pair = self.pair();
        pair.submit();
        self.room = pair.send_room();
    }

    /// How many packets of any kind can be staged, as of the last [`Self::submit`] or packet.
    #[inline]
    pub(super) fn packets(&self) -> usize {
        self.credit.available().min(self.local_room())
    }

    #[inline]
    fn local_room(&self) -> usize {
        self.idle.len().min(self.room / REQUESTS_FOR_PACKET)
    }

    /// How many reads, writes, grants and revocations can be staged.
    pub(super) fn requests(&mut self) -> usize {
        self.room = self.pair().send_room();
        self.known_requests()
    }

    /// The same, as of the last look.
    pub(super) fn known_requests(&self) -> usize {
        self.room.saturating_sub(KEPT_FOR_PACKETS)
    }

    /// There must be room.
    #[inline]
    pub(super) fn stage(&mut self, packet: Packet, rest: &[u8]) -> Result<(), Error> {
        let head = packet.head(self.credit.spend());
        let (head, len) = (head.bytes(), head.bytes().len() + rest.len());
        self.count(packet, len);
        let fill = |bytes: &mut [u8]| {
            bytes[..head.len()].copy_from_slice(head);
            bytes[head.len()..len].copy_from_slice(rest);
        };
        let mut inline = [0; MAX_INLINE];
        let work = if len <= self.max_inline {
            fill(&mut inline);
            // A drain's completion brings back the buffers of earlier sends.
            Work::send(&inline[..len]).quiet(!matches!(packet, Packet::Drain))
        } else {
            let (mut buffer, token) = self.idle.pop().expect("there was room");
            buffer.set_len(len);
            fill(buffer.bytes_mut().expect("it is a piece"));
            self.sent_from_buffers += 1;
            let is_due = self
                .sent_from_buffers
                .is_multiple_of(BUFFERS_FOR_COMPLETION);
            Work::send(buffer)
                .token(token)
                .quiet(self.sizing.is_large() && !is_due)
        };
        let mut pair = self.pair();
        pair.stage(work).map_err(link_error)?;
        self.room = pair.send_room();
        Ok(())
    }

    #[inline]
    fn count(&mut self, packet: Packet, len: usize) {
        self.copied += len as u64;
        if !matches!(packet, Packet::Credit | Packet::Drain) {
            self.sizing.count(self.queue.domain());
        }
    }

    /// Stages the packets that only the credit calls for.
    #[inline]
    pub(super) fn stage_credit(&mut self) -> Result<(), Error> {
        while self.credit.must_send() && self.local_room() > 0 {
            self.stage(Packet::Credit, &[])?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn handle_sent(&mut self, buffer: Registered, token: u64) {
        if !(token == FURTHER && self.sizing.retires()) {
            self.idle.push((buffer, token));
        }
    }

    /// Takes back the buffer in which a packet of `len` bytes came, which gave `granted` credits.
    #[inline]
    pub(super) fn handle_received(
        &mut self,
        (buffer, token): (Registered, u64),
        (packet, len): (Packet, usize),
        granted: u8,
    ) -> Result<(), Error> {
        self.count(packet, len);
        let is_reposted = !(token == FURTHER && self.sizing.retires());
        if is_reposted {
            self.post(buffer, token);
        }
        self.credit.handle_packet(granted, is_reposted)?;
        if matches!(packet, Packet::Drain) {
            self.credit.handle_drain();
        }
        Ok(())
    }

    /// A chain posts its receives before its sends, and so before the credit for them. A pair that
    /// refuses one has stopped, and says why after the packets that it still has.
    #[inline]
    fn post(&mut self, buffer: Registered, token: u64) {
        let _ = self.pair().stage_receive(buffer, token);
    }

    /// While further buffers are being pinned: whether that has finished.
    #[inline]
    pub(super) fn job(&self) -> Option<bool> {
        self.sizing.job()
    }

    /// Uses the further buffers, once they are pinned.
    #[inline]
    pub(super) fn grow(&mut self) {
        if self.job() == Some(true)
            && let Some(Batch { sends, receives }) = self.sizing.take_further()
        {
            self.idle.extend(sends.into_iter().map(|it| (it, FURTHER)));
            for buffer in receives {
                self.post(buffer, FURTHER);
                self.credit.add_receive();
            }
        }
    }

    /// Begins to drop the further buffers, if the link has been idle.
    pub(super) fn shrink(&mut self) -> Result<(), Error> {
        if self.sizing.look(self.packets() > 0) {
            self.stage(Packet::Drain, &[])?;
            self.submit();
            for (buffer, token) in std::mem::take(&mut self.idle) {
                self.handle_sent(buffer, token);
            }
        }
        Ok(())
    }
}
