//! A peer's handshake, and what follows either outcome.

use std::sync::Arc;
use std::time::Instant;

use rivelet_blob::Incarnation;

use super::counting::Meter;
use super::peer::{Open, Origin, Phase};
use super::{Engine, Facts, PeerKey, random};
use crate::link::Dialled;
use crate::link::poller::Token;
use crate::link::routes::network_namespace;
use crate::link::setup::Setup;
use crate::link::wire::Wire;
use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::{Agreement, Handshake, Local};
use crate::proto::session::Session;

impl Engine {
    pub(super) fn check_connection_limit(&self) -> Result<(), Error> {
        let limit = self.settings.max_connections;
        if self.connections >= limit {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("the endpoint has reached its limit of {limit} connections"),
            ));
        }
        Ok(())
    }

    pub(super) fn begin_greeting(
        &mut self,
        key: PeerKey,
        mut link: Box<dyn Dialled>,
        expected: Option<Incarnation>,
        hello: Vec<u8>,
        start: impl FnOnce(Local) -> Handshake,
    ) -> Result<(), Error> {
        let (routes, unavailable) = self.fabrics.routes(link.transport());
        let (limits, liveness, nonce) = (self.settings.limits, self.settings.liveness, random()?);
        let handshake = start(Local {
            incarnation: self.incarnation,
            expected,
            nonce,
            limits,
            liveness,
            routes,
            unavailable,
            hello,
            secret: self.settings.secret.clone()?,
            network: network_namespace(),
        });
        let mailbox = link.as_rudp().map(|link| link.mailbox());
        let wire = Wire::new(key, link, &self.poller)?;
        self.peers[key].udp =
            mailbox.map(|mailbox| self.datagrams.deliver_to(mailbox, Token::Dialled(key)));
        self.chill(key);
        self.peers[key].phase = Phase::Greeting(Box::new(Setup { handshake, wire }));
        self.peers[key].nonce = nonce;
        self.touch(key).dialled_ready = true;
        self.set_greeting_timer(key);
        Ok(())
    }

    fn set_greeting_timer(&mut self, key: PeerKey) {
        let peer = &self.peers[key];
        if let Phase::Greeting(setup) = &peer.phase {
            let at = setup.handshake.poll_timeout();
            let patience = match &peer.origin {
                Origin::Dialled(dial) if !setup.handshake.has_heard() => dial.patience,
                _ => None,
            };
            self.set_peer_timer(key, Some(patience.map_or(at, |patience| patience.min(at))));
        }
    }

    pub(super) fn handle_greeting_timer(&mut self, key: PeerKey, now: Instant) {
        let peer = &mut *self.peers[key];
        match (&mut peer.phase, &peer.origin) {
            (Phase::Resolving, _) => {
                return self.handle_dial_failure(
                    key,
                    Error::new(ErrorKind::TimedOut, "the name was not resolved in time"),
                );
            }
            (Phase::Greeting(setup), Origin::Dialled(dial))
                if !setup.handshake.has_heard() && dial.patience.is_some_and(|at| at <= now) =>
            {
                setup
                    .handshake
                    .fail(Error::new(ErrorKind::TimedOut, "nothing answered in time"));
            }
            _ => {}
        }
        self.set_greeting_timer(key);
        self.drive_greeting(key, true);
    }

    /// Fails a handshake that is under way, and tells the peer why.
    pub(super) fn refuse(&mut self, key: PeerKey, error: Error) {
        if let Phase::Greeting(setup) = &mut self.peers[key].phase {
            setup.handshake.refuse(error);
            self.drive_greeting(key, true);
        }
    }

    #[inline(never)]
    pub(super) fn drive_greeting(&mut self, key: PeerKey, may_be_ready: bool) -> bool {
        let peer = &mut *self.peers[key];
        let Phase::Greeting(setup) = &mut peer.phase else {
            return false;
        };
        if !may_be_ready && !setup.handshake.is_probing() {
            return false;
        }
        let progress = setup.poll(&mut self.fabrics, &self.poller);
        match setup.handshake.outcome() {
            None if !progress => return false,
            None => {
                self.touch(key).dialled_ready = true;
                self.set_greeting_timer(key);
                self.consider_hello(key);
            }
            Some(outcome) => self.end_greeting(key, outcome),
        }
        true
    }

    fn end_greeting(&mut self, key: PeerKey, outcome: Result<Agreement, Error>) {
        self.chill(key);
        let Phase::Greeting(setup) =
            std::mem::replace(&mut self.peers[key].phase, Phase::Resolving)
        else {
            return;
        };
        let port = match self.peers[key].origin {
            Origin::Accepted { port, at, .. } => self.handshakes.remove(&(at, key)).then_some(port),
            Origin::Dialled(_) => None,
        };
        match outcome {
            Ok(agreement) => {
                let facts = self.open_session(key, *setup, agreement);
                port.into_iter()
                    .for_each(|port| self.hand_to_listener(port, key, facts.clone()));
            }
            Err(error) => {
                // A connection that says nothing is a health probe, and no news.
                if port.is_some() && setup.wire.has_heard() {
                    self.totals.refused.count(error.kind());
                    let dialler = setup.wire.addresses().1;
                    self.warnings
                        .warn(format_args!("handshake with {dialler} failed"), &error);
                }
                let remains = setup.wire.close(None, &self.poller);
                self.keep_leftover(remains, None);
                match port {
                    Some(_) => self.remove_if_unused(key),
                    None => self.handle_dial_failure(key, error),
                }
            }
        }
    }

    fn open_session(&mut self, key: PeerKey, setup: Setup, agreement: Agreement) -> Arc<Facts> {
        let path = setup.path(&agreement, &mut self.fabrics);
        let Agreement {
            peer, hello, terms, ..
        } = agreement;
        let mut wire = setup.wire;
        wire.rudp().into_iter().for_each(|link| link.admit());
        let (local_addr, peer_addr) = wire.addresses();
        tracing::debug!("connected with {peer_addr} over {path}");
        self.totals.fallbacks += u64::from(self.fabrics.fallbacks(&path) > 0);
        let facts = Arc::new(Facts {
            peer,
            hello,
            local_addr,
            peer_addr,
            limits: terms.limits,
            path,
            pool: self.pool.clone(),
        });
        let session = Session::new(Instant::now(), peer, terms, wire.shape(), self.pool.clone())
            .beating_from(self.started);
        self.set_peer_timer(key, session.poll_timeout());
        let open = Open {
            session,
            wire: Some(wire),
            facts: facts.clone(),
            transfers: Vec::new(),
            flushing: false,
            backlog: 0,
            meter: Meter::default(),
        };
        self.peers[key].phase = Phase::Open(Box::new(open));
        self.by_peer.entry(peer).or_default().push(key);
        self.connections += 1;
        let peer = self.touch(key);
        peer.dialled_ready = true;
        peer.other.notify();
        facts
    }
}
