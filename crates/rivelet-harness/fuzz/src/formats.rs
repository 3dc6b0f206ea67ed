//! The stored and pasted formats, and the links' framings. What is accepted must survive being
//! written and read again.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use arbitrary::{Result, Unstructured};
use data_encoding::HEXLOWER;
use rivelet::__testing::Packet;
use rivelet::{Builder, Transport};
use rivelet_blob::velo::{Blob, Version};
use rivelet_blob::{Address, DialPoint, Envelope, Gid, GidType, Incarnation, LeaseToken};
use rivelet_cli::hex;
use rivelet_rudp::Header;
use rivelet_ucx::{MemoryKey, WorkerAddress};
use rivelet_verbs::PairAddress;

use crate::memory::Meter;
use crate::{lies, tcp};

/// The hex reader expands a dump to 8 MiB, in a vector that doubles.
const MAX_FOR_HEX: usize = 33 << 20;
const MAX_ALLOCATION: usize = 2 << 20;

pub fn run(input: &[u8]) -> Result<()> {
    let Some((&choice, bytes)) = input.split_first() else {
        return Ok(());
    };
    let (meter, text) = (Meter::start(), String::from_utf8_lossy(bytes));
    match choice % 8 {
        0 => enveloped(bytes),
        // No fuzzer finds a checksum.
        1 => {
            let magics = [b"RVLA", b"RVLT", b"RVLW", b"RVLK", b"RVLQ"];
            for (magic, version) in magics.into_iter().flat_map(|it| [(*it, 1), (*it, 2)]) {
                enveloped(&Envelope::new("sample", magic, version).seal(bytes));
            }
        }
        2 => words(&text),
        3 => {
            if let Ok(read) = hex::parse(&text)
                && (1..1 << 16).contains(&read.len())
            {
                assert_eq!(hex::parse(&HEXLOWER.encode(&read)).unwrap(), read);
            }
            meter.assert_took_at_most(MAX_FOR_HEX);
            return Ok(());
        }
        4 => blob(bytes),
        5 => {
            let mut input = Unstructured::new(bytes);
            let sample = Blob::new(Incarnation::new(7), vec![1; 40]).unwrap();
            let sample = sample.with_version(*input.choose(Version::ALL)?);
            let mut bytes = match input.arbitrary()? {
                true => sample.to_bytes(),
                false => sample.to_worker_address(),
            };
            lies::damage(&mut bytes, usize::MAX, &mut input)?;
            blob(&bytes);
        }
        6 => packets(bytes),
        _ => return tcp::run(&mut Unstructured::new(bytes)),
    }
    meter.assert_took_at_most(MAX_ALLOCATION);
    Ok(())
}

fn survives<T: Debug + PartialEq, E: Debug + Display>(
    bytes: &[u8],
    read: impl Fn(&[u8]) -> Result<T, E>,
    write: impl Fn(&T) -> Vec<u8>,
) -> Option<T> {
    let value = (read(bytes).inspect_err(|error| assert!(!error.to_string().is_empty()))).ok()?;
    assert_eq!(read(&write(&value)).unwrap(), value);
    Some(value)
}

fn survives_as_text<T: FromStr<Err: Debug + Display> + Debug + Display + PartialEq>(text: &str) {
    survives(
        text.as_bytes(),
        |bytes| str::from_utf8(bytes).unwrap().parse::<T>(),
        |value| value.to_string().into(),
    );
}

fn enveloped(bytes: &[u8]) {
    if let Some(address) = survives(bytes, Address::from_bytes, Address::to_bytes) {
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    }
    if let Some(token) = survives(bytes, LeaseToken::from_bytes, LeaseToken::to_bytes) {
        assert_eq!(token.to_string().parse::<LeaseToken>().unwrap(), token);
    }
    // SAFETY: the address is never connected to.
    survives(
        bytes,
        |it| unsafe { WorkerAddress::from_bytes(it) },
        WorkerAddress::to_bytes,
    );
    // SAFETY: the key is never unpacked.
    survives(
        bytes,
        |it| unsafe { MemoryKey::from_bytes(it) },
        MemoryKey::to_bytes,
    );
    survives(bytes, PairAddress::from_bytes, PairAddress::to_bytes);
}

fn words(text: &str) {
    survives_as_text::<Gid>(text);
    survives_as_text::<GidType>(text);
    survives_as_text::<DialPoint>(text);
    for prefix in ["", Address::TEXT_PREFIX, LeaseToken::TEXT_PREFIX] {
        survives_as_text::<Address>(&format!("{prefix}{text}"));
        survives_as_text::<LeaseToken>(&format!("{prefix}{text}"));
    }
    let _ = Builder::default().secret(text);
    assert!(!Transport::parse_list(text).is_ok_and(|list| list.is_empty()));
}

fn blob(bytes: &[u8]) {
    survives(bytes, Blob::from_bytes, Blob::to_bytes);
    let read = |bytes: &[u8]| Blob::from_worker_address(bytes, Version::ALL);
    survives(bytes, read, Blob::to_worker_address);
}

fn packets(bytes: &[u8]) {
    let mut rest = bytes;
    if let Some((packet, credits)) = Packet::read(&mut rest) {
        assert_eq!([packet.head(credits).bytes(), rest].concat(), bytes);
    }
    survives(
        bytes,
        |bytes| Header::decode(bytes).map(|(header, rest)| (header, rest.to_vec())),
        |(header, rest)| [&header.encode()[..], rest].concat(),
    );
}
