//! Choosing a route: the dialler offers its routes one at a time, and commits to the first that
//! carries a nonce each way.
//!
//! Setting up a fabric is slow, so it is asked for with a [`FabricAction`] and reported later.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, clip, escape};
use crate::handshake::encoding::{Greeting, Nonce, Skip, Step};
use crate::handshake::out_of_turn;

/// Why a transport is skipped by a peer that does not name it.
pub const NOT_ALLOWED: &str = "it is not among the transports that it allows";

/// One way to set a transport up. A transport can have several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub name: &'static str,
    pub transport: &'static str,
    /// Whether it is the control link itself, which needs no setting up.
    pub is_control: bool,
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

/// What the caller must do with its half of a fabric.
///
/// The first three are answered with `handle_fabric_ready` or `handle_fabric_failure`, unless `Close` comes first.
#[derive(Debug, PartialEq, Eq)]
pub enum FabricAction {
    /// Make a half, and report its parameters.
    Open { route: Route },
    /// Connect the open half to the peer's.
    Join { params: Vec<u8> },
    /// Both, in that order.
    OpenAndJoin { route: Route, params: Vec<u8> },
    /// Send this frame on the joined half.
    Send(Vec<u8>),
    /// Destroy the half, if there is one or one is being made.
    Close,
}

/// Each number is the index of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    // The dialler's.
    Opening(usize),
    AwaitingAnswer(usize),
    Joining(usize),
    AwaitingEcho(usize),
    AwaitingReady(usize),

    // The listener's.
    AwaitingOffer,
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
    /// Routes that have been offered. None is tried twice.
    tried: Vec<usize>,
    /// Routes that were tried and failed.
    failed: Vec<(Route, SkippedTransport)>,
    /// How long the dialler gives a route from its offer on, and when the current one's time ends.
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
        use State::{
            Answering, AwaitingAnswer, AwaitingEcho, AwaitingOffer, AwaitingProbe, AwaitingReady,
            Echoed, Joining, Opening,
        };

        match (self.state, step) {
            (
                AwaitingOffer | Answering(_) | AwaitingProbe(_) | Echoed(_),
                Step::Offer { route, params },
            ) => self.handle_offer(&route, params)?,
            (
                AwaitingOffer | Answering(_) | AwaitingProbe(_) | Echoed(_),
                Step::Commit { route, skipped },
            ) => self.handle_commit(&route, &skipped)?,
            (AwaitingAnswer(index), Step::Answer { route, params })
                if route == self.route(index).name =>
            {
                self.state = Joining(index);
                self.actions.push_back(FabricAction::Join { params });
            }
            (AwaitingAnswer(index) | Joining(index) | AwaitingEcho(index), Step::Skip(skip))
                if skip.route == self.route(index).name =>
            {
                self.note_failure_of_peer(index, &skip.reason);
                self.try_next_route()?;
            }
            // These are about a route that the dialler has already left.
            (
                Opening(_) | AwaitingAnswer(_) | Joining(_) | AwaitingEcho(_) | AwaitingReady(_),
                Step::Answer { .. } | Step::Skip(_),
            ) => {}
            (AwaitingReady(index), Step::Ready) => self.state = State::Agreed(index),
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// The last action has succeeded. `params` describe this side's half, if it was opened.
    pub(crate) fn handle_fabric_ready(&mut self, now: Instant, params: Vec<u8>) {
        match self.state {
            State::Opening(index) => {
                let route = self.route(index).name.to_owned();
                self.steps.push_back(Step::Offer { route, params });
                self.state = State::AwaitingAnswer(index);
                self.deadline = Some(now + self.time_per_route);
            }
            State::Answering(index) => {
                let route = self.route(index).name.to_owned();
                self.steps.push_back(Step::Answer { route, params });
                self.state = State::AwaitingProbe(index);
            }
            State::Joining(index) => {
                self.send_probe();
                self.state = State::AwaitingEcho(index);
            }
            _ => {}
        }
    }

    /// The route that is being tried does not work.
    pub(crate) fn handle_fabric_failure(&mut self, reason: &str) -> Result<(), Error> {
        match self.state {
            State::Answering(index) | State::AwaitingProbe(index) | State::Echoed(index) => {
                self.note_failure(index, false, reason);
                self.close_fabric();
                self.steps.push_back(Step::Skip(Skip {
                    route: self.route(index).name.to_owned(),
                    reason: clip(reason).to_owned(),
                }));
                self.state = State::AwaitingOffer;
            }
            State::Opening(index)
            | State::AwaitingAnswer(index)
            | State::Joining(index)
            | State::AwaitingEcho(index) => {
                self.note_failure(index, false, reason);
                self.try_next_route()?;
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
            Some(_) => self.handle_fabric_failure("it carried no test frame in time"),
            None => Ok(()),
        }
    }

    fn route(&self, index: usize) -> Route {
        self.routes.available[index]
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.routes.available.iter().position(|it| it.name == name)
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
        self.tried.push(index);
        let route = self.route(index);
        if route.is_control {
            self.commit(index);
        } else {
            self.state = State::Opening(index);
            self.actions.push_back(FabricAction::Open { route });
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

    fn handle_offer(&mut self, name: &str, params: Vec<u8>) -> Result<(), Error> {
        let index = self
            .position(name)
            .filter(|&index| !self.tried.contains(&index) && !self.route(index).is_control)
            .ok_or_else(|| Error::violation("it offered a route that it may not"))?;
        self.tried.push(index);
        self.state = State::Answering(index);
        self.close_fabric();
        let route = self.route(index);
        self.actions
            .push_back(FabricAction::OpenAndJoin { route, params });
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
            if let Some((_, failed)) = self.failed.iter().find(|failed| failed.0 == *route) {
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
