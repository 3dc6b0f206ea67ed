//! Choosing a route: the dialler offers its routes one at a time, and commits to the first that
//! carries a nonce each way. Where a route has a choice of ports, the listener ranks pairs of those,
//! and the dialler offers the route on each in turn.
//!
//! Setting up a fabric is slow, so it is asked for with a [`FabricAction`] and reported later.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use serde_bytes::ByteBuf;

use crate::error::{Error, ErrorKind, clip, escape};
use crate::handshake::encoding::{Greeting, Nonce, Skip, Step};
use crate::handshake::out_of_turn;

/// Why a transport is skipped by a peer that does not name it.
pub const NOT_ALLOWED: &str = "it is not among the transports that it allows";

const SILENT: &str = "it carried no test frame in time";

/// The most pairs of ports on which a route is tried.
pub const MAX_PAIRS: usize = 4;
/// However patient the dialler is, a pair that leads nowhere holds up the next for no longer.
const MAX_TIME_PER_PAIR: Duration = Duration::from_secs(5);

/// One way to set a transport up. A transport can have several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub name: &'static str,
    pub transport: &'static str,
    /// Whether it is the control link itself, which needs no setting up.
    pub is_control: bool,
    /// Whether the sides have ports to choose from.
    pub has_ports: bool,
}

/// A transport that was passed over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SkippedTransport {
    pub transport: &'static str,
    pub by_peer: bool,
    /// Already escaped, if it is the peer's.
    pub reason: String,
}

impl fmt::Display for SkippedTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by = if self.by_peer { " by the peer" } else { "" };
        write!(f, "{} skipped{by}: {}", self.transport, self.reason)
    }
}

/// What one side can try.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    /// Best first.
    pub available: Vec<Route>,
    /// Transports that are allowed, but that this side cannot offer.
    pub unavailable: Vec<SkippedTransport>,
}

/// A route, on one pair of ports.
#[derive(Debug, PartialEq, Eq)]
pub struct Attempt {
    pub route: Route,
    /// As the listener ranked it. It is empty on a route that has no ports.
    pub pair: Vec<u8>,
    /// Whether a better pair has failed.
    pub is_retry: bool,
}

/// What the caller must do with its half of a fabric.
///
/// The first five are answered with `handle_fabric_failure`, or else with `handle_fabric_ready` or
/// `handle_pairs`, unless `Close` comes first.
#[derive(Debug, PartialEq, Eq)]
pub enum FabricAction {
    /// Report this side's ports as the parameters.
    ListPorts { route: Route },
    /// Report which of this side's ports to try with which of the peer's.
    PairPorts { route: Route, ports: Vec<u8> },
    /// Make a half, and report its parameters.
    Open { attempt: Attempt },
    /// Connect the open half to the peer's.
    Join { params: Vec<u8> },
    /// Both, in that order.
    OpenAndJoin { attempt: Attempt, params: Vec<u8> },
    /// Send this frame on the joined half.
    Send(Vec<u8>),
    /// Destroy the half, if there is one or one is being made.
    Close,
}

/// Each number is the index of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    // The dialler's.
    Listing(usize),
    AwaitingPairs(usize),
    Opening(usize),
    AwaitingAnswer(usize),
    Joining(usize),
    AwaitingEcho(usize),
    AwaitingReady(usize),

    // The listener's.
    AwaitingOffer,
    Pairing(usize),
    Answering(usize),
    AwaitingProbe(usize),
    /// It has sent the dialler's nonce back.
    Echoed(usize),

    Agreed(usize),
}

