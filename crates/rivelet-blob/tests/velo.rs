//! velo's blob against literal bytes.

use data_encoding::HEXLOWER;
use proptest::prelude::*;
use rivelet_blob::Incarnation;
use rivelet_blob::velo::{Blob, BlobError, Kind, MAX_EAGER_MAX, Version};

// Every later release must open the files in `released`. Never change one.
const GOLDEN: &str = include_str!("released/velo-blob-1.hex").trim_ascii_end();
const GOLDEN_2: &str = include_str!("released/velo-blob-2.hex").trim_ascii_end();

fn bytes(hex: &str) -> Vec<u8> {
    HEXLOWER.decode(hex.replace(' ', "").as_bytes()).unwrap()
}

fn blob(incarnation: u64) -> Blob {
    Blob::new(Incarnation::new(incarnation), vec![1, 2, 3, 4, 5]).unwrap()
}

#[test]
fn golden_blob_in_both_directions() {
    assert_eq!(blob(0xdead_beef).to_bytes(), bytes(GOLDEN));
    assert_eq!(Blob::from_bytes(&bytes(GOLDEN)), Ok(blob(0xdead_beef)));
}

#[test]
fn golden_blob_of_version_2_in_both_directions() {
    let second = blob(0xdead_beef).with_version(Version::V2);
    assert_eq!(second.to_bytes(), bytes(GOLDEN_2));
    assert_eq!(
        Blob::from_bytes_as(&bytes(GOLDEN_2), Version::ALL),
        Ok(second)
    );
}

#[test]
fn worker_address_holds_the_blob_as_integers() {
    let ucx =
        "a3756378 dc0016 cc95 01 cccd5645 ccce00100000 ccceccdeccadccbeccef ccc405 0102030405";
    let read = |hex: &str| Blob::from_worker_address(&bytes(hex), Version::ALL);
    assert_eq!(
        blob(0xdead_beef).to_worker_address(),
        bytes(&format!("81 {ucx}"))
    );
    assert_eq!(
        read(&format!("82 a3746370 9107 {ucx}")),
        Ok(blob(0xdead_beef))
    );
    assert_eq!(read("81 a3746370 9107"), Err(BlobError::NoUcx));
    assert_eq!(read("81 a3756378 ddffffffff 01"), Err(BlobError::Cut));
}

#[test]
fn reader_refuses_versions_that_it_does_not_speak() {
    let second = blob(1).with_version(Version::V2).to_bytes();
    assert_eq!(
        Blob::from_bytes(&second),
        Err(BlobError::Version {
            found: 2,
            spoken: vec![1]
        })
    );
    assert_eq!(
        Blob::from_bytes_as(&second, Version::ALL)
            .unwrap()
            .version(),
        Version::V2
    );
    let other_fields = Blob::from_bytes_as(&bytes("92 03 c0"), Version::ALL);
    assert_eq!(
        other_fields,
        Err(BlobError::Version {
            found: 3,
            spoken: vec![1, 2]
        })
    );
}

#[test]
fn each_fault_has_its_own_error() {
    let fault = |hex: &str| Blob::from_bytes(&bytes(hex)).unwrap_err();
    assert_eq!(
        fault("95 01 cd5646 00 00 c401 01"),
        BlobError::IdBase(0x5646)
    );
    assert_eq!(fault("95 01 cd5645 00 00 c400"), BlobError::EmptyAddress);
    assert_eq!(fault(&format!("{GOLDEN} 00")), BlobError::TrailingBytes(1));
    assert_eq!(fault("95 01 cd5645 00 00 c6ffffffff 01"), BlobError::Cut);
    assert!(matches!(fault("a3 616263"), BlobError::Foreign(_)));
    assert!(matches!(
        fault(&format!("9201{}", "91".repeat(9999))),
        BlobError::Foreign(_)
    ));
    assert_eq!(
        Blob::from_bytes(&vec![0; 65_537]),
        Err(BlobError::TooLong(65_537))
    );
}

#[test]
fn every_truncation_is_a_cut() {
    let whole = bytes(GOLDEN);
    for end in 0..whole.len() {
        assert_eq!(
            Blob::from_bytes(&whole[..end]),
            Err(BlobError::Cut),
            "{end}"
        );
    }
}

#[test]
fn seven_ids_follow_the_base() {
    let ids = Vec::from_iter(Kind::ALL.iter().map(|kind| kind.am_id()));
    assert_eq!(ids, Vec::from_iter(0x5645..=0x564b));
    assert_eq!(Kind::from_am_id(0x5649), Some(Kind::ShuttingDown));
    assert_eq!(Kind::from_am_id(0x564a), Some(Kind::Ping));
    assert_eq!([0x5644, 0x564c].map(Kind::from_am_id), [None, None]);
}

#[test]
fn pair_uses_the_smaller_eager_limit() {
    let small = blob(1).with_eager_max(4096).unwrap();
    assert_eq!(
        [
            small.pair_eager_max(&blob(2)),
            blob(2).pair_eager_max(&small)
        ],
        [4096, 4096]
    );
    assert!(blob(1).with_eager_max(MAX_EAGER_MAX + 1).is_err());
    let greedy = Blob::from_bytes(&bytes("95 01 cd5645 ceffffffff 00 c401 01")).unwrap();
    assert_eq!(greedy.pair_eager_max(&greedy), MAX_EAGER_MAX);
}

#[test]
fn new_incarnation_is_a_restart() {
    assert!(blob(2).is_restart_of(&blob(1)));
    assert!(!blob(1).with_eager_max(1).unwrap().is_restart_of(&blob(1)));
}

proptest! {
    #[test]
    fn blobs_round_trip(id: u64, eager in 0..=MAX_EAGER_MAX, addr in prop::collection::vec(any::<u8>(), 1..600)) {
        let blob = Blob::new(Incarnation::new(id), addr).unwrap().with_eager_max(eager).unwrap();
        prop_assert_eq!(Blob::from_bytes(&blob.to_bytes()), Ok(blob));
    }
}
