//! Two honest sessions on real shared memory, on which a third party scribbles between their steps.
//!
//! Each has a lease for another peer, and a pool of old blocks, filled with [`PRIVATE`].

use std::time::Instant;

use arbitrary::{Result, Unstructured};
use rivelet::__testing::{ShmReader, ShmWriter};
use rivelet_blob::Incarnation;
use rivelet_proto::budget::Budget;
use rivelet_proto::leases::LeaseTable;
use rivelet_proto::link_io::{Inbound, LinkProfile, MAX_FRAME_WITH_BODY};
use rivelet_proto::session::{Session, TransferId, TransferRequest, Transmit};
use rivelet_proto::{Error, Limits, Message, Reason, Span};
use rivelet_shm::{Channel, Connector};

use crate::lies;
use crate::memory::Meter;
use crate::victim::{Loan, OURS, PRIVATE, bytes_of, lease_id, lending_session, memory};

const LENT: usize = 20_000;
const MAX_MESSAGE: usize = 70_000;
const MAX_HELD: usize = 16 << 20;
const LEASES: [Loan; 3] = [
    (OURS, false, None),
    (OURS, true, None),
    (PRIVATE, true, Some(Incarnation::new(2))),
];

/// From `docs/protocol.md`: the control words, and then the two rings.
const CONTROL_WORDS: [usize; 4] = [0, 128, 256, 384];
const RINGS: [usize; 2] = [4096, 4096 + (640 << 10)];

struct End {
    channel: Channel,
    reader: ShmReader,
    writer: ShmWriter,
    session: Session,
    budget: Budget,
    leases: LeaseTable,
    transfers: Vec<TransferId>,
    sent: u16,
    received: u16,
}

impl End {
    fn new(channel: Channel) -> Self {
        let mut limits = Limits::default();
        (limits.max_message, limits.window_bytes) = (MAX_MESSAGE, 200_000);
        let profile = LinkProfile {
            min_body: 200,
            max_body: 40_000,
            max_frame_with_body: MAX_FRAME_WITH_BODY,
            is_ordered: true,
        };
        let budget = Budget::new(8 * MAX_MESSAGE, MAX_MESSAGE);
        let (session, leases) = lending_session(limits, profile, &budget, &LEASES, LENT);
        Self {
            channel,
            reader: ShmReader::default(),
            writer: ShmWriter::default(),
            session,
            budget,
            leases,
            transfers: Vec::new(),
            sent: 0,
            received: 0,
        }
    }

    fn read(&mut self) -> Result<(), Error> {
        let receiver = &mut self.session;
        self.reader.read(&mut self.channel, receiver).map(drop)
    }

    fn write(&mut self) -> Result<(), Error> {
        while self.budget.poll_woken().is_some() {
            self.session.handle_budget(Instant::now());
        }
        let mut frame = Vec::new();
        (self.writer).flush(&mut self.channel, &mut self.session)?;
        while self.writer.is_idle()
            && let Some(Transmit { body }) = self.session.poll_transmit(&mut frame)
        {
            let bytes = body
                .as_ref()
                .map_or(&frame[..], |it| it.bytes.bytes().unwrap());
            assert!(!is_private(bytes));
            if let Some(id) = self.writer.send(&mut self.channel, &frame, body)? {
                self.session.completed(id);
            }
        }
        Ok(())
    }

    /// Until there has been a scribble, every message must be the one that was sent.
    fn receive(&mut self, is_clean: bool) {
        while self.session.claim() {
            let message = self.session.take_claimed(true).unwrap().unwrap().unwrap();
            assert!(message.size() <= MAX_MESSAGE && !is_private(message.payload()));
            let is_right = message.payload().iter().all(|&byte| byte == OURS);
            assert!(!is_clean || (is_right && message.tag() == self.received));
            self.received = self.received.wrapping_add(1);
        }
        self.transfers.retain(|&id| {
            let taken = self.session.take_transfer(id);
            (taken.map(|(_, memory)| assert!(!is_private(&bytes_of(memory.unwrap()))))).is_none()
        });
    }

