//! The queue pair, and the buffers that packets pass through.

use rivelet_core::Region;
use rivelet_proto::Error;
use rivelet_verbs::{CompletionQueue, Domain, PairId, PairOptions, QueuePair, Registered, Work};

use super::credit::{Credit, RECEIVES};
use super::link_error;
use super::packet::{MAX_PACKET, Packet};

const SEND_DEPTH: u32 = 256;
const SEND_BUFFERS: usize = 16;
/// A buffer comes back only with a completion, so one is asked for after this many.
const BUFFERS_FOR_COMPLETION: usize = 4;
/// An offer needs a grant and a send.
const REQUESTS_FOR_PACKET: usize = 2;
/// Reads leave this much of the send queue to packets.
const KEPT_FOR_PACKETS: usize = 2 * RECEIVES as usize;
/// The longest packet that is put together on the stack to go inline.
const MAX_INLINE: usize = 256;
/// Buffers begin on cache lines.
const STRIDE: usize = MAX_PACKET.next_multiple_of(64);

pub(super) struct Rings {
    pub(super) queue: CompletionQueue,
    id: PairId,
    max_inline: usize,
    idle: Vec<Registered>,
    sent_from_buffers: usize,
    pub(super) credit: Credit,
    /// What the send queue took when it was last looked at.
    room: usize,
}

impl Rings {
    /// Posts every receive, which is what the peer's first credit stands for.
    pub(super) fn new(domain: &Domain, options: PairOptions) -> Result<Self, rivelet_verbs::Error> {
        let mut queue = CompletionQueue::new(domain, SEND_DEPTH + u32::from(RECEIVES))?;
        let id = queue.create_pair(
            options
                .send_depth(SEND_DEPTH)
                .receive_depth(RECEIVES.into()),
        )?;
        let memory = Region::zeroed(STRIDE * (SEND_BUFFERS + usize::from(RECEIVES)));
        let mut idle = domain.register(memory)?.split(STRIDE);
        let mut pair = queue.pair(id)?;
        for buffer in idle.drain(SEND_BUFFERS..) {
            pair.stage_receive(buffer, 0)?;
        }
        pair.submit();
        Ok(Self {
            max_inline: pair.max_inline().min(MAX_INLINE),
            room: pair.send_room(),
            queue,
            id,
            idle,
            sent_from_buffers: 0,
            credit: Credit::new(),
        })
    }

    #[inline]
    pub(super) fn pair(&mut self) -> QueuePair<'_> {
        self.queue
            .pair(self.id)
            .expect("it lasts as long as its queue")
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
    pub(super) fn local_room(&self) -> usize {
        self.idle.len().min(self.room / REQUESTS_FOR_PACKET)
    }

    /// How many reads and revocations can be staged.
    pub(super) fn requests(&mut self) -> usize {
        self.room = self.pair().send_room();
        self.room.saturating_sub(KEPT_FOR_PACKETS)
    }

    /// There must be room.
    #[inline]
    pub(super) fn stage(&mut self, packet: Packet, rest: &[u8]) -> Result<(), Error> {
        let head = packet.head(self.credit.spend());
        let (head, len) = (head.bytes(), head.bytes().len() + rest.len());
        let fill = |bytes: &mut [u8]| {
            bytes[..head.len()].copy_from_slice(head);
            bytes[head.len()..len].copy_from_slice(rest);
        };
        let mut inline = [0; MAX_INLINE];
        let work = if len <= self.max_inline {
            fill(&mut inline);
            Work::send(&inline[..len]).quiet(true)
        } else {
            let mut buffer = self.idle.pop().expect("there was room");
            buffer.set_len(len);
            fill(buffer.bytes_mut().expect("it is a piece"));
            self.sent_from_buffers += 1;
            Work::send(buffer).quiet(
                !self
                    .sent_from_buffers
                    .is_multiple_of(BUFFERS_FOR_COMPLETION),
            )
        };
        let mut pair = self.pair();
        pair.stage(work).map_err(link_error)?;
        self.room = pair.send_room();
        Ok(())
    }

    #[inline]
    pub(super) fn handle_sent(&mut self, buffer: Option<Registered>) {
        self.idle.extend(buffer);
    }
}
