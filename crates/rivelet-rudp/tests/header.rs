//! The header against literal bytes, and serial arithmetic against its table.

use std::time::Duration;

use data_encoding::HEXLOWER;
use rivelet_rudp::{ACK_TIMEOUT, Body, CREDITS, Header, HeaderError, MessageId, Seq};

fn bytes(hex: &str) -> Vec<u8> {
    HEXLOWER.decode(hex.replace(' ', "").as_bytes()).unwrap()
}

fn data(first: bool, last: bool, offset: u32, length: u16, seqno: u16) -> Body {
    Body::Data {
        first,
        last,
        offset,
        rkey: 0,
        length,
        seqno: Seq::new(seqno),
        rdma_id: 0,
    }
}

#[test]
fn golden_vectors_in_both_directions() {
    let only = Body::Data {
        first: true,
        last: true,
        offset: 0x0506_0708,
        rkey: 0x090a,
        length: 2,
        seqno: Seq::new(0x0b0c),
        rdma_id: 0x0d0e,
    };
    let vectors = [
        (
            "FIRST",
            0x0102,
            7,
            data(true, false, 0, 2, 0xfffe),
            "ab",
            "00010102 00000007 00000000 00000002 fffe0000 6162",
        ),
        (
            "MID",
            0x0102,
            7,
            data(false, false, 2, 2, 0xffff),
            "cd",
            "00000102 00000007 00000002 00000002 ffff0000 6364",
        ),
        (
            "LAST",
            0x0102,
            7,
            data(false, true, 4, 1, 0),
            "e",
            "00020102 00000007 00000004 00000001 00000000 65",
        ),
        (
            "ONLY",
            0x0102,
            0x0102_0304,
            only,
            "hi",
            "00030102 01020304 05060708 090a0002 0b0c0d0e 6869",
        ),
        (
            "CONNECT_REQ",
            0,
            0,
            Body::ConnectReq {
                dst_peer_id: 0x0304,
            },
            "",
            "00810000 00000000 03040000 00000000 00000000",
        ),
        (
            "CONNECT_RESP",
            0x0304,
            0,
            Body::ConnectResp {
                dst_peer_id: 0x0102,
            },
            "",
            "00820304 00000000 01020000 00000000 00000000",
        ),
        (
            "NAK",
            0x0304,
            7,
            Body::Nak {
                nak_seq: Seq::new(0xffff),
                seq_mask: 5,
            },
            "",
            "00830304 00000007 ffff0000 00000005 00000000",
        ),
        (
            "ACK",
            0x0304,
            7,
            Body::Ack {
                ack_seq: Seq::new(0xfffe),
            },
            "",
            "00840304 00000007 fffe0000 00000000 00000000",
        ),
    ];
    for (name, src_peer_id, msg_id, body, payload, hex) in vectors {
        let (header, datagram) = (
            Header {
                src_peer_id,
                msg_id: MessageId::new(msg_id),
                body,
            },
            bytes(hex),
        );
        assert_eq!(header.opcode().to_string(), name);
        assert_eq!([&header.encode(), payload.as_bytes()].concat(), datagram);
        assert_eq!(Header::decode(&datagram), Ok((header, payload.as_bytes())));
        assert!((0..datagram.len()).all(|cut| Header::decode(&datagram[..cut]).is_err()));
    }
}

#[test]
fn spare_bytes_are_ignored_and_all_16_bits_of_an_opcode_count() {
    let (header, _) =
        Header::decode(&bytes("00840304 00000007 fffeffff ffffffff ffffffff")).unwrap();
    assert_eq!(
        header.body,
        Body::Ack {
            ack_seq: Seq::new(0xfffe)
        }
    );
    let known = (0..=u16::MAX)
        .filter(|opcode| Header::decode(&[&opcode.to_be_bytes()[..], &[0; 18]].concat()).is_ok());
    assert_eq!(Vec::from_iter(known), [0, 1, 2, 3, 0x81, 0x82, 0x83, 0x84]);
}

#[test]
fn faults_are_named() {
    assert_eq!(Header::decode(&[0; 19]), Err(HeaderError::Short(19)));
    assert_eq!(Header::decode(&[1; 20]), Err(HeaderError::Opcode(0x0101)));
    assert_eq!(
        Header::decode(&[0; 23]),
        Err(HeaderError::Length {
            stated: 0,
            present: 3
        })
    );
}

#[test]
fn serial_numbers_follow_their_table() {
    let table = [
        (1, 0, 1),
        (0, 65535, 1),
        (65535, 0, -1),
        (32767, 0, 32767),
        (32768, 0, -32768),
        (0, 32768, -32768),
        (32769, 0, -32767),
        (5, 5, 0),
    ];
    for (a, b, diff) in table {
        let (a, b) = (Seq::new(a), Seq::new(b));
        assert_eq!(
            (a.diff(b), a.is_before(b), a.is_after(b)),
            (diff, diff < 0, diff > 0)
        );
    }
    // Message ids wrap at 32 bits, not at 16.
    for (a, b, diff) in [
        (0, u32::MAX, 1),
        (65_536, 0, 65_536),
        (1 << 31, 0, i32::MIN),
        (0, 1 << 31, i32::MIN),
    ] {
        assert_eq!(MessageId::new(a).diff(MessageId::new(b)), diff);
    }
    assert_eq!(
        (
            Seq::new(u16::MAX).next().get(),
            MessageId::new(u32::MAX).next().get()
        ),
        (0, 0)
    );
    assert_eq!((CREDITS, ACK_TIMEOUT), (256, Duration::from_millis(5)));
}