    fn step(&mut self, is_clean: bool, input: &mut Unstructured<'_>) -> Result<()> {
        let (choice, any) = (input.int_in_range(0..=9)?, lies::number(input)? as usize);
        let mut outcome = Ok(());
        match choice {
            0 | 1 => {
                let mut message = Message::from(vec![OURS; any % MAX_MESSAGE]).with_tag(self.sent);
                let is_sent = matches!(self.session.send(&mut message), Ok(true));
                self.sent = self.sent.wrapping_add(is_sent.into());
            }
            2 if self.session.end().is_none() && self.transfers.len() < 16 => {
                let len = 1 + any % LENT;
                self.transfers
                    .push(self.session.start_transfer(TransferRequest {
                        lease: lease_id(input.choose_index(LEASES.len())?),
                        memory: Some(memory(OURS, len, input.arbitrary()?)),
                        spans: [Span::new(0, 0, len as u64)].into(),
                    }));
            }
            3 => self.receive(is_clean),
            4 => assert!(self.channel.arm().is_ok() || !is_clean),
            5 => self.channel.shrink(),
            6 | 7 if self.session.end().is_none() => outcome = self.read(),
            8 | 9 if self.session.end().is_none() => outcome = self.write(),
            _ => {}
        }
        if let Err(error) = outcome {
            self.session.fail(error);
        }
        assert!(!is_clean || self.session.end().is_none());
        Ok(())
    }

    /// However it ended, everything must come back, and only what was lent for writing may differ.
    fn teardown(mut self) {
        self.session.abort(Reason::default());
        self.session.teardown();
        (self.reader, self.writer) = Default::default();
        for lease in self.session.handle_link_destroyed() {
            self.leases.end_access(lease);
        }
        self.receive(false);
        assert!(self.transfers.is_empty());
        for (number, (fill, writable, _)) in LEASES.into_iter().enumerate() {
            let bytes = bytes_of(self.leases.take(lease_id(number)).unwrap());
            assert!((writable && fill != PRIVATE) || bytes == [fill; LENT]);
        }
    }
}

/// Numbers and scribbles may hold a few such bytes, and never a run.
fn is_private(bytes: &[u8]) -> bool {
    bytes.as_chunks().0.contains(&[PRIVATE; 16])
}

fn scribble(channel: &Channel, input: &mut Unstructured<'_>) -> Result<()> {
    let (memory, line) = (channel.as_raw(), lies::number(input)? as usize % 10_240);
    let at = match input.int_in_range(0..=3)? {
        0 => *input.choose(&CONTROL_WORDS)?,
        1 => input.choose(&RINGS)? + 64 * line,
        _ => input.choose(&RINGS)? + 64 * line + 8 * input.choose_index(8)?,
    };
    assert!(at + 8 <= memory.len());
    // SAFETY: it is an aligned word of the mapping, and no other thread has that.
    let word = unsafe { memory.cast::<u8>().add(at).cast::<u64>().as_mut() };
    let number = lies::number(input)?;
    *word = match input.int_in_range(0..=3)? {
        0 => number,
        1 => word.wrapping_add(number << (8 * input.choose_index(8)?)),
        2 => *word ^ 1 << (number % 64),
        // It is shaped like a header.
        _ => number << 32 | 1 << 31 | u64::from(input.arbitrary::<u32>()? & 0x40c1_ffff),
    };
    if *word as u8 == PRIVATE {
        *word ^= 1;
    }
    Ok(())
}

fn play(ends: &mut [End; 2], input: &mut Unstructured<'_>) -> Result<()> {
    let (mut is_clean, meter) = (true, Meter::start());
    while !input.is_empty() {
        match input.int_in_range(0..=8)? {
            0 => {
                is_clean = false;
                scribble(&ends[0].channel, input)?;
            }
            side => ends[side % 2].step(is_clean, input)?,
        }
        meter.assert_holds_at_most(MAX_HELD);
    }
    Ok(())
}

pub fn run(input: &[u8]) -> Result<()> {
    let input = &mut Unstructured::new(input);
    let connector = Connector::new().growth_limit(*input.choose(&[0, 30_000, 1 << 20])?);
    let listener = connector.listen().unwrap();
    let maker = connector.connect(listener.ticket()).unwrap();
    let mut ends = [maker, listener.accept().unwrap()].map(End::new);
    let played = play(&mut ends, input);
    ends.into_iter().for_each(End::teardown);
    played
}
