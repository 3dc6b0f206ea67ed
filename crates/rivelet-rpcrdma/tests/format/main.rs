//! The format against literal bytes, captures of Linux and seeded random cases.

mod codec;
mod golden;
mod placement;
mod roles;

use proptest::test_runner::{Config, RngSeed};
use rivelet_rpcrdma::{Header, Segment};

fn bytes(hex: &str) -> Vec<u8> {
    data_encoding::HEXLOWER
        .decode(hex.replace(' ', "").as_bytes())
        .unwrap()
}

fn segment(handle: u32, length: u32, offset: u64) -> Segment {
    Segment {
        handle,
        length,
        offset,
    }
}

fn encoded(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut message = Vec::new();
    header.encode(&mut message);
    assert_eq!(message.len(), header.encoded_len());
    [&message, payload].concat()
}

/// What the NFS client and server of Linux 6.1 sent over Soft-RoCE, with the fields as tshark read them.
fn linux_messages() -> Vec<(serde_json::Value, Vec<u8>)> {
    let all: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("../linux-6.1.json")).unwrap();
    assert_eq!(all.len(), 42);
    all.into_iter()
        .map(|entry| (entry.clone(), bytes(entry["hex"].as_str().unwrap())))
        .collect()
}

fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(8166),
        failure_persistence: None,
        ..Config::default()
    }
}
