use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rivelet_blob::{DialPoint, Incarnation, LeaseToken};
use rivelet_core::Pool;
use rivelet_proto::handshake::CredentialKind;
use rivelet_proto::{Error, ErrorKind, Failure, Span};

use super::builder::Builder;
use super::credentials::Credentials;
use super::deadline_after;
use super::inbox::Inbox;
use super::lease::Lease;
use super::listener::{ListenOptions, Listener};
use super::memory::{Memory, MemoryMut, hold, hold_mut};
use super::ops::close::Shutdown;
use super::ops::connect::{Connect, check_hello};
use super::ops::transfer::{Pull, Release, Transfer, TransferLimits};
use super::target::Target;
use crate::engine::{ConnectionSummary, Driver, EndpointStats, Engine};
use crate::link::os::{io_error, resolve};
use crate::link::providers::Providers;
use crate::link::tls::Security;

/// One process's place on the network: it listens, connects and lends memory.
///
/// Clones are the same endpoint. It lives for as long as any of its handles does, and has one
/// background thread. Another thread, started on first need, sets fabrics up and takes them down.
/// Threads that exchange messages on different connections do not wait for each other.
#[derive(Clone)]
pub struct Endpoint(Arc<Inner>);

struct Inner {
    driver: Driver,
    id: Incarnation,
    providers: Arc<Providers>,
    pool: Pool,
    connect_timeout: Duration,
    transfer_limits: TransferLimits,
    admits_anyone: bool,
}

impl Endpoint {
    /// An endpoint with the default settings.
    ///
    /// # Errors
    ///
    /// As [`Builder::build`].
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// Settings for an endpoint.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The settings must have been checked.
    pub(super) fn start(settings: Builder, security: Security) -> Result<Self, Error> {
        let id = security.incarnation();
        let providers = Arc::new(Providers::new(&settings.links)?);
        let (pool, config) = (Pool::new(settings.pool_size), settings.config);
        let connect_timeout = config.connect_timeout;
        let engine = Engine::new(security, config, providers.clone(), pool.clone())?;
        let driver = Driver::spawn("rivelet", engine, settings.spin)
            .map_err(|error| io_error("start the background thread", error))?;
        Ok(Self(Arc::new(Inner {
            driver,
            id,
            providers,
            pool,
            connect_timeout,
            transfer_limits: settings.transfer_limits,
            admits_anyone: settings.admits_anyone,
        })))
    }

    /// This endpoint's incarnation, which its peers see as [`Connection::peer_id`](crate::Connection::peer_id).
    pub fn id(&self) -> Incarnation {
        self.0.id
    }

    /// Replaces its credentials, for every handshake that begins from now on. Open connections stay.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] if a key cannot be used or is not its certificate's. The old credentials
    /// then stay.
    pub fn set_credentials(&self, credentials: Credentials) -> Result<(), Error> {
        let mut security = self.security()?.with_evidence(&credentials.0)?;
        let swap =
            |engine: &mut Engine| std::mem::swap(engine.opening().0.security(), &mut security);
        Ok(self.0.driver.with(swap)?)
    }

    fn security(&self) -> Result<Security, Error> {
        Ok((self.0.driver).with(|engine| engine.opening().0.security().clone())?)
    }

