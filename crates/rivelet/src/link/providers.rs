//! An endpoint's providers, through which it listens, dials and opens fabrics.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rivelet_blob::DialProtocol;
use rivelet_core::drive::after_unlock;
use rivelet_proto::route::{NOT_ALLOWED, Route, Routes, SkippedTransport};
use rivelet_proto::{Error, ErrorKind};

use super::interfaces::{self, Via};
use super::path::Path;
use super::poller::Poller;
use super::registry::{NO_RDMA_DEVICE, Provider, Transport, require_rdma_device};
use super::{Acceptor, FabricProvider, LinkSettings, ProviderCounters, SocketLink, SocketProvider};

pub(crate) struct Providers {
    poller: Poller,
    /// In the registry's order.
    all: Vec<Provider>,
    /// Best first.
    allowed: Vec<Transport>,
    devices: Vec<String>,
    has_warned_of_fallback: AtomicBool,
}

/// Sockets that are bound to one address, and take no links yet.
pub(crate) struct Bound {
    pub(crate) address: SocketAddr,
    pub(crate) acceptors: Vec<Box<dyn Acceptor>>,
    /// That of each acceptor.
    pub(crate) protocols: Vec<DialProtocol>,
    /// The endpoint's setting.
    pub(crate) devices: Vec<String>,
}

/// What each allowed transport could offer when the host was looked at.
#[derive(Clone)]
pub(crate) struct Survey(Vec<(Transport, Availability)>);

#[derive(Clone)]
enum Availability {
    /// It is a socket link, which can serve only as the control link.
    IfDialled,
    Routes(&'static [&'static str]),
    Unavailable(String),
}

/// What the choice of routes depends on, of a control link.
#[derive(Clone, Copy)]
pub(crate) struct Dialled {
    transport: Transport,
    local: IpAddr,
    peer: IpAddr,
}

impl Dialled {
    pub(crate) fn of(link: &dyn SocketLink) -> Self {
        Self {
            transport: link.transport(),
            local: link.local_addr().ip(),
            peer: link.peer_addr().ip(),
        }
    }
}

impl Providers {
    /// The routes to try for a connection.
    pub(crate) fn routes(&self, survey: &Survey, dialled: Dialled) -> Routes {
        let control = dialled.transport;
        let mut routes = Routes::default();
        for (transport, availability) in &survey.0 {
            let route = |name| Route {
                name,
                transport: transport.name(),
                is_control: *transport == control,
                has_ports: matches!(self.provider(*transport), Provider::Fabric(it) if it.ports().is_some()),
            };
            let skip = |reason| SkippedTransport {
                transport: transport.name(),
                by_peer: false,
                reason,
            };
            match availability {
                Availability::IfDialled if *transport == control => {
                    routes.available.push(route(transport.name()));
                }
                Availability::IfDialled => {
                    let reason = format!("the connection was dialled over {control}");
                    routes.unavailable.push(skip(reason));
                }
                Availability::Routes(_)
                    if let Provider::Fabric(provider) = self.provider(*transport)
                        && let Err(reason) = provider.check_reach(dialled.local, dialled.peer) =>
                {
                    routes.unavailable.push(skip(reason.to_owned()));
                }
                Availability::Routes(names) => {
                    routes.available.extend(names.iter().copied().map(route));
                }
                Availability::Unavailable(reason) => routes.unavailable.push(skip(reason.clone())),
            }
        }
        routes
    }

    pub(crate) fn new(settings: &LinkSettings) -> Result<Self, Error> {
        let poller = Poller::new()?;
        let make = |transport: &Transport| transport.make_provider()(settings, &poller);
        Ok(Self {
            all: Transport::ALL.iter().map(make).collect(),
            poller,
            allowed: settings.transports.clone(),
            devices: settings.devices.clone(),
            has_warned_of_fallback: false.into(),
        })
    }

