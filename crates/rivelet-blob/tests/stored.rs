//! Addresses and tokens, as bytes and as text.

use proptest::prelude::*;
use rivelet_blob::{
    Address, DialPoint, DialPointError, DialProtocol, Envelope, Incarnation, LeaseId, LeaseToken,
    Problem,
};

const OWNER: Incarnation = Incarnation::new(0x0102_0304_0506_0708);
// Every later release must open the files in `released`. Never change one.
const ADDRESS: &str = include_str!("released/address-1.txt").trim_ascii_end();
const TOKEN: &str = include_str!("released/token-1.txt").trim_ascii_end();

fn address() -> Address {
    Address::new(
        OWNER,
        ["node-1:7400", "[::1]:80"].map(|text| text.parse().unwrap()),
    )
    .unwrap()
}

fn token() -> LeaseToken {
    let id = LeaseId::from_bytes(std::array::from_fn(|at| at as u8));
    LeaseToken::new(OWNER, id, 4096).with_writable(true)
}

fn problem(text: &str) -> Problem {
    text.parse::<Address>().unwrap_err().problem()
}

#[test]
fn version_1_is_fixed_in_both_directions() {
    assert_eq!(address().to_string(), ADDRESS);
    assert_eq!(ADDRESS.parse(), Ok(address()));
    assert_eq!(token().to_string(), TOKEN);
    assert_eq!(TOKEN.parse(), Ok(token()));
}

#[test]
fn version_2_is_fixed_in_both_directions() {
    const ADDRESS: &str = "rivelet-address-52564c41021a001a100f0e0d0c0b0a09080706050403020101e81c066e6f64652d3183f228ed";
    const TOKEN: &str = "rivelet-lease-52564c5402290029100f0e0d0c0b0a090807060504030201000102030405060708090a0b0c0d0e0f001000000000000001e7dfd233";
    let owner = Incarnation::from_u128(0x0102_0304_0506_0708_090a_0b0c_0d0e_0f10);
    let address = Address::new(owner, ["node-1:7400".parse().unwrap()]).unwrap();
    let token = LeaseToken::new(owner, token().id(), 4096).with_writable(true);
    assert_eq!([address.to_string(), token.to_string()], [ADDRESS, TOKEN]);
    assert_eq!((ADDRESS.parse(), TOKEN.parse()), (Ok(address), Ok(token)));
}

#[test]
fn incarnation_that_was_stored_as_64_bits_still_opens() {
    let packed = rmp_serde::to_vec(&OWNER.get()).unwrap();
    assert_eq!(
        rmp_serde::from_slice::<Incarnation>(&packed).unwrap(),
        OWNER
    );
    assert_eq!(
        serde_json::from_str::<Incarnation>(&OWNER.get().to_string()).unwrap(),
        OWNER
    );
}

#[test]
fn pasted_text_reads_like_clean_text() {
    let wrapped = format!("{}\r\n  {}", &ADDRESS[..40], &ADDRESS[40..]);
    for text in [
        ADDRESS.to_uppercase(),
        format!("\u{feff}\n{ADDRESS}\r\n\r\n"),
        wrapped,
    ] {
        assert_eq!(text.parse(), Ok(address()), "{text:?}");
    }
}

#[test]
fn every_cut_is_called_a_cut() {
    for end in 0..ADDRESS.len() {
        assert_eq!(problem(&ADDRESS[..end]), Problem::Cut, "{end}");
    }
    let bytes = token().to_bytes();
    for end in 0..bytes.len() {
        assert_eq!(
            LeaseToken::from_bytes(&bytes[..end]).unwrap_err().problem(),
            Problem::Cut
        );
    }
}

