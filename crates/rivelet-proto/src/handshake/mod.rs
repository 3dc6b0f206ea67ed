//! From a control link to an agreed route.
//!
//! The sides greet each other on the control link, prove their secret if they have one, and then
//! search for a [route](crate::route). The dialler proves first, so that a listener gives a stranger
//! nothing to test guesses against.

pub mod encoding;
mod greeting;
mod negotiated;
mod secret;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rivelet_blob::Incarnation;

use self::encoding::{Greeting, Step};
pub use self::greeting::{LocalParams, MAX_HELLO};
pub use self::negotiated::{MIN_LIVENESS, Negotiated};
pub use self::secret::Secret;
use self::secret::{Proof, Role, one_sided};
use crate::error::{Error, ErrorKind, Reason, escape};
use crate::route::{FabricAction, RouteSearch, Routes, SkippedTransport};

/// The code of a refusal for a restart, from a listener that has every address of the old one.
const AT_EVERY_ADDRESS: u32 = 1;
/// One route may take this share of the handshake's time.
const ROUTE_SHARE: u32 = 4;

/// What a successful handshake settled.
pub struct Agreement {
    pub peer: Incarnation,
    pub hello: Vec<u8>,
    pub negotiated: Negotiated,
    pub transport: &'static str,
    pub skipped: Vec<SkippedTransport>,
}

enum State {
    // The listener's.
    AwaitingHello,
    AwaitingDiallersProof,
    /// The listener's application is looking at the hello.
    AwaitingDecision,

    // The dialler's.
    AwaitingChallenge,
    AwaitingListenersProof,
    AwaitingWelcome,

    Routing(Box<RouteSearch>),
    Failed(Error),
}

pub struct Handshake {
    role: Role,
    local: LocalParams,
    state: State,
    peer: Option<Greeting>,
    /// What the proofs are over: the hello's frame, and then the listener's nonce.
    transcript: Vec<u8>,
    is_proven: bool,
    is_withdrawn: bool,
    is_restart_certain: bool,
    outgoing: VecDeque<Step>,
    timeout: Duration,
    deadline: Instant,
}

impl Handshake {
    pub fn dial(now: Instant, timeout: Duration, local: LocalParams) -> Self {
        let hello = Step::Hello(local.greeting());
        let (state, transcript) = match local.secret {
            Some(_) => (State::AwaitingChallenge, hello.to_frame()),
            None => (State::AwaitingWelcome, Vec::new()),
        };
        Self {
            role: Role::Dialler,
            state,
            transcript,
            outgoing: [hello].into(),
            ..Self::listen(now, timeout, local)
        }
    }

    /// A listener's routes come later, with its decision.
    pub fn listen(now: Instant, timeout: Duration, local: LocalParams) -> Self {
        Self {
            role: Role::Listener,
            local,
            state: State::AwaitingHello,
            peer: None,
            transcript: Vec::new(),
            is_proven: false,
            is_withdrawn: false,
            is_restart_certain: false,
            outgoing: VecDeque::new(),
            timeout,
            deadline: now + timeout,
        }
    }

    /// The next frame for the control link.
    pub fn poll_transmit(&mut self) -> Option<Vec<u8>> {
        let step = match (self.outgoing.pop_front(), &mut self.state) {
            (None, State::Routing(search)) => search.poll_transmit(),
            (step, _) => step,
        };
        step.as_ref().map(Step::to_frame)
    }

    pub fn poll_action(&mut self) -> Option<FabricAction> {
        match &mut self.state {
            State::Routing(search) => search.poll_action(),
            _ => None,
        }
    }

    /// Takes a frame from the control link.
    pub fn handle_frame(&mut self, frame: &[u8]) {
        if let Err(error) = self.handle_step(frame) {
            self.refuse(error);
        }
    }

