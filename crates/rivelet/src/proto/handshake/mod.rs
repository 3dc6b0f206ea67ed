//! From a dialled link to an agreed route.
//!
//! The sides greet each other on the dialled link, and prove their secret if they have one. The
//! dialler then offers its routes one at a time, and commits to the first that carries a nonce each way.

mod greeting;
mod proving;
mod routing;
mod secret;
pub(crate) mod wire;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rivelet_blob::Incarnation;

pub(crate) use self::greeting::{Local, MAX_HELLO, Route};
use self::secret::Role;
pub(crate) use self::secret::Secret;
use self::wire::{Greeting, Step};
use super::error::{Error, ErrorKind, Reason, escape};
use super::path::{Skipped, Transport};
use super::settings::Terms;

/// The code of a refusal for a restart, from a listener that has every address of the old one.
const AT_EVERY_ADDRESS: u32 = 1;

/// The fabrics of this side, as the handshake uses them. An error is the reason to skip a route.
pub(crate) trait Fabric {
    /// Makes this side's half of `route`, in place of any earlier one, and describes it.
    fn open(&mut self, route: &str) -> Result<Vec<u8>, String>;
    /// Connects the open half to the one that the peer described.
    fn join(&mut self, params: &[u8]) -> Result<(), String>;
    /// Whether the joined route runs on shared memory.
    fn is_on_shared_memory(&self) -> bool {
        false
    }
    /// Sends a frame on the open route.
    fn send(&mut self, frame: &[u8]) -> Result<(), String>;
    /// Destroys the open half, if there is one.
    fn abandon(&mut self);
}

/// What a successful handshake settled.
pub(crate) struct Agreement {
    pub(crate) peer: Incarnation,
    pub(crate) hello: Vec<u8>,
    pub(crate) terms: Terms,
    pub(crate) transport: Transport,
    pub(crate) skipped: Vec<Skipped>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    AwaitingHello,
    AwaitingDiallersProof,
    /// The listener's application is looking at the hello.
    AwaitingVerdict,
    AwaitingOffer,
    /// The listener has answered an offer, and waits for its nonce on that route.
    AwaitingProbe(usize),
    /// It has sent the dialler's nonce back.
    Echoed(usize),

    AwaitingChallenge,
    AwaitingListenersProof,
    AwaitingWelcome,
    AwaitingAnswer(usize),
    AwaitingEcho(usize),
    AwaitingReady(usize),

    /// The number is that of a route in `Local::routes`, here and above.
    Agreed(usize),
    Failed,
}

pub(crate) struct Handshake {
    local: Local,
    state: State,
    peer: Option<Greeting>,
    /// What the proofs are over: the hello's frame, and then the listener's nonce.
    transcript: Vec<u8>,
    is_proven: bool,
    is_withdrawn: bool,
    is_restart_certain: bool,
    /// Routes that have been offered. None is tried twice.
    tried: Vec<usize>,
    /// Routes that were tried and failed.
    skipped: Vec<(Route, Skipped)>,
    outgoing: VecDeque<Vec<u8>>,
    error: Option<Error>,
    timeout: Duration,
    deadline: Instant,
    /// When the dialler gives up on the route that it is trying.
    route_deadline: Option<Instant>,
}

impl Handshake {
    pub(crate) fn dial(now: Instant, timeout: Duration, local: Local) -> Self {
        let hello = Step::Hello(local.greeting()).to_frame();
        let (state, transcript) = match local.secret {
            Some(_) => (State::AwaitingChallenge, hello.clone()),
            None => (State::AwaitingWelcome, Vec::new()),
        };
        Self {
            state,
            transcript,
            outgoing: [hello].into(),
            ..Self::listen(now, timeout, local)
        }
    }

    pub(crate) fn listen(now: Instant, timeout: Duration, local: Local) -> Self {
        Self {
            local,
            state: State::AwaitingHello,
            peer: None,
            transcript: Vec::new(),
            is_proven: false,
            is_withdrawn: false,
            is_restart_certain: false,
            tried: Vec::new(),
            skipped: Vec::new(),
            outgoing: VecDeque::new(),
            error: None,
            timeout,
            deadline: now + timeout,
            route_deadline: None,
        }
    }

