//! Racing the addresses of a target until one leads to a connection.
//!
//! Each attempt is a handshake of its own. The first that is welcomed is the *winner*, and the others
//! are withdrawn, so that a listener never opens two connections for one dial. If the winner then
//! fails, the race goes on.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_blob::{DialPoint, DialProtocol, Incarnation};
use rivelet_core::drive::Signal;
use rivelet_core::race::Race;
use rivelet_proto::{Error, ErrorKind};

use super::dial_failures::DialFailures;
use super::handshake::HandshakeId;
use super::handshakes::Handshakes;
use crate::engine::connection::ConnectionInfo;
use crate::engine::table::{Id, Table};
use crate::engine::timers::Timers;
use crate::link::providers::Survey;

pub(crate) type DialId = Id<Dial>;
pub(super) type Destination = (DialProtocol, SocketAddr);
type Outcome = Result<Arc<ConnectionInfo>, Error>;

/// What `connect` was asked for.
pub(crate) struct DialRequest {
    /// The target as the caller named it.
    pub(crate) name: String,
    pub(crate) expected: Option<Incarnation>,
    pub(crate) hello: Vec<u8>,
    /// What a certificate must be for, in place of the host that is dialled.
    pub(crate) server_name: Option<String>,
    /// It must be short enough to add to an `Instant`.
    pub(crate) timeout: Duration,
    pub(crate) numeric: Vec<(DialProtocol, SocketAddr)>,
    /// The points that need a lookup, grouped by name and port.
    pub(crate) names: Vec<Vec<DialPoint>>,
    pub(crate) survey: Survey,
}

/// An attempt that is due to start.
pub(super) struct Attempt<'a> {
    pub(super) request: &'a DialRequest,
    pub(super) destination: Destination,
    pub(super) server_name: String,
    pub(super) timeout: Duration,
}

pub(crate) struct Dial {
    request: DialRequest,
    race: Race<Destination>,
    pending_lookups: usize,
    /// The name that led to each address, of those that were looked up.
    names: BTreeMap<SocketAddr, String>,
    attempts: BTreeMap<HandshakeId, Destination>,
    winner: Option<HandshakeId>,
    failures: DialFailures,
    outcome: Option<Outcome>,
    finished: Signal,
}

impl Dial {
    /// The error, once there is nothing left to wait for.
    fn conclusion(&mut self, now: Instant) -> Option<Error> {
        let is_looking_up = self.pending_lookups > 0;
        if !self.race.is_lost(now) || (is_looking_up && now < self.race.deadline()) {
            return None;
        }
        let timed_out = |text: String| Error::new(ErrorKind::TimedOut, text);
        if is_looking_up {
            let text = "the name was not resolved in time".to_owned();
            self.failures.add(None, timed_out(text));
        } else if self.race.has_untried() {
            let text = format!("nothing answered within {:?}", self.request.timeout);
            self.failures.add(None, timed_out(text));
        }
        Some(self.failures.conclusion())
    }

    /// Past the deadline there is none, since the attempts' own timers end them.
    fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let next_start = self.race.poll_timeout().filter(|_| self.winner.is_none());
        let deadline = self.race.deadline();
        (now < deadline).then(|| next_start.unwrap_or(deadline))
    }
}

#[derive(Default)]
pub(crate) struct Dials {
    table: Table<Dial>,
    timers: Timers<DialId>,
}

impl Dials {
    /// Follow this, and each `handle_` method, with [`Self::advance`].
    pub(super) fn begin(&mut self, request: DialRequest) -> DialId {
        let now = Instant::now();
        let mut race = Race::new(now, now + request.timeout);
        race.extend(request.numeric.clone(), |destination| destination.1);
        self.table.insert(Dial {
            pending_lookups: request.names.len(),
            request,
            race,
            names: BTreeMap::new(),
            attempts: BTreeMap::new(),
            winner: None,
            failures: DialFailures::default(),
            outcome: None,
            finished: Signal::default(),
        })
    }

    /// The dial, while it has no outcome.
    fn running(&mut self, id: DialId) -> Option<&mut Dial> {
        self.table.get_mut(id).filter(|dial| dial.outcome.is_none())
    }

