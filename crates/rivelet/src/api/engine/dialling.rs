//! Racing the addresses of a target until one leads to a connection.
//!
//! Each attempt is a peer with a handshake of its own. The first that is welcomed becomes the
//! *leader*, and the others are withdrawn, so that a listener never opens two connections for one dial.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_blob::{DialProtocol, Incarnation};
use rivelet_core::drive::Signal;
use rivelet_core::race::Race;

use super::dial_failures::DialFailures;
use super::peer::{Origin, Peer, Phase};
use super::{Engine, Facts, PeerKey, Timer};
use crate::api::target::Destination;
use crate::link::tcp::TcpLink;
use crate::link::{Dialled, unreachable_error};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::{Handshake, Local};

/// No two dials of an endpoint have the same, so a late lookup reaches no other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::api) struct DialKey(u64);

/// What `connect` was asked for.
pub(in crate::api) struct DialRequest {
    /// The target as the caller named it.
    pub(in crate::api) name: String,
    pub(in crate::api) expected: Option<Incarnation>,
    pub(in crate::api) hello: Vec<u8>,
    pub(in crate::api) timeout: Duration,
    pub(in crate::api) numeric: Vec<Destination>,
    /// How many names will be reported to [`Engine::handle_lookup`].
    pub(in crate::api) lookups: usize,
}

struct Dial {
    request: DialRequest,
    race: Race<Destination>,
    /// Every address of the target, if it has no names.
    addresses: Vec<SocketAddr>,
    attempts: BTreeMap<PeerKey, Destination>,
    leader: Option<PeerKey>,
    failures: DialFailures,
    timer: Option<Instant>,
    outcome: Option<Result<(PeerKey, Arc<Facts>), Error>>,
    finished: Signal,
}

#[derive(Default)]
pub(super) struct Dials {
    table: BTreeMap<DialKey, Dial>,
    last_key: DialKey,
}

impl Dials {
    /// The dial, while it has no outcome.
    fn running(&mut self, key: DialKey) -> Option<&mut Dial> {
        (self.table.get_mut(&key)).filter(|dial| dial.outcome.is_none())
    }
}

impl Engine {
    pub(in crate::api) fn begin_dial(
        &mut self,
        mut request: DialRequest,
    ) -> Result<DialKey, Error> {
        self.check_running()?;
        self.check_connection_limit()?;
        let deadline = crate::api::deadline_after(request.timeout);
        let mut race = Race::new(Instant::now(), deadline);
        let numeric = std::mem::take(&mut request.numeric);
        let addresses = match request.lookups {
            0 => numeric.iter().map(|destination| destination.1).collect(),
            _ => Vec::new(),
        };
        race.extend(numeric, |destination| destination.1);
        self.dials.last_key.0 += 1;
        let key = self.dials.last_key;
        let dial = Dial {
            request,
            race,
            addresses,
            attempts: BTreeMap::new(),
            leader: None,
            failures: DialFailures::default(),
            timer: None,
            outcome: None,
            finished: Signal::default(),
        };
        self.dials.table.insert(key, dial);
        self.advance_dial(key);
        Ok(key)
    }

    pub(in crate::api) fn handle_lookup(
        &mut self,
        key: DialKey,
        found: Result<Vec<Destination>, Error>,
    ) {
        if let Some(dial) = self.dials.running(key) {
            dial.request.lookups -= 1;
            match found {
                Ok(found) => dial.race.extend(found, |destination| destination.1),
                Err(error) => dial.failures.add(None, error),
            }
            self.advance_dial(key);
        }
    }

    /// Starts the attempts that are due, and fails the dial if nothing is left to wait for.
    pub(super) fn advance_dial(&mut self, key: DialKey) {
        let now = Instant::now();
        while let Some(dial) = self.dials.running(key)
            && dial.leader.is_none()
            && let Some(destination) = dial.race.poll_start(now)
        {
            let started = self.start_attempt(key, destination, now);
            let Some(dial) = self.dials.running(key) else {
                return;
            };
            match started {
                Ok(attempt) => _ = dial.attempts.insert(attempt, destination),
                Err(error) => {
                    dial.race.handle_failure(now);
                    dial.failures.add(Some(destination.1), error);
                }
            }
        }
        let Some(dial) = self.dials.running(key) else {
            return;
        };
        let (deadline, is_looking_up) = (dial.race.deadline(), dial.request.lookups > 0);
        if !dial.race.is_lost(now) || (is_looking_up && now < deadline) {
            let next_start = dial.race.poll_timeout().filter(|_| dial.leader.is_none());
            // Past the deadline, the attempts' own timers end them.
            let at = next_start.or(Some(deadline)).filter(|_| now < deadline);
            return self.timers.set(Timer::Dial(key), &mut dial.timer, at);
        }
        if is_looking_up || dial.race.has_untried() {
            let text = match is_looking_up {
                true => "the name was not resolved in time".to_owned(),
                false => format!("nothing answered within {:?}", dial.request.timeout),
            };
            dial.failures
                .add(None, Error::new(ErrorKind::TimedOut, text));
        }
        let error = dial.failures.conclusion();
        self.finish_dial(key, Err(error));
    }