pub(crate) struct RouteSearch {
    routes: Routes,
    nonce: Nonce,
    peer: Greeting,
    state: State,
    /// Routes that have been begun. None is begun twice.
    tried: Vec<usize>,
    /// The pairs of ports of the last of those, and the index of the latest attempt on it.
    pairs: Vec<Vec<u8>>,
    attempt: Option<u8>,
    /// Routes that were tried and failed.
    failed: Vec<(Route, SkippedTransport)>,
    /// How long the dialler gives a route from its offer on, and when the current wait ends.
    time_per_route: Duration,
    deadline: Option<Instant>,
    steps: VecDeque<Step>,
    actions: VecDeque<FabricAction>,
}

impl RouteSearch {
    /// The listener's side.
    pub(crate) fn answer(routes: Routes, nonce: Nonce, peer: Greeting) -> Self {
        Self {
            routes,
            nonce,
            peer,
            state: State::AwaitingOffer,
            tried: Vec::new(),
            pairs: Vec::new(),
            attempt: None,
            failed: Vec::new(),
            time_per_route: Duration::ZERO,
            deadline: None,
            steps: VecDeque::new(),
            actions: VecDeque::new(),
        }
    }

    /// The dialler's side.
    pub(crate) fn offer(
        routes: Routes,
        nonce: Nonce,
        peer: Greeting,
        time_per_route: Duration,
    ) -> Result<Self, Error> {
        let mut search = Self {
            time_per_route,
            ..Self::answer(routes, nonce, peer)
        };
        search.try_next_route()?;
        Ok(search)
    }

    /// The next step for the control link.
    pub(crate) fn poll_transmit(&mut self) -> Option<Step> {
        self.steps.pop_front()
    }

