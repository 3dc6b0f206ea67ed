//! From a control link to an agreed route.
//!
//! The dialler opens in the clear. The caller then secures the link, which authenticates both sides.
//! Only after that do they greet each other, and search for a [route](crate::route).

pub mod encoding;
mod greeting;
mod negotiated;
mod opening;
mod rails;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rivelet_blob::Incarnation;

use self::encoding::{Greeting, Step};
pub use self::greeting::{LocalParams, MAX_HELLO};
pub use self::negotiated::{MIN_LIVENESS, Negotiated};
pub use self::opening::{CredentialKind, Role};
pub use self::rails::{MAX_ADDRESSES_EACH, MAX_INTERFACES, RailAgreement, RailParams, Tag};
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
    pub rails: Option<RailAgreement>,
}

enum State {
    /// The caller is exchanging keys and proofs.
    Securing,

    // The listener's.
    AwaitingOpen,
    AwaitingHello,
    /// The listener's application is looking at the hello.
    AwaitingDecision,

    // The dialler's.
    AwaitingWelcome,

    Routing(Box<RouteSearch>),
    Failed(Error),
}

pub(crate) fn out_of_turn() -> Error {
    Error::violation("it sent a handshake step out of turn")
}

fn hearsay(kind: ErrorKind, text: &str) -> Error {
    Error::new(kind, format!("the peer says: {}", escape(text)))
}

pub struct Handshake {
    role: Role,
    local: LocalParams,
    state: State,
    peer: Option<Greeting>,
    /// Who the peer has proved to be.
    identity: Option<Incarnation>,
    /// That of a peer which speaks another.
    foreign_version: Option<u8>,
    /// The connection that the dialler wants to join, until the caller takes it.
    joins: Option<Tag>,
    has_heard: bool,
    is_withdrawn: bool,
    is_restart_certain: bool,
    outgoing: VecDeque<Step>,
    timeout: Duration,
    deadline: Instant,
}

impl Handshake {
    pub fn dial(now: Instant, timeout: Duration, local: LocalParams) -> Self {
        let (credentials, joins) = (local.credentials, local.rails.joins.map(|it| it.0));
        Self {
            role: Role::Dialler,
            state: State::Securing,
            outgoing: [Step::Open { credentials, joins }].into(),
            ..Self::listen(now, timeout, local)
        }
    }

