use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crossbeam_channel::Receiver;
use futures_core::Stream;
use rivelet_blob::{Address, DialPoint, DialProtocol, Incarnation};
use rivelet_core::drive::{Operation, Signal, Wait};
use rivelet_core::fork::Inherited;

use super::connect::check_hello;
use super::connection::Connection;
use super::endpoint::Endpoint;
use super::engine::{Admission, Candidate, Driver, Engine, Gate};
use super::target::{numeric, resolve};
use crate::link::io_error;
use crate::link::tcp::TcpPort;
use crate::proto::error::{Error, ErrorKind, Reason};
use crate::proto::path::Transport;

type Filter = Arc<dyn Fn(&Hello) -> Result<(), Reason> + Send + Sync>;

/// What a dialler has said before it is let in.
pub struct Hello(Candidate);

impl Hello {
    /// What the dialler passed to [`Connect::hello`](crate::future::Connect::hello).
    pub fn bytes(&self) -> &[u8] {
        &self.0.hello
    }

    /// The incarnation that the dialler claims.
    pub fn peer_id(&self) -> Incarnation {
        self.0.incarnation
    }

    /// The address that it dialled from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.address
    }
}

impl fmt::Debug for Hello {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Hello(b\"{}\" from {})",
            self.bytes().escape_ascii(),
            self.peer_addr()
        )
    }
}

/// Settings for [`Endpoint::listen_with`].
#[derive(Clone, Default)]
#[must_use]
pub struct ListenOptions {
    advertise: Vec<DialPoint>,
    hello: Vec<u8>,
    filter: Option<Filter>,
}

impl ListenOptions {
    /// The defaults: advertise what is bound, send no hello and let everyone in.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a dial point to the listener's [`Address`], in place of those that it would find by
    /// itself. Port 0 stands for the port that is bound.
    pub fn advertise(mut self, point: DialPoint) -> Self {
        self.advertise.push(point);
        self
    }

    /// Sets up to 1,024 bytes that each dialler sees as [`Connection::peer_hello`].
    pub fn hello(mut self, hello: impl AsRef<[u8]>) -> Self {
        self.hello = hello.as_ref().to_vec();
        self
    }

    /// Decides who is let in, before any fabric is set up. The dialler sees a refusal's reason.
    /// If the endpoint has a secret, the filter sees only diallers that have proved it.
    ///
    /// It runs on whichever thread is driving the endpoint, so it must not block. A panic refuses.
    pub fn filter(
        mut self,
        filter: impl Fn(&Hello) -> Result<(), Reason> + Send + Sync + 'static,
    ) -> Self {
        self.filter = Some(Arc::new(filter));
        self
    }
}

impl fmt::Debug for ListenOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ListenOptions")
            .field("advertise", &self.advertise)
            .finish_non_exhaustive()
    }
}

impl Endpoint {
    /// Listens at `host:port`. Port 0 picks a free one. A host name is looked up on this thread.
    /// It takes TCP, and UDP on the same port if [`Transport::Rudp`] is allowed.
    ///
    /// Listening beyond loopback without a [secret](crate::Builder::secret) logs a warning.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the text is not `host:port`, and otherwise why the
    /// name could not be found or the port bound.
    pub fn listen(&self, address: impl fmt::Display) -> Result<Listener, Error> {
        self.listen_with(address, ListenOptions::new())
    }

    /// Like [`Self::listen`], with settings.
    ///
    /// # Errors
    ///
    /// As [`Self::listen`], and if the hello is too long.
    pub fn listen_with(
        &self,
        address: impl fmt::Display,
        options: ListenOptions,
    ) -> Result<Listener, Error> {
        check_hello(&options.hello)?;
        let point: DialPoint = address.to_string().parse()?;
        let driver = self.0.driver.clone();
        let gate = options.filter.map(|filter| gate(driver.clone(), filter));
        let with_rudp = self.0.settings.transports.contains(&Transport::Rudp);
        let open = |candidate| {
            let (socket, bound) = TcpPort::bind(candidate)
                .map_err(|error| io_error(format_args!("listen on {point}"), error))?;
            let mut points = advertised(bound, options.advertise.clone())?;
            let own = match options.advertise.is_empty() {
                true => points.iter().filter_map(numeric).collect(),
                false => vec![bound],
            };
            if with_rudp {
                points.truncate(Address::MAX_DIAL_POINTS / 2);
                points.extend(
                    points
                        .clone()
                        .into_iter()
                        .map(|point| point.with_protocol(DialProtocol::Rudp)),
                );
            }
            let address = Address::new(self.0.id, points)?;
            let (udp, hello) = (with_rudp.then_some(bound), options.hello.clone());
            let (key, accepted) =
                driver.with(|engine| engine.add_port(socket, udp, hello, own, gate.as_ref()))??;
            Ok(Listener(Arc::new(Inner {
                driver: driver.clone(),
                key,
                accepted,
                local_addr: bound,
                address,
            })))
        };

        // The port that the kernel picks for TCP may be taken for UDP.
        let tries = if with_rudp && point.port() == 0 { 8 } else { 1 };
        let mut listener = Err(Error::new(
            ErrorKind::Unreachable,
            format!("the name {} has no address", point.host()),
        ));
        for candidate in resolve(&point)?.repeat(tries) {
            listener = listener.or_else(|_| open(candidate));
        }
        let listener = listener?;
        let bound = listener.local_addr();
        if !bound.ip().to_canonical().is_loopback() && matches!(self.0.settings.secret, Ok(None)) {
            tracing::warn!(
                "{bound} is open beyond loopback with no secret, so anyone who can reach it can connect"
            );
        }
        Ok(listener)
    }
}