    pub(crate) fn poller(&self) -> &Poller {
        &self.poller
    }

    fn provider(&self, transport: Transport) -> &Provider {
        &self.all[transport as usize]
    }

    /// Those of `transports` that are socket links.
    fn sockets(
        &self,
        transports: impl IntoIterator<Item = Transport>,
    ) -> Vec<(Transport, &dyn SocketProvider)> {
        let socket = |transport| match self.provider(transport) {
            Provider::Socket(provider) => Some((transport, &**provider)),
            Provider::Fabric(_) => None,
        };
        transports.into_iter().filter_map(socket).collect()
    }

    /// The socket links to dial with, best first. There is at least one.
    fn diallers(&self) -> Vec<(Transport, &dyn SocketProvider)> {
        match self.sockets(self.allowed.iter().copied()) {
            none if none.is_empty() => self.sockets([Transport::BOOTSTRAP]),
            allowed => allowed,
        }
    }

    pub(crate) fn dial_protocols(&self) -> Vec<DialProtocol> {
        let diallers = self.diallers();
        diallers.iter().map(|(_, it)| it.protocol()).collect()
    }

    /// The error for an address that has none of [`Self::dial_protocols`].
    pub(crate) fn no_common_protocol(&self) -> Error {
        let skipped = SkippedTransport {
            transport: self.diallers()[0].0.name(),
            by_peer: true,
            reason: NOT_ALLOWED.to_owned(),
        };
        Error::new(ErrorKind::NoRoute, skipped.to_string())
    }

    pub(crate) fn connect(
        &self,
        protocol: DialProtocol,
        peer: SocketAddr,
    ) -> Result<Box<dyn SocketLink>, Error> {
        let diallers = self.diallers();
        match diallers.iter().find(|(_, it)| it.protocol() == protocol) {
            Some((_, provider)) => provider.connect(peer, None),
            None => Err(self.no_common_protocol()),
        }
    }

    /// Dials a further rail, for a connection whose control link is of that transport.
    pub(crate) fn connect_via(
        &self,
        transport: Transport,
        via: &Via,
    ) -> Result<Box<dyn SocketLink>, Error> {
        (self.sockets([transport])[0].1).connect(via.peer, via.interface.as_deref())
    }

    /// As [`interfaces::further_paths`], which is too slow for the lock.
    pub(crate) fn further_paths(
        &self,
        ends: (IpAddr, SocketAddr),
        of_listener: &[Vec<SocketAddr>],
    ) -> Vec<Via> {
        interfaces::further_paths(ends, of_listener, &self.devices)
    }

