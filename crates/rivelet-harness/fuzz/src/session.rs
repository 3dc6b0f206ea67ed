//! A session with an honest application, whose peer writes whatever records it likes.
//!
//! Memory that the peer must never see or change is filled with [`PRIVATE`]: the pool's old
//! blocks, and a lease that was made for another peer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use arbitrary::{Result, Unstructured};
use rivelet_blob::{Incarnation, LeaseId};
use rivelet_core::{Exposed, Piece, Pool, Region};
use rivelet_proto::budget::{Budget, INITIAL_QUOTA, SessionKey};
use rivelet_proto::handshake::Negotiated;
use rivelet_proto::leases::LeaseTable;
use rivelet_proto::link_io::{
    BodyId, Inbound, LinkProfile, MAX_FRAME, MAX_FRAME_WITH_BODY, OfferedBody, OutgoingBody,
    scatter,
};
use rivelet_proto::segments::{Segments, TransferMemory};
use rivelet_proto::session::{Resources, Session, Stage, TransferId, TransferRequest, Transmit};
use rivelet_proto::{LeaseEnd, Limits, Message, Reason, Span};

use crate::lies;
use crate::memory::Meter;

pub(crate) const PRIVATE: u8 = 0xAA;
const PEERS: u8 = 0x11;
pub(crate) const OURS: u8 = 0x22;
const LENT: usize = 600;
const MAX_MESSAGE: usize = 12_000;
/// Far above the windows here and as many early frames as an input can make.
const MAX_HELD: usize = 4 << 20;
const PEER: Incarnation = Incarnation::new(1);

/// Each lease's filling, whether it can be written, and whom it is for.
const LEASES: [(u8, bool, Option<Incarnation>); 4] = [
    (OURS, false, None),
    (OURS, true, None),
    (OURS, true, Some(PEER)),
    (PRIVATE, true, Some(Incarnation::new(2))),
];

/// The fields of each kind of record in `docs/protocol.md`: an integer of so many bytes, a lease, a
/// quota, a short, data, or the two lengths and two runs of a whole message.
const RECORDS: [&str; 19] = [
    "2m", "28s", "d", "888q", "8", "8", "14s", "1", "2l84", "2d", "2l8d", "2l", "21", "88", "",
    "8", "", "", "8",
];

pub(crate) fn lease_id(number: usize) -> LeaseId {
    LeaseId::from_bytes([number as u8; 16])
}

pub(crate) fn memory(fill: u8, len: usize, writable: bool) -> TransferMemory {
    let pieces = Region::new(vec![fill; len]).split(250).into_iter();
    match writable {
        true => TransferMemory::Writable(Segments::new(pieces.map(Piece::expose).collect())),
        false => TransferMemory::ReadOnly(Segments::new(pieces.map(Piece::freeze).collect())),
    }
}

/// Fails unless nothing else has a view of the memory.
pub(crate) fn bytes_of(memory: TransferMemory) -> Vec<u8> {
    let pieces: Vec<Piece> = match memory {
        TransferMemory::Writable(run) => {
            (run.into_pieces().into_iter().map(|it| it.seal().unwrap())).collect()
        }
        TransferMemory::ReadOnly(run) => {
            (run.into_pieces().into_iter().map(|it| it.thaw().unwrap())).collect()
        }
    };
    Vec::from_iter(pieces.iter().map(|piece| piece.bytes().unwrap())).concat()
}

pub(crate) fn dirty_pool() -> Pool {
    let pool = Pool::new(1 << 20);
    let dirty = [4096, 4096, 8192, 16_384].map(|size| {
        let mut block = pool.take(size).unwrap();
        block.bytes_mut().unwrap().fill(PRIVATE);
        block
    });
    drop(dirty);
    pool
}

/// What a link would report later.
enum Pending {
    Sent(OutgoingBody),
    Placed(BodyId, Vec<Exposed>),
}

struct Victim {
    now: Instant,
    limits: Limits,
    session: Session,
    leases: LeaseTable,
    pending: Vec<Pending>,
    transfers: Vec<TransferId>,
    next_frame: u32,
}