    fn handle_step(&mut self, frame: &[u8]) -> Result<(), Error> {
        match (&mut self.state, Step::from_frame(frame)?) {
            (_, Step::Refuse { cause, code, text }) => self.handle_refusal(&cause, code, &text),
            (_, Step::Withdraw) if self.role == Role::Listener => {
                self.withdraw();
                self.outgoing.clear();
            }
            (State::AwaitingHello, Step::Hello(greeting)) => {
                self.local.check_protocol(self.role, &greeting)?;
                self.peer = Some(greeting);
                if self.local.secret.is_none() {
                    return self.await_decision();
                }
                // The frame as it came, so that the proofs cover fields that this side skips.
                let nonce = self.local.nonce;
                self.transcript = [frame, &nonce].concat();
                self.outgoing.push_back(Step::Challenge { nonce });
                self.state = State::AwaitingDiallersProof;
            }
            (State::AwaitingChallenge, Step::Challenge { nonce }) => {
                self.transcript.extend(nonce);
                self.prove();
                self.state = State::AwaitingListenersProof;
            }
            (State::AwaitingChallenge, Step::Welcome(_)) => return Err(one_sided(Role::Dialler)),
            (State::AwaitingDiallersProof, Step::Proof { mac }) => {
                self.verify(&mac)?;
                self.prove();
                self.await_decision()?;
            }
            (State::AwaitingListenersProof, Step::Proof { mac }) => {
                self.verify(&mac)?;
                self.state = State::AwaitingWelcome;
            }
            (State::AwaitingWelcome, Step::Welcome(greeting)) => {
                self.local.check_protocol(self.role, &greeting)?;
                self.local.check_peer(&greeting)?;
                self.peer = Some(greeting.clone());
                let (routes, nonce) = (self.local.routes.clone(), self.local.nonce);
                let search =
                    RouteSearch::offer(routes, nonce, greeting, self.timeout / ROUTE_SHARE)?;
                self.state = State::Routing(Box::new(search));
            }
            (State::Routing(search), step) => search.handle_step(step)?,
            _ => return Err(Error::violation("it sent a handshake step out of turn")),
        }
        Ok(())
    }

    fn handle_refusal(&mut self, cause: &str, code: u32, text: &str) {
        let (kind, said) = (encoding::cause_kind(cause), escape(text));
        self.is_restart_certain = kind == ErrorKind::Restarted && code == AT_EVERY_ADDRESS;
        let error = match (kind, &self.state) {
            (ErrorKind::Refused, _) => Error::with_reason(
                kind,
                "the peer refused the connection",
                Reason::new(code, text),
            ),
            (ErrorKind::Incompatible, State::AwaitingChallenge) => Error::new(
                kind,
                format!("the dialler has a secret, and the listener says: {said}"),
            ),
            _ => Error::new(kind, format!("the peer says: {said}")),
        };
        self.fail(error);
    }

    fn prove(&mut self) {
        if let Some(secret) = &self.local.secret {
            let mac = secret.prove(self.role, &self.transcript);
            self.outgoing.push_back(Step::Proof { mac });
        }
    }

    fn verify(&mut self, proof: &Proof) -> Result<(), Error> {
        let (secret, prover) = (self.local.secret.as_ref(), self.role.other());
        self.is_proven = secret.is_some_and(|it| it.verifies(prover, &self.transcript, proof));
        let text = match prover {
            _ if self.is_proven => return Ok(()),
            Role::Dialler => "the dialler's secret is not the listener's; give both the same one",
            Role::Listener => "the listener could not prove that it has the dialler's secret",
        };
        Err(Error::new(ErrorKind::Unauthenticated, text))
    }

    fn await_decision(&mut self) -> Result<(), Error> {
        self.state = State::AwaitingDecision;
        match &self.peer {
            Some(peer) => self.local.check_peer(peer),
            None => Ok(()),
        }
    }

    /// The dialler's incarnation and hello, while the listener's decision on them is awaited.
    pub fn awaited_decision(&self) -> Option<(Incarnation, &[u8])> {
        match (&self.state, &self.peer) {
            (State::AwaitingDecision, Some(peer)) => Some((peer.incarnation, &peer.hello)),
            _ => None,
        }
    }

    /// Welcomes the dialler with the routes that it may try, or refuses it.
    pub fn handle_decision(&mut self, decision: Result<Routes, Error>) {
        let (State::AwaitingDecision, Some(peer)) = (&self.state, &self.peer) else {
            return;
        };
        match decision {
            Ok(routes) => {
                self.local.routes = routes.clone();
                self.outgoing
                    .push_back(Step::Welcome(self.local.greeting()));
                let search = RouteSearch::answer(routes, self.local.nonce, peer.clone());
                self.state = State::Routing(Box::new(search));
            }
            Err(error) => self.refuse(error),
        }
    }

