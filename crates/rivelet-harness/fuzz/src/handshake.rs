//! A dialler and a listener, with the fuzzer between them: in the clear, and as a peer that has been
//! authenticated and lies. It has a recording of an earlier handshake.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use arbitrary::{Result, Unstructured};
use rivelet_blob::{Envelope, Incarnation};
use rivelet_proto::Limits;
use rivelet_proto::handshake::encoding::{Greeting, Skip, Step};
use rivelet_proto::handshake::{
    CredentialKind, Handshake, LocalParams, MAX_HELLO, MIN_LIVENESS, RailParams,
};
use rivelet_proto::link_io::MAX_FRAME;
use rivelet_proto::route::{FabricAction, Route, Routes};

use crate::lies;
use crate::memory::Meter;

const ENVELOPE: Envelope = Envelope::new("handshake", *b"RVLH", 2);
const TIMEOUT: Duration = Duration::from_secs(8);
const KINDS: [CredentialKind; 3] = [
    CredentialKind::None,
    CredentialKind::Secret,
    CredentialKind::Certificate,
];
const ROUTES: [&str; 3] = ["ucx", "verbs", "tcp"];
const HELLO: &[u8] = b"hello";
const MAX_HELD: usize = 4 << 20;

/// Every frame of a handshake, with nonces of its own.
static RECORDING: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut world = World::new([KINDS[1]; 2], 10);
    for turn in 0..30 {
        world.relay(turn % 2);
    }
    assert!((world.sides.iter()).all(|side| matches!(side.handshake.outcome(), Some(Ok(_)))));
    world.seen
});

#[derive(Default)]
struct Simulated {
    /// Each action takes one bit, and fails if that is set.
    failures: u8,
    was_used: bool,
    sent: Vec<Vec<u8>>,
}

struct Side {
    handshake: Handshake,
    is_secured: bool,
    fabric: Simulated,
}

impl Side {
    /// Does what the handshake asks of its fabric.
    fn serve(&mut self, now: Instant) {
        let Self {
            handshake, fabric, ..
        } = self;
        while let Some(action) = handshake.poll_action() {
            if action == FabricAction::Close {
                continue;
            }
            fabric.was_used = true;
            fabric.failures = fabric.failures.rotate_right(1);
            match action {
                _ if fabric.failures >= 0x80 => handshake.handle_fabric_failure("it failed"),
                FabricAction::Send(frame) => fabric.sent.push(frame),
                FabricAction::PairPorts { .. } => handshake.handle_pairs(vec![vec![1], vec![2]]),
                _ => handshake.handle_fabric_ready(now, vec![1; 8]),
            }
        }
    }
}

fn routes() -> Routes {
    let route = |name| Route {
        name,
        transport: name,
        is_control: name == "tcp",
        has_ports: name == "verbs",
    };
    Routes {
        available: ROUTES.map(route).to_vec(),
        unavailable: Vec::new(),
    }
}

struct World {
    now: Instant,
    sides: [Side; 2],
    seen: Vec<Vec<u8>>,
}

fn text(input: &mut Unstructured<'_>) -> Result<String> {
    Ok(match input.int_in_range(0..=4)? {
        route @ 0..3 => ROUTES[route].to_owned(),
        3 => String::from_utf8_lossy(lies::bytes(input)?).into_owned(),
        _ => (input.arbitrary::<char>()?.to_string()).repeat(input.int_in_range(0..=2000)?),
    })
}

fn skip(input: &mut Unstructured<'_>) -> Result<Skip> {
    Ok(Skip {
        route: text(input)?,
        reason: text(input)?,
    })
}

fn change_greeting(greeting: &mut Greeting, input: &mut Unstructured<'_>) -> Result<()> {
    let number = lies::number(input)?;
    match input.int_in_range(0..=11)? {
        0 => greeting.min_version = number as u16,
        1 => greeting.max_version = number as u16,
        2 => greeting.features = number,
        3 => greeting.required = number,
        4 => greeting.expected = Some(Incarnation::new(number)),
        5 => greeting.max_message = number,
        6 => greeting.window_bytes = number,
        7 => greeting.window_messages = number,
        8 => greeting.liveness_ms = number as u32,
        9 => greeting.routes = vec![text(input)?; number as usize % 4],
        10 => greeting.skipped.push(skip(input)?),
        _ => greeting.hello = vec![0; number as usize % MAX_FRAME],
    }
    Ok(())
}

