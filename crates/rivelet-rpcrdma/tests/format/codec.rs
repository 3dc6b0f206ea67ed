//! Headers, private data and stream frames.

use proptest::prelude::*;
use rivelet_rpcrdma::stream::{self, FrameError};
use rivelet_rpcrdma::{
    Body, Chunks, DecodeError, Header, PrivateData, ReadSegment, Segment, TransportError, View,
};

use crate::{bytes, encoded, golden, linux_messages, seeded, segment};

#[test]
fn golden_vectors_in_both_directions() {
    let read = |position, segment| ReadSegment { position, segment };
    let three = Chunks {
        reads: vec![read(8, segment(1, 64, 512))],
        writes: vec![vec![segment(2, 128, 1024)]],
        reply: Some(vec![segment(3, 256, 2048)]),
    };
    let write = Chunks {
        reads: vec![
            read(72, segment(0x11, 4096, 0x1_0000)),
            read(72, segment(0x12, 905, 0x2_0000)),
        ],
        ..Chunks::default()
    };
    let echo = Chunks {
        writes: vec![vec![
            segment(0x21, 4096, 0x3_0000),
            segment(0x22, 905, 0x4_0000),
            segment(0x23, 0, 0x5_0000),
        ]],
        ..Chunks::default()
    };
    let vectors = [
        (
            golden::THREE_CHUNKS,
            Header::new(42, 16, Body::Msg(three)),
            18,
        ),
        (
            golden::BARE_NOMSG,
            Header::new(7, 4, Body::NoMsg(Chunks::default())),
            0,
        ),
        (
            golden::NULL_CALL,
            Header::new(1, 32, Body::Msg(Chunks::default())),
            40,
        ),
        (golden::WRITE_CALL, Header::new(2, 32, Body::Msg(write)), 72),
        (golden::READ_REPLY, Header::new(3, 64, Body::Msg(echo)), 44),
        (
            golden::ERR_CHUNK,
            Header::new(7, 64, Body::Error(TransportError::Chunk)),
            0,
        ),
        (
            golden::ERR_VERS,
            Header {
                version: 2,
                ..Header::new(
                    8,
                    64,
                    Body::Error(TransportError::Version { low: 1, high: 1 }),
                )
            },
            0,
        ),
    ];
    for (hex, header, payload_len) in vectors {
        let message = bytes(hex);
        let view = View::decode(&message).unwrap();
        assert_eq!(
            (view.to_header(), view.payload().len()),
            (header.clone(), payload_len)
        );
        assert_eq!(encoded(&header, view.payload()), message);
    }
}

/// The command's tests compare each field with what tshark read.
#[test]
fn linux_messages_break_no_rule_and_encode_to_the_same_bytes() {
    for (entry, message) in linux_messages() {
        let view = View::decode(&message).unwrap();
        assert_eq!(
            (
                view.violations(),
                encoded(&view.to_header(), view.payload())
            ),
            (vec![], message.clone()),
            "{}",
            entry["name"]
        );
    }
}

#[test]
fn each_fault_of_structure_is_named() {
    let fault = |words: &[u32]| {
        View::decode(&Vec::from_iter(
            words.iter().flat_map(|word| word.to_be_bytes()),
        ))
        .unwrap_err()
    };
    assert_eq!(fault(&[1, 2, 1, 0, 0, 0, 0]), DecodeError::Version(2));
    assert_eq!(
        [2, 3, 5].map(|procedure| fault(&[1, 1, 1, procedure, 0, 0, 0])),
        [
            DecodeError::Retired(2),
            DecodeError::Retired(3),
            DecodeError::Procedure(5)
        ]
    );
    assert_eq!(fault(&[1, 1, 1, 0, 0, 2, 0]), DecodeError::Presence(2));
    assert_eq!(fault(&[1, 1, 1, 4, 3]), DecodeError::ErrorCode(3));
    assert_eq!(fault(&[1, 1, 1, 0, 0, 1, u32::MAX, 0, 0]), DecodeError::Cut);
}