    fn start_attempt(
        &mut self,
        key: DialKey,
        (protocol, address): Destination,
        now: Instant,
    ) -> Result<PeerKey, Error> {
        let dial = &self.dials.table[&key];
        let (expected, hello) = (dial.request.expected, dial.request.hello.clone());
        let addresses = expected.map(|_| dial.addresses.clone()).unwrap_or_default();
        let timeout = dial.race.deadline() - now;
        let link: Box<dyn Dialled> = match protocol {
            DialProtocol::Rudp => self.datagrams.connect(address, &self.poller)?,
            _ => Box::new(TcpLink::connect(address).map_err(|error| unreachable_error(&error))?),
        };
        let attempt = self.peers.insert(Peer::new(Origin::Dialled(key)));
        let start = |local| {
            let local = Local {
                expected,
                hello,
                addresses,
                ..local
            };
            Handshake::dial(now, timeout, local)
        };
        self.begin_greeting(attempt, link, start)
            .inspect_err(|_| self.remove_if_unused(attempt))?;
        Ok(attempt)
    }

    /// The listener has said something to an attempt.
    pub(super) fn handle_attempt_progress(
        &mut self,
        key: DialKey,
        attempt: PeerKey,
        is_welcomed: bool,
    ) {
        let Some(dial) = self.dials.running(key) else {
            return;
        };
        dial.race.handle_answer();
        if is_welcomed && dial.leader.replace(attempt).is_none() {
            let others = dial.attempts.extract_if(.., |&other, _| other != attempt);
            let others = Vec::from_iter(others);
            for &(_, destination) in &others {
                dial.race.handle_withdrawal(destination);
            }
            for (other, _) in others {
                self.withdraw_attempt(other);
            }
        }
    }

    fn withdraw_attempt(&mut self, attempt: PeerKey) {
        if let Phase::Greeting(setup) = &mut self.peers[attempt].phase {
            setup.handshake.withdraw();
            self.drive_greeting(attempt, true);
        }
    }

    /// `is_final` says that no other address could give another answer.
    pub(super) fn handle_attempt_failure(
        &mut self,
        key: DialKey,
        attempt: PeerKey,
        error: Error,
        is_final: bool,
    ) {
        let Some(dial) = self.dials.running(key) else {
            return;
        };
        let Some((_, address)) = dial.attempts.remove(&attempt) else {
            return;
        };
        if is_final || matches!(error.kind(), ErrorKind::Refused | ErrorKind::Closed) {
            return self.finish_dial(key, Err(error));
        }
        dial.leader = None;
        dial.race.handle_failure(Instant::now());
        dial.failures.add(Some(address), error);
        self.advance_dial(key);
    }

    pub(super) fn handle_attempt_success(
        &mut self,
        key: DialKey,
        attempt: PeerKey,
        facts: Arc<Facts>,
    ) {
        self.peers[attempt].held = true;
        self.finish_dial(key, Ok((attempt, facts)));
    }

    fn finish_dial(&mut self, key: DialKey, outcome: Result<(PeerKey, Arc<Facts>), Error>) {
        let Some(dial) = self.dials.running(key) else {
            return;
        };
        let name = &dial.request.name;
        let outcome =
            outcome.map_err(|error| error.context(format_args!("cannot connect to {name}")));
        dial.outcome = Some(outcome);
        dial.finished.notify();
        self.timers.set(Timer::Dial(key), &mut dial.timer, None);
        for attempt in std::mem::take(&mut dial.attempts).into_keys() {
            self.withdraw_attempt(attempt);
        }
    }

    pub(super) fn fail_every_dial(&mut self, error: &Error) {
        for key in Vec::from_iter(self.dials.table.keys().copied()) {
            self.finish_dial(key, Err(error.clone()));
        }
    }

    /// The outcome of a dial, once it is known. On success the caller now holds the connection.
    pub(in crate::api) fn poll_dial(
        &mut self,
        key: DialKey,
    ) -> Option<Result<(PeerKey, Arc<Facts>), Error>> {
        self.dials.table[&key].outcome.as_ref()?;
        self.dials.table.remove(&key)?.outcome
    }

    pub(in crate::api) fn dial_finished(&mut self, key: DialKey) -> Option<&mut Signal> {
        Some(&mut self.dials.table.get_mut(&key)?.finished)
    }

    pub(in crate::api) fn cancel_dial(&mut self, key: DialKey) {
        self.finish_dial(
            key,
            Err(Error::new(ErrorKind::Closed, "the dialler gave up")),
        );
        if let Some(Ok((opened, _))) = self.poll_dial(key) {
            self.release(opened);
        }
    }
}