    /// Starts the attempts that are due, and fails the dial if nothing is left to wait for.
    pub(super) fn advance(
        &mut self,
        id: DialId,
        handshakes: &mut Handshakes,
        start: impl Fn(&mut Handshakes, Attempt<'_>) -> Result<HandshakeId, Error>,
    ) {
        let (Some(dial), now) = (self.running(id), Instant::now()) else {
            return;
        };
        while dial.winner.is_none()
            && let Some(destination) = dial.race.poll_start(now)
        {
            let name = (dial.request.server_name.as_ref()).or(dial.names.get(&destination.1));
            let attempt = Attempt {
                server_name: name
                    .cloned()
                    .unwrap_or_else(|| destination.1.ip().to_string()),
                request: &dial.request,
                destination,
                timeout: dial.race.deadline() - now,
            };
            match start(handshakes, attempt) {
                Ok(attempt) => _ = dial.attempts.insert(attempt, destination),
                Err(error) => {
                    dial.race.handle_failure(now);
                    dial.failures.add(Some(destination.1), error);
                }
            }
        }
        match dial.conclusion(now) {
            Some(error) => self.finish(id, Err(error), handshakes),
            None => {
                let at = dial.poll_timeout(now);
                self.timers.set(id, at);
            }
        }
    }

    pub(super) fn handle_lookup(
        &mut self,
        id: DialId,
        name: &str,
        found: Result<Vec<Destination>, Error>,
    ) {
        if let Some(dial) = self.running(id) {
            dial.pending_lookups -= 1;
            match found {
                Ok(found) => {
                    (dial.names).extend(found.iter().map(|it| (it.1, name.to_owned())));
                    dial.race.extend(found, |destination| destination.1);
                }
                Err(error) => dial.failures.add(None, error),
            }
        }
    }

    /// The listener has said something to an attempt.
    pub(super) fn handle_answer(&mut self, id: DialId) {
        if let Some(dial) = self.running(id) {
            dial.race.handle_answer();
        }
    }

    /// The listener has let an attempt in.
    pub(super) fn handle_welcome(
        &mut self,
        id: DialId,
        attempt: HandshakeId,
        handshakes: &mut Handshakes,
    ) {
        let Some(dial) = self.running(id).filter(|dial| dial.winner.is_none()) else {
            return;
        };
        dial.winner = Some(attempt);
        for (other, destination) in dial.attempts.extract_if(.., |&other, _| other != attempt) {
            dial.race.handle_withdrawal(destination);
            handshakes.withdraw(other);
        }
    }

    /// `is_final` says that no other address could give another answer.
    pub(super) fn handle_failure(
        &mut self,
        id: DialId,
        attempt: HandshakeId,
        (error, is_final): (Error, bool),
        handshakes: &mut Handshakes,
    ) {
        let Some(dial) = self.running(id) else {
            return;
        };
        let Some((_, address)) = dial.attempts.remove(&attempt) else {
            return;
        };
        if is_final || matches!(error.kind(), ErrorKind::Refused | ErrorKind::Closed) {
            return self.finish(id, Err(error), handshakes);
        }
        dial.winner = None;
        dial.race.handle_failure(Instant::now());
        dial.failures.add(Some(address), error);
    }

    /// Gives a running dial its outcome, and withdraws its attempts.
    pub(super) fn finish(&mut self, id: DialId, outcome: Outcome, handshakes: &mut Handshakes) {
        let Some(dial) = self.running(id) else {
            return;
        };
        let name = &dial.request.name;
        let in_context = |error: Error| error.context(format_args!("cannot connect to {name}"));
        dial.outcome = Some(outcome.map_err(in_context));
        dial.finished.notify();
        for attempt in std::mem::take(&mut dial.attempts).into_keys() {
            handshakes.withdraw(attempt);
        }
        self.timers.set(id, None);
    }

    pub(super) fn ids(&self) -> Vec<DialId> {
        self.table.ids()
    }

    /// Removes a dial that has its outcome. On success the caller now holds the connection.
    pub(crate) fn take_outcome(&mut self, id: DialId) -> Option<Outcome> {
        self.table.get(id)?.outcome.as_ref()?;
        self.table.remove(id)?.outcome
    }

    pub(crate) fn finished(&mut self, id: DialId) -> Option<&mut Signal> {
        Some(&mut self.table.get_mut(id)?.finished)
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// A dial that is due to be advanced.
    pub(super) fn pop_due(&mut self, now: Instant) -> Option<DialId> {
        self.timers.pop_due(now)
    }
}
