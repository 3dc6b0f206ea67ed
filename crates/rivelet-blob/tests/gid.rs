//! GIDs and their types.

use std::net::Ipv6Addr;

use rivelet_blob::{Gid, GidError, GidType};

const MAPPED: &str = "0000:0000:0000:0000:0000:ffff:c000:0201";

fn gid(text: &str) -> Gid {
    text.parse().unwrap()
}

#[test]
fn every_spelling_prints_as_eight_full_groups() {
    for text in [
        MAPPED,
        "::FFFF:192.0.2.1",
        "192.0.2.1",
        "\u{feff} ::ffff:c000:201\r\n",
    ] {
        assert_eq!(gid(text).to_string(), MAPPED);
    }
    assert_eq!("fe80".parse::<Gid>(), Err(GidError::Gid("fe80".into())));
}

#[test]
fn ipv6_converts_both_ways() {
    let address: Ipv6Addr = "2001:db8::7".parse().unwrap();
    assert_eq!(Gid::from(address).octets(), address.octets());
    assert_eq!(Ipv6Addr::from(Gid::from_octets(address.octets())), address);
}

#[test]
fn zero_and_link_local_are_recognised() {
    assert_eq!(["::", "::1"].map(|text| gid(text).is_zero()), [true, false]);
    let local = ["fe80::1", "febf::1", "169.254.3.4", "fec0::1", MAPPED, "::"];
    assert_eq!(
        local.map(|text| gid(text).is_link_local()),
        [true, true, true, false, false, false]
    );
}

#[test]
fn serde_uses_text_or_bytes() {
    let pair = (gid(MAPPED), GidType::RoceV2);
    let json = serde_json::to_string(&pair).unwrap();
    assert_eq!(json, format!(r#"["{MAPPED}","RoCE v2"]"#));
    assert_eq!(serde_json::from_str::<(Gid, GidType)>(&json).unwrap(), pair);
    let packed = rmp_serde::to_vec(&pair.0).unwrap();
    assert_eq!(packed, [&[0xc4, 16][..], &pair.0.octets()].concat());
    assert_eq!(rmp_serde::from_slice::<Gid>(&packed).unwrap(), pair.0);
}

#[test]
fn types_read_back_what_they_print() {
    for kind in [0, 1, 2, 9].map(GidType::from) {
        assert_eq!(kind.to_string().to_uppercase().parse(), Ok(kind));
    }
    assert_eq!("roce_v2\n".parse(), Ok(GidType::RoceV2));
    assert_eq!(
        "IB/RoCE v1".parse::<GidType>(),
        Err(GidError::AmbiguousType)
    );
    assert!("iwarp".parse::<GidType>().is_err());
}
