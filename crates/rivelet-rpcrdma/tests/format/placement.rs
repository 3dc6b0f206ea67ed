//! Cutting items out and putting them back.

use proptest::prelude::*;
use rivelet_rpcrdma::{
    Body, CallPlan, Chunks, Header, ReadSegment, Source, View, cut, fill, put_back,
};

use crate::{bytes, encoded, golden, seeded, segment};

/// The requester's memory, and the read list that describes it.
#[derive(Default)]
struct Exposed {
    memory: Vec<u8>,
    reads: Vec<ReadSegment>,
}

impl Exposed {
    fn add(&mut self, position: usize, bytes: &[u8], segment_len: usize) {
        for piece in bytes.chunks(segment_len) {
            self.reads.push(ReadSegment {
                position: position as u32,
                segment: segment(1, piece.len() as u32, self.memory.len() as u64),
            });
            self.memory.extend(piece);
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    /// Each item has a field after it, which a mistake in padding would shift.
    #[test]
    fn handler_sees_the_same_bytes_however_they_travel(
        lens in prop::collection::vec(prop_oneof![0..10usize, 1000..1030usize], 0..4),
        segment_len in 1..2000usize,
        sends_padding: bool,
        is_long: bool,
    ) {
        let (mut message, mut items) = (7u32.to_be_bytes().to_vec(), Vec::new());
        for len in lens {
            message.extend((len as u32).to_be_bytes());
            items.push(message.len()..message.len() + len);
            message.extend((0..len.next_multiple_of(4)).map(|at| if at < len { at as u8 | 1 } else { 0 }));
            message.extend(b"next");
        }
        let mut reduced = Vec::new();
        cut(&message, &items, &mut reduced).unwrap();
        let travelling = Vec::from_iter(items.iter().map(|item| (item.start, &message[item.start..if sends_padding { item.end.next_multiple_of(4) } else { item.end }])));
        prop_assert_eq!(&put_back(&reduced, &travelling).unwrap(), &message);

        let mut exposed = Exposed::default();
        travelling.iter().for_each(|(position, bytes)| exposed.add(*position, bytes, segment_len));
        if is_long {
            exposed.add(0, &std::mem::take(&mut reduced), segment_len);
        }
        let chunks = Chunks { reads: exposed.reads, ..Chunks::default() };
        let sent = encoded(&Header::new(7, 1, if is_long { Body::NoMsg(chunks) } else { Body::Msg(chunks) }), &reduced);
        let plan = CallPlan::new(&View::decode(&sent).unwrap(), message.len() as u64).unwrap();
        let mut rebuilt = vec![0; plan.size() as usize];
        for part in plan.parts() {
            let source = match &part.source {
                Source::Inline(range) => &reduced[range.clone()],
                Source::Remote(segment) => &exposed.memory[segment.offset as usize..][..segment.length as usize],
            };
            rebuilt[part.at as usize..][..source.len()].copy_from_slice(source);
        }
        prop_assert_eq!(rebuilt, message);
    }
}

#[test]
fn golden_write_is_planned_with_its_padding() {
    let message = bytes(golden::WRITE_CALL);
    let plan = CallPlan::new(&View::decode(&message).unwrap(), 1 << 20).unwrap();
    assert_eq!(
        (
            plan.size(),
            Vec::from_iter(plan.parts().iter().map(|part| part.at))
        ),
        (72 + 5004, vec![0, 72, 72 + 4096])
    );
}

#[test]
fn misplaced_items_are_refused_and_leave_the_buffer_alone() {
    let mut out = vec![9];
    for items in [
        [0..4, 6..8],
        [4..9, 8..12],
        [0..4, 12..17],
        [0..4, 8..usize::MAX],
    ] {
        assert!(
            cut(&[1; 16], &items, &mut out).is_err() && out == [9],
            "{items:?}"
        );
    }
    assert!(
        [2, 12]
            .iter()
            .all(|&position| put_back(&[1; 8], &[(position, b"x")]).is_err())
    );
}

#[test]
fn offer_is_only_an_upper_bound() {
    let offer = [
        segment(1, 1 << 20, 0),
        segment(2, 4096, 0),
        segment(3, u32::MAX, 0),
    ];
    let lengths = |len| {
        fill(offer, len).map(|echo| Vec::from_iter(echo.iter().map(|segment| segment.length)))
    };
    assert_eq!(
        [0, 100, (1 << 20) + 5].map(lengths),
        [[0, 0, 0], [100, 0, 0], [1 << 20, 5, 0]].map(|echo| Some(echo.to_vec()))
    );
    assert_eq!(lengths(1 << 33), None);
}
