//! Two handshakes, with fabrics that fail in each way that a real one can.

use std::time::{Duration, Instant};

use rivelet_blob::{Envelope, Incarnation};
use serde::Serialize;

use crate::Limits;
use crate::error::{Error, ErrorKind};
use crate::handshake::encoding::{Greeting, Step};
use crate::handshake::{Agreement, CredentialKind, Handshake, LocalParams};
use crate::route::{FabricAction, Route, Routes};

pub(super) const TIMEOUT: Duration = Duration::from_secs(8);
const FABRIC: &str = "ucx";
const SOCKET: &str = "tcp";

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Open,
    Join,
    /// Joining never ends.
    Slow,
    /// Frames vanish.
    Silent,
    /// Frames reach another handshake's worker.
    Crossed,
}

#[derive(Default)]
struct Simulated {
    fault: Fault,
    is_open: bool,
    sent: Vec<Vec<u8>>,
}

impl Simulated {
    /// Does what the handshake asks, and returns whether that was anything.
    fn serve(&mut self, now: Instant, handshake: &mut Handshake) -> bool {
        let mut any = false;
        while let Some(action) = handshake.poll_action() {
            any = true;
            match (action, self.fault) {
                (FabricAction::Close, _) => self.is_open = false,
                (FabricAction::Send(_), Fault::Silent) => {}
                (FabricAction::Send(_), Fault::Crossed) => {
                    self.sent.push(Step::Probe([9; 16]).to_frame())
                }
                (FabricAction::Send(frame), _) => self.sent.push(frame),
                (_, Fault::Open) => handshake.handle_fabric_failure("no\ndevice"),
                (FabricAction::Join { .. } | FabricAction::OpenAndJoin { .. }, Fault::Join) => {
                    handshake.handle_fabric_failure("unreachable");
                }
                (FabricAction::Join { .. } | FabricAction::OpenAndJoin { .. }, Fault::Slow) => {}
                _ => {
                    self.is_open = true;
                    handshake.handle_fabric_ready(now, Vec::new());
                }
            }
        }
        any
    }
}

pub(super) fn routes() -> Routes {
    let route = |name| Route {
        name,
        transport: name,
        is_control: name == SOCKET,
    };
    Routes {
        available: vec![route(FABRIC), route(SOCKET)],
        unavailable: Vec::new(),
    }
}

pub(super) fn local(side: u8) -> LocalParams {
    LocalParams {
        incarnation: Incarnation::new(side.into()),
        expected: None,
        nonce: [side; 16],
        limits: Limits::default(),
        liveness: TIMEOUT,
        routes: routes(),
        hello: Vec::new(),
        credentials: CredentialKind::None,
        trusts_network: false,
        addresses: Vec::new(),
    }
}

/// A dialler and a listener that have authenticated each other.
pub(super) fn secured(now: Instant, [dialler, listener]: [LocalParams; 2]) -> [Handshake; 2] {
    let identities = [dialler.incarnation, listener.incarnation];
    let mut dialler = Handshake::dial(now, TIMEOUT, dialler);
    let mut listener = Handshake::listen(now, TIMEOUT, listener);
    listener.handle_clear_frame(&dialler.poll_transmit().unwrap());
    listener.handle_secured(identities[0]);
    dialler.handle_secured(identities[1]);
    [dialler, listener]
}

/// Runs to the end, with `first` in place of the dialler's hello if it is given.
fn run(faults: [Fault; 2], mut first: Option<Vec<u8>>) -> [Result<Agreement, Error>; 2] {
    let mut fabrics = faults.map(|fault| Simulated {
        fault,
        ..Simulated::default()
    });
    let mut now = Instant::now();
    let mut sides = secured(now, [local(0), local(1)]);
    while !sides.iter().all(Handshake::is_over) {
        let mut moved = false;
        for (from, to) in [(0, 1), (1, 0)] {
            while let Some(frame) = sides[from].poll_transmit() {
                sides[to].handle_frame(&first.take().unwrap_or(frame));
                sides[1].handle_decision(Ok(routes()));
                moved = true;
            }
            moved |= fabrics[to].serve(now, &mut sides[to]);
            if let Some(frame) = fabrics[from].sent.pop() {
                sides[to].handle_probe(&frame);
                moved = true;
            }
        }
        if !moved {
            now = sides[0].poll_timeout();
            (0..2).for_each(|side| sides[side].handle_timeout(now));
        }
    }
    (0..2).for_each(|side| _ = fabrics[side].serve(now, &mut sides[side]));
    let outcomes = sides.map(|side| side.outcome().unwrap());
    for (outcome, fabric) in outcomes.iter().zip(fabrics) {
        assert_eq!(
            fabric.is_open,
            outcome
                .as_ref()
                .is_ok_and(|agreed| agreed.transport == FABRIC)
        );
    }
    outcomes
}

