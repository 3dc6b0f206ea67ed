//! Two handshakes, with fabrics that fail in each way that a real one can.

use std::time::{Duration, Instant};

use rivelet_blob::{Envelope, Incarnation};
use serde::Serialize;

use crate::Limits;
use crate::error::{Error, ErrorKind};
use crate::handshake::encoding::{Greeting, Step};
use crate::handshake::{Agreement, CredentialKind, Handshake, LocalParams};
use crate::route::{FabricAction, MAX_PAIRS, Route, Routes};

pub(super) const TIMEOUT: Duration = Duration::from_secs(8);
const FABRIC: &str = "verbs";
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
    /// The first pair of ports that does not have the fault, if any.
    sound_from: Option<u8>,
    /// The pairs that it has been opened on.
    pairs: Vec<u8>,
    is_open: bool,
    sent: Vec<Vec<u8>>,
}

impl Simulated {
    /// Does what the handshake asks, and returns whether that was anything.
    fn serve(&mut self, now: Instant, handshake: &mut Handshake) -> bool {
        let mut any = false;
        while let Some(action) = handshake.poll_action() {
            any = true;
            if let FabricAction::Open { attempt } | FabricAction::OpenAndJoin { attempt, .. } =
                &action
            {
                self.pairs.push(attempt.pair[0]);
            }
            let is_sound =
                self.sound_from.is_some() && self.pairs.last().copied() >= self.sound_from;
            match (action, if is_sound { Fault::None } else { self.fault }) {
                (FabricAction::Close, _) => self.is_open = false,
                (FabricAction::ListPorts { .. }, _) => {
                    handshake.handle_fabric_ready(now, Vec::new())
                }
                (FabricAction::PairPorts { .. }, _) => {
                    handshake.handle_pairs((0..MAX_PAIRS as u8).map(|it| vec![it]).collect());
                }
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
        has_ports: name == FABRIC,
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
        rails: Default::default(),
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
fn run(faults: [Fault; 2], first: Option<Vec<u8>>) -> [Result<Agreement, Error>; 2] {
    run_on(&mut fabrics(faults, None), first)
}

fn fabrics(faults: [Fault; 2], sound_from: Option<u8>) -> [Simulated; 2] {
    faults.map(|fault| Simulated {
        fault,
        sound_from,
        ..Simulated::default()
    })
}

fn run_on(
    fabrics: &mut [Simulated; 2],
    mut first: Option<Vec<u8>>,
) -> [Result<Agreement, Error>; 2] {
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
    let advised = |reason| {
        format!(
            "{reason}; check that the ports reach each other, and that no switch has a smaller MTU"
        )
    };
    let late = "it carried no test frame in time";
    let crossed = "something other than the peer answered on it";
    let (lost, answered_by_another) = (&*advised(late), &*advised(crossed));
    let cases = [
        ([Fault::Join, Fault::None], 0, "unreachable"),
        ([Fault::None, Fault::Join], 1, "unreachable"),
        ([Fault::Slow, Fault::None], 0, late),
        ([Fault::None, Fault::Slow], 0, late),
        ([Fault::Silent, Fault::None], 0, lost),
        ([Fault::None, Fault::Silent], 0, lost),
        ([Fault::Crossed, Fault::None], 1, crossed),
        ([Fault::None, Fault::Crossed], 0, answered_by_another),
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
fn each_failure_on_a_pair_of_ports_leads_to_the_next() {
    let faults = [
        Fault::Open,
        Fault::Join,
        Fault::Slow,
        Fault::Silent,
        Fault::Crossed,
    ];
    let last = MAX_PAIRS as u8 - 1;
    for faults in faults
        .into_iter()
        .flat_map(|it| [[it, Fault::None], [Fault::None, it]])
    {
        let mut fabrics = fabrics(faults, Some(last));
        for agreed in run_on(&mut fabrics, None).map(Result::unwrap) {
            assert_eq!((agreed.transport, agreed.skipped.len()), (FABRIC, 0));
        }
        assert_eq!(fabrics[0].pairs, Vec::from_iter(0..=last));
        assert_eq!(fabrics[1].pairs.last(), Some(&last));
    }
}

#[test]
fn listener_opens_each_pair_that_it_named_once_and_no_other() {
    let offer = |attempt| Step::Offer {
        route: FABRIC.to_owned(),
        attempt,
        params: Vec::new(),
    };
    let ports = || Step::Ports {
        route: FABRIC.to_owned(),
        ports: Vec::new(),
    };
    let cases = [
        vec![offer(0)],
        vec![ports(), ports()],
        vec![ports(), offer(MAX_PAIRS as u8)],
        vec![ports(), offer(1), offer(1)],
    ];
    for steps in cases {
        let now = Instant::now();
        let [mut dialler, mut listener] = secured(now, [local(0), local(1)]);
        listener.handle_frame(&dialler.poll_transmit().unwrap());
        listener.handle_decision(Ok(routes()));
        for step in steps {
            assert!(!listener.is_over());
            listener.handle_frame(&step.to_frame());
            Simulated::default().serve(now, &mut listener);
        }
        let error = listener.outcome().unwrap().err().unwrap();
        assert!(
            error.to_string().ends_with("a route that it may not"),
            "{error}"
        );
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
            r"verbs skipped by the peer: no\ndevice"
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
        route: FABRIC.to_owned(),
        attempt: 0,
        params: vec![1],
    };
    let [_, listener] = run([Fault::None; 2], Some(offer.to_frame()));
    assert!(listener.err().unwrap().to_string().ends_with("out of turn"));
}
