//! A peer's handshake, and what follows either outcome.

use std::sync::Arc;
use std::time::Instant;

use super::counting::Meter;
use super::peer::{Open, Origin, Phase};
use super::{Engine, Facts, PeerKey, random};
use crate::link::Dialled;
use crate::link::poller::Token;
use crate::link::routes::network_namespace;
use crate::link::setup::Setup;
use crate::link::wire::Wire;
use crate::proto::budget::SessionKey;
use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::{Agreement, Handshake, Local};
use crate::proto::session::{Resources, Session};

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
        start: impl FnOnce(Local) -> Handshake,
    ) -> Result<(), Error> {
        let (routes, unavailable) = self.fabrics.routes(link.transport());
        let (limits, liveness, nonce) = (self.settings.limits, self.settings.liveness, random()?);
        let handshake = start(Local {
            incarnation: self.incarnation,
            expected: None,
            nonce,
            limits,
            liveness,
            routes,
            unavailable,
            hello: Vec::new(),
            addresses: Vec::new(),
            secret: self.settings.secret.clone()?,
            network: network_namespace(),
        });
        let mailbox = link.as_rudp().map(|link| link.mailbox());
        let wire = Wire::new(key, link, &self.poller)?;
        self.peers[key].udp =
            mailbox.map(|mailbox| self.datagrams.deliver_to(mailbox, Token::Dialled(key)));
        self.peers[key].phase = Phase::Greeting(Box::new(Setup { handshake, wire }));
        self.peers[key].nonce = nonce;
        self.touch(key).dialled_ready = true;
        self.set_greeting_timer(key);
        Ok(())
    }

    pub(super) fn set_greeting_timer(&mut self, key: PeerKey) {
        if let Phase::Greeting(setup) = &self.peers[key].phase {
            self.set_peer_timer(key, Some(setup.handshake.poll_timeout()));
        }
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
        let (has_heard, is_greeted) = (setup.wire.has_heard(), setup.handshake.is_greeted());
        match setup.handshake.outcome() {
            None if !progress => return false,
            None => {
                self.touch(key).dialled_ready = true;
                self.set_greeting_timer(key);
                match self.peers[key].origin {
                    Origin::Accepted { .. } => self.consider_hello(key),
                    Origin::Dialled(dial) if has_heard => {
                        self.handle_attempt_progress(dial, key, is_greeted)
                    }
                    Origin::Dialled(_) => {}
                }
            }
            Some(outcome) => self.end_greeting(key, outcome),
        }
        true
    }

    fn end_greeting(&mut self, key: PeerKey, outcome: Result<Agreement, Error>) {
        self.chill(key);
        let Phase::Greeting(setup) = std::mem::replace(&mut self.peers[key].phase, Phase::Unlinked)
        else {
            return;
        };
        let origin = self.peers[key].origin;
        if let Origin::Accepted { at, .. } = origin {
            self.handshakes.remove(&(at, key));
        }
        let error = match outcome {
            Ok(agreement) => {
                let facts = self.open_session(key, *setup, agreement);
                return match origin {
                    Origin::Accepted { port, .. } => self.hand_to_listener(port, key, facts),
                    Origin::Dialled(dial) => self.handle_attempt_success(dial, key, facts),
                };
            }
            Err(error) => error,
        };
        let Setup { handshake, wire } = *setup;
        // A connection that says nothing is a health probe, and no news.
        if matches!(origin, Origin::Accepted { .. })
            && wire.has_heard()
            && !handshake.is_withdrawn()
        {
            self.totals.refused.count(error.kind());
            let dialler = wire.addresses().1;
            self.warnings
                .warn(format_args!("handshake with {dialler} failed"), &error);
        }
        let remains = wire.close(None, &self.poller);
        self.keep_leftover(remains, None);
        self.remove_if_unused(key);
        if let Origin::Dialled(dial) = origin {
            self.handle_attempt_failure(dial, key, error, handshake.is_restart_certain());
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
        let resources = Resources {
            pool: self.pool.clone(),
            budget: self.budget.clone(),
            key: SessionKey(key),
        };
        let session = Session::new(Instant::now(), peer, terms, wire.shape(), resources)
            .beating_from(self.started);
        self.set_peer_timer(key, session.poll_timeout());
        self.opened += 1;
        let open = Open {
            serial: self.opened,
            session,
            wire: Some(wire),
            facts: facts.clone(),
            transfers: Vec::new(),
            backlog: 0,
            meter: Meter::default(),
        };
        self.peers[key].phase = Phase::Open(Box::new(open));
        self.by_peer.insert((peer, self.opened), key);
        self.connections += 1;
        self.touch(key).dialled_ready = true;
        facts
    }
}
