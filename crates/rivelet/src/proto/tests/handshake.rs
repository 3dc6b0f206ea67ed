//! Two handshakes, with fabrics that fail in each way that a real one can.

use std::time::{Duration, Instant};

use rivelet_blob::{Envelope, Incarnation};
use serde::Serialize;

use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::wire::{Greeting, Step};
use crate::proto::handshake::{Agreement, Fabric, Handshake, Local, Route};
use crate::proto::path::Transport;
use crate::proto::settings::Limits;

pub(super) const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Open,
    Join,
    /// Frames vanish.
    Silent,
    /// Frames reach another handshake's worker.
    Crossed,
}

#[derive(Default)]
pub(super) struct Simulated {
    fault: Fault,
    pub(super) is_open: bool,
    is_on_shared_memory: bool,
    sent: Vec<Vec<u8>>,
}

impl Fabric for Simulated {
    fn open(&mut self, _route: &str) -> Result<Vec<u8>, String> {
        self.is_open = self.fault != Fault::Open;
        self.is_open.then(Vec::new).ok_or("no\ndevice".to_owned())
    }

    fn join(&mut self, _params: &[u8]) -> Result<(), String> {
        (self.fault != Fault::Join)
            .then_some(())
            .ok_or("unreachable".to_owned())
    }

    fn is_on_shared_memory(&self) -> bool {
        self.is_on_shared_memory
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), String> {
        match self.fault {
            Fault::Silent => {}
            Fault::Crossed => self.sent.push(Step::Probe([9; 16]).to_frame()),
            _ => self.sent.push(frame.to_vec()),
        }
        Ok(())
    }

    fn abandon(&mut self) {
        self.is_open = false;
    }
}

pub(super) fn local(side: u8) -> Local {
    let routes = [Transport::Ucx, Transport::Tcp].map(|transport| Route {
        name: transport.name(),
        transport,
        is_dialled: transport == Transport::Tcp,
    });
    Local {
        incarnation: Incarnation::new(side.into()),
        expected: None,
        nonce: [side; 16],
        limits: Limits::default(),
        liveness: TIMEOUT,
        routes: routes.to_vec(),
        unavailable: Vec::new(),
        hello: Vec::new(),
        secret: None,
        network: None,
        addresses: Vec::new(),
    }
}

/// Runs to the end, with `first` in place of the dialler's hello if it is given.
fn run(faults: [Fault; 2], first: Option<Vec<u8>>) -> [Result<Agreement, Error>; 2] {
    let fabrics = faults.map(|fault| Simulated {
        fault,
        ..Simulated::default()
    });
    run_between([local(0), local(1)], fabrics, first)
}

fn run_between(
    [dialler, listener]: [Local; 2],
    mut fabrics: [Simulated; 2],
    mut first: Option<Vec<u8>>,
) -> [Result<Agreement, Error>; 2] {
    let mut now = Instant::now();
    let mut sides = [
        Handshake::dial(now, TIMEOUT, dialler),
        Handshake::listen(now, TIMEOUT, listener),
    ];
    while !sides.iter().all(Handshake::is_over) {
        let mut moved = false;
        for (from, to) in [(0, 1), (1, 0)] {
            while let Some(frame) = sides[from].poll_transmit() {
                sides[to].handle_frame(now, &first.take().unwrap_or(frame), &mut fabrics[to]);
                sides[1].handle_verdict(Ok(()));
                moved = true;
            }
            if let Some(frame) = fabrics[from].sent.pop() {
                sides[to].handle_probe(now, &frame, &mut fabrics[to]);
                moved = true;
            }
        }
        if !moved {
            now = sides[0].poll_timeout();
            (0..2).for_each(|side| sides[side].handle_timeout(now, &mut fabrics[side]));
        }
    }
    let outcomes = sides.map(|side| side.outcome().unwrap());
    for (outcome, fabric) in outcomes.iter().zip(fabrics) {
        assert_eq!(
            fabric.is_open,
            outcome
                .as_ref()
                .is_ok_and(|agreed| agreed.transport == Transport::Ucx)
        );
    }
    outcomes
}

#[test]
fn best_route_is_used_when_it_echoes() {
    for agreed in run([Fault::None; 2], None).map(Result::unwrap) {
        assert_eq!(
            (agreed.transport, agreed.skipped.len()),
            (Transport::Ucx, 0)
        );
    }
}

#[test]
fn only_shared_memory_between_two_known_networks_is_skipped() {
    let cases = [
        ([Some(1), Some(2)], [true, true], Transport::Tcp),
        ([Some(1), Some(2)], [true, false], Transport::Tcp),
        ([Some(1), Some(2)], [false, false], Transport::Ucx),
        ([Some(1), Some(1)], [true, true], Transport::Ucx),
        ([Some(1), None], [true, true], Transport::Ucx),
        ([None, Some(2)], [true, true], Transport::Ucx),
    ];
    for (networks, on_shared_memory, expected) in cases {
        let locals = [0, 1].map(|side| Local {
            network: networks[usize::from(side)],
            ..local(side)
        });
        let fabrics = on_shared_memory.map(|is_on_shared_memory| Simulated {
            is_on_shared_memory,
            ..Simulated::default()
        });
        for agreed in run_between(locals, fabrics, None).map(Result::unwrap) {
            assert_eq!(agreed.transport, expected, "{networks:?}");
        }
    }
}

#[test]
fn each_failure_of_a_route_falls_back_and_both_sides_learn_why() {
    let late = "it carried no test frame in time";
    let crossed = "something other than the peer answered on it";
    let cases = [
        ([Fault::Join, Fault::None], 0, "unreachable"),
        ([Fault::None, Fault::Join], 1, "unreachable"),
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
                (agreed.transport, skipped.reason(), skipped.by_peer()),
                (Transport::Tcp, reason, side != finder)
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
    let frame = Envelope::new("", *b"RVLH", 1).seal(&rmp_serde::to_vec_named(&hello).unwrap());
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
