//! Proving a secret, between two handshakes and against one that is played by hand.

use std::time::Instant;

use data_encoding::HEXLOWER;
use rivelet_blob::Incarnation;

use super::handshake::{Simulated, TIMEOUT, local, routes};
use crate::error::{Error, ErrorKind};
use crate::handshake::encoding::{Greeting, Step};
use crate::handshake::{Handshake, LocalParams, Secret};

const SESAME: &[u8] = b"open sesame";

fn with(side: u8, secret: &[u8]) -> LocalParams {
    LocalParams {
        secret: Some(Secret::new(secret).unwrap()),
        ..local(side)
    }
}

struct Side {
    handshake: Handshake,
    fabric: Simulated,
    was_asked: bool,
}

impl Side {
    fn new(
        start: fn(Instant, std::time::Duration, LocalParams) -> Handshake,
        local: LocalParams,
    ) -> Self {
        Self {
            handshake: start(Instant::now(), TIMEOUT, local),
            fabric: Simulated::default(),
            was_asked: false,
        }
    }

    /// Takes `frames`, and returns what it has to say.
    fn hear(&mut self, frames: &[Vec<u8>]) -> Vec<Vec<u8>> {
        for frame in frames {
            self.handshake.handle_frame(frame);
            self.was_asked |= self.handshake.awaited_decision().is_some();
            self.handshake.handle_decision(Ok(routes()));
            self.fabric.serve(Instant::now(), &mut self.handshake);
        }
        Vec::from_iter(std::iter::from_fn(|| self.handshake.poll_transmit()))
    }

    /// It must have failed before its filter or its fabric saw anything.
    #[track_caller]
    fn refusal(&self) -> Error {
        assert!(!self.was_asked && !self.fabric.is_open);
        self.handshake.outcome().unwrap().err().unwrap()
    }
}

/// Runs until a route is being probed or both have failed. Also returns each frame, in order.
fn talk(dialler: LocalParams, listener: LocalParams) -> ([Side; 2], Vec<Vec<u8>>) {
    let mut sides = [
        Side::new(Handshake::dial, dialler),
        Side::new(Handshake::listen, listener),
    ];
    let (mut said, mut all) = (Vec::new(), Vec::new());
    for turn in 0..8 {
        said = sides[turn % 2].hear(&said);
        all.extend(said.clone());
    }
    (sides, all)
}

fn is_admitted(dialler: &[u8], listener: &[u8]) -> bool {
    let (sides, _) = talk(with(0, dialler), with(1, listener));
    sides.iter().all(|side| side.fabric.is_open)
}

/// The proofs, and the checksums below, agree with Python's `hmac` and `zlib`.
#[test]
fn proofs_have_fixed_bytes() {
    let (sides, frames) = talk(with(0, SESAME), with(1, SESAME));
    assert!(sides.iter().all(|side| side.handshake.is_proven()));
    let macs = [2, 3].map(|at| match Step::from_frame(&frames[at]) {
        Ok(Step::Proof { mac }) => HEXLOWER.encode(&mac),
        other => panic!("{other:?}"),
    });
    assert_eq!(
        macs,
        [
            "00145ecee1fef024396a4d8c3c013d3fc7679ef5467cf1ffe2c8ccf45e42ae4a",
            "92efa39d345837d211e693be08229b4c6204e6c2de591b17e25f8dfd37f86ed0"
        ]
    );
    assert!(matches!(Step::from_frame(&frames[4]), Ok(Step::Welcome(_))));
}

#[test]
fn dialler_of_version_1_is_refused_before_any_challenge() {
    let recording = include_str!("handshake-with-secret-1.txt");
    let hello = recording.split_whitespace().nth(1).unwrap();
    let mut listener = Side::new(Handshake::listen, with(1, SESAME));
    let said = listener.hear(&[HEXLOWER.decode(hello.as_bytes()).unwrap()]);
    assert!(matches!(
        Step::from_frame(&said[0]),
        Ok(Step::Refuse { .. })
    ));
    assert_eq!(
        listener.refusal().to_string(),
        "the listener speaks protocol version 2 and the dialler version 1; upgrade the older"
    );
}

#[test]
fn greetings_without_a_secret_have_fixed_bytes() {
    let (_, frames) = talk(local(0), local(1));
    let length_and_crc = |frame: &Vec<u8>| (frame.len(), *frame.last_chunk().unwrap());
    assert_eq!(length_and_crc(&frames[0]), (215, [0xe0, 0x35, 0x3a, 0x03]));
    assert_eq!(length_and_crc(&frames[1]), (217, [0xe1, 0x3c, 0xb3, 0x6f]));
}

