//! What is said before a link is secured, and what depends on who the peer then proves to be.

use std::time::Instant;

use data_encoding::HEXLOWER;
use rivelet_blob::{Envelope, Incarnation};

use super::handshake::{TIMEOUT, local, routes, secured};
use crate::error::{Error, ErrorKind};
use crate::handshake::encoding::Step;
use crate::handshake::{CredentialKind, Handshake, LocalParams};

fn listener() -> Handshake {
    Handshake::listen(Instant::now(), TIMEOUT, local(1))
}

#[track_caller]
fn failure(handshake: &Handshake) -> Error {
    handshake.outcome().unwrap().err().unwrap()
}

#[test]
fn opening_has_fixed_bytes() {
    let open = Handshake::dial(Instant::now(), TIMEOUT, local(0)).poll_transmit();
    let body = b"\x81\xa4open\x81\xabcredentials\xa4none";
    assert_eq!(open.unwrap(), Envelope::new("", *b"RVLH", 2).seal(body));
}

#[test]
fn dialler_of_version_1_is_refused_in_its_own_envelope() {
    let recording = include_str!("handshake-with-secret-1.txt");
    let hello = recording.split_whitespace().nth(1).unwrap();
    let mut listener = listener();
    listener.handle_clear_frame(&HEXLOWER.decode(hello.as_bytes()).unwrap());
    let said = listener.poll_transmit().unwrap();
    let body = Envelope::new("", *b"RVLH", 1).open(&said).unwrap();
    let text =
        "the listener speaks protocol version 2 and the dialler version 1; upgrade the older";
    assert!(matches!(rmp_serde::from_slice(body), Ok(Step::Refuse { text: it, .. }) if it == text));
    assert_eq!(failure(&listener).to_string(), text);
}

#[test]
fn each_mismatch_of_credentials_fails_both_sides_and_says_which() {
    use CredentialKind::{Certificate, None, Secret};

    for (kinds, words) in [
        (
            [None, Secret],
            "the listener has a secret and the dialler has none",
        ),
        (
            [Certificate, None],
            "the dialler has a certificate and the listener has none",
        ),
        (
            [Secret, Certificate],
            "the listener has a certificate and the dialler has a secret",
        ),
    ] {
        let [dialler, listener] = kinds.map(|credentials| LocalParams {
            credentials,
            ..local(0)
        });
        let mut dialler = Handshake::dial(Instant::now(), TIMEOUT, dialler);
        let mut listener = Handshake::listen(Instant::now(), TIMEOUT, listener);
        listener.handle_clear_frame(&dialler.poll_transmit().unwrap());
        dialler.handle_clear_frame(&listener.poll_transmit().unwrap());
        for error in [&dialler, &listener].map(failure) {
            assert_eq!(error.kind(), ErrorKind::Unauthenticated);
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn no_greeting_counts_in_the_clear() {
    let greeting = local(0).greeting();
    let unsecured = [
        Handshake::dial(Instant::now(), TIMEOUT, local(0)),
        listener(),
    ];
    for sides in [unsecured, secured(Instant::now(), [local(0), local(1)])] {
        let steps = [
            Step::Welcome(greeting.clone()),
            Step::Hello(greeting.clone()),
        ];
        for (mut side, step) in sides.into_iter().zip(steps) {
            side.handle_clear_frame(&step.to_frame());
            assert_eq!(failure(&side).kind(), ErrorKind::Protocol);
        }
    }
}

#[test]
fn refusal_in_the_clear_cannot_end_a_dial() {
    for cause in ["refused", "restarted"] {
        let mut dialler = Handshake::dial(Instant::now(), TIMEOUT, local(0));
        let (cause, code, text) = (cause.to_owned(), 1, "go\naway".to_owned());
        dialler.handle_clear_frame(&Step::Refuse { cause, code, text }.to_frame());
        let error = failure(&dialler);
        assert!(error.kind() == ErrorKind::Unreachable && !dialler.is_restart_certain());
        assert_eq!(error.to_string(), r"the peer says: go\naway");
    }
}

#[test]
fn another_endpoint_than_the_dialled_one_gets_no_hello_and_no_connection() {
    let dialler = LocalParams {
        expected: Some(Incarnation::new(5)),
        hello: b"password".to_vec(),
        ..local(0)
    };
    let [mut dialler, _] = secured(Instant::now(), [dialler, local(1)]);
    let hello = Step::from_frame(&dialler.poll_transmit().unwrap());
    assert!(matches!(hello, Ok(Step::Hello(greeting)) if greeting.hello.is_empty()));
    dialler.handle_frame(&Step::Welcome(local(5).greeting()).to_frame());
    assert_eq!(failure(&dialler).kind(), ErrorKind::Restarted);
}

#[test]
fn network_is_trusted_only_if_both_sides_say_so() {
    for trusts in [[false, false], [true, false], [false, true], [true, true]] {
        let locals = trusts.map(|trusts_network| LocalParams {
            trusts_network,
            ..local(0)
        });
        let [mut dialler, mut listener] = secured(Instant::now(), locals);
        listener.handle_frame(&dialler.poll_transmit().unwrap());
        listener.handle_decision(Ok(routes()));
        dialler.handle_frame(&listener.poll_transmit().unwrap());
        assert_eq!(
            [dialler, listener].map(|it| it.is_trusted()),
            [trusts == [true; 2]; 2]
        );
    }
}

#[test]
fn join_that_has_committed_withdraws_without_a_word() {
    let mut locals = [local(0), local(1)];
    locals[0].routes.available.retain(|it| it.is_control);
    locals[0].rails.joins = Some(([1; 16], 1));
    locals[0].credentials = CredentialKind::Secret;
    let routes = locals[1].routes.clone();
    let [mut dialler, mut listener] = secured(Instant::now(), locals);
    assert_eq!(listener.take_join(), Some([1; 16]));
    listener.handle_frame(&dialler.poll_transmit().unwrap());
    listener.handle_decision(Ok(routes));
    dialler.handle_frame(&listener.poll_transmit().unwrap());
    listener.handle_frame(&dialler.poll_transmit().unwrap());
    assert!(matches!(listener.outcome(), Some(Ok(_))));
    dialler.withdraw();
    assert!(dialler.is_over() && dialler.poll_transmit().is_none());
}