    pub(crate) fn poll_action(&mut self) -> Option<FabricAction> {
        self.actions.pop_front()
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether the fabric should be polled. Once the dialler has committed, what arrives there
    /// belongs to the session.
    pub(crate) fn is_probing(&self) -> bool {
        matches!(
            self.state,
            State::AwaitingProbe(_) | State::Echoed(_) | State::AwaitingEcho(_)
        )
    }

    /// The route that both sides have settled on, and what was passed over.
    pub(crate) fn outcome(&self) -> Option<(Route, Vec<SkippedTransport>)> {
        let State::Agreed(index) = self.state else {
            return None;
        };
        Some((self.route(index), self.all_skipped(Some(index))))
    }

    pub(crate) fn is_agreed(&self) -> bool {
        matches!(self.state, State::Agreed(_))
    }

    pub(crate) fn handle_step(&mut self, step: Step) -> Result<(), Error> {
        match self.state {
            State::Agreed(_) => Err(out_of_turn()),
            State::AwaitingOffer
            | State::Pairing(_)
            | State::Answering(_)
            | State::AwaitingProbe(_)
            | State::Echoed(_) => match step {
                Step::Ports { route, ports } => self.handle_ports(&route, ports),
                Step::Offer {
                    route,
                    attempt,
                    params,
                } => self.handle_offer(&route, attempt, params),
                Step::Commit { route, skipped } => self.handle_commit(&route, &skipped),
                _ => Err(out_of_turn()),
            },
            _ => self.handle_step_of_listener(step),
        }
    }

    fn handle_step_of_listener(&mut self, step: Step) -> Result<(), Error> {
        use State::{AwaitingAnswer, AwaitingEcho, AwaitingPairs, AwaitingReady, Joining};

        match (self.state, step) {
            (AwaitingPairs(index), Step::Pairs { route, pairs })
                if self.is_current(index, &route, 0) =>
            {
                self.pairs = Vec::from_iter(pairs.into_iter().map(ByteBuf::into_vec));
                if !(1..=MAX_PAIRS).contains(&self.pairs.len()) {
                    return Err(Error::violation(
                        "it named too many pairs of ports, or none",
                    ));
                }
                self.open(index, 0);
            }
            (
                AwaitingAnswer(index),
                Step::Answer {
                    route,
                    attempt,
                    params,
                },
            ) if self.is_current(index, &route, attempt) => {
                self.state = Joining(index);
                self.actions.push_back(FabricAction::Join { params });
            }
            (
                AwaitingPairs(index) | AwaitingAnswer(index) | Joining(index) | AwaitingEcho(index),
                Step::Skip {
                    route,
                    attempt,
                    reason,
                },
            ) if self.is_current(index, &route, attempt) => {
                self.note_failure_of_peer(index, &reason);
                self.try_next_pair(index)?;
            }
            // These are about an attempt that the dialler has already left.
            (_, Step::Pairs { .. } | Step::Answer { .. } | Step::Skip { .. }) => {}
            (AwaitingReady(index), Step::Ready) => self.state = State::Agreed(index),
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// The last action has succeeded. `params` describe this side's half, if it was opened, or its ports.
    pub(crate) fn handle_fabric_ready(&mut self, now: Instant, params: Vec<u8>) {
        let attempt = self.attempt.unwrap_or(0);
        match self.state {
            State::Listing(index) => {
                let (route, ports) = (self.route(index).name.to_owned(), params);
                self.steps.push_back(Step::Ports { route, ports });
                self.state = State::AwaitingPairs(index);
                self.deadline = Some(now + self.time_per_route);
            }
            State::Opening(index) => {
                self.steps.push_back(Step::Offer {
                    route: self.route(index).name.to_owned(),
                    attempt,
                    params,
                });
                self.state = State::AwaitingAnswer(index);
                // All of a route's pairs together get the time of two routes.
                let share = self.time_per_route * 2 / self.pairs.len().max(2) as u32;
                let is_last = usize::from(attempt) + 1 >= self.pairs.len();
                self.deadline = Some(
                    now + if is_last {
                        share
                    } else {
                        share.min(MAX_TIME_PER_PAIR)
                    },
                );
            }
            State::Answering(index) => {
                self.steps.push_back(Step::Answer {
                    route: self.route(index).name.to_owned(),
                    attempt,
                    params,
                });
                self.state = State::AwaitingProbe(index);
            }
            State::Joining(index) => {
                self.send_probe();
                self.state = State::AwaitingEcho(index);
            }
            _ => {}
        }
    }

    /// The listener has ranked at least one pair of ports, and at most [`MAX_PAIRS`].
    pub(crate) fn handle_pairs(&mut self, pairs: Vec<Vec<u8>>) {
        if let State::Pairing(index) = self.state {
            self.steps.push_back(Step::Pairs {
                route: self.route(index).name.to_owned(),
                pairs: pairs.iter().cloned().map(ByteBuf::from).collect(),
            });
            (self.pairs, self.state) = (pairs, State::AwaitingOffer);
        }
    }

    /// The route that is being tried does not work.
    pub(crate) fn handle_fabric_failure(&mut self, reason: &str) -> Result<(), Error> {
        match self.state {
            State::Pairing(index)
            | State::Answering(index)
            | State::AwaitingProbe(index)
            | State::Echoed(index) => {
                self.note_failure(index, false, reason);
                self.close_fabric();
                self.steps.push_back(Step::Skip {
                    route: self.route(index).name.to_owned(),
                    attempt: self.attempt.unwrap_or(0),
                    reason: clip(reason).to_owned(),
                });
                self.state = State::AwaitingOffer;
            }
            // A device may lose a packet that is too large, or stop at it with an error that tells nothing.
            State::AwaitingEcho(index) if !self.pairs.is_empty() => {
                let advice =
                    "check that the ports reach each other, and that no switch has a smaller MTU";
                self.note_failure(index, false, &format!("{reason}; {advice}"));
                self.try_next_pair(index)?;
            }
            State::Listing(index)
            | State::AwaitingPairs(index)
            | State::Opening(index)
            | State::AwaitingAnswer(index)
            | State::Joining(index)
            | State::AwaitingEcho(index) => {
                self.note_failure(index, false, reason);
                self.try_next_pair(index)?;
            }
            State::AwaitingOffer | State::AwaitingReady(_) | State::Agreed(_) => {}
        }
        Ok(())
    }

    /// Takes a frame from the route that is being tried.
    pub(crate) fn handle_probe(&mut self, frame: &[u8]) -> Result<(), Error> {
        let is_ours =
            matches!(Step::from_frame(frame), Ok(Step::Probe(nonce)) if nonce == self.nonce);
        match self.state {
            State::AwaitingEcho(index) if is_ours => self.commit(index),
            State::AwaitingProbe(index) if is_ours => {
                self.send_probe();
                self.state = State::Echoed(index);
            }
            _ => self.handle_fabric_failure("something other than the peer answered on it")?,
        }
        Ok(())
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) -> Result<(), Error> {
        match self.deadline.take_if(|at| now >= *at) {
            Some(_) => self.handle_fabric_failure(SILENT),
            None => Ok(()),
        }
    }

    fn route(&self, index: usize) -> Route {
        self.routes.available[index]
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.routes.available.iter().position(|it| it.name == name)
    }

    fn is_current(&self, index: usize, route: &str, attempt: u8) -> bool {
        route == self.route(index).name && attempt == self.attempt.unwrap_or(0)
    }

    fn begin_route(&mut self, index: usize) {
        self.tried.push(index);
        (self.pairs, self.attempt) = (Vec::new(), None);
    }

    fn begin_attempt(&mut self, index: usize, attempt: u8) -> Attempt {
        self.attempt = Some(attempt);
        Attempt {
            route: self.route(index),
            pair: (self.pairs.get(usize::from(attempt)).cloned()).unwrap_or_default(),
            is_retry: attempt > 0,
        }
    }

    fn open(&mut self, index: usize, attempt: u8) {
        let attempt = self.begin_attempt(index, attempt);
        self.actions.push_back(FabricAction::Open { attempt });
        (self.state, self.deadline) = (State::Opening(index), None);
    }

    fn try_next_pair(&mut self, index: usize) -> Result<(), Error> {
        match self.attempt {
            Some(failed) if usize::from(failed) + 1 < self.pairs.len() => {
                self.close_fabric();
                self.open(index, failed + 1);
                Ok(())
            }
            _ => self.try_next_route(),
        }
    }

    fn peer_allows(&self, index: usize) -> bool {
        self.peer
            .routes
            .iter()
            .any(|it| it == self.route(index).name)
    }

    /// Whatever was still to be done with the old half is dropped.
    fn close_fabric(&mut self) {
        self.actions.clear();
        self.actions.push_back(FabricAction::Close);
    }

    fn send_probe(&mut self) {
        let frame = Step::Probe(self.peer.nonce).to_frame();
        self.actions.push_back(FabricAction::Send(frame));
    }

    fn try_next_route(&mut self) -> Result<(), Error> {
        self.close_fabric();
        self.deadline = None;
        let is_worth_trying =
            |index: &usize| !self.tried.contains(index) && self.peer_allows(*index);
        let Some(index) = (0..self.routes.available.len()).find(is_worth_trying) else {
            let reasons = Vec::from_iter(self.all_skipped(None).iter().map(ToString::to_string));
            let text = format!("no transport works for both sides: {}", reasons.join("; "));
            return Err(Error::new(ErrorKind::NoRoute, text));
        };
        self.begin_route(index);
        let route = self.route(index);
        if route.is_control {
            self.commit(index);
        } else if route.has_ports {
            self.state = State::Listing(index);
            self.actions.push_back(FabricAction::ListPorts { route });
        } else {
            self.open(index, 0);
        }
        Ok(())
    }

    fn commit(&mut self, index: usize) {
        let ours = self.failed.iter().filter(|(_, skipped)| !skipped.by_peer);
        let skip = |(route, skipped): &(Route, SkippedTransport)| Skip {
            route: route.name.to_owned(),
            reason: skipped.reason.clone(),
        };
        self.steps.push_back(Step::Commit {
            route: self.route(index).name.to_owned(),
            skipped: ours.map(skip).collect(),
        });
        self.state = State::AwaitingReady(index);
        self.deadline = None;
    }

    /// The index of a fabric's route that has not been begun.
    fn untried(&self, name: &str, has_ports: bool) -> Result<usize, Error> {
        let is_allowed = |&index: &usize| {
            let route = self.route(index);
            !self.tried.contains(&index) && !route.is_control && route.has_ports == has_ports
        };
        (self.position(name).filter(is_allowed))
            .ok_or_else(|| Error::violation("it offered a route that it may not"))
    }

    fn handle_ports(&mut self, name: &str, ports: Vec<u8>) -> Result<(), Error> {
        let index = self.untried(name, true)?;
        self.begin_route(index);
        self.state = State::Pairing(index);
        self.close_fabric();
        let route = self.route(index);
        (self.actions).push_back(FabricAction::PairPorts { route, ports });
        Ok(())
    }

    fn handle_offer(&mut self, name: &str, attempt: u8, params: Vec<u8>) -> Result<(), Error> {
        let is_later_pair = usize::from(attempt) < self.pairs.len() && Some(attempt) > self.attempt;
        let index = match self.tried.last() {
            Some(&index) if is_later_pair && self.route(index).name == name => index,
            _ => {
                let index = self.untried(name, false)?;
                self.begin_route(index);
                index
            }
        };
        self.state = State::Answering(index);
        self.close_fabric();
        let attempt = self.begin_attempt(index, attempt);
        (self.actions).push_back(FabricAction::OpenAndJoin { attempt, params });
        Ok(())
    }

    fn handle_commit(&mut self, name: &str, skipped: &[Skip]) -> Result<(), Error> {
        let index = self
            .position(name)
            .filter(|&index| self.route(index).is_control || self.state == State::Echoed(index))
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::NoRoute,
                    "the chosen route failed just as it was chosen",
                )
            })?;
        if self.route(index).is_control {
            self.close_fabric();
        }
        for skip in skipped {
            if let Some(index) = self.position(&skip.route) {
                self.note_failure_of_peer(index, &skip.reason);
            }
        }
        self.steps.push_back(Step::Ready);
        self.state = State::Agreed(index);
        Ok(())
    }

