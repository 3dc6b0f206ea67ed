//! Waiting for the end of a connection, or of an endpoint.

use rivelet_core::drive::{Operation, Signal, Unusable, Wait};
use rivelet_proto::session::Stage;
use rivelet_proto::{Error, Reason};

use crate::api::connection::Handle;
use crate::engine::{Driver, Engine, ShutdownReport};

rivelet_core::future! {
    /// The future of [`close`](crate::Connection::close) and [`finish`](crate::Connection::finish).
    Close(Closing) -> Result<(), Error>
}

impl Close {
    pub(in crate::api) fn new(handle: Handle, stage: Stage) -> Self {
        Self(Wait::new(handle, Closing(stage)))
    }
}

struct Closing(Stage);

impl Operation for Closing {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<(), Error>;

    fn attempt(&mut self, handle: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let (mut connection, shared) = handle.state(engine);
        connection.with_session(shared, |session| match self.0 {
            Stage::Closed => session.poll_closed(),
            _ => session.poll_finished(),
        })
    }

    fn signal<'a>(&self, handle: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(handle.entry(engine).progressed())
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}

rivelet_core::future! {
    /// The future of [`closed`](crate::Connection::closed).
    Closed(AwaitingEnd) -> Result<Reason, Error>
}

impl Closed {
    pub(in crate::api) fn new(handle: Handle) -> Self {
        Self(Wait::new(handle, AwaitingEnd))
    }
}

struct AwaitingEnd;

impl Operation for AwaitingEnd {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<Reason, Error>;
    const NEVER_SPINS: bool = true;

    fn attempt(&mut self, handle: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let (connection, _) = handle.state(engine);
        let session = connection.session();
        let end = session.end()?.clone();
        Some(end.map(|()| session.peer_reason().clone()))
    }

    fn signal<'a>(&self, handle: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(handle.entry(engine).progressed())
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}

rivelet_core::future! {
    /// The future of [`shutdown`](crate::Endpoint::shutdown).
    Shutdown(ShuttingDown) -> ShutdownReport
}

impl Shutdown {
    pub(in crate::api) fn new(driver: Driver) -> Self {
        Self(Wait::new(driver, ShuttingDown))
    }
}

struct ShuttingDown;

impl Operation for ShuttingDown {
    type Source = Engine;
    type Handle = Driver;
    type Output = ShutdownReport;
    const NEVER_SPINS: bool = true;

    fn attempt(&mut self, _: &Driver, engine: &mut Engine) -> Option<ShutdownReport> {
        engine.shutdown().take_report()
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(engine.shutdown().finished())
    }

    fn fail(&mut self, _: Unusable) -> Self::Output {
        ShutdownReport::default()
    }
}
