//! This endpoint's side of every handshake: what it says of itself, and its limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_proto::handshake::{CredentialKind, Handshake, LocalParams, RailParams, Tag};
use rivelet_proto::route::{Route, Routes};
use rivelet_proto::{Error, ErrorKind};

use super::dials::{Attempt, DialId};
use super::handshake::{HandshakeId, Origin};
use super::handshakes::Handshakes;
use super::listeners::{ListenerId, ListenerParams};
use super::rail_plan::Goal;
use crate::engine::config::Config;
use crate::engine::connection::ConnectionId;
use crate::engine::shared::Shared;
use crate::link::interfaces::Via;
use crate::link::os::random;
use crate::link::providers::{Dialled, Providers};
use crate::link::registry::Transport;
use crate::link::tls::{KeyExchange, Peer, Security};
use crate::link::{Role, SocketLink};

/// A join that is due to start.
pub(super) struct JoinRequest<'a> {
    pub(super) connection: ConnectionId,
    pub(super) goal: Goal,
    /// That of its control link.
    pub(super) transport: Transport,
    pub(super) via: Via,
    /// The connection's tag, and the join's number.
    pub(super) name: (Tag, u32),
    pub(super) peer: &'a Peer,
    pub(super) route: Route,
    /// If it is shorter than the connect timeout.
    pub(super) timeout: Option<Duration>,
}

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
            rails: RailParams {
                max: self.config.max_rails as u8,
                ..RailParams::default()
            },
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

    pub(super) fn start_join(
        &self,
        request: JoinRequest<'_>,
        handshakes: &mut Handshakes,
    ) -> Result<HandshakeId, Error> {
        let link = self
            .providers
            .connect_via(request.transport, &request.via)?;
        let mut params = LocalParams {
            credentials: CredentialKind::Secret,
            ..self.params()?
        };
        params.routes.available.push(request.route);
        params.rails.joins = Some(request.name);
        let timeout = (self.config.connect_timeout).min(request.timeout.unwrap_or(Duration::MAX));
        let protocol = Handshake::dial(Instant::now(), timeout, params);
        handshakes.start(
            Origin::Joining(request.connection, request.goal),
            (protocol, request.peer.exchange_on_route(Role::Dialler)),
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
        let mut params = LocalParams {
            hello: listener.hello.clone(),
            addresses: listener.addresses.clone(),
            ..self.params()?
        };
        params.rails.interfaces.clone_from(&listener.interfaces);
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
