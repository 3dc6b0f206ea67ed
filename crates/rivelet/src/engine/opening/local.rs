//! This endpoint's side of every handshake: what it says of itself, and its limits.

use std::sync::Arc;
use std::time::Instant;

use rivelet_proto::handshake::{Handshake, LocalParams};
use rivelet_proto::route::Routes;
use rivelet_proto::{Error, ErrorKind};

use super::dials::{Attempt, DialId};
use super::handshake::{HandshakeId, Origin};
use super::handshakes::Handshakes;
use super::listeners::{ListenerId, ListenerParams};
use crate::engine::config::Config;
use crate::engine::shared::Shared;
use crate::link::os::random;
use crate::link::providers::{Dialled, Providers};
use crate::link::tls::{KeyExchange, Security};
use crate::link::{Role, SocketLink};

pub(super) struct Local {
    security: Security,
    config: Config,
    providers: Arc<Providers>,
}

impl Local {
    pub(super) fn new(security: Security, config: Config, providers: Arc<Providers>) -> Self {
        Self {
            security,
            config,
            providers,
        }
    }

    pub(super) fn security_mut(&mut self) -> &mut Security {
        &mut self.security
    }

    pub(super) fn config(&self) -> &Config {
        &self.config
    }

    pub(super) fn providers(&self) -> &Arc<Providers> {
        &self.providers
    }

    fn params(&self) -> Result<LocalParams, Error> {
        Ok(LocalParams {
            incarnation: self.security.incarnation(),
            expected: None,
            nonce: random()?,
            limits: self.config.limits,
            liveness: self.config.liveness_timeout,
            routes: Routes::default(),
            hello: Vec::new(),
            addresses: Vec::new(),
            credentials: self.security.credentials(),
            trusts_network: self.config.trusts_network,
        })
    }

    pub(super) fn start_attempt(
        &self,
        dial: DialId,
        attempt: &Attempt<'_>,
        handshakes: &mut Handshakes,
    ) -> Result<HandshakeId, Error> {
        let (request, (protocol, address)) = (attempt.request, attempt.destination);
        let link = self.providers.connect(protocol, address)?;
        let mut params = LocalParams {
            expected: request.expected,
            hello: request.hello.clone(),
            routes: self.providers.routes(&request.survey, Dialled::of(&*link)),
            ..self.params()?
        };
        // Only where there are no names are these all the addresses that the listener had.
        if request.names.is_empty() {
            params.addresses = request.numeric.iter().map(|it| it.1).collect();
        }
        let protocol = Handshake::dial(Instant::now(), attempt.timeout, params);
        let exchange = KeyExchange::new(
            Role::Dialler,
            self.security.clone(),
            attempt.server_name.clone(),
        );
        handshakes.start(
            Origin::Dialled(dial),
            (protocol, exchange),
            link,
            self.providers.poller(),
        )
    }

    pub(super) fn start_accepted(
        &self,
        (id, listener): (ListenerId, &ListenerParams),
        link: Box<dyn SocketLink>,
        handshakes: &mut Handshakes,
    ) -> Result<HandshakeId, Error> {
        let params = LocalParams {
            hello: listener.hello.clone(),
            addresses: listener.addresses.clone(),
            ..self.params()?
        };
        let protocol = Handshake::listen(Instant::now(), self.config.connect_timeout, params);
        let exchange = KeyExchange::new(Role::Listener, self.security.clone(), String::new());
        handshakes.start(
            Origin::Accepted(id),
            (protocol, exchange),
            link,
            self.providers.poller(),
        )
    }

    pub(super) fn check_connection_limit(&self, shared: &Shared) -> Result<(), Error> {
        let limit = self.config.max_connections;
        if shared.directory.live() >= limit {
            let text = format!("the endpoint has reached its limit of {limit} connections");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        Ok(())
    }

    pub(super) fn check_parked_limit(&self, shared: &Shared) -> Result<(), Error> {
        let (parked, limit) = (shared.draining.reachable_bytes(), self.config.max_pinned);
        if parked >= limit {
            let text = format!(
                "{parked} bytes are held for peers that stopped answering, and the pinned limit is {limit}"
            );
            return Err(Error::new(ErrorKind::Limit, text));
        }
        Ok(())
    }
}
