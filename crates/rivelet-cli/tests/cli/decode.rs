//! `decode`.

use std::fs::{self, File};

use serde_json::json;

use crate::support::{Place, assert_fails, json};

const BLOB: &str = "95 01 cd5645 ce00100000 cedeadbeef c405 0102030405";

#[test]
fn blob_of_either_version_is_explained_from_a_file_or_standard_input() {
    let place = Place::new();
    for version in [1, 2] {
        let hex = BLOB
            .replacen("01", &format!("0{version}"), 1)
            .to_uppercase();
        fs::write(place.path("hex"), format!("\u{feff}{hex}\r\n")).unwrap();
        let expected = json!({"v": version, "am_id_base": 0x5645, "eager_max": 1 << 20, "incarnation": 0xdead_beef_u64, "worker_addr": "0102030405"});
        assert_eq!(
            json(place.rivelet("decode blob hex --json").output().unwrap()),
            expected
        );
        assert_eq!(
            json(
                place
                    .rivelet("decode --json blob")
                    .stdin(File::open(place.path("hex")).unwrap())
                    .output()
                    .unwrap()
            ),
            expected
        );
    }
    let text = place.rivelet("decode blob hex").output().unwrap().stdout;
    assert!(text.starts_with(b"velo UCX blob, version 2\n"));
}

#[test]
fn bad_blobs_say_what_is_wrong() {
    let place = Place::new();
    let cases = [
        (BLOB.replacen("01", "03", 1), "has version 3"),
        (BLOB.replace("5645", "5646"), "id base 0x5646"),
        (
            BLOB.replace("05 0102030405", "00"),
            "worker address is empty",
        ),
        (BLOB.replace("0405", ""), "cut short"),
        ("hello".to_owned(), "\"hello\" is not hex"),
        (String::new(), "no hex"),
    ];
    for (hex, words) in cases {
        fs::write(place.path("hex"), hex).unwrap();
        assert_fails(place.rivelet("decode blob hex").output().unwrap(), words);
    }
}

#[test]
fn rudp_headers_are_explained_by_their_usnic_names() {
    let place = Place::new();
    let cases = [
        (
            "00030102 01020304 05060708 090a0002 0b0c0d0e 6869",
            json!({"opcode": 3, "src_peer_id": 0x0102, "msg_id": 0x0102_0304, "offset": 0x0506_0708, "rkey": 0x090a, "length": 2, "seqno": 0x0b0c, "rdma_id": 0x0d0e}),
        ),
        (
            "00820304 00000000 01020000 00000000 00000000",
            json!({"opcode": 0x82, "src_peer_id": 0x0304, "msg_id": 0, "dst_peer_id": 0x0102}),
        ),
        (
            "00830304 00000007 ffff0000 00000005 00000000",
            json!({"opcode": 0x83, "src_peer_id": 0x0304, "msg_id": 7, "nak_seq": 0xffff, "seq_mask": 5}),
        ),
        (
            "00840304 00000007 fffe0000 00000000 00000000",
            json!({"opcode": 0x84, "src_peer_id": 0x0304, "msg_id": 7, "ack_seq": 0xfffe}),
        ),
    ];
    for (hex, expected) in cases {
        fs::write(place.path("hex"), hex).unwrap();
        assert_eq!(
            json(place.rivelet("decode rudp hex --json").output().unwrap()),
            expected
        );
    }
    for (hex, words) in [
        ("0084", "cut short"),
        (&"ff".repeat(20), "0xffff is not an opcode"),
        (&"00".repeat(21), "states 0 bytes of data, but 1"),
    ] {
        fs::write(place.path("hex"), hex).unwrap();
        assert_fails(place.rivelet("decode rudp hex").output().unwrap(), words);
    }
}

#[test]
fn linux_rpcrdma_messages_have_the_fields_that_tshark_read() {
    let place = Place::new();
    let captures = fs::read(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../rivelet-rpcrdma/tests/linux-6.1.json"
    ))
    .unwrap();
    for mut capture in serde_json::from_slice::<Vec<serde_json::Value>>(&captures).unwrap() {
        fs::write(place.path("hex"), capture["hex"].as_str().unwrap()).unwrap();
        capture["expect"]["violations"] = json!([]);
        assert_eq!(
            json(place.rivelet("decode rpcrdma hex --json").output().unwrap()),
            capture["expect"],
            "{}",
            capture["name"]
        );
    }
}

#[test]
fn rpcrdma_violations_are_listed_and_bad_structure_fails() {
    let place = Place::new();
    fs::write(
        place.path("hex"),
        "00000007 00000001 00000004 00000001 00000000 00000000 00000000",
    )
    .unwrap();
    let text =
        String::from_utf8(place.rivelet("decode rpcrdma hex").output().unwrap().stdout).unwrap();
    assert!(
        text.starts_with("RDMA_NOMSG, version 1, XID 0x00000007")
            && text.contains("violation: RDMA_NOMSG has no chunk"),
        "{text}"
    );
    fs::write(place.path("hex"), "00000007 00000001 00000004 00000001").unwrap();
    assert_fails(
        place.rivelet("decode rpcrdma hex").output().unwrap(),
        "cut short",
    );
}