/// Returns the body that the record claims, if it does.
fn write_record(frame: &mut Vec<u8>, input: &mut Unstructured<'_>) -> Result<Option<usize>> {
    let (kind, mut body) = (input.choose_index(RECORDS.len())?, None);
    frame.push(kind as u8 + 1);
    for field in RECORDS[kind].bytes() {
        let number = lies::number(input)?;
        let (bytes, mut len) = (number.to_le_bytes(), number as usize % MAX_FRAME);
        match field {
            b'l' => {
                frame.extend(lease_id(len % (LEASES.len() + 1)).to_bytes());
                len = 0;
            }
            b'q' => {
                frame.extend(number.wrapping_add(INITIAL_QUOTA).to_le_bytes());
                len = 0;
            }
            b's' => frame.extend((len as u16).to_le_bytes()),
            b'm' => {
                let header = lies::number(input)? as usize % MAX_FRAME;
                frame.extend(
                    [header, len]
                        .iter()
                        .flat_map(|&len| (len as u16).to_le_bytes()),
                );
                len += header;
            }
            b'd' if input.arbitrary()? => {
                frame.extend((number as u32 | 1 << 31).to_le_bytes());
                (body, len) = (Some(number as usize & !(!0 << 31)), 0);
            }
            b'd' => frame.extend((len as u32).to_le_bytes()),
            width => {
                frame.extend(&bytes[..usize::from(width - b'0')]);
                len = 0;
            }
        }
        frame.resize(frame.len() + len, PEERS);
    }
    Ok(body)
}

impl Victim {
    fn hear_a_frame(&mut self, choice: u8, input: &mut Unstructured<'_>) -> Result<()> {
        let (mut frame, mut body) = (vec![0], None);
        let early = if choice == 0 { lies::number(input)? } else { 0 };
        frame.extend(self.next_frame.wrapping_add(early as u32).to_le_bytes());
        self.next_frame += u32::from(early == 0);
        for _ in 0..input.int_in_range(1..=3)? {
            body = write_record(&mut frame, input)?.or(body);
        }
        match choice {
            1 => lies::damage(&mut frame, 64, input)?,
            2 => body = Some(lies::number(input)? as usize),
            3 => frame = lies::bytes(input)?.to_vec(),
            // It makes up the frames that those which came early have waited for.
            4 => self.next_frame += lies::number(input)? as u32 % 8,
            _ => {}
        }
        (frame.iter_mut().filter(|byte| **byte == PRIVATE)).for_each(|byte| *byte = PEERS);

        let receiver = &mut self.session;
        receiver.frame(&frame, body.map(|len| OfferedBody { id: len, len }));
        while let Some(placement) = receiver.next_placement() {
            if let Some((id, targets)) = placement.target {
                assert_eq!(
                    targets.iter().map(Exposed::len).sum::<usize>(),
                    placement.body
                );
                self.pending.push(Pending::Placed(id, targets));
            }
        }
        Ok(())
    }

    fn complete(&mut self, index: usize) {
        let id = match self.pending.remove(index) {
            Pending::Sent(body) => {
                assert!(!body.bytes.bytes().unwrap().contains(&PRIVATE));
                body.id
            }
            Pending::Placed(id, targets) => {
                let len = targets.iter().map(Exposed::len).sum();
                scatter(&vec![PEERS; len], targets).unwrap();
                id
            }
        };
        self.session.completed(id);
    }

    fn transmit(&mut self) {
        let mut frame = Vec::new();
        for count in 0.. {
            assert!(count < 100_000, "it never stops sending");
            let Some(Transmit { body }) = self.session.poll_transmit(&mut frame) else {
                break;
            };
            // The frame's own numbers may hold one such byte by chance.
            assert!(frame.len() <= MAX_FRAME && !frame.windows(4).any(|run| run == [PRIVATE; 4]));
            self.pending.extend(body.map(Pending::Sent));
        }
    }

    /// Returns how many bytes and messages were waiting.
    fn receive(&mut self) -> (usize, usize) {
        let (mut bytes, mut count) = (0, 0);
        while self.session.claim() {
            let message = self.session.take_claimed(true).unwrap().unwrap().unwrap();
            assert!(message.size() <= MAX_MESSAGE && !message.payload().contains(&PRIVATE));
            (bytes, count) = (bytes + message.size(), count + 1);
        }
        (bytes, count)
    }

    fn take_transfers(&mut self) {
        while self.session.poll_finished_transfer().is_some() {}
        self.transfers.retain(|&id| {
            let Some((result, memory)) = self.session.take_transfer(id) else {
                return true;
            };
            let bytes = memory.map(bytes_of).unwrap_or_default();
            assert!(result.is_err() || !bytes.contains(&PRIVATE));
            false
        });
    }