/// A well-formed step that its sender never said.
fn forge(frame: &[u8], input: &mut Unstructured<'_>) -> Result<Step> {
    let mut step = Step::from_frame(frame).unwrap_or(Step::Ready);
    let attempt = input.int_in_range(0..=4)?;
    match (&mut step, input.int_in_range(0..=11)?) {
        (Step::Hello(greeting) | Step::Welcome(greeting), 0..3) => {
            change_greeting(greeting, input)?
        }
        (_, 3) => {
            let Skip { route, reason } = skip(input)?;
            step = Step::Skip {
                route,
                attempt,
                reason,
            }
        }
        (_, 4) => {
            let (route, skipped) = (text(input)?, vec![skip(input)?]);
            step = Step::Commit { route, skipped }
        }
        (_, 5) => {
            let (route, params) = (text(input)?, Vec::new());
            step = Step::Offer {
                route,
                attempt,
                params,
            }
        }
        (_, 6) => {
            let (cause, code, text) = (text(input)?, 1, text(input)?);
            step = Step::Refuse { cause, code, text }
        }
        (_, 7) => {
            let credentials = *input.choose(&KINDS)?;
            let joins = input.arbitrary()?;
            step = Step::Open { credentials, joins }
        }
        (_, 8) => step = Step::Withdraw,
        (_, 9) => {
            let (route, ports) = (text(input)?, Vec::new());
            step = Step::Ports { route, ports }
        }
        (_, 10) => {
            let (route, pairs) = (
                text(input)?,
                vec![Default::default(); 2 * usize::from(attempt)],
            );
            step = Step::Pairs { route, pairs }
        }
        _ => {}
    }
    Ok(step)
}

impl World {
    fn new(kinds: [CredentialKind; 2], first_nonce: u8) -> Self {
        let now = Instant::now();
        let sides = [0, 1].map(|side| {
            let local = LocalParams {
                incarnation: Incarnation::new(side as u64),
                expected: None,
                nonce: [first_nonce + side as u8; 16],
                limits: Limits::default(),
                liveness: TIMEOUT,
                routes: routes(),
                hello: HELLO.to_vec(),
                credentials: kinds[side],
                trusts_network: side == 0,
                addresses: Vec::new(),
                rails: RailParams {
                    max: 8,
                    ..RailParams::default()
                },
            };
            Side {
                handshake: [Handshake::dial, Handshake::listen][side](now, TIMEOUT, local),
                is_secured: false,
                fabric: Simulated::default(),
            }
        });
        Self {
            now,
            sides,
            seen: Vec::new(),
        }
    }

    fn intercept(&mut self, from: usize) -> Option<Vec<u8>> {
        let frame = self.sides[from].handshake.poll_transmit()?;
        assert!(
            frame.len() <= MAX_FRAME,
            "no link carries {} bytes",
            frame.len()
        );
        self.seen.push(frame.clone());
        Some(frame)
    }

    fn deliver(&mut self, to: usize, frame: &[u8], is_clear: bool) {
        let Side {
            handshake,
            is_secured,
            ..
        } = &mut self.sides[to];
        if handshake.is_over() || frame.len() > MAX_FRAME {
            return;
        } else if is_clear || !*is_secured {
            let had_greeting = handshake.is_greeted();
            handshake.handle_clear_frame(frame);
            assert_eq!(
                handshake.is_greeted(),
                had_greeting,
                "a greeting counted in the clear"
            );
        } else {
            handshake.handle_frame(frame);
        }
        self.check();
    }

    fn probe(&mut self, to: usize, frame: &[u8]) {
        let handshake = &mut self.sides[to].handshake;
        if handshake.is_probing() {
            handshake.handle_probe(frame);
        }
    }

