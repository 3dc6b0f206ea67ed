//! Trying routes, and recording why some were passed over.

use std::time::Instant;

use super::wire::{Skip, Step};
use super::{Fabric, Handshake, State};
use crate::proto::error::{Error, ErrorKind, clip, escape};
use crate::proto::path::{NOT_ALLOWED, Skipped};

/// One route may take this share of the handshake's time.
const ROUTE_SHARE: u32 = 4;

impl Handshake {
    fn peer_allows(&self, index: usize) -> bool {
        let name = self.local.routes[index].name;
        self.peer
            .iter()
            .flat_map(|peer| &peer.routes)
            .any(|route| route == name)
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.local
            .routes
            .iter()
            .position(|route| route.name == name)
    }

    pub(super) fn skip(&mut self, index: usize, by_peer: bool, reason: String) {
        let route = self.local.routes[index];
        let reason = clip(&reason).to_owned();
        if self.skipped.iter().all(|known| known.0 != route) {
            self.skipped.push((
                route,
                Skipped {
                    transport: route.transport,
                    by_peer,
                    reason,
                },
            ));
        }
    }

    /// Everything that this side allows and did not use, apart from what it would not have tried.
    pub(super) fn all_skipped(&self, chosen: Option<usize>) -> Vec<Skipped> {
        let mut all = Vec::new();
        for (index, route) in self.local.routes.iter().enumerate() {
            let mut stated = self.peer.iter().flat_map(|peer| &peer.skipped);
            let by_peer = |reason| Skipped {
                transport: route.transport,
                by_peer: true,
                reason,
            };
            if let Some((_, failed)) = self.skipped.iter().find(|failed| failed.0 == *route) {
                all.push(failed.clone());
            } else if let Some(skip) = stated.find(|skip| skip.route == route.name) {
                all.push(by_peer(escape(&skip.reason)));
            } else if !self.peer_allows(index)
                && chosen.is_none_or(|chosen| index < chosen)
                && all
                    .iter()
                    .all(|known: &Skipped| known.transport != route.transport)
            {
                all.push(by_peer(NOT_ALLOWED.to_owned()));
            }
        }
        all.extend(self.local.unavailable.iter().cloned());
        all
    }

    pub(super) fn offer_next_route(
        &mut self,
        now: Instant,
        fabric: &mut dyn Fabric,
    ) -> Result<(), Error> {
        fabric.abandon();
        for index in 0..self.local.routes.len() {
            if self.tried.contains(&index) || !self.peer_allows(index) {
                continue;
            }
            self.tried.push(index);
            let route = self.local.routes[index];
            if route.is_dialled {
                self.commit(index);
                return Ok(());
            }
            match fabric.open(route.name) {
                Ok(params) => {
                    self.say(Step::Offer {
                        route: route.name.to_owned(),
                        params,
                    });
                    self.state = State::AwaitingAnswer(index);
                    self.route_deadline = Some(now + self.timeout / ROUTE_SHARE);
                    return Ok(());
                }
                Err(reason) => self.skip(index, false, reason),
            }
        }
        let reasons = Vec::from_iter(self.all_skipped(None).iter().map(Skipped::to_string));
        Err(Error::new(
            ErrorKind::NoRoute,
            format!("no transport works for both sides: {}", reasons.join("; ")),
        ))
    }

    fn commit(&mut self, index: usize) {
        let ours = self.skipped.iter().filter(|(_, skipped)| !skipped.by_peer);
        let skipped = ours
            .map(|(route, skipped)| Skip {
                route: route.name.to_owned(),
                reason: skipped.reason.clone(),
            })
            .collect();
        self.say(Step::Commit {
            route: self.local.routes[index].name.to_owned(),
            skipped,
        });
        (self.state, self.route_deadline) = (State::AwaitingReady(index), None);
    }

    pub(super) fn handle_offer(
        &mut self,
        name: &str,
        params: &[u8],
        fabric: &mut dyn Fabric,
    ) -> Result<(), Error> {
        let index = self
            .position(name)
            .filter(|index| !self.tried.contains(index) && !self.local.routes[*index].is_dialled);
        let index = index.ok_or_else(|| Error::violation("it offered a route that it may not"))?;
        self.tried.push(index);
        self.state = State::AwaitingProbe(index);
        match fabric
            .open(name)
            .and_then(|ours| self.join(params, fabric).map(|()| ours))
        {
            Ok(params) => self.say(Step::Answer {
                route: name.to_owned(),
                params,
            }),
            Err(reason) => self.decline(index, reason, fabric),
        }
        Ok(())
    }

