//! A session with an honest application, and the frames of a peer that writes whatever records it likes.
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
use rivelet_proto::link_io::{LinkProfile, MAX_FRAME, MAX_FRAME_WITH_BODY, OutgoingBody, scatter};
use rivelet_proto::segments::{Segments, TransferMemory};
use rivelet_proto::session::{Resources, Session, Stage, TransferId, TransferRequest};
use rivelet_proto::{LeaseEnd, Limits, Message, Reason, Span};

use crate::lies;

pub(crate) const PRIVATE: u8 = 0xAA;
const PEERS: u8 = 0x11;
pub(crate) const OURS: u8 = 0x22;
const LENT: usize = 600;
const MAX_MESSAGE: usize = 12_000;
pub(crate) const LIVENESS: Duration = Duration::from_secs(10);
const PEER: Incarnation = Incarnation::new(1);

/// A lease's filling, whether it can be written, and whom it is for.
pub(crate) type Loan = (u8, bool, Option<Incarnation>);

const LEASES: [Loan; 4] = [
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

/// A session on a dirty pool, and its leases of `len` bytes each.
pub(crate) fn lending_session(
    limits: Limits,
    profile: LinkProfile,
    budget: &Budget,
    loans: &[Loan],
    len: usize,
) -> (Session, LeaseTable) {
    let leases = LeaseTable::default();
    for (number, &(fill, writable, borrower)) in loans.iter().enumerate() {
        leases.insert(lease_id(number), memory(fill, len, writable), borrower);
    }
    let resources = Resources {
        leases: leases.clone(),
        pool: dirty_pool(),
        budget: budget.clone(),
        key: SessionKey(0),
    };
    let negotiated = Negotiated::symmetric(limits, LIVENESS);
    let session = Session::new(Instant::now(), PEER, negotiated, profile, resources);
    (session, leases)
}

pub(crate) struct Victim {
    pub(crate) now: Instant,
    pub(crate) session: Session,
    pub(crate) profile: LinkProfile,
    limits: Limits,
    budget: Budget,
    leases: LeaseTable,
    transfers: Vec<TransferId>,
    next_frame: u32,
}

/// The peer's bytes arrive there.
pub(crate) fn fill(targets: Vec<Exposed>) {
    let len = targets.iter().map(Exposed::len).sum();
    scatter(&vec![PEERS; len], targets).unwrap();
}

pub(crate) fn check_outgoing(frame: &[u8], body: Option<&OutgoingBody>) {
    // The frame's own numbers may hold one such byte by chance.
    assert!(frame.len() <= MAX_FRAME && !frame.windows(4).any(|run| run == [PRIVATE; 4]));
    assert!(body.is_none_or(|body| !body.bytes.bytes().unwrap().contains(&PRIVATE)));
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
    pub(crate) fn new(is_ordered: bool, input: &mut Unstructured<'_>) -> Result<Self> {
        let mut limits = Limits::default();
        limits.max_message = MAX_MESSAGE;
        limits.window_bytes = 1 << input.int_in_range(0..=15)?;
        limits.window_messages = input.int_in_range(1..=16)?;
        let profile = LinkProfile {
            min_body: 4 << input.int_in_range(0..=11)?,
            max_body: 8192,
            max_frame_with_body: MAX_FRAME_WITH_BODY,
            is_ordered,
        };
        let budget = Budget::new(MAX_MESSAGE << input.int_in_range(0..=3)?, MAX_MESSAGE);
        let (session, leases) = lending_session(limits, profile, &budget, &LEASES, LENT);
        Ok(Self {
            now: Instant::now(),
            limits,
            session,
            leases,
            profile,
            budget,
            transfers: Vec::new(),
            next_frame: 0,
        })
    }

    /// The peer's next frame, and the length of its body. A `choice` of up to 4 adds a fault.
    pub(crate) fn forge_frame(
        &mut self,
        choice: u8,
        input: &mut Unstructured<'_>,
    ) -> Result<(Vec<u8>, Option<usize>)> {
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
        Ok((frame, body))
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

    /// The application does something, or time passes.
    pub(crate) fn act(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let choice = input.int_in_range(0..=11)?;
        let any = lies::number(input)? as usize;
        match choice {
            0 | 1 => {
                let mut message = Message::from(vec![OURS; any % (MAX_MESSAGE + 1)]);
                self.session.send(&mut message).ok();
            }
            kind @ 2..5 if self.session.check_before(Stage::Closed).is_ok() => {
                let len = any % LENT;
                let whole = (len > 0 && kind < 4).then(|| Span::new(0, 0, len as u64));
                let order = TransferRequest {
                    lease: lease_id(0),
                    memory: match kind {
                        2 => Some(memory(PRIVATE, len, true)),
                        3 => Some(memory(OURS, len, false)),
                        _ => None,
                    },
                    spans: VecDeque::from_iter(whole),
                };
                self.transfers.push(self.session.start_transfer(order));
            }
            5 if any < self.transfers.len() => {
                (self.session).abandon_transfer(self.transfers.remove(any))
            }
            6 => {
                let (bytes, count) = self.receive();
                assert!(bytes < self.limits.window_bytes + MAX_MESSAGE);
                assert!(count <= self.limits.window_messages);
            }
            7 => self.take_transfers(),
            8 => _ = self.session.ping(),
            9 => {
                let stage = [Stage::Finished, Stage::Closed][any % 2];
                self.session.begin_closing(stage, Reason::default())
            }
            10 => _ = self.leases.end(lease_id(any % 8), LeaseEnd::Expired),
            11 => {
                self.now += Duration::from_secs(any as u64 % 8);
                self.session.handle_timeout(self.now);
            }
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn serve_budget(&mut self) {
        while self.budget.poll_woken().is_some() {
            self.session.handle_budget(self.now);
        }
    }

    /// However it ended, everything must come back once `link` is gone, and only what was lent for writing may differ.
    pub(crate) fn teardown(mut self, link: impl Sized) {
        self.session.abort(Reason::default());
        self.session.teardown();
        drop(link);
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
        drop(self.session);
        assert_eq!(self.budget.in_use(), 0);
    }
}