    /// Listens at `host:port`. Port 0 picks a free one. A host name is looked up on this thread.
    /// It takes TCP, and UDP on the same port if [`Rudp`](crate::Transport::Rudp) is allowed.
    ///
    /// Beyond loopback it needs [credentials](Builder::credentials), or [`Builder::admit_anyone`].
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the text is not `host:port` or it has neither of those,
    /// and otherwise why the name could not be found or the port bound.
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
        check_hello(options.hello_bytes())?;
        let point: DialPoint = address.to_string().parse()?;
        let text = format!("the name {} has no address", point.host());
        let mut listener = Err(Error::new(ErrorKind::Unreachable, text));
        for candidate in resolve(&point)? {
            listener = listener.or_else(|_| self.listen_at(candidate, &point, &options));
        }
        listener
    }

    fn listen_at(
        &self,
        address: SocketAddr,
        name: &DialPoint,
        options: &ListenOptions,
    ) -> Result<Listener, Error> {
        if !address.ip().to_canonical().is_loopback()
            && !self.0.admits_anyone
            && self.security()?.credentials() == CredentialKind::None
        {
            let text = format!(
                "cannot listen on {name}, where anyone on the network could connect: give the endpoint \
                 credentials (a secret or a certificate), or set admit_anyone"
            );
            return Err(Error::new(ErrorKind::Invalid, text));
        }
        // The lock keeps a forked child from its parent's sockets.
        let bound = (self.0.driver.with(|_| self.0.providers.bind(address))?)
            .map_err(|error| io_error(format_args!("listen on {name}"), error))?;
        Listener::start(&self.0.driver, self.0.id, bound, options)
    }

    /// Connects to a listener, over the best transport that both sides have.
    ///
    /// Names are looked up on other threads. The addresses are raced as RFC 8305 describes: each
    /// starts at most 250 ms after the one before, and has until the timeout. Dialling an
    /// [`Address`](crate::Address) whose process has restarted fails with [`ErrorKind::Restarted`].
    /// Nothing happens until the future is polled, and dropping it abandons the attempt.
    ///
    /// # Errors
    ///
    /// Its [kind](crate::ErrorKind) tells how far the attempt came: `Invalid`, `Unreachable`,
    /// `TimedOut`, `Protocol`, `Incompatible`, `Unauthenticated`, `Restarted`, `Limit`, `Refused`
    /// or `NoRoute`.
    pub fn connect(&self, target: impl Into<Target>) -> Connect {
        let Inner {
            driver, providers, ..
        } = &*self.0;
        let points = target
            .into()
            .0
            .and_then(|points| points.usable_by(providers));
        Connect::new(
            driver.clone(),
            points,
            providers.survey(),
            self.0.connect_timeout,
        )
    }

    /// An empty inbox for this endpoint's connections.
    pub fn inbox(&self) -> Inbox {
        Inbox::new(self.0.driver.clone(), self.0.id)
    }

    /// Lets any peer that shows the lease's token read `memory`.
    ///
    /// # Errors
    ///
    /// Gives the memory back at [`max_leases`](crate::Builder::max_leases), or once the endpoint
    /// has shut down.
    pub fn lend<M: Memory>(&self, memory: M) -> Result<Lease<M>, Failure<M>> {
        Lease::new(&self.0.driver, hold(memory), None)
    }

    /// Lets any peer that shows the lease's token read and write `memory`.
    ///
    /// # Errors
    ///
    /// As [`Self::lend`].
    pub fn lend_mut<M: MemoryMut>(&self, memory: M) -> Result<Lease<M>, Failure<M>> {
        Lease::new(&self.0.driver, hold_mut(memory), None)
    }

    /// A snapshot of its counters. It visits every connection under the endpoint's lock.
    pub fn stats(&self) -> EndpointStats {
        self.0.driver.with(Engine::stats).unwrap_or_default()
    }

    /// Its live connections, with their paths and counters. It visits each under the endpoint's lock.
    pub fn connections(&self) -> Vec<ConnectionSummary> {
        self.0.driver.with(Engine::summaries).unwrap_or_default()
    }

    /// Gives its counters to the `metrics` crate's recorder once, with `name` as the label `endpoint`.
    #[cfg(feature = "metrics")]
    pub fn record_metrics(&self, name: &str) {
        super::metrics::record(name, &self.stats(), &self.connections());
    }

    /// [Records](Self::record_metrics) its counters now and at every `interval`, on a thread of its own, until
    /// the result is dropped. That keeps the endpoint alive.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] for an interval of zero, and [`ErrorKind::Io`] if the system refuses a thread.
    #[cfg(feature = "metrics")]
    pub fn export_metrics(
        &self,
        name: &str,
        interval: Duration,
    ) -> Result<crate::MetricsExport, Error> {
        super::metrics::export(self.clone(), name.to_owned(), interval)
    }

    /// Closes every listener and connection, and aborts those that have not closed after `timeout`.
    /// Then it ends every lease.
    ///
    /// The shutdown begins at this call, and goes on if the future is dropped.
    pub fn shutdown(&self, timeout: Duration) -> Shutdown {
        let driver = &self.0.driver;
        driver.with_if_usable(|engine| engine.begin_shutdown(deadline_after(timeout)));
        Shutdown::new(driver.clone())
    }
}

/// Each of these needs a live connection to the token's owner, and begins at the call. Any number
/// can be under way, and they do not wait for messages. Those on one connection finish in order, except
/// that one passes any that are over 16 times its size.
///
/// Each future has a [`deadline`](Transfer::deadline) and a [`cancel`](Transfer::cancel), which give its memory
/// back. Dropping it cancels it and frees that. Any part of a push that was given up may still be written.
impl Endpoint {
    /// Reads a whole lease into new memory. A pull that overlaps the lease's end gets the original
    /// bytes or an error.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotConnected`] without a connection to the owner, [`ErrorKind::LeaseEnded`] or
    /// [`ErrorKind::Denied`] from the owner, [`ErrorKind::TooLarge`] over
    /// [`max_pull`](crate::Builder::max_pull), [`ErrorKind::OutOfMemory`], or the connection's
    /// failure.
    pub fn pull(&self, token: &LeaseToken) -> Pull {
        Pull::start(&self.0.driver, self.0.transfer_limits, token, &self.0.pool)
    }

    /// Reads `spans` of a lease straight into `memory`, and gives that back. After a failure, some
    /// of the spans may have been filled.
    ///
    /// # Errors
    ///
    /// As [`Self::pull`], with [`ErrorKind::OutOfRange`] for a span outside either side,
    /// [`ErrorKind::Invalid`] for two that write the same byte, and [`ErrorKind::TooLarge`]
    /// over [`max_spans`](crate::Builder::max_spans). The [`Failure`] gives the memory back.
    pub fn pull_into<M: MemoryMut>(
        &self,
        token: &LeaseToken,
        memory: M,
        spans: impl IntoIterator<Item: Into<Span>>,
    ) -> Transfer<M> {
        Transfer::start(
            &self.0.driver,
            self.0.transfer_limits,
            token,
            hold_mut(memory),
            spans,
        )
    }

    /// Writes `spans` of a writable lease straight from `memory`, and gives that back. Once it has
    /// finished, the owner sees the bytes before any message that is sent later.
    ///
    /// # Errors
    ///
    /// As [`Self::pull_into`], and [`ErrorKind::Denied`] if the lease is not writable.
    pub fn push_from<M: Memory>(
        &self,
        token: &LeaseToken,
        memory: M,
        spans: impl IntoIterator<Item: Into<Span>>,
    ) -> Transfer<M> {
        Transfer::start(
            &self.0.driver,
            self.0.transfer_limits,
            token,
            hold(memory),
            spans,
        )
    }

    /// Ends a lease that was made for this endpoint alone. Transfers from it that are still under
    /// way may fail.
    ///
    /// # Errors
    ///
    /// As [`Self::pull`], and [`ErrorKind::Denied`] if the lease was not made for this endpoint
    /// alone.
    pub fn release(&self, token: &LeaseToken) -> Release {
        Release::start(&self.0.driver, token)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.0.id)
    }
}
