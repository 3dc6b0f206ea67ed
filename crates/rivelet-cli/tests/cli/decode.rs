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