    /// A peer on shared memory is woken through an abstract Unix socket, which does not reach into
    /// another network namespace. The probe cannot tell: it passes whenever both sides are awake.
    fn join(&self, params: &[u8], fabric: &mut dyn Fabric) -> Result<(), String> {
        fabric.join(params)?;
        let theirs = self.peer.as_ref().and_then(|peer| peer.network);
        match (self.local.network, theirs) {
            (Some(ours), Some(theirs)) if ours != theirs && fabric.is_on_shared_memory() => {
                Err("shared memory cannot wake a process in another network namespace".to_owned())
            }
            _ => Ok(()),
        }
    }

    /// The listener gives up the route that it was offered.
    fn decline(&mut self, index: usize, reason: String, fabric: &mut dyn Fabric) {
        fabric.abandon();
        let route = self.local.routes[index].name.to_owned();
        self.say(Step::Skip(Skip {
            route,
            reason: clip(&reason).to_owned(),
        }));
        self.skip(index, false, reason);
        self.state = State::AwaitingOffer;
    }

    pub(super) fn handle_answer(
        &mut self,
        now: Instant,
        index: usize,
        params: &[u8],
        fabric: &mut dyn Fabric,
    ) {
        self.state = State::AwaitingEcho(index);
        if let Err(reason) = self
            .join(params, fabric)
            .and_then(|()| self.send_probe(fabric))
        {
            self.handle_route_failure(now, reason, fabric);
        }
    }

    fn send_probe(&self, fabric: &mut dyn Fabric) -> Result<(), String> {
        self.peer.as_ref().map_or(Ok(()), |peer| {
            fabric.send(&Step::Probe(peer.nonce).to_frame())
        })
    }

    /// Whether the route being tried should be polled. Once the dialler has committed, what arrives
    /// there belongs to the session.
    pub(crate) fn is_probing(&self) -> bool {
        matches!(
            self.state,
            State::AwaitingProbe(_) | State::Echoed(_) | State::AwaitingEcho(_)
        )
    }

    /// Takes a frame from the route being tried.
    pub(crate) fn handle_probe(&mut self, now: Instant, frame: &[u8], fabric: &mut dyn Fabric) {
        let is_ours =
            matches!(Step::from_frame(frame), Ok(Step::Probe(nonce)) if nonce == self.local.nonce);
        match self.state {
            State::AwaitingEcho(index) if is_ours => self.commit(index),
            State::AwaitingProbe(index) if is_ours => match self.send_probe(fabric) {
                Ok(()) => self.state = State::Echoed(index),
                Err(reason) => self.decline(index, reason, fabric),
            },
            _ => self.handle_route_failure(
                now,
                "something other than the peer answered on it".to_owned(),
                fabric,
            ),
        }
    }

    pub(crate) fn handle_route_failure(
        &mut self,
        now: Instant,
        reason: String,
        fabric: &mut dyn Fabric,
    ) {
        match self.state {
            State::AwaitingProbe(index) | State::Echoed(index) => {
                self.decline(index, reason, fabric)
            }
            State::AwaitingAnswer(index) | State::AwaitingEcho(index) => {
                self.skip(index, false, reason);
                if let Err(error) = self.offer_next_route(now, fabric) {
                    self.refuse(error);
                }
            }
            _ => {}
        }
    }

    pub(super) fn handle_commit(
        &mut self,
        name: &str,
        skipped: &[Skip],
        fabric: &mut dyn Fabric,
    ) -> Result<(), Error> {
        let index = self.position(name).filter(|&index| {
            self.local.routes[index].is_dialled || self.state == State::Echoed(index)
        });
        let index = index.ok_or_else(|| {
            Error::new(
                ErrorKind::NoRoute,
                "the chosen route failed just as it was chosen",
            )
        })?;
        if self.local.routes[index].is_dialled {
            fabric.abandon();
        }
        for skip in skipped {
            if let Some(index) = self.position(&skip.route) {
                self.skip(index, true, escape(&skip.reason));
            }
        }
        self.say(Step::Ready);
        self.state = State::Agreed(index);
        Ok(())
    }
}