#[test]
fn every_changed_or_added_digit_is_called_damage() {
    for at in Address::TEXT_PREFIX.len()..ADDRESS.len() {
        for digit in ["0", "f", "z", "é"]
            .into_iter()
            .filter(|&digit| digit != &ADDRESS[at..=at])
        {
            let changed = [&ADDRESS[..at], digit, &ADDRESS[at + 1..]].concat();
            assert_eq!(problem(&changed), Problem::Damaged, "{changed}");
        }
    }
    for extra in ["0", "00"] {
        assert_eq!(problem(&format!("{ADDRESS}{extra}")), Problem::Damaged);
    }
}

#[test]
fn another_format_is_called_foreign() {
    assert_eq!(problem(TOKEN), Problem::Foreign);
    let error = LeaseToken::from_bytes(&address().to_bytes()).unwrap_err();
    assert_eq!(error.to_string(), "this is not a rivelet lease token");
}

#[test]
fn later_version_is_named() {
    let later = Envelope::new("", *b"RVLA", 3).seal(b"anything");
    assert_eq!(
        Address::from_bytes(&later).unwrap_err().problem(),
        Problem::Version(3)
    );
}

#[test]
fn unknown_dial_protocol_survives_a_round_trip() {
    let bytes = Envelope::new("", *b"RVLA", 1).seal(b"12345678\x09\x50\x00\x01h");
    let address = Address::from_bytes(&bytes).unwrap();
    assert_ne!(address.dial_points()[0].protocol(), DialProtocol::Tcp);
    assert_eq!(address.to_bytes(), bytes);
}

#[test]
fn dial_point_count_is_limited() {
    let point: DialPoint = "h:1".parse().unwrap();
    for (count, valid) in [(0, false), (1, true), (32, true), (33, false)] {
        assert_eq!(
            Address::new(OWNER, vec![point.clone(); count]).is_ok(),
            valid
        );
    }
}

#[test]
fn dial_points_parse_or_name_their_fault() {
    for (text, clean) in [
        (" Node-1:80\r\n", "node-1:80"),
        ("[FE80::1%Eth0]:9", "[fe80::1%Eth0]:9"),
    ] {
        assert_eq!(text.parse::<DialPoint>().unwrap().to_string(), clean);
    }
    let fault = |text: &str| text.parse::<DialPoint>().unwrap_err();
    for text in ["node", "::1:80", "[::1]", "tcp://node:80", ""] {
        assert!(matches!(fault(text), DialPointError::Shape(_)), "{text}");
    }
    for text in [":80", "a b:80", "[1::2::3]:80", "\x1b[2J:80"] {
        assert!(matches!(fault(text), DialPointError::Host(_)), "{text}");
    }
    assert_eq!(fault("node:65536"), DialPointError::Port("65536".into()));
}

#[test]
fn serde_uses_text_or_bytes() {
    assert_eq!(serde_json::to_value(address()).unwrap(), ADDRESS);
    assert_eq!(
        serde_json::from_value::<LeaseToken>(TOKEN.into()).unwrap(),
        token()
    );
    let packed = rmp_serde::to_vec(&token()).unwrap();
    assert_eq!(packed[2..], token().to_bytes());
    assert_eq!(
        rmp_serde::from_slice::<LeaseToken>(&packed).unwrap(),
        token()
    );
}

#[test]
fn debug_hides_the_lease_secret() {
    assert!(format!("{:?}", token()).contains("id: LeaseId(..)"));
}

proptest! {
    #[test]
    fn any_sealed_body_is_refused_or_stable(body in prop::collection::vec(any::<u8>(), 0..80)) {
        match Address::from_bytes(&Envelope::new("", *b"RVLA", 1).seal(&body)) {
            Ok(address) => prop_assert_eq!(Address::from_bytes(&address.to_bytes()), Ok(address)),
            Err(error) => prop_assert_eq!(error.problem(), Problem::Damaged),
        }
        let token = LeaseToken::from_bytes(&Envelope::new("", *b"RVLT", 1).seal(&body));
        prop_assert_eq!(token.is_ok(), body.len() == 33);
    }
}
