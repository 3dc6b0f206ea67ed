//! A key exchange and the session that follows it, with the fuzzer on the path. It can also make the
//! dialler's TLS send any frame, as a stranger who has finished that handshake can.

use std::io::IoSlice;
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use rivelet::__testing::{Evidence, KeyExchange, Secret, Security, Tls};
use rivelet_proto::handshake::Role;
use rivelet_proto::link_io::{Inbound, MAX_FRAME, OfferedBody};

use crate::lies;
use crate::memory::Meter;

const SECRETS: [&[u8]; 2] = [b"the first secret", b"the other secret"];
const MAX_HELD: usize = 2 << 20;

/// With no secret, and with each of those.
#[allow(deprecated, reason = "it is the default provider")]
static ENDPOINTS: LazyLock<[Security; 3]> = LazyLock::new(|| {
    let provider = rivelet::rustls::crypto::ring::default_provider().into();
    [&[], &SECRETS[..1], &SECRETS[1..]].map(|secrets| {
        let secrets = secrets.iter().map(|it| Secret::new(it).unwrap()).collect();
        let security = Security::new(&provider).unwrap();
        security.with_evidence(&Evidence::Secrets(secrets)).unwrap()
    })
});

#[derive(Default)]
struct Frames(Vec<Vec<u8>>);

impl Inbound for Frames {
    fn frame(&mut self, frame: &[u8], body: Option<OfferedBody>) -> bool {
        assert!(body.is_none());
        self.0.push(frame.to_vec());
        frame.len() % 4 != 1
    }
}

fn output(tls: &mut Tls) -> Vec<u8> {
    let mut bytes = Vec::new();
    let keep = |records: &[IoSlice<'_>]| {
        records.iter().for_each(|it| bytes.extend_from_slice(it));
        Ok(())
    };
    tls.transmit(keep).unwrap();
    assert!(
        !SECRETS
            .iter()
            .any(|it| bytes.windows(it.len()).any(|run| run == *it))
    );
    bytes
}

/// What arrives of `bytes`, in parts. Also returns whether that is what was sent.
fn travel(sent: Vec<u8>, input: &mut Unstructured<'_>) -> Result<(Vec<Vec<u8>>, bool)> {
    let mut bytes = sent.clone();
    match input.int_in_range(0..=15)? {
        13 => bytes.extend_from_within(..),
        14 | 15 => lies::damage(&mut bytes, usize::MAX, input)?,
        _ => {}
    }
    let size = match lies::number(input)? as usize {
        0..8 => usize::MAX,
        size => size,
    };
    Ok((bytes.chunks(size).map(Vec::from).collect(), bytes == sent))
}

fn assert_is_text(error: &rivelet::Error) {
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}

/// Gives both sessions, if both sides let the other in.
fn exchange(input: &mut Unstructured<'_>) -> Result<Option<[Box<Tls>; 2]>> {
    let chosen = [input.choose_index(3)?, input.choose_index(3)?];
    let mut sides = [(Role::Dialler, chosen[0]), (Role::Listener, chosen[1])]
        .map(|(role, at)| KeyExchange::new(role, ENDPOINTS[at].clone(), String::new()));
    let (mut is_done, mut parts, mut is_honest) = ([false; 2], vec![Vec::new()], true);
    for side in [0, 1, 0, 1, 0] {
        for part in parts {
            match sides[side].advance(&part) {
                Ok(None) => {}
                Ok(Some(peer)) => {
                    assert!(
                        chosen[side] == 0 || chosen[0] == chosen[1],
                        "a stranger got in"
                    );
                    assert_eq!(peer.incarnation, ENDPOINTS[chosen[1 - side]].incarnation());
                    is_done[side] = true;
                    break;
                }
                Err(error) => {
                    assert_is_text(&error);
                    assert!(!is_honest || chosen[0] != chosen[1], "{error}");
                    return Ok(None);
                }
            }
        }
        let Some(tls) = sides[side].tls() else {
            return Ok(None);
        };
        if input.int_in_range(0..=15)? == 15 {
            tls.encrypt([lies::bytes(input)?, &[], &[]], lies::bytes(input)?)
                .unwrap();
            is_honest = false;
        }
        let is_intact;
        (parts, is_intact) = travel(output(tls), input)?;
        is_honest &= is_intact;
    }
    assert!(!is_honest || is_done == [true; 2]);
    Ok(is_honest.then(|| sides.map(|side| side.into_tls().unwrap())))
}

pub fn run(input: &[u8]) -> Result<()> {
    LazyLock::force(&ENDPOINTS);
    let (input, meter) = (&mut Unstructured::new(input), Meter::start());
    let Some([mut sender, mut receiver]) = exchange(input)? else {
        return Ok(());
    };
    let (mut sent, mut found, mut is_intact) = (Vec::new(), Frames::default(), true);
    for round in 0..input.int_in_range(1..=16u8)? {
        for _ in 0..input.int_in_range(1..=4)? {
            let frame = sent.push_mut(vec![round; lies::number(input)? as usize % (MAX_FRAME + 1)]);
            sender.encrypt([frame, &[], &[]], &[]).unwrap();
        }
        let (parts, is_same) = travel(output(&mut sender), input)?;
        is_intact &= is_same;
        let mut result =
            (parts.iter()).try_for_each(|it| receiver.decrypt(it, &mut found).map(drop));
        while result.is_ok() && receiver.is_paused() {
            result = receiver.decrypt(&[], &mut found).map(drop);
        }
        assert!(
            sent.starts_with(&found.0),
            "what was never sent has arrived"
        );
        assert!(!is_intact || (result.is_ok() && found.0 == sent));
        meter.assert_holds_at_most(MAX_HELD);
        if let Err(error) = result {
            assert_is_text(&error);
            break;
        }
    }
    Ok(())
}
