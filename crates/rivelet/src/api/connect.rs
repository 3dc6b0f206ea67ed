use std::time::Duration;

use rivelet_blob::DialPoint;
use rivelet_core::drive::{Operation, Signal, Wait, after_unlock};
use rivelet_core::fork::Inherited;

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::engine::{DialKey, DialRequest, Driver, Engine};
use super::target::{Points, Target, dial_protocols, resolve_group};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::MAX_HELLO;

impl Endpoint {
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
    key: Option<DialKey>,
}

impl Dialling {
    fn start(&mut self, driver: &Driver, engine: &mut Engine) -> Result<DialKey, Error> {
        let points = self.points.clone()?;
        check_hello(&self.hello)?;
        let (numeric, names) = points.split();
        let key = engine.begin_dial(DialRequest {
            name: points.name(),
            expected: points.expected,
            hello: self.hello.clone(),
            timeout: self.timeout,
            numeric,
            lookups: names.len(),
        })?;
        for group in names {
            let driver = driver.clone();
            after_unlock(move || resolve_elsewhere(driver, key, group));
        }
        Ok(key)
    }
}

/// A lookup can block for seconds, which neither an executor nor the background thread may.
fn resolve_elsewhere(driver: Driver, key: DialKey, group: Vec<DialPoint>) {
    let reporter = driver.clone();
    let look_up = move || {
        let found = resolve_group(&group);
        reporter.tidy(|engine| engine.handle_lookup(key, found));
    };
    let thread = std::thread::Builder::new().name("rivelet-resolve".to_owned());
    if let Err(error) = thread.spawn(look_up) {
        let error = Error::io("start a thread to look the name up", error);
        driver.tidy(|engine| engine.handle_lookup(key, Err(error)));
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
                .map(|(key, facts)| Connection::new(driver.clone(), key, facts)),
        )
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.dial_finished(self.key?)
    }

    fn cancel(&mut self, _: &Driver, engine: &mut Engine) {
        self.key.into_iter().for_each(|key| engine.cancel_dial(key));
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(error.into())
    }
}