fn gate(driver: Driver, filter: Filter) -> Gate {
    Arc::new(move |candidate| {
        let hello = Hello(candidate);
        let verdict = catch_unwind(AssertUnwindSafe(|| filter(&hello)))
            .unwrap_or_else(|_| Err(Reason::new(0, "the listener's filter panicked")));
        let verdict =
            verdict.map_err(|reason| Error::with_reason(ErrorKind::Refused, "refused", reason));
        driver.tidy(|engine| engine.handle_verdict(hello.0.ticket, verdict));
    })
}

fn advertised(bound: SocketAddr, given: Vec<DialPoint>) -> Result<Vec<DialPoint>, Error> {
    if !given.is_empty() {
        let with_port = |point: DialPoint| {
            if point.port() == 0 {
                DialPoint::new(point.host(), bound.port())
            } else {
                Ok(point)
            }
        };
        return Ok(given.into_iter().map(with_port).collect::<Result<_, _>>()?);
    }
    if !bound.ip().is_unspecified() {
        return Ok(vec![bound.into()]);
    }
    let interfaces =
        if_addrs::get_if_addrs().map_err(|error| io_error("list the network interfaces", error))?;
    let up = interfaces
        .iter()
        .filter(|interface| interface.is_oper_up() || interface.is_loopback());
    Ok(usable(bound, up.map(if_addrs::Interface::ip)))
}

/// The addresses at which a wildcard listener can be reached. Loopback is of use only on this host,
/// so it comes last, and a link-local address means nothing without the dialler's own interface.
fn usable(wildcard: SocketAddr, addresses: impl Iterator<Item = IpAddr>) -> Vec<DialPoint> {
    let mut usable = Vec::from_iter(addresses.filter(|address| match address {
        IpAddr::V4(v4) => !v4.is_link_local(),
        IpAddr::V6(v6) => wildcard.is_ipv6() && !v6.is_unicast_link_local(),
    }));
    usable.sort_by_key(|address| (address.is_loopback(), address.is_ipv6()));
    usable.truncate(Address::MAX_DIAL_POINTS);
    usable
        .into_iter()
        .map(|address| SocketAddr::new(address, wildcard.port()).into())
        .collect()
}

/// A port that takes connections.
///
/// Dropping the last clone closes the port and aborts connections that were never accepted. Those
/// that were accepted live on.
#[derive(Clone)]
pub struct Listener(Arc<Inner>);

struct Inner {
    driver: Driver,
    key: usize,
    accepted: Receiver<Admission>,
    local_addr: SocketAddr,
    address: Address,
}

impl Listener {
    /// The next connection, or `None` once the endpoint has shut down. A handshake that fails is
    /// logged and never shows here. Dropping the future loses nothing.
    pub fn accept(&self) -> Accept {
        Accept(Wait::new(self.0.clone(), Accepting))
    }

    /// The connections that [`Self::accept`] would give, as a [`Stream`].
    pub fn into_stream(self) -> Incoming {
        Incoming {
            next: self.accept(),
            listener: self,
        }
    }

    /// What to give to peers. It names this incarnation, so that they can tell a restart.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// The socket address that is bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.driver.tidy(|engine| engine.remove_port(self.key));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.0.local_addr)
    }
}

rivelet_core::future! {
    /// The future of [`Listener::accept`].
    Accept(Accepting) -> Result<Option<Connection>, Error>
}

/// A listener's connections as a [`Stream`], which ends when the endpoint shuts down.
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct Incoming {
    listener: Listener,
    next: Accept,
}

impl Incoming {
    /// The listener.
    pub fn listener(&self) -> &Listener {
        &self.listener
    }
}

impl Stream for Incoming {
    type Item = Result<Connection, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let accepted = ready!(Pin::new(&mut self.next).poll(cx));
        self.next = self.listener.accept();
        Poll::Ready(accepted.transpose())
    }
}

struct Accepting;

impl AsRef<Driver> for Inner {
    fn as_ref(&self) -> &Driver {
        &self.driver
    }
}

impl Operation for Accepting {
    type Source = Engine;
    type Handle = Arc<Inner>;
    type Output = Result<Option<Connection>, Error>;
    const PATIENT: bool = true;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    fn attempt(&mut self, listener: &Arc<Inner>, engine: &mut Engine) -> Option<Self::Output> {
        match listener.accepted.try_recv() {
            Ok((key, facts)) => Some(Ok(Some(Connection::new(
                listener.driver.clone(),
                key,
                facts,
            )))),
            Err(_) => (!engine.port_is_open(listener.key)).then_some(Ok(None)),
        }
    }

    fn signal<'a>(&self, listener: &Arc<Inner>, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(engine.arrived(listener.key))
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(error.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcard_advertises_each_usable_address_with_loopback_last() {
        let host = [
            "127.0.0.1",
            "::1",
            "2001:db8::1",
            "fe80::1",
            "169.254.0.9",
            "192.0.2.1",
        ];
        let advertised = |wildcard: &str| {
            let points = usable(
                wildcard.parse().unwrap(),
                host.iter().map(|text| text.parse().unwrap()),
            );
            Vec::from_iter(points.iter().map(DialPoint::to_string))
        };
        assert_eq!(advertised("0.0.0.0:9"), ["192.0.2.1:9", "127.0.0.1:9"]);
        assert_eq!(
            advertised("[::]:9"),
            ["192.0.2.1:9", "[2001:db8::1]:9", "127.0.0.1:9", "[::1]:9"]
        );
    }
}
