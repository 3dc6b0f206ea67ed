//! Honest peers on a link that reorders and fails.

use std::collections::VecDeque;

use rivelet_blob::LeaseId;
use rivelet_core::{Frozen, Piece, Region};

use super::each_seed;
use super::sim::{LIVENESS, Sim};
use crate::error::{Error, ErrorKind, Reason};
use crate::link_io::Inbound;
use crate::message::Message;
use crate::segments::{Segments, TransferMemory};
use crate::session::{Stage, TransferId, TransferRequest};
use crate::{LeaseEnd, Span};

pub(super) const LENT: usize = 60_000;
pub(super) const READABLE: LeaseId = LeaseId::from_bytes([1; 16]);
pub(super) const WRITABLE: LeaseId = LeaseId::from_bytes([2; 16]);

/// What every lease holds. Pushes write the same bytes, so their order cannot matter.
fn lent_bytes() -> Vec<u8> {
    (0..LENT).map(|at| (at % 251 + 1) as u8).collect()
}

fn held(bytes: Vec<u8>, piece: usize, writable: bool) -> TransferMemory {
    let pieces = Region::new(bytes).split(piece).into_iter();
    match writable {
        true => TransferMemory::Writable(Segments::new(pieces.map(Piece::expose).collect())),
        false => TransferMemory::ReadOnly(Segments::new(pieces.map(Frozen::from).collect())),
    }
}

/// Fails unless nothing else has a view of the memory.
fn bytes_of(memory: TransferMemory) -> Vec<u8> {
    let pieces: Vec<Piece> = match memory {
        TransferMemory::Writable(run) => run
            .into_pieces()
            .into_iter()
            .map(|view| view.seal().unwrap())
            .collect(),
        TransferMemory::ReadOnly(run) => run
            .into_pieces()
            .into_iter()
            .map(|view| view.thaw().unwrap())
            .collect(),
    };
    Vec::from_iter(pieces.iter().map(|piece| piece.bytes().unwrap())).concat()
}

fn payload(number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    vec![number as u8; random.usize(..150_000) >> random.u8(..17)]
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the test has cancelled it")
}

/// One side's application.
#[derive(Default)]
pub(super) struct App {
    pub(super) sent: u64,
    pub(super) received: u64,
    transfers: Vec<(TransferId, std::ops::Range<usize>, bool)>,
    pushed: Vec<std::ops::Range<usize>>,
}

impl App {
    pub(super) fn new(sim: &mut Sim, side: usize) -> Self {
        let piece = 100 << sim.random.u8(..10);
        sim.sides[side]
            .leases
            .insert(READABLE, held(lent_bytes(), piece, false), None);
        sim.sides[side]
            .leases
            .insert(WRITABLE, held(vec![0; LENT], piece, true), None);
        Self::default()
    }

    /// Starts or cancels something at random.
    pub(super) fn act(&mut self, sim: &mut Sim, side: usize) {
        let (random, session) = (&mut sim.random, &mut sim.sides[side].session);
        match random.u8(..40) {
            0 if session.check_before(Stage::Closed).is_ok() => {
                let (start, is_pull) = (random.usize(..LENT), random.bool());
                let range = start..random.usize(start + 1..=LENT);
                let memory = held(
                    if is_pull { vec![0; LENT] } else { lent_bytes() },
                    200 << random.u8(..9),
                    is_pull,
                );
                let spans =
                    VecDeque::from([Span::new(start as u64, start as u64, range.len() as u64)]);
                let order = TransferRequest {
                    lease: if is_pull { READABLE } else { WRITABLE },
                    memory: Some(memory),
                    spans,
                };
                self.transfers
                    .push((session.start_transfer(order), range, is_pull));
            }
            1 if random.u8(..4) == 0 => self
                .transfers
                .pop()
                .into_iter()
                .for_each(|transfer| session.abandon_transfer(transfer.0)),
            10 if random.u8(..4) == 0 && !self.transfers.is_empty() => {
                let id = self.transfers[random.usize(..self.transfers.len())].0;
                session.stop_transfer(id, cancelled());
            }
            2 => _ = session.ping(),
            3..10 => {
                let whole = payload(self.sent);
                let (first, second) = whole.split_at(random.usize(..=whole.len()));
                let mut message = Message::new(self.sent.to_le_bytes(), first)
                    .with_part(second)
                    .with_id(self.sent);
                self.sent += u64::from(matches!(session.send(&mut message), Ok(true)));
            }
            _ => {}
        }
    }

