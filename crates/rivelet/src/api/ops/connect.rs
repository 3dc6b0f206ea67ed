//! Dialling.

use std::time::Duration;

use rivelet_core::drive::{Operation, Signal, Unusable, Wait};
use rivelet_proto::handshake::MAX_HELLO;
use rivelet_proto::{Error, ErrorKind};

use crate::api::FOREVER;
use crate::api::connection::Connection;
use crate::api::target::Points;
use crate::engine::{DialId, DialRequest, Driver, Engine};
use crate::link::providers::Survey;

rivelet_core::future! {
    /// The future of [`connect`](crate::Endpoint::connect).
    Connect(Dialling) -> Result<Connection, Error>
}

impl Connect {
    pub(in crate::api) fn new(
        driver: Driver,
        points: Result<Points, Error>,
        survey: Survey,
        timeout: Duration,
    ) -> Self {
        let dialling = Dialling {
            points,
            survey,
            hello: Vec::new(),
            server_name: None,
            timeout,
            id: None,
        };
        Self(Wait::new(driver, dialling))
    }

    /// Sets up to 1,024 bytes for the listener to see before it accepts.
    pub fn hello(mut self, hello: impl AsRef<[u8]>) -> Self {
        self.0.operation_mut().hello = hello.as_ref().to_vec();
        self
    }

    /// Sets the DNS name or IP address that the listener's certificate must be for. By default that is
    /// the host that is dialled.
    pub fn server_name(mut self, name: &str) -> Self {
        self.0.operation_mut().server_name = Some(name.to_owned());
        self
    }

    /// Replaces the endpoint's connect timeout.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.operation_mut().timeout = timeout;
        self
    }
}

pub(in crate::api) fn check_hello(hello: &[u8]) -> Result<(), Error> {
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
    survey: Survey,
    hello: Vec<u8>,
    server_name: Option<String>,
    timeout: Duration,
    id: Option<DialId>,
}

impl Dialling {
    /// Begins the dial, unless it has begun.
    fn begin(&mut self, engine: &mut Engine) -> Result<DialId, Error> {
        if let Some(id) = self.id {
            return Ok(id);
        }
        let points = self.points.clone()?;
        check_hello(&self.hello)?;
        let (numeric, names) = points.split();
        let request = DialRequest {
            name: points.name(),
            expected: points.expected,
            hello: self.hello.clone(),
            server_name: self.server_name.clone(),
            timeout: self.timeout.min(FOREVER),
            numeric,
            names,
            survey: self.survey.clone(),
        };
        let (opening, mut cx) = engine.opening();
        Ok(*self.id.insert(opening.begin_dial(&mut cx, request)?))
    }
}

impl Operation for Dialling {
    type Source = Engine;
    type Handle = Driver;
    type Output = Result<Connection, Error>;

    fn attempt(&mut self, driver: &Driver, engine: &mut Engine) -> Option<Self::Output> {
        let opened = match self.begin(engine) {
            Ok(id) => engine.opening().0.dials().take_outcome(id)?,
            Err(error) => Err(error),
        };
        Some(opened.map(|info| Connection::new(driver.clone(), info)))
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.opening().0.dials().finished(self.id?)
    }

    fn cancel(&mut self, _: &Driver, engine: &mut Engine) {
        if let Some(id) = self.id {
            let (opening, mut cx) = engine.opening();
            opening.cancel_dial(&mut cx, id);
        }
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}
