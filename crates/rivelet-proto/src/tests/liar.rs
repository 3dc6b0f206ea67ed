//! A peer that sends whatever it likes.

use std::collections::VecDeque;

use rivelet_core::Region;

use super::each_seed;
use super::sim::{Event, Sim};
use super::traffic::{App, READABLE, WRITABLE};
use crate::Span;
use crate::budget::INITIAL_QUOTA;
use crate::error::ErrorKind;
use crate::frame::{Credit, Data, Record, Stage, begin_frame, begin_message};
use crate::leases::Status;
use crate::link_io::Inbound;
use crate::segments::{Segments, TransferMemory};
use crate::session::TransferRequest;

#[test]
fn changed_frames_never_panic_or_hold_a_lease() {
    each_seed(600, |seed| {
        let mut sim = Sim::new(seed);
        let mut apps = [0, 1].map(|side| App::new(&mut sim, side));
        for _ in 0..300 {
            let side = sim.random.usize(..2);
            apps[side].act(&mut sim, side);
            sim.sides[side].session.recv();
            sim.step();
            if let Some(Event::Frame(frame, _)) = sim.sides[0].events.last_mut()
                && sim.random.u8(..20) == 0
            {
                let at = sim.random.usize(..frame.len().min(48));
                match sim.random.u8(..4) {
                    0 => frame.truncate(at + 1),
                    1 => frame[at] = sim.random.u8(..16),
                    _ => frame[at] ^= 1 << sim.random.u8(..8),
                }
            }
        }
        sim.break_link();
        assert!(
            [READABLE, WRITABLE]
                .into_iter()
                .all(|lease| sim.sides[0].leases.take(lease).is_some())
        );
    });
}

/// What a session with one read of 100 bytes open says to frames of these records.
fn answer_to(frames: impl IntoIterator<Item = Record<'static>>) -> String {
    let mut sim = Sim::new(3);
    let _app = App::new(&mut sim, 0);
    let memory = TransferMemory::Writable(Segments::new(vec![
        Region::zeroed(100).into_piece().expose(),
    ]));
    sim.sides[0].session.start_transfer(TransferRequest {
        lease: READABLE,
        memory: Some(memory),
        spans: VecDeque::from([Span::new(0, 0, 100)]),
    });
    sim.transmit(0);
    let side = &mut sim.sides[0];
    for (number, record) in (0..).zip(frames) {
        let mut frame = Vec::new();
        begin_frame(number, &mut frame);
        record.write(&mut frame);
        side.session.frame(&frame, None);
    }
    let error = side.session.can_send().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Protocol);
    error
        .to_string()
        .replace("the peer broke the protocol: ", "")
}

#[test]
fn each_lie_is_named() {
    let message = Record::Message {
        tag: 0,
        header: &[],
        payload: &[1],
    };
    let begin = |len| Record::Begin {
        tag: 0,
        header: &[],
        len,
    };
    let blocked = |next| Record::Blocked {
        next,
        backlog: u64::MAX,
    };
    let end = Record::End {
        stage: Stage::Finished,
        reason: Default::default(),
    };
    let read = Record::Read {
        request: 0,
        lease: READABLE,
        offset: 0,
        len: 1,
    };
    let cases = [
        (
            vec![begin(u64::MAX)],
            "it sent a message that is over the limit",
        ),
        (
            vec![message.clone(); 300],
            "it sent a message without quota",
        ),
        (
            vec![
                begin(8190),
                Record::Part(Data::Inline(&[0; 8000])),
                Record::Part(Data::Inline(&[0; 201])),
            ],
            "it sent more of a message than it announced",
        ),
        (
            vec![begin(8190), Record::Part(Data::Body(1))],
            "a record does not match its frame's body",
        ),
        (vec![begin(8190), end.clone()], "it ended inside a message"),
        (vec![begin(1)], "it sent a small message in parts"),
        (vec![begin(10_000)], "it sent a message without quota"),
        (
            vec![blocked(u64::MAX)],
            "it asked for more than a message costs",
        ),
        (
            vec![blocked(20_000); 2],
            "it asked twice for room for one message",
        ),
        (
            vec![Record::Return(1)],
            "it returned quota that it did not have",
        ),
        (
            vec![Record::Invite],
            "it invited a message that was not blocked",
        ),
        (
            vec![Record::Evict],
            "it evicted a message that was not invited",
        ),
        (
            vec![Record::Credit(Credit::default())],
            "it gave a quota that cannot be",
        ),
        (vec![end, message], "it sent a message after its last"),
        (
            vec![Record::EndAck(Stage::Closed)],
            "it confirmed an end that was never announced",
        ),
        (
            vec![Record::Credit(Credit {
                received: 1,
                taken: 1,
                taken_bytes: 0,
                quota: INITIAL_QUOTA,
            })],
            "it confirmed messages that were never sent",
        ),
        (
            vec![read; 1025],
            "it asked for more at once than is allowed",
        ),
        (
            vec![Record::Data {
                request: 0,
                data: Data::Inline(&[0; 101]),
            }],
            "it sent data that was not asked for",
        ),
        // This one would hand the caller a recycled buffer that nothing has written.
        (
            vec![Record::Status {
                request: 0,
                status: Status::DONE,
            }],
            "it answered a request that was not open",
        ),
    ];
    for (records, expected) in cases {
        assert_eq!(answer_to(records), expected);
    }
}