    fn note_failure_of_peer(&mut self, index: usize, reason: &str) {
        self.note_failure(index, true, &escape(reason));
    }

    fn note_failure(&mut self, index: usize, by_peer: bool, reason: &str) {
        let route = self.route(index);
        if self.failed.iter().all(|known| known.0 != route) {
            let skipped = SkippedTransport {
                transport: route.transport,
                by_peer,
                reason: clip(reason).to_owned(),
            };
            self.failed.push((route, skipped));
        }
    }

    /// Everything that this side allows and did not use, apart from what it would not have tried.
    fn all_skipped(&self, chosen: Option<usize>) -> Vec<SkippedTransport> {
        let mut all = Vec::<SkippedTransport>::new();
        for (index, route) in self.routes.available.iter().enumerate() {
            let by_peer = |reason| SkippedTransport {
                transport: route.transport,
                by_peer: true,
                reason,
            };
            if chosen == Some(index) {
                // It may have failed on other ports first.
            } else if let Some((_, failed)) = self.failed.iter().find(|failed| failed.0 == *route) {
                all.push(failed.clone());
            } else if let Some(skip) = self.peer.skipped.iter().find(|it| it.route == route.name) {
                all.push(by_peer(escape(&skip.reason)));
            } else if !self.peer_allows(index)
                && chosen.is_none_or(|chosen| index < chosen)
                && all.iter().all(|known| known.transport != route.transport)
            {
                all.push(by_peer(NOT_ALLOWED.to_owned()));
            }
        }
        all.extend(self.routes.unavailable.iter().cloned());
        all
    }
}