    fn say(&mut self, step: Step) {
        self.outgoing.push_back(step.to_frame());
    }

    /// The next frame for the dialled link.
    pub(crate) fn poll_transmit(&mut self) -> Option<Vec<u8>> {
        self.outgoing.pop_front()
    }

    /// Takes a frame from the dialled link.
    pub(crate) fn handle_frame(&mut self, now: Instant, frame: &[u8], fabric: &mut dyn Fabric) {
        if let Err(error) = self.handle_step(now, frame, fabric) {
            self.refuse(error);
        }
    }

    fn handle_step(
        &mut self,
        now: Instant,
        frame: &[u8],
        fabric: &mut dyn Fabric,
    ) -> Result<(), Error> {
        use State::{
            AwaitingAnswer, AwaitingEcho, AwaitingOffer, AwaitingProbe, AwaitingReady, Echoed,
        };

        match (self.state, Step::from_frame(frame)?) {
            (_, Step::Refuse { cause, code, text }) => {
                let error = match wire::cause_kind(&cause) {
                    ErrorKind::Refused => Error::with_reason(
                        ErrorKind::Refused,
                        "the peer refused the connection",
                        Reason::new(code, &text),
                    ),
                    ErrorKind::Incompatible if self.state == State::AwaitingChallenge => {
                        Error::new(
                            ErrorKind::Incompatible,
                            format!(
                                "the dialler has a secret, and the listener says: {}",
                                escape(&text)
                            ),
                        )
                    }
                    kind => {
                        self.is_restart_certain =
                            kind == ErrorKind::Restarted && code == AT_EVERY_ADDRESS;
                        Error::new(kind, format!("the peer says: {}", escape(&text)))
                    }
                };
                self.fail(error);
            }
            (
                State::AwaitingHello
                | State::AwaitingDiallersProof
                | State::AwaitingVerdict
                | AwaitingOffer
                | AwaitingProbe(_)
                | Echoed(_),
                Step::Withdraw,
            ) => {
                self.withdraw();
                self.outgoing.clear();
            }
            (State::AwaitingHello, Step::Hello(greeting)) => {
                self.local.check_protocol(Role::Listener, &greeting)?;
                self.peer = Some(greeting);
                match self.local.secret {
                    Some(_) => self.challenge(frame),
                    None => self.await_verdict()?,
                }
            }
            (State::AwaitingChallenge, Step::Challenge { nonce }) => self.handle_challenge(nonce),
            (State::AwaitingChallenge, Step::Welcome(_)) => {
                return Err(proving::one_sided(Role::Dialler));
            }
            (State::AwaitingDiallersProof, Step::Proof { mac }) => {
                self.verify(Role::Dialler, &mac)?;
                self.prove(Role::Listener);
                self.await_verdict()?;
            }
            (State::AwaitingListenersProof, Step::Proof { mac }) => {
                self.verify(Role::Listener, &mac)?;
                self.state = State::AwaitingWelcome;
            }
            (State::AwaitingWelcome, Step::Welcome(greeting)) => {
                self.local.check_protocol(Role::Dialler, &greeting)?;
                self.local.check_peer(&greeting)?;
                self.peer = Some(greeting);
                self.offer_next_route(now, fabric)?;
            }
            (AwaitingOffer | AwaitingProbe(_) | Echoed(_), Step::Offer { route, params }) => {
                self.handle_offer(&route, &params, fabric)?
            }
            (AwaitingOffer | AwaitingProbe(_) | Echoed(_), Step::Commit { route, skipped }) => {
                self.handle_commit(&route, &skipped, fabric)?
            }
            (AwaitingAnswer(index), Step::Answer { route, params })
                if route == self.local.routes[index].name =>
            {
                self.handle_answer(now, index, &params, fabric);
            }
            (AwaitingAnswer(index) | AwaitingEcho(index), Step::Skip(skip))
                if skip.route == self.local.routes[index].name =>
            {
                self.skip(index, true, escape(&skip.reason));
                self.offer_next_route(now, fabric)?;
            }
            // These are about a route that the dialler has already left.
            (
                AwaitingAnswer(_) | AwaitingEcho(_) | AwaitingReady(_),
                Step::Answer { .. } | Step::Skip(_),
            ) => {}
            (AwaitingReady(index), Step::Ready) => self.state = State::Agreed(index),
            _ => return Err(Error::violation("it sent a handshake step out of turn")),
        }
        Ok(())
    }