    fn step(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let choice = input.int_in_range(0..=31)?;
        if choice < 16 {
            return self.hear_a_frame(choice, input);
        }
        let any = lies::number(input)? as usize;
        match choice {
            16 | 17 => {
                let mut message = Message::from(vec![OURS; any % (MAX_MESSAGE + 1)]);
                self.session.send(&mut message).ok();
            }
            kind @ 18..21 if self.session.check_before(Stage::Closed).is_ok() => {
                let len = any % LENT;
                let whole = (len > 0 && kind < 20).then(|| Span::new(0, 0, len as u64));
                let order = TransferRequest {
                    lease: lease_id(0),
                    memory: match kind {
                        18 => Some(memory(PRIVATE, len, true)),
                        19 => Some(memory(OURS, len, false)),
                        _ => None,
                    },
                    spans: VecDeque::from_iter(whole),
                };
                self.transfers.push(self.session.start_transfer(order));
            }
            21 if any < self.transfers.len() => {
                (self.session).abandon_transfer(self.transfers.remove(any))
            }
            22 | 23 if any < self.pending.len() => self.complete(any),
            24 => {
                let (bytes, count) = self.receive();
                assert!(bytes < self.limits.window_bytes + MAX_MESSAGE);
                assert!(count <= self.limits.window_messages);
            }
            25 => self.take_transfers(),
            26 => _ = self.session.ping(),
            27 => {
                let stage = [Stage::Finished, Stage::Closed][any % 2];
                self.session.begin_closing(stage, Reason::default())
            }
            28 => _ = self.leases.end(lease_id(any % 8), LeaseEnd::Expired),
            29 => {
                self.now += Duration::from_secs(any as u64 % 8);
                self.session.handle_timeout(self.now);
            }
            _ => self.transmit(),
        }
        Ok(())
    }

    /// However it ended, everything must come back, and only what was lent for writing may differ.
    fn teardown(mut self) {
        self.session.abort(Reason::default());
        self.session.teardown();
        self.pending.clear();
        (self.session.handle_link_destroyed().into_iter())
            .for_each(|lease| self.leases.end_access(lease));
        self.receive();
        self.take_transfers();
        assert!(self.transfers.is_empty() && self.session.has_no_transfers());
        let left = self.session.take_undelivered();
        assert!(
            left.unconfirmed + left.unsent.len() as u64 <= self.session.traffic().messages_sent
        );
        for (number, (fill, writable, _)) in LEASES.into_iter().enumerate() {
            let bytes = bytes_of(self.leases.take(lease_id(number)).unwrap());
            assert!((writable && fill != PRIVATE) || bytes == [fill; LENT]);
        }
    }
}

pub fn run(input: &[u8]) -> Result<()> {
    let (input, now, meter) = (
        &mut Unstructured::new(input),
        Instant::now(),
        Meter::start(),
    );
    let mut limits = Limits::default();
    limits.max_message = MAX_MESSAGE;
    limits.window_bytes = 1 << input.int_in_range(0..=15)?;
    limits.window_messages = input.int_in_range(1..=16)?;
    let liveness = Duration::from_secs(10);
    let negotiated = Negotiated::symmetric(limits, liveness);
    let profile = LinkProfile {
        min_body: 4 << input.int_in_range(0..=11)?,
        max_body: 8192,
        max_frame_with_body: MAX_FRAME_WITH_BODY,
        is_ordered: false,
    };
    let budget = Budget::new(MAX_MESSAGE << input.int_in_range(0..=3)?, MAX_MESSAGE);
    let leases = LeaseTable::default();
    let resources = Resources {
        leases: leases.clone(),
        pool: dirty_pool(),
        budget: budget.clone(),
        key: SessionKey(0),
    };
    let mut victim = Victim {
        now,
        limits,
        session: Session::new(now, PEER, negotiated, profile, resources),
        leases,
        pending: Vec::new(),
        transfers: Vec::new(),
        next_frame: 0,
    };
    for (number, (fill, writable, borrower)) in LEASES.into_iter().enumerate() {
        (victim.leases).insert(lease_id(number), memory(fill, LENT, writable), borrower);
    }
    while !input.is_empty() && victim.session.end().is_none() {
        victim.step(input)?;
        while budget.poll_woken().is_some() {
            victim.session.handle_budget(victim.now);
        }
        meter.assert_holds_at_most(MAX_HELD);
    }
    victim.teardown();
    assert_eq!(budget.in_use(), 0);
    Ok(())
}