    /// A listener's routes come later, with its decision.
    pub fn listen(now: Instant, timeout: Duration, local: LocalParams) -> Self {
        Self {
            role: Role::Listener,
            local,
            state: State::AwaitingOpen,
            peer: None,
            identity: None,
            foreign_version: None,
            joins: None,
            has_heard: false,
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
        step.map(|step| step.to_frame_in(self.foreign_version))
    }

    pub fn poll_action(&mut self) -> Option<FabricAction> {
        match &mut self.state {
            State::Routing(search) => search.poll_action(),
            _ => None,
        }
    }

    /// Takes a frame that came in the clear. Once the peer has greeted, none counts.
    pub fn handle_clear_frame(&mut self, frame: &[u8]) {
        if !self.is_over()
            && let Err(error) = self.handle_clear_step(frame)
        {
            self.refuse(error);
        }
    }

    fn handle_clear_step(&mut self, frame: &[u8]) -> Result<(), Error> {
        if self.identity.is_none()
            && let Some(version) = Step::foreign_version(frame)
        {
            self.foreign_version = Some(version);
            return Err(greeting::wrong_version(
                self.role,
                version.into(),
                version.into(),
            ));
        }
        // A dialler may give up before the listener's proof has reached it.
        let may_be_clear = matches!(
            self.state,
            State::AwaitingOpen | State::Securing | State::AwaitingHello
        );
        match (&self.state, Step::from_frame(frame)?) {
            _ if !may_be_clear => return Err(Error::violation("it sent a step in the clear")),
            (_, Step::Refuse { cause, text, .. }) => {
                // These two would end a dial that has other addresses to try.
                let kind = match encoding::cause_kind(&cause) {
                    ErrorKind::Refused | ErrorKind::Restarted => ErrorKind::Unreachable,
                    kind => kind,
                };
                self.fail(hearsay(kind, &text));
            }
            (_, Step::Withdraw) if self.role == Role::Listener => self.handle_withdrawal(),
            (State::AwaitingOpen, Step::Open { credentials, joins }) => {
                (self.has_heard, self.joins) = (true, joins);
                if joins.is_some() {
                    self.local.credentials = CredentialKind::Secret;
                }
                self.local.credentials.check_diallers(credentials)?;
                self.state = State::Securing;
            }
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// The connection that a dialler wants to join, once. The caller must then refuse, or demand that
    /// connection's secret in place of the endpoint's credentials.
    pub fn take_join(&mut self) -> Option<Tag> {
        self.joins.take()
    }

    /// TLS records have come on a link that is not yet secured. Returns whether to act on them.
    pub fn admit_records(&mut self) -> bool {
        self.has_heard = true;
        let is_securing = matches!(self.state, State::Securing);
        if !is_securing {
            self.refuse(out_of_turn());
        }
        is_securing
    }

    /// The peer has proved that it is `identity`, and that it has this side's credentials.
    pub fn handle_secured(&mut self, identity: Incarnation) {
        if !matches!(self.state, State::Securing) {
            return;
        }
        self.identity = Some(identity);
        if self.role == Role::Listener {
            self.state = State::AwaitingHello;
            return;
        }
        // Another endpoint than the one that was dialled is asked only whether it has taken that one's place.
        if self.local.expected.is_some_and(|it| it != identity) {
            self.local.hello.clear();
        }
        self.outgoing.push_back(Step::Hello(self.local.greeting()));
        self.state = State::AwaitingWelcome;
    }

    /// Takes a frame from the secured control link.
    pub fn handle_frame(&mut self, frame: &[u8]) {
        if let Err(error) = self.handle_step(frame) {
            self.refuse(error);
        }
    }

    fn handle_step(&mut self, frame: &[u8]) -> Result<(), Error> {
        let identity = self.identity.ok_or_else(out_of_turn)?;
        match (&mut self.state, Step::from_frame(frame)?) {
            (_, Step::Refuse { cause, code, text }) => self.handle_refusal(&cause, code, &text),
            (_, Step::Withdraw) if self.role == Role::Listener => self.handle_withdrawal(),
            (State::AwaitingHello, Step::Hello(greeting)) => {
                let greeting = self.peer.insert(greeting);
                self.local.check_peer(self.role, greeting, identity)?;
                self.state = State::AwaitingDecision;
            }
            (State::AwaitingWelcome, Step::Welcome(greeting)) => {
                self.local.check_peer(self.role, &greeting, identity)?;
                self.peer = Some(greeting.clone());
                let (routes, nonce) = (self.local.routes.clone(), self.local.nonce);
                let search =
                    RouteSearch::offer(routes, nonce, greeting, self.timeout / ROUTE_SHARE)?;
                self.state = State::Routing(Box::new(search));
            }
            (State::Routing(search), step) => search.handle_step(step)?,
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    fn handle_withdrawal(&mut self) {
        self.withdraw();
        self.outgoing.clear();
    }

    fn handle_refusal(&mut self, cause: &str, code: u32, text: &str) {
        let kind = encoding::cause_kind(cause);
        self.is_restart_certain = kind == ErrorKind::Restarted && code == AT_EVERY_ADDRESS;
        self.fail(match kind {
            ErrorKind::Refused => Error::with_reason(
                kind,
                "the peer refused the connection",
                Reason::new(code, text),
            ),
            _ => hearsay(kind, text),
        });
    }

    /// Whether both sides have said that they trust the network.
    pub fn is_trusted(&self) -> bool {
        (self.peer.as_ref()).is_some_and(|peer| self.local.negotiate(peer).is_trusted())
    }

    /// The dialler's incarnation and hello, while the listener's decision on them is awaited.
    pub fn awaited_decision(&self) -> Option<(Incarnation, &[u8])> {
        match (&self.state, &self.peer) {
            (State::AwaitingDecision, Some(peer)) => Some((self.identity?, &peer.hello)),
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

    /// The answer to [`FabricAction::PairPorts`]: from one to [`MAX_PAIRS`](crate::route::MAX_PAIRS), best first.
    pub fn handle_pairs(&mut self, pairs: Vec<Vec<u8>>) {
        if let State::Routing(search) = &mut self.state {
            search.handle_pairs(pairs);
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

    /// Whether the peer has begun the handshake.
    pub fn has_heard(&self) -> bool {
        self.has_heard
    }

    /// Whether the peer's greeting has come. For a dialler, that means that it has been let in.
    pub fn is_greeted(&self) -> bool {
        self.peer.is_some()
    }

    /// Whether the peer has shown that it has this side's credentials, of which there are some.
    pub fn is_proven(&self) -> bool {
        self.identity.is_some() && self.local.credentials != CredentialKind::None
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
            // The listener may already have made the link a rail, and a step there would fail the connection.
            let may_be_rail = self.local.rails.joins.is_some() && self.is_greeted();
            self.outgoing = (!may_be_rail).then_some(last_step).into_iter().collect();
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
                    peer: self.identity?,
                    hello: peer.hello.clone(),
                    negotiated: self.local.negotiate(peer),
                    transport: route.transport,
                    skipped,
                    rails: self.local.agree_on_rails(self.role, peer, route),
                }))
            }
            _ => None,
        }
    }
}