    /// Takes and checks up to `most` messages, and every finished transfer.
    pub(super) fn collect(&mut self, sim: &mut Sim, side: usize, most: usize) {
        let session = &mut sim.sides[side].session;
        for message in std::iter::from_fn(|| session.recv()?.ok()?).take(most) {
            assert_eq!(message.header(), self.received.to_le_bytes());
            assert!(message.payload() == payload(self.received));
            self.received += 1;
        }
        self.transfers.retain(|(id, range, is_pull)| {
            let Some((result, memory)) = session.take_transfer(*id) else {
                return true;
            };
            match result {
                Ok(()) if *is_pull => {
                    assert!(bytes_of(memory.unwrap())[range.clone()] == lent_bytes()[range.clone()])
                }
                Ok(()) => self.pushed.push(range.clone()),
                Err(error) => {
                    use ErrorKind::{Cancelled, Fabric, LeaseEnded};
                    assert!(matches!(error.kind(), Fabric | Cancelled | LeaseEnded));
                    bytes_of(memory.unwrap());
                }
            }
            false
        });
    }
}

fn run(seed: u64) -> (Sim, [App; 2]) {
    let mut sim = Sim::new(seed);
    let mut apps = [0, 1].map(|side| App::new(&mut sim, side));
    for _ in 0..sim.random.u32(..1200) {
        let (side, reads) = (sim.random.usize(..2), sim.random.usize(..8) / 6);
        apps[side].act(&mut sim, side);
        apps[side].collect(&mut sim, side, reads);
        (0..sim.random.u8(..6)).for_each(|_| _ = sim.step());
    }
    (sim, apps)
}

/// After the end, nothing waits, every lease comes back and every finished push is in it.
pub(super) fn check_the_end(sim: &mut Sim, apps: &mut [App; 2]) {
    (0..2).for_each(|side| apps[side].collect(sim, side, usize::MAX));
    for side in 0..2 {
        assert!(apps[side].transfers.is_empty() && sim.sides[side].session.has_no_transfers());
        let leases = &mut sim.sides[side].leases;
        assert!(bytes_of(leases.take(READABLE).unwrap()) == lent_bytes());
        let written = bytes_of(leases.take(WRITABLE).unwrap());
        assert!(
            apps[1 - side]
                .pushed
                .iter()
                .all(|range| written[range.clone()] == lent_bytes()[range.clone()])
        );
    }
}

#[test]
fn everything_arrives_in_order_before_a_close_succeeds() {
    each_seed(150, |seed| {
        let (mut sim, mut apps) = run(seed);
        sim.sides[1].session.begin_closing(
            [Stage::Open, Stage::Finished, Stage::Closed][seed as usize % 3],
            Reason::default(),
        );
        sim.sides[0]
            .session
            .begin_closing(Stage::Closed, Reason::new(1, "bye"));
        sim.settle();
        assert!(
            sim.sides
                .iter()
                .all(|side| matches!(side.session.end(), Some(Ok(()))))
        );
        check_the_end(&mut sim, &mut apps);
        assert_eq!(
            [apps[0].received, apps[1].received],
            [apps[1].sent, apps[0].sent]
        );
        assert_eq!(sim.sides[1].session.peer_reason().text(), "bye");
    });
}

#[test]
fn failed_link_accounts_for_every_message() {
    each_seed(150, |seed| {
        let (mut sim, mut apps) = run(seed);
        sim.break_link();
        check_the_end(&mut sim, &mut apps);
        for side in 0..2 {
            let (session, sent, arrived) = (
                &mut sim.sides[side].session,
                apps[side].sent,
                apps[1 - side].received,
            );
            let left = session.take_undelivered();
            let gone = sent - left.unsent.len() as u64;
            assert!(left.unsent.iter().map(Message::id).eq(gone..sent));
            assert!(
                left.unsent
                    .into_iter()
                    .all(|message| payload(message.id()) == *message.into_payload())
            );
            assert!((gone - left.unconfirmed..=gone).contains(&arrived));
            assert_eq!(
                session.recv().unwrap().unwrap_err().kind(),
                ErrorKind::Fabric
            );
        }
    });
}