    fn await_verdict(&mut self) -> Result<(), Error> {
        self.state = State::AwaitingVerdict;
        self.peer
            .iter()
            .try_for_each(|peer| self.local.check_peer(peer))
    }

    /// The dialler's incarnation and hello, while the listener's verdict on them is awaited.
    pub(crate) fn awaited_verdict(&self) -> Option<(Incarnation, &[u8])> {
        let peer = self
            .peer
            .as_ref()
            .filter(|_| self.state == State::AwaitingVerdict)?;
        Some((peer.incarnation, &peer.hello))
    }

    pub(crate) fn handle_verdict(&mut self, verdict: Result<(), Error>) {
        match verdict {
            _ if self.state != State::AwaitingVerdict => {}
            Ok(()) => {
                self.state = State::AwaitingOffer;
                self.say(Step::Welcome(self.local.greeting()));
            }
            Err(error) => self.refuse(error),
        }
    }

    pub(crate) fn poll_timeout(&self) -> Instant {
        self.route_deadline
            .map_or(self.deadline, |at| at.min(self.deadline))
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant, fabric: &mut dyn Fabric) {
        if now >= self.deadline {
            let what = if self.has_heard() {
                "the handshake did not finish"
            } else {
                "nothing answered"
            };
            self.fail(Error::new(
                ErrorKind::TimedOut,
                format!("{what} within {:.1?}", self.timeout),
            ));
        } else if self.route_deadline.take_if(|at| now >= *at).is_some() {
            self.handle_route_failure(now, "it carried no test frame in time".to_owned(), fabric);
        }
    }

    /// Whether the peer has greeted or challenged this side.
    pub(crate) fn has_heard(&self) -> bool {
        self.peer.is_some() || self.is_proven || self.state == State::AwaitingListenersProof
    }

    /// Fails, and tells the peer why in place of anything that is still unsent.
    pub(crate) fn refuse(&mut self, error: Error) {
        if self.error.is_none() {
            let is_certain = error.kind() == ErrorKind::Restarted
                && (self.peer.as_ref()).is_some_and(|peer| self.local.has_every_address(peer));
            let code = if is_certain { AT_EVERY_ADDRESS } else { 0 };
            let reason = error
                .reason()
                .cloned()
                .unwrap_or_else(|| Reason::new(code, &error.to_string()));
            self.outgoing.clear();
            self.say(Step::Refuse {
                cause: wire::cause_name(error.kind()).to_owned(),
                code: reason.code(),
                text: reason.text().to_owned(),
            });
            self.fail(error);
        }
    }

    /// Ends a handshake that the dialler no longer wants, which is no failure of either side.
    pub(crate) fn withdraw(&mut self) {
        if self.error.is_none() {
            self.is_withdrawn = true;
            self.outgoing.clear();
            self.say(Step::Withdraw);
            self.fail(Error::new(ErrorKind::Closed, "the dialler withdrew"));
        }
    }

    pub(crate) fn is_withdrawn(&self) -> bool {
        self.is_withdrawn
    }

    /// Whether the dialler was refused by a new incarnation that has all the old one's addresses.
    pub(crate) fn is_restart_certain(&self) -> bool {
        self.is_restart_certain
    }

    /// Whether the peer's greeting has come. For a dialler, that means that it has been let in.
    pub(crate) fn is_greeted(&self) -> bool {
        self.peer.is_some()
    }

    pub(crate) fn fail(&mut self, error: Error) {
        self.state = State::Failed;
        self.error.get_or_insert(error);
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self.state, State::Agreed(_) | State::Failed)
    }

    pub(crate) fn outcome(&self) -> Option<Result<Agreement, Error>> {
        match (self.state, &self.peer, &self.error) {
            (_, _, Some(error)) => Some(Err(error.clone())),
            (State::Agreed(index), Some(peer), _) => Some(Ok(Agreement {
                peer: peer.incarnation,
                hello: peer.hello.clone(),
                terms: self.local.terms(peer),
                transport: self.local.routes[index].transport,
                skipped: self.all_skipped(Some(index)),
            })),
            _ => None,
        }
    }
}
