//! Ending a connection.

use rivelet_core::drive::{Operation, Signal, Wait};
use rivelet_core::fork::Inherited;

use super::connection::{Connection, Handle};
use super::engine::Engine;
use crate::proto::error::{Error, Reason};
use crate::proto::session::Stage;

impl Connection {
    /// Sends no more messages, and waits until the peer's endpoint has confirmed all earlier ones.
    /// The peer then receives `None`. Receiving and transfers go on.
    ///
    /// It takes effect at this call, and goes on if the future is dropped.
    ///
    /// # Errors
    ///
    /// The connection failed first. [`Self::take_undelivered`] then tells what may be lost.
    pub fn finish(&self) -> Close {
        self.begin_closing(Stage::Finished, Reason::default())
    }

    /// Closes both directions. Messages that either side has accepted are still delivered, and
    /// transfers under way still finish. It succeeds only once the peer's endpoint has confirmed
    /// every message, so the process may then exit.
    ///
    /// It takes effect at this call, and goes on if the future is dropped.
    ///
    /// # Errors
    ///
    /// As [`Self::finish`].
    pub fn close(&self) -> Close {
        self.close_with(Reason::default())
    }

    /// Like [`Self::close`], with a reason that the peer gets from [`Self::closed`].
    pub fn close_with(&self, reason: Reason) -> Close {
        self.begin_closing(Stage::Closed, reason)
    }

    fn begin_closing(&self, stage: Stage, reason: Reason) -> Close {
        self.0.driver.tidy(|engine| {
            engine.with_session(self.0.key, |session| session.begin_closing(stage, reason))
        });
        Close(Wait::new(self.0.clone(), Closing(stage)))
    }

    /// Fails the connection at once, on both sides, with [`ErrorKind::Aborted`](crate::ErrorKind::Aborted).
    pub fn abort(&self, reason: Reason) {
        self.0
            .driver
            .tidy(|engine| engine.with_session(self.0.key, |session| session.abort(reason)));
    }

    /// Waits for the connection to end. A clean end gives the reason that the peer closed with.
    /// Dropping the future has no effect on the connection.
    ///
    /// # Errors
    ///
    /// The connection's failure, or an abort with its reason.
    pub fn closed(&self) -> Closed {
        Closed(Wait::new(self.0.clone(), Watching))
    }
}

rivelet_core::future! {
    /// The future of [`Connection::close`] and [`Connection::finish`].
    Close(Closing) -> Result<(), Error>
}

rivelet_core::future! {
    /// The future of [`Connection::closed`].
    Closed(Watching) -> Result<Reason, Error>
}

struct Closing(Stage);

impl Operation for Closing {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<(), Error>;

    fn attempt(&mut self, connection: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        engine.with_session(connection.key, |session| match self.0 {
            Stage::Closed => session.poll_closed(),
            _ => session.poll_finished(),
        })
    }

    fn signal<'a>(&self, connection: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.progressed(connection.key)
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(error.into())
    }
}

struct Watching;

impl Operation for Watching {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<Reason, Error>;
    const PATIENT: bool = true;

    fn attempt(&mut self, connection: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let session = engine.session(connection.key);
        Some(
            session
                .end()?
                .clone()
                .map(|()| session.peer_reason().clone()),
        )
    }

    fn signal<'a>(&self, connection: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.progressed(connection.key)
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(error.into())
    }
}