#[test]
fn best_route_is_used_when_it_echoes() {
    for agreed in run([Fault::None; 2], None).map(Result::unwrap) {
        assert_eq!((agreed.transport, agreed.skipped.len()), (FABRIC, 0));
    }
}

#[test]
fn each_failure_of_a_route_falls_back_and_both_sides_learn_why() {
    let late = "it carried no test frame in time";
    let crossed = "something other than the peer answered on it";
    let cases = [
        ([Fault::Join, Fault::None], 0, "unreachable"),
        ([Fault::None, Fault::Join], 1, "unreachable"),
        ([Fault::Slow, Fault::None], 0, late),
        ([Fault::None, Fault::Slow], 0, late),
        ([Fault::Silent, Fault::None], 0, late),
        ([Fault::None, Fault::Silent], 0, late),
        ([Fault::Crossed, Fault::None], 1, crossed),
        ([Fault::None, Fault::Crossed], 0, crossed),
    ];
    for (faults, finder, reason) in cases {
        for (side, agreed) in run(faults, None).map(Result::unwrap).iter().enumerate() {
            let [skipped] = &agreed.skipped[..] else {
                panic!("{:?}", agreed.skipped)
            };
            assert_eq!(
                (agreed.transport, &*skipped.reason, skipped.by_peer),
                (SOCKET, reason, side != finder)
            );
        }
    }
}

#[test]
fn peers_reason_is_escaped() {
    for (faults, other) in [
        ([Fault::Open, Fault::None], 1),
        ([Fault::None, Fault::Open], 0),
    ] {
        assert_eq!(
            run(faults, None)[other].as_ref().unwrap().skipped[0].to_string(),
            r"ucx skipped by the peer: no\ndevice"
        );
    }
}

#[test]
fn later_releases_fields_routes_and_optional_features_are_skipped() {
    #[derive(Serialize)]
    struct Later {
        #[serde(flatten)]
        known: Greeting,
        novelty: Vec<(u8, &'static str)>,
    }

    let mut known = Greeting {
        max_version: 9,
        features: 1 << 40,
        ..local(0).greeting()
    };
    known.routes.insert(0, "teleport".to_owned());
    let hello = std::collections::BTreeMap::from([(
        "hello",
        Later {
            known,
            novelty: vec![(1, "new")],
        },
    )]);
    let frame = Envelope::new("", *b"RVLH", 2).seal(&rmp_serde::to_vec_named(&hello).unwrap());
    assert!(run([Fault::None; 2], Some(frame)).iter().all(Result::is_ok));
}

#[test]
fn what_cannot_be_agreed_fails_both_sides_with_the_cause() {
    let base = local(0).greeting();
    let cases = [
        (
            Greeting {
                min_version: 3,
                max_version: 4,
                ..base.clone()
            },
            ErrorKind::Incompatible,
            "the listener speaks protocol version 2 and the dialler versions 3 to 4",
        ),
        (
            Greeting {
                required: 0x10,
                ..base.clone()
            },
            ErrorKind::Incompatible,
            "requires features 0x10",
        ),
        (
            Greeting {
                expected: Some(Incarnation::new(5)),
                ..base.clone()
            },
            ErrorKind::Restarted,
            "has restarted",
        ),
        (
            Greeting {
                window_bytes: 0,
                ..base
            },
            ErrorKind::Protocol,
            "empty window",
        ),
    ];
    for (greeting, kind, words) in cases {
        for outcome in run([Fault::None; 2], Some(Step::Hello(greeting).to_frame())) {
            let error = outcome.err().unwrap();
            assert!(
                error.kind() == kind && error.to_string().contains(words),
                "{error:?}"
            );
        }
    }
}

#[test]
fn worker_address_before_the_hello_reaches_no_fabric() {
    let offer = Step::Offer {
        route: "ucx".to_owned(),
        params: vec![1],
    };
    let [_, listener] = run([Fault::None; 2], Some(offer.to_frame()));
    assert!(listener.err().unwrap().to_string().ends_with("out of turn"));
}
