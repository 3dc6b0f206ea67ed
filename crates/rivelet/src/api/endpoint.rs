use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rivelet_blob::Incarnation;
use rivelet_core::Pool;
use rivelet_core::drive::{Operation, Signal, Wait};
use rivelet_core::fork::Inherited;

use super::builder::{Builder, Settings};
use super::engine::{Driver, Engine};
use super::{ShutdownReport, deadline_after};
use crate::link::io_error;
use crate::proto::error::Error;

/// One process's place on the network: it listens, connects and lends memory.
///
/// Clones are the same endpoint. It lives for as long as any of its handles does, and has one
/// lock and one background thread. To use many cores, make an endpoint for each.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub(super) driver: Driver,
    pub(super) id: Incarnation,
    pub(super) settings: Settings,
    pub(super) pool: Pool,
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

    pub(super) fn start(settings: Settings) -> Result<Self, Error> {
        let pool = Pool::new(settings.pool_size);
        let engine = Engine::new(settings.clone(), pool.clone())?;
        let id = engine.incarnation();
        let driver = Driver::spawn("rivelet", engine, settings.spin)
            .map_err(|error| io_error("start the background thread", error))?;
        Ok(Self(Arc::new(Inner {
            driver,
            id,
            settings,
            pool,
        })))
    }

    /// This endpoint's incarnation, which its peers see as [`Connection::peer_id`](crate::Connection::peer_id).
    pub fn id(&self) -> Incarnation {
        self.0.id
    }

    /// Closes every listener and connection, and aborts those that have not closed after `timeout`.
    /// Then it ends every lease.
    ///
    /// The shutdown begins at this call, and goes on if the future is dropped.
    pub fn shutdown(&self, timeout: Duration) -> Shutdown {
        self.0
            .driver
            .tidy(|engine| engine.begin_shutdown(deadline_after(timeout)));
        Shutdown(Wait::new(self.0.driver.clone(), Draining))
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.0.id)
    }
}

rivelet_core::future! {
    /// The future of [`Endpoint::shutdown`].
    Shutdown(Draining) -> ShutdownReport
}

struct Draining;

impl Operation for Draining {
    type Source = Engine;
    type Handle = Driver;
    type Output = ShutdownReport;
    const PATIENT: bool = true;

    fn attempt(&mut self, _: &Driver, engine: &mut Engine) -> Option<ShutdownReport> {
        engine.poll_shutdown()
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.drained()
    }

    fn fail(&mut self, _: Inherited) -> Self::Output {
        ShutdownReport::default()
    }
}