#[test]
fn private_data_is_found_at_any_offset_or_assumed() {
    let linux_client = PrivateData::new(4096, 4096, true).unwrap();
    assert_eq!(linux_client.encode()[..], bytes("f6ab0e18 01010303"));
    assert_eq!(
        PrivateData::find(&bytes("aabbcc f6ab0e18 01ff0303 0000")),
        linux_client
    );
    assert_eq!(
        PrivateData::find(&bytes("f6ab0e18 01fe0303")),
        PrivateData::new(5119, 4096, false).unwrap()
    );
    for hex in ["", "f6ab0e18 010103", "f6ab0e18 02010303"] {
        let assumed = PrivateData::find(&bytes(hex));
        assert_eq!(
            (
                assumed.send_size(),
                assumed.receive_size(),
                assumed.remote_invalidation()
            ),
            (1024, 1024, false)
        );
    }
    let other = PrivateData::new(usize::MAX, 2048, false).unwrap();
    assert_eq!(
        [
            other.send_size(),
            other.threshold_to(linux_client),
            linux_client.threshold_to(other)
        ],
        [256 << 10, 4096, 2048]
    );
    assert_eq!(PrivateData::new(1023, 1024, false), None);
}

#[test]
fn torn_frame_waits_for_more_bytes_and_a_bad_one_fails_at_once() {
    let (header, mut frames) = (Header::new(9, 4, Body::Msg(Chunks::default())), Vec::new());
    stream::write(&header, b"abc", &mut frames).unwrap();
    assert_eq!(frames[..8], bytes("52564c31 0000001f"));
    assert!((0..frames.len()).all(|cut| stream::read(&frames[..cut], 31).unwrap().is_none()));
    frames.extend(b"RV");
    let frame = stream::read(&frames, 31).unwrap().unwrap();
    assert_eq!(
        (
            frame.used(),
            frame.decode().unwrap().to_header(),
            frame.decode().unwrap().payload()
        ),
        (39, header, &b"abc"[..])
    );

    assert_eq!(
        stream::read(&frames[..8], 30).unwrap_err(),
        FrameError::TooLong { len: 31, limit: 30 }
    );
    frames[0] ^= 1;
    assert_eq!(
        stream::read(&frames[..1], 31).unwrap_err(),
        FrameError::Magic
    );
}

fn any_header() -> impl Strategy<Value = Header> {
    let segment = any::<(u32, u32, u64)>().prop_map(|(handle, length, offset)| Segment {
        handle,
        length,
        offset,
    });
    let chunk = prop::collection::vec(segment.clone(), 0..4);
    let position = prop_oneof![any::<u32>(), (0..4u32).prop_map(|word| word * 4)];
    let reads = prop::collection::vec(
        (position, segment).prop_map(|(position, segment)| ReadSegment { position, segment }),
        0..4,
    );
    let chunks = (
        reads,
        prop::collection::vec(chunk.clone(), 0..3),
        prop::option::of(chunk),
    )
        .prop_map(|(reads, writes, reply)| Chunks {
            reads,
            writes,
            reply,
        });
    let error = prop::option::of(any::<(u32, u32)>()).prop_map(|range| {
        range.map_or(TransportError::Chunk, |(low, high)| {
            TransportError::Version { low, high }
        })
    });
    let body = prop_oneof![
        chunks.clone().prop_map(Body::Msg),
        chunks.prop_map(Body::NoMsg),
        error.prop_map(Body::Error)
    ];
    (any::<u32>(), any::<u32>(), body)
        .prop_map(|(xid, credit, body)| Header::new(xid, credit, body))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn headers_round_trip_and_every_truncation_is_a_cut(header in any_header()) {
        let message = encoded(&header, &[]);
        prop_assert_eq!(View::decode(&message).unwrap().to_header(), header);
        prop_assert!((0..message.len()).all(|cut| matches!(View::decode(&message[..cut]), Err(DecodeError::Cut))));
    }

    #[test]
    fn changed_message_is_refused_or_means_what_it_says(header in any_header(), at: prop::sample::Index, value: u8) {
        let mut message = encoded(&header, &header.xid.to_be_bytes());
        *at.get_mut(&mut message) = value;
        if let Ok(view) = View::decode(&message) {
            prop_assert!(message.starts_with(&encoded(&view.to_header(), view.payload())));
            prop_assert!(view.violations().len() <= 4);
        }
    }
}