    /// Binds every socket link that a listener takes, all to one port.
    pub(crate) fn bind(&self, address: SocketAddr) -> io::Result<Bound> {
        // The port that the kernel picks for the first may be taken for another.
        let mut tries_left = if address.port() == 0 { 8 } else { 1 };
        loop {
            tries_left -= 1;
            match self.bind_once(address) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries_left > 0 => {}
                result => return result,
            }
        }
    }

    fn bind_once(&self, address: SocketAddr) -> io::Result<Bound> {
        let mut bound = Bound {
            address,
            acceptors: Vec::new(),
            protocols: Vec::new(),
            devices: self.devices.clone(),
        };
        let others = (self.allowed.iter().copied()).filter(|&it| it != Transport::BOOTSTRAP);
        for (_, provider) in self.sockets([Transport::BOOTSTRAP].into_iter().chain(others)) {
            let (acceptor, address) = provider.listen(bound.address)?;
            bound.address = address;
            bound.acceptors.push(acceptor);
            bound.protocols.push(provider.protocol());
        }
        Ok(bound)
    }

    /// Looks at the host, which is too slow to do under the lock.
    pub(crate) fn survey(&self) -> Survey {
        let availability = |transport| match self.provider(transport) {
            Provider::Socket(_) => Availability::IfDialled,
            Provider::Fabric(provider) => provider
                .routes()
                .map_or_else(Availability::Unavailable, Availability::Routes),
        };
        Survey(Vec::from_iter(
            self.allowed.iter().map(|&it| (it, availability(it))),
        ))
    }

    /// The provider of a route that is not the control link. Call its methods without the lock.
    pub(crate) fn fabric(&self, route: Route) -> &dyn FabricProvider {
        match Transport::named(route.transport).map(|it| self.provider(it)) {
            Some(Provider::Fabric(provider)) => &**provider,
            _ => unreachable!("only a fabric has routes that are set up"),
        }
    }

    /// How many transports that this side prefers to the path's were skipped, although this host could
    /// have given them to such a peer.
    pub(crate) fn count_fallbacks(&self, path: &Path, dialled: Dialled) -> usize {
        let is_skipped = |&&transport: &&Transport| {
            let skips = || {
                path.skipped()
                    .iter()
                    .filter(|it| it.transport() == transport)
            };
            let is_impossible = skips().any(|it| !it.by_peer() && it.reason() == NO_RDMA_DEVICE)
                || matches!(self.provider(transport), Provider::Fabric(it) if !it.is_expected_to_reach(dialled.local, dialled.peer));
            skips().next().is_some() && !is_impossible
        };
        let preferred = self
            .allowed
            .iter()
            .take_while(|&&it| it != path.transport());
        preferred.filter(is_skipped).count()
    }

    /// Warns, once, of a connection that runs on a socket although this host has RDMA.
    pub(crate) fn warn_of_fallback(self: &Arc<Self>, path: &Path) {
        let is_fabric = |transport| matches!(self.provider(transport), Provider::Fabric(_));
        let can_use_rdma = |transport| matches!(self.provider(transport), Provider::Fabric(it) if it.can_use_rdma());
        let skipped = path
            .skipped()
            .iter()
            .filter(|it| can_use_rdma(it.transport()));
        let reasons = Vec::from_iter(skipped.map(ToString::to_string));
        if is_fabric(path.transport())
            || reasons.is_empty()
            || self.has_warned_of_fallback.load(Relaxed)
        {
            return;
        }
        let this = self.clone();
        after_unlock(move || {
            if require_rdma_device().is_ok() && !this.has_warned_of_fallback.swap(true, Relaxed) {
                let reasons = reasons.join("; ");
                rivelet_core::log!(
                    WARN,
                    "this host has an RDMA device, but a connection does not use it: {reasons}"
                );
            }
        });
    }

    pub(crate) fn counters(&self) -> ProviderCounters {
        let mut counters = ProviderCounters::default();
        for provider in &self.all {
            match provider {
                Provider::Socket(provider) => provider.count(&mut counters),
                Provider::Fabric(provider) => provider.count(&mut counters),
            }
        }
        counters
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::path::Privacy;

    #[test]
    fn default_connection_between_hosts_without_rdma_is_no_fallback() {
        let providers = Providers::new(&LinkSettings::default()).unwrap();
        let count = |peer: [u8; 4], why_not_verbs: &str| {
            let skipped =
                [("shm", "elsewhere"), ("verbs", why_not_verbs)].map(|(transport, reason)| {
                    SkippedTransport {
                        transport,
                        by_peer: false,
                        reason: reason.to_owned(),
                    }
                });
            let path = Path::new("tcp", Vec::new(), Privacy::Encrypted, skipped.into());
            let dialled = Dialled {
                transport: Transport::Tcp,
                local: [192, 0, 2, 1].into(),
                peer: peer.into(),
            };
            providers.count_fallbacks(&path, dialled)
        };
        assert_eq!(count([192, 0, 2, 2], NO_RDMA_DEVICE), 0);
        assert_eq!(count([192, 0, 2, 2], "the port is down"), 1);
        assert_eq!(count([192, 0, 2, 1], NO_RDMA_DEVICE), 1);
    }
}
