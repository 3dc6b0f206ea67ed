//! The link on reliable UDP. All of an endpoint's links at one local address share a socket.

mod batch;
mod demux;
mod link;
mod socket;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rivelet_blob::DialProtocol;
use rivelet_proto::Error;

use self::demux::{Common, SharedSocket};
use super::os::{io_error, random, source_for, unreachable_error};
use super::poller::{Poller, Token};
use super::registry::Provider;
use super::{Acceptor, LinkSettings, ProviderCounters, SocketLink, SocketProvider};

pub(super) fn provider(_: &LinkSettings, poller: &Poller) -> Provider {
    Provider::Socket(Box::new(RudpProvider {
        common: Arc::new(Common::new(poller)),
        sockets: Mutex::default(),
    }))
}

struct RudpProvider {
    common: Arc<Common>,
    sockets: Mutex<Vec<Weak<SharedSocket>>>,
}

impl RudpProvider {
    fn find(&self, wanted: impl Fn(&SharedSocket) -> bool) -> Option<Arc<SharedSocket>> {
        let sockets = self.sockets.lock();
        let mut open = sockets.iter().filter_map(Weak::upgrade);
        open.find(|socket| wanted(socket))
    }

    fn bind(&self, address: SocketAddr) -> io::Result<Arc<SharedSocket>> {
        let socket = SharedSocket::bind(address, &self.common)?;
        let mut sockets = self.sockets.lock();
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(&socket));
        Ok(socket)
    }
}

impl SocketProvider for RudpProvider {
    fn protocol(&self) -> DialProtocol {
        DialProtocol::Rudp
    }

    /// Dials from a socket that is already on the right address, a listener's included.
    fn connect(&self, peer: SocketAddr, _: Option<&str>) -> Result<Box<dyn SocketLink>, Error> {
        let source = source_for(peer).map_err(|error| unreachable_error(&error))?;
        let is_suitable = |shared: &SharedSocket| {
            let local = shared.socket().local_addr().ip();
            let is_wildcard = local.is_unspecified() && local.is_ipv4() == peer.is_ipv4();
            (local == source.ip() || is_wildcard) && shared.has_room_for_link()
        };
        let socket = match self.find(is_suitable) {
            Some(socket) => socket,
            None => self
                .bind(source)
                .map_err(|error| io_error(format_args!("bind the UDP port {source}"), error))?,
        };
        Ok(Box::new(socket.add_link(peer, source.ip(), None)?))
    }

    /// A socket that an earlier listener's connections have kept open is used again.
    fn listen(&self, address: SocketAddr) -> io::Result<(Box<dyn Acceptor>, SocketAddr)> {
        let socket = match self.find(|shared| shared.socket().local_addr() == address) {
            Some(socket) => socket,
            None => self
                .bind(address)
                .map_err(|error| io::Error::new(error.kind(), format!("its UDP port: {error}")))?,
        };
        if !socket.start_listening(random()?) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        let bound = socket.socket().local_addr();
        Ok((Box::new(RudpAcceptor(socket)), bound))
    }

    fn count(&self, counters: &mut ProviderCounters) {
        counters.dropped_datagrams += self.common.dropped_datagrams();
    }
}

struct RudpAcceptor(Arc<SharedSocket>);

impl Acceptor for RudpAcceptor {
    fn watch(&mut self, token: Option<Token>) -> Result<(), Error> {
        self.0.watch_requests(token);
        Ok(())
    }

    /// They are reported once, so all must be taken.
    fn batch_size(&self) -> usize {
        self.0.pending_requests()
    }

    fn accept(&mut self) -> io::Result<Box<dyn SocketLink>> {
        let link = self.0.accept().ok_or(io::ErrorKind::WouldBlock)??;
        Ok(Box::new(link))
    }
}

impl Drop for RudpAcceptor {
    fn drop(&mut self) {
        self.0.stop_listening();
    }
}