    /// Does what an honest network and listener would.
    fn relay(&mut self, from: usize) {
        self.sides[from].handshake.handle_decision(Ok(routes()));
        self.sides[from].serve(self.now);
        if let Some(frame) = self.intercept(from) {
            self.deliver(1 - from, &frame, false);
        } else if !self.sides[from].is_secured && self.sides[1].handshake.has_heard() {
            let side = &mut self.sides[from];
            side.is_secured = side.handshake.admit_records();
            (side.handshake).handle_secured(Incarnation::new(1 - from as u64));
        } else if let Some(frame) = self.sides[from].fabric.sent.pop() {
            self.probe(1 - from, &frame);
        }
    }

    fn step(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let choice: u8 = input.arbitrary()?;
        let (from, to) = (usize::from(choice & 1), usize::from(choice >> 1 & 1));
        let kind = choice >> 2 & 15;
        let mut frame = match kind {
            0..7 => {
                self.relay(from);
                return Ok(());
            }
            7 => {
                self.now += Duration::from_millis(input.int_in_range(0..=3000)?);
                self.run_timers();
                return Ok(());
            }
            8 | 9 => input.choose(&RECORDING)?.clone(),
            10 if !self.seen.is_empty() => input.choose(&self.seen)?.clone(),
            _ => self.intercept(from).unwrap_or_default(),
        };
        match input.int_in_range(0..=5)? {
            0 | 1 => {}
            2 | 3 => frame = forge(&frame, input)?.to_frame(),
            4 => {
                let mut body = ENVELOPE.open(&frame).unwrap_or_default().to_vec();
                lies::damage(&mut body, usize::MAX, input)?;
                frame = ENVELOPE.seal(&body);
            }
            _ => lies::damage(&mut frame, usize::MAX, input)?,
        }
        match choice >> 6 {
            0 => self.probe(to, &frame),
            way => self.deliver(to, &frame, way == 1),
        }
        Ok(())
    }

    fn run_timers(&mut self) {
        for Side { handshake, .. } in &mut self.sides {
            if !handshake.is_over() && handshake.poll_timeout() <= self.now {
                handshake.handle_timeout(self.now);
            }
        }
    }

    fn check(&self) {
        for Side {
            handshake,
            is_secured,
            fabric,
        } in &self.sides
        {
            let (outcome, candidate) = (handshake.outcome(), handshake.awaited_decision());
            let trusts = fabric.was_used || candidate.is_some() || matches!(outcome, Some(Ok(_)));
            assert!(!trusts || *is_secured, "a stranger got in");
            let lines = match outcome {
                Some(Ok(agreed)) => {
                    let (limits, ours) = (agreed.negotiated.limits, Limits::default());
                    assert!((1..=ours.window_bytes).contains(&limits.window_bytes));
                    assert!((1..=ours.window_messages).contains(&limits.window_messages));
                    assert!(limits.max_message <= ours.max_message);
                    assert!(agreed.negotiated.peer_liveness >= MIN_LIVENESS);
                    assert!(agreed.hello.len() <= MAX_HELLO);
                    agreed.skipped.iter().map(ToString::to_string).collect()
                }
                Some(Err(error)) => vec![error.to_string()],
                None => Vec::new(),
            };
            assert!(!lines.concat().contains(char::is_control), "{lines:?}");
        }
    }
}

pub fn run(input: &[u8]) -> Result<()> {
    let (input, meter) = (&mut Unstructured::new(input), Meter::start());
    let mut world = World::new([*input.choose(&KINDS)?, *input.choose(&KINDS)?], 0);
    for side in &mut world.sides {
        side.fabric.failures = lies::number(input)? as u8;
    }
    while !input.is_empty() && !world.sides.iter().all(|side| side.handshake.is_over()) {
        world.step(input)?;
        meter.assert_holds_at_most(MAX_HELD);
    }
    world.now += TIMEOUT;
    world.run_timers();
    world.check();
    for side in 0..2 {
        assert!(world.sides[side].handshake.is_over());
        while world.intercept(side).is_some() {}
    }
    Ok(())
}