#[test]
fn message_beyond_the_window_is_named() {
    let has_small_window = |&seed: &u64| Sim::new(seed).limits.window_messages == 1;
    let mut sim = Sim::new((0..).find(has_small_window).unwrap());
    let mut frame = Vec::new();
    begin_frame(0, &mut frame);
    (0..2).for_each(|_| begin_message(0, &[], 0, &mut frame));
    let side = &mut sim.sides[0];
    side.session.frame(&frame, None);
    let error = side.session.can_send().unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with("it sent a message without credit")
    );
}

#[test]
fn records_have_fixed_bytes() {
    let lease = "01".repeat(16);
    let cases = [
        (
            Record::Message {
                tag: 0x0102,
                header: b"h",
                payload: b"pp",
            },
            "01 0201 0100 0200 68 7070".to_owned(),
        ),
        (
            Record::Begin {
                tag: 1,
                header: b"h",
                len: 9,
            },
            "02 0100 0900000000000000 0100 68".to_owned(),
        ),
        (Record::Part(Data::Body(9)), "03 09000080".to_owned()),
        (
            Record::Credit(Credit {
                received: 3,
                taken: 2,
                taken_bytes: 1,
                quota: 4,
            }),
            "04 0300000000000000 0200000000000000 0100000000000000 0400000000000000".to_owned(),
        ),
        (Record::Ping(5), "05 0500000000000000".to_owned()),
        (Record::Pong(5), "06 0500000000000000".to_owned()),
        (
            Record::End {
                stage: Stage::Closed,
                reason: crate::error::Reason::new(7, "x"),
            },
            "07 02 07000000 0100 78".to_owned(),
        ),
        (Record::EndAck(Stage::Finished), "08 01".to_owned()),
        (
            Record::Read {
                request: 2,
                lease: READABLE,
                offset: 3,
                len: 4,
            },
            format!("09 0200 {lease} 0300000000000000 04000000"),
        ),
        (
            Record::Data {
                request: 2,
                data: Data::Inline(b"d"),
            },
            "0a 0200 01000000 64".to_owned(),
        ),
        (
            Record::Write {
                request: 2,
                lease: READABLE,
                offset: 3,
                data: Data::Body(4),
            },
            format!("0b 0200 {lease} 0300000000000000 04000080"),
        ),
        (
            Record::Release {
                request: 2,
                lease: READABLE,
            },
            format!("0c 0200 {lease}"),
        ),
        (
            Record::Status {
                request: 2,
                status: Status::ENDED,
            },
            "0d 0200 01".to_owned(),
        ),
        (
            Record::Blocked {
                next: 1,
                backlog: 2,
            },
            "0e 0100000000000000 0200000000000000".to_owned(),
        ),
        (Record::Recall, "0f".to_owned()),
        (Record::Return(3), "10 0300000000000000".to_owned()),
        (Record::Invite, "11".to_owned()),
        (Record::Evict, "12".to_owned()),
        (Record::Confirm(4), "13 0400000000000000".to_owned()),
    ];
    for (record, hex) in cases {
        let mut bytes = Vec::new();
        record.write(&mut bytes);
        assert_eq!(
            String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))),
            hex.replace(' ', "")
        );
        assert!((0..bytes.len()).all(|cut| Record::read(&mut &bytes[..cut]).is_none()));
        assert_eq!(Record::read(&mut &bytes[..]), Some(record));
    }
}