#[test]
fn stopped_transfers_give_their_memory_back_with_no_word_from_the_peer() {
    each_seed(150, |seed| {
        let (mut sim, mut apps) = run(seed);
        for (id, ..) in &apps[0].transfers {
            sim.sides[0].session.stop_transfer(*id, cancelled());
        }
        sim.take_back(0);
        apps[0].collect(&mut sim, 0, 0);
        assert!(apps[0].transfers.is_empty());
        assert_eq!(sim.sides[0].session.transfers_under_way(), 0);
        close(&mut sim, &mut apps);
    });
}

#[test]
fn ended_leases_come_back_at_a_heartbeat_with_no_word_from_the_peer() {
    each_seed(150, |seed| {
        let (mut sim, mut apps) = run(seed);
        for lease in [READABLE, WRITABLE] {
            sim.sides[0].leases.end(lease, LeaseEnd::Expired);
        }
        sim.advance();
        sim.take_back(0);
        for (lease, is_writable) in [(READABLE, false), (WRITABLE, true)] {
            let leases = &sim.sides[0].leases;
            let bytes = bytes_of(leases.take(lease).unwrap());
            leases.insert(lease, held(bytes, LENT, is_writable), None);
            leases.end(lease, LeaseEnd::Expired);
        }
        close(&mut sim, &mut apps);
    });
}

#[test]
fn peer_that_lives_and_keeps_an_ended_lease_fails_within_the_liveness_timeout() {
    let mut sim = Sim::new(1);
    (sim.sides[0].leases).insert(READABLE, held(vec![1; LENT], LENT, false), None);
    sim.sides[1].session.start_transfer(TransferRequest {
        lease: READABLE,
        memory: Some(held(vec![0; LENT], LENT, true)),
        spans: VecDeque::from([Span::new(0, 0, LENT as u64)]),
    });
    assert!(sim.transmit(1) && sim.deliver(0) && sim.transmit(0));
    let ended = sim.now;
    assert!(sim.sides[0].leases.take(READABLE).is_none());
    while sim.sides[0].session.end().is_none() {
        sim.sides[0].session.heard();
        sim.advance();
    }
    let error = sim.sides[0].session.can_send().unwrap_err();
    assert!(error.to_string().contains("a lease that has ended"));
    assert_eq!(sim.now - ended, LIVENESS * 4 / 5);
}

/// The connection must have lived.
pub(super) fn close(sim: &mut Sim, apps: &mut [App; 2]) {
    (sim.sides[0].session).begin_closing(Stage::Closed, Reason::default());
    sim.settle();
    assert!((sim.sides.iter()).all(|side| matches!(side.session.end(), Some(Ok(())))));
    check_the_end(sim, apps);
}

#[test]
fn reading_everything_always_restores_credit() {
    each_seed(60, |seed| {
        let (mut sim, mut apps) = run(seed);
        sim.settle();
        (0..2).for_each(|side| apps[side].collect(&mut sim, side, usize::MAX));
        sim.settle();
        assert!(
            sim.sides
                .iter()
                .all(|side| side.session.can_send().unwrap())
        );
    });
}

#[test]
fn heartbeats_keep_an_idle_session_and_silence_ends_it_in_time() {
    each_seed(20, |seed| {
        let mut sim = Sim::new(seed);
        for _ in 0..20 + seed {
            sim.advance();
            sim.settle();
        }
        let cut = sim.now;
        while sim.sides[0].session.end().is_none() {
            sim.advance();
        }
        assert_eq!(
            sim.sides[0].session.can_send().unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        assert!(
            (LIVENESS * 4 / 5..=LIVENESS).contains(&(sim.now - cut)),
            "{:?}",
            sim.now - cut
        );
    });
}
