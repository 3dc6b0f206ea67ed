use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use rivelet_blob::{Address, DialPoint, Incarnation};
use rivelet_core::drive::{Operation, Signal, Unusable, Wait};
use rivelet_proto::{Error, Reason};

use super::advertise;
use super::connection::Connection;
use super::target::numeric;
use crate::engine::{Driver, Engine, Filter, Hello, ListenerId, ListenerParams};
use crate::link::interfaces;
use crate::link::providers::Bound;

/// Settings for [`listen_with`](crate::Endpoint::listen_with).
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
    /// If the endpoint has credentials, the filter sees only diallers that have proved theirs.
    ///
    /// It runs on whichever thread is driving the endpoint, so it must not block. A panic refuses.
    pub fn filter(
        mut self,
        filter: impl Fn(&Hello) -> Result<(), Reason> + Send + Sync + 'static,
    ) -> Self {
        self.filter = Some(Filter::new(filter));
        self
    }

    pub(super) fn hello_bytes(&self) -> &[u8] {
        &self.hello
    }
}

impl fmt::Debug for ListenOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ListenOptions")
            .field("advertise", &self.advertise)
            .finish_non_exhaustive()
    }
}

/// A port that takes connections.
///
/// Dropping the last clone closes the port and aborts connections that were never accepted. Those
/// that were accepted live on, but can get no further [rails](Connection::rails), nor replace their last.
#[derive(Clone)]
pub struct Listener(Arc<Inner>);

struct Inner {
    driver: Driver,
    id: ListenerId,
    local_addr: SocketAddr,
    address: Address,
}

impl Listener {
    pub(super) fn start(
        driver: &Driver,
        incarnation: Incarnation,
        bound: Bound,
        options: &ListenOptions,
    ) -> Result<Self, Error> {
        let points = advertise::points(bound.address, options.advertise.clone())?;
        let offered = Vec::from_iter(points.iter().filter_map(numeric));
        let only = (!options.advertise.is_empty()).then_some(&offered[..]);
        let params = ListenerParams {
            interfaces: interfaces::of_listener(bound.address, only, &bound.devices),
            hello: options.hello.clone(),
            addresses: if options.advertise.is_empty() {
                offered
            } else {
                vec![bound.address]
            },
            filter: options.filter.clone(),
        };
        let address = advertise::address(incarnation, points, &bound.protocols)?;
        let id = driver.with(|engine| {
            let (opening, cx) = engine.opening();
            opening.add_listener(&cx, bound.acceptors, &params)
        })??;
        Ok(Self(Arc::new(Inner {
            driver: driver.clone(),
            id,
            local_addr: bound.address,
            address,
        })))
    }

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
        self.driver.with_if_usable(|engine| {
            let (opening, mut cx) = engine.opening();
            opening.remove_listener(&mut cx, self.id);
        });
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
    const NEVER_SPINS: bool = true;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    fn attempt(&mut self, listener: &Arc<Inner>, engine: &mut Engine) -> Option<Self::Output> {
        let listeners = engine.opening().0.listeners();
        match listeners.pop(listener.id) {
            Some(info) => Some(Ok(Some(Connection::new(listener.driver.clone(), info)))),
            None => listeners.is_closed(listener.id).then_some(Ok(None)),
        }
    }

    fn signal<'a>(&self, listener: &Arc<Inner>, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(engine.opening().0.listeners().arrived(listener.id))
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}
