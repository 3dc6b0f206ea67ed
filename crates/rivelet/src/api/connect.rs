use std::time::Duration;

use rivelet_core::drive::{Operation, Signal, Wait, after_unlock};

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::engine::{Dial, Driver, Engine, PeerKey};
use super::target::{Points, Target, dial_protocols};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::MAX_HELLO;

impl Endpoint {
    /// Connects to a listener, over the best transport that both sides have.
    ///
    /// Names are looked up on another thread, and each result is tried in turn. Dialling an
    /// [`Address`](crate::Address) whose process has restarted fails with [`ErrorKind::Restarted`].
    /// Nothing happens until the future is polled, and dropping it abandons the attempt.
    ///
    /// # Errors
    ///
    /// Its [kind](crate::ErrorKind) tells how far the attempt came: `Invalid`, `Unreachable`,
    /// `TimedOut`, `Protocol`, `Incompatible`, `Unauthenticated`, `Restarted`, `Limit`, `Refused`
    /// or `NoRoute`.
    pub fn connect(&self, target: impl Into<Target>) -> Connect {
        let dialling = Dialling {
            points: target.into().0.and_then(|points| {
                points.for_protocols(&dial_protocols(&self.0.settings.transports))
            }),
            hello: Vec::new(),
            timeout: self.0.settings.connect_timeout,
            key: None,
        };
        Connect(Wait::new(self.0.driver.clone(), dialling))
    }
}

rivelet_core::future! {
    /// The future of [`Endpoint::connect`].
    Connect(Dialling) -> Result<Connection, Error>
}

impl Connect {
    /// Sets up to 1,024 bytes for the listener to see before it accepts.
    pub fn hello(mut self, hello: impl AsRef<[u8]>) -> Self {
        self.0.operation_mut().hello = hello.as_ref().to_vec();
        self
    }

    /// Replaces the endpoint's connect timeout.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.operation_mut().timeout = timeout;
        self
    }
}

pub(super) fn check_hello(hello: &[u8]) -> Result<(), Error> {
    match hello.len() {
        ..=MAX_HELLO => Ok(()),
        len => Err(Error::new(
            ErrorKind::TooLarge,
            format!("a hello of {len} bytes is over the limit of {MAX_HELLO}"),
        )),
    }
}

struct Dialling {
    points: Result<Points, Error>,
    hello: Vec<u8>,
    timeout: Duration,
    key: Option<PeerKey>,
}

impl Dialling {
    fn start(&mut self, driver: &Driver, engine: &mut Engine) -> Result<PeerKey, Error> {
        let points = self.points.clone()?;
        check_hello(&self.hello)?;
        let ticket = engine.begin_dial(Dial::new(
            points.name(),
            points.expected,
            self.hello.clone(),
            self.timeout,
        ))?;
        match points.numeric() {
            Some(addresses) => engine.handle_resolved(ticket, Ok(addresses)),
            None => {
                let driver = driver.clone();
                after_unlock(move || resolve_elsewhere(driver, ticket, points));
            }
        }
        Ok(ticket.0)
    }
}

/// A lookup can block for seconds, which neither an executor nor the background thread may.
fn resolve_elsewhere(driver: Driver, ticket: (PeerKey, [u8; 16]), points: Points) {
    let reporter = driver.clone();
    let look_up = move || {
        let found = points.resolve();
        reporter.with(|engine| engine.handle_resolved(ticket, found));
    };
    if let Err(error) = std::thread::Builder::new()
        .name("rivelet-resolve".to_owned())
        .spawn(look_up)
    {
        driver.with(|engine| {
            engine.handle_resolved(
                ticket,
                Err(Error::io("start a thread to look the name up", error)),
            )
        });
    }
}

impl Operation for Dialling {
    type Source = Engine;
    type Handle = Driver;
    type Output = Result<Connection, Error>;

    fn attempt(&mut self, driver: &Driver, engine: &mut Engine) -> Option<Self::Output> {
        let key = match self.key.map_or_else(|| self.start(driver, engine), Ok) {
            Ok(key) => *self.key.insert(key),
            Err(error) => return Some(Err(error)),
        };
        Some(
            engine
                .poll_dial(key)?
                .map(|facts| Connection::new(driver.clone(), key, facts)),
        )
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.progressed(self.key?)
    }

    fn cancel(&mut self, _: &Driver, engine: &mut Engine) {
        self.key.into_iter().for_each(|key| engine.cancel_dial(key));
    }
}
