//! Giving each request its connection.
//!
//! tonic lets a connection add one extension, and `remote_addr` and `peer_certs` work only if that is a
//! `TcpConnectInfo`. Its two addresses do not tell connections apart, since those on UDP share a socket.
//! So the local one carries a serial number, as an IPv6 flow label, until the layer has read it.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::RwLock;
use rivelet::Connection;
use tonic::transport::server::TcpConnectInfo;
use tower_layer::Layer;
use tower_service::Service;

#[derive(Debug, Default)]
struct Table {
    connections: HashMap<u32, Connection>,
    last_serial: u32,
}

/// The connections that tonic serves, by serial number. None has 0, which an ordinary address does.
#[derive(Clone, Debug, Default)]
pub(crate) struct Registry(Arc<RwLock<Table>>);

impl Registry {
    pub(crate) fn register(&self, connection: &Connection) -> Registration {
        let table = &mut *self.0.write();
        let mut serials = (1..=u32::MAX).map(|step| table.last_serial.wrapping_add(step));
        let serial = serials.find(|it| *it != 0 && !table.connections.contains_key(it));
        table.last_serial = serial.expect("no process has that many connections");
        table
            .connections
            .insert(table.last_serial, connection.clone());
        Registration(self.clone(), table.last_serial)
    }

    fn find(&self, info: &TcpConnectInfo) -> Option<Connection> {
        let SocketAddr::V6(marked) = info.local_addr? else {
            return None;
        };
        let table = self.0.read();
        let connection = table.connections.get(&marked.flowinfo())?;
        // The server may have other listeners.
        let is_same = connection.local_addr().port() == marked.port()
            && Some(connection.peer_addr()) == info.remote_addr;
        is_same.then(|| connection.clone())
    }
}

/// A connection's place in the registry, until this is dropped.
#[derive(Debug)]
pub(crate) struct Registration(Registry, u32);

impl Registration {
    pub(crate) fn mark(&self, local: SocketAddr) -> SocketAddr {
        let ip = match local.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        SocketAddrV6::new(ip, local.port(), self.1, 0).into()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.0.write().connections.remove(&self.1);
    }
}

/// The layer of [`Incoming::with_connections`](crate::Incoming::with_connections).
#[derive(Clone, Debug)]
#[must_use = "give it to tonic's `Server::layer`"]
pub struct ConnectionLayer(pub(crate) Registry);

impl<S> Layer<S> for ConnectionLayer {
    type Service = WithConnection<S>;

    fn layer(&self, inner: S) -> WithConnection<S> {
        WithConnection(inner, self.0.clone())
    }
}

/// The service of a [`ConnectionLayer`].
#[derive(Clone, Debug)]
pub struct WithConnection<S>(S, Registry);

impl<S: Service<http::Request<Body>>, Body> Service<http::Request<Body>> for WithConnection<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> S::Future {
        let extensions = request.extensions_mut();
        if let Some(info) = extensions.get_mut::<TcpConnectInfo>()
            && let Some(connection) = self.1.find(info)
        {
            info.local_addr = Some(connection.local_addr());
            extensions.insert(connection);
        }
        self.0.call(request)
    }
}