#[test]
fn each_mismatch_fails_both_sides_and_says_which() {
    let cases = [
        (with(0, b"other"), with(1, SESAME), "is not the listener's"),
        (local(0), with(1, SESAME), "and the dialler has none"),
        (with(0, SESAME), local(1), "and the listener has none"),
    ];
    for (dialler, listener, words) in cases {
        for error in talk(dialler, listener).0.map(|side| side.refusal()) {
            assert_eq!(error.kind(), ErrorKind::Unauthenticated);
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn only_a_proven_dialler_learns_of_a_restart() {
    for (secret, kind) in [
        (SESAME, ErrorKind::Restarted),
        (b"other", ErrorKind::Unauthenticated),
    ] {
        let dialler = LocalParams {
            expected: Some(Incarnation::new(5)),
            ..with(0, secret)
        };
        let (sides, _) = talk(dialler, with(1, SESAME));
        assert_eq!(sides.map(|side| side.refusal().kind()), [kind; 2]);
    }
}

#[test]
fn proof_is_good_for_one_hello_and_one_challenge() {
    let (_, recorded) = talk(with(0, SESAME), with(1, SESAME));
    let changed = Step::Hello(Greeting {
        hello: b"admin".to_vec(),
        ..with(0, SESAME).greeting()
    });
    for (hello, listener) in [(recorded[0].clone(), 2), (changed.to_frame(), 1)] {
        let mut listener = Side::new(Handshake::listen, with(listener, SESAME));
        listener.hear(&[hello, recorded[2].clone()]);
        assert_eq!(listener.refusal().kind(), ErrorKind::Unauthenticated);
    }
}

#[test]
fn listener_takes_nothing_in_place_of_a_proof() {
    let (_, recorded) = talk(with(0, SESAME), with(1, SESAME));
    let commit = Step::Commit {
        route: "tcp".to_owned(),
        skipped: Vec::new(),
    };
    let others = recorded.iter().filter(|&frame| *frame != recorded[2]);
    for frame in others.cloned().chain([commit.to_frame()]) {
        let mut listener = Side::new(Handshake::listen, with(1, SESAME));
        assert_eq!(listener.hear(&recorded[..1]), recorded[1..2]);
        let [answer] = &listener.hear(&[frame])[..] else {
            panic!("it said more than a refusal")
        };
        assert!(matches!(Step::from_frame(answer), Ok(Step::Refuse { .. })));
        listener.refusal();
    }
}

#[test]
fn dialler_is_not_taken_in_by_a_false_listener() {
    let (_, recorded) = talk(with(0, SESAME), with(1, SESAME));
    let [_, challenge, own_proof, proof, welcome, ..] = &recorded[..] else {
        panic!("{recorded:?}")
    };
    let plain_welcome = Step::Welcome(local(1).greeting()).to_frame();
    let cases = [
        (0, vec![welcome], ErrorKind::Unauthenticated),
        (0, vec![&plain_welcome], ErrorKind::Unauthenticated),
        (0, vec![challenge, welcome], ErrorKind::Protocol),
        (0, vec![proof, welcome], ErrorKind::Protocol),
        (
            0,
            vec![challenge, own_proof, welcome],
            ErrorKind::Unauthenticated,
        ),
        // A replay, to a dialler with another nonce.
        (
            2,
            vec![challenge, proof, welcome],
            ErrorKind::Unauthenticated,
        ),
    ];
    for (side, frames, kind) in cases {
        let mut dialler = Side::new(Handshake::dial, with(side, SESAME));
        dialler.hear(&Vec::from_iter(frames.into_iter().cloned()));
        assert_eq!(dialler.refusal().kind(), kind);
    }
}

#[test]
fn listener_that_knows_no_secrets_is_blamed_on_the_secret() {
    let refusal = Step::Refuse {
        cause: "incompatible".to_owned(),
        code: 0,
        text: "one side requires features 0x1".to_owned(),
    };
    let mut dialler = Side::new(Handshake::dial, with(0, SESAME));
    dialler.hear(&[refusal.to_frame()]);
    assert_eq!(
        dialler.refusal().to_string(),
        "the dialler has a secret, and the listener says: one side requires features 0x1"
    );
}

#[test]
fn secrets_that_differ_in_one_byte_are_told_apart() {
    let different: [(&[u8], &[u8]); 3] = [
        (b"key ", b"key"),
        (b"key\none", b"key\ntwo"),
        (b"\x80\x81", b"\x80\x82"),
    ];
    for (one, other) in different {
        assert!(is_admitted(one, one) && !is_admitted(one, other), "{one:?}");
    }
}

#[test]
fn blank_and_huge_secrets_are_refused() {
    let blanks: [&[u8]; 4] = [b"", b"\r\n", b" \n", b"\0\0"];
    for blank in blanks {
        let error = Secret::new(blank).unwrap_err();
        assert_eq!(error.to_string(), "the secret is empty");
    }
    assert!(is_admitted(&[7; 4096], &[7; 4096]));
    assert_eq!(
        Secret::new(&[7; 4097]).unwrap_err().kind(),
        ErrorKind::Invalid
    );
}