    fn with_search(&mut self, step: impl FnOnce(&mut RouteSearch) -> Result<(), Error>) {
        if let State::Routing(search) = &mut self.state
            && let Err(error) = step(search)
        {
            self.refuse(error);
        }
    }

    /// The last [`FabricAction`] has succeeded. `params` describe this side's half, if it was opened.
    pub fn handle_fabric_ready(&mut self, now: Instant, params: Vec<u8>) {
        if let State::Routing(search) = &mut self.state {
            search.handle_fabric_ready(now, params);
        }
    }

    /// The route that is being tried does not work.
    pub fn handle_fabric_failure(&mut self, reason: &str) {
        self.with_search(|search| search.handle_fabric_failure(reason));
    }

    /// Whether the fabric should be polled, and its frames given to [`Self::handle_probe`].
    pub fn is_probing(&self) -> bool {
        matches!(&self.state, State::Routing(search) if search.is_probing())
    }

    pub fn handle_probe(&mut self, frame: &[u8]) {
        self.with_search(|search| search.handle_probe(frame));
    }

    pub fn poll_timeout(&self) -> Instant {
        match &self.state {
            State::Routing(search) => search
                .poll_timeout()
                .map_or(self.deadline, |at| at.min(self.deadline)),
            _ => self.deadline,
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if now < self.deadline {
            return self.with_search(|search| search.handle_timeout(now));
        }
        let what = match self.has_heard() {
            true => "the handshake did not finish",
            false => "nothing answered",
        };
        let text = format!("{what} within {:.1?}", self.timeout);
        self.fail(Error::new(ErrorKind::TimedOut, text));
    }

    /// Whether the peer has greeted or challenged this side.
    pub fn has_heard(&self) -> bool {
        self.peer.is_some() || self.is_proven || matches!(self.state, State::AwaitingListenersProof)
    }

    /// Whether the peer's greeting has come. For a dialler, that means that it has been let in.
    pub fn is_greeted(&self) -> bool {
        self.peer.is_some()
    }

    /// Whether the peer has shown that it has this side's secret.
    pub fn is_proven(&self) -> bool {
        self.is_proven
    }

    pub fn is_withdrawn(&self) -> bool {
        self.is_withdrawn
    }

    /// Whether the dialler was refused by a new incarnation that has all the old one's addresses.
    pub fn is_restart_certain(&self) -> bool {
        self.is_restart_certain
    }

    /// Fails, and tells the peer why in place of anything that is still unsent.
    pub fn refuse(&mut self, error: Error) {
        let is_certain = error.kind() == ErrorKind::Restarted
            && (self.peer.as_ref()).is_some_and(|peer| self.local.has_every_address(peer));
        let code = if is_certain { AT_EVERY_ADDRESS } else { 0 };
        let reason = error
            .reason()
            .cloned()
            .unwrap_or_else(|| Reason::new(code, &error.to_string()));
        let refusal = Step::Refuse {
            cause: encoding::cause_name(error.kind()).to_owned(),
            code: reason.code(),
            text: reason.text().to_owned(),
        };
        self.fail_saying(refusal, error);
    }

    /// Ends a handshake that the dialler no longer wants, which is no failure of either side.
    pub fn withdraw(&mut self) {
        self.is_withdrawn |= !self.has_failed();
        self.fail_saying(
            Step::Withdraw,
            Error::new(ErrorKind::Closed, "the dialler withdrew"),
        );
    }

    fn fail_saying(&mut self, last_step: Step, error: Error) {
        if !self.has_failed() {
            self.outgoing = [last_step].into();
            self.fail(error);
        }
    }

    pub fn fail(&mut self, error: Error) {
        if !self.has_failed() {
            self.state = State::Failed(error);
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed(_))
    }

    pub fn is_over(&self) -> bool {
        self.has_failed() || matches!(&self.state, State::Routing(search) if search.is_agreed())
    }

    pub fn outcome(&self) -> Option<Result<Agreement, Error>> {
        match (&self.state, &self.peer) {
            (State::Failed(error), _) => Some(Err(error.clone())),
            (State::Routing(search), Some(peer)) => {
                let (route, skipped) = search.outcome()?;
                Some(Ok(Agreement {
                    peer: peer.incarnation,
                    hello: peer.hello.clone(),
                    negotiated: self.local.negotiate(peer),
                    transport: route.transport,
                    skipped,
                }))
            }
            _ => None,
        }
    }
}
