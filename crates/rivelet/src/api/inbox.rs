//! Receiving from many connections at once.

use std::fmt;
use std::sync::Arc;

use rivelet_core::drive::{Handle, Operation, Signal, Wait};
use rivelet_core::fork::Inherited;

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::engine::{Driver, Engine};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::message::Message;

pub(super) type Arrival = (Connection, Result<Option<Message>, Error>);

impl Endpoint {
    /// An empty inbox for this endpoint's connections.
    pub fn inbox(&self) -> Inbox {
        Inbox(Arc::new(Inner {
            key: self.0.driver.with(Engine::add_inbox).unwrap_or_default(),
            endpoint: self.clone(),
        }))
    }
}

/// Receives from many connections in one task. Those that have messages take turns, one message
/// each, and an idle one costs nothing.
///
/// It has no queue of its own: a message stays with its connection, and holds the sender's credit,
/// until it is received. Clones are the same inbox, and it keeps its connections open.
#[derive(Clone)]
pub struct Inbox(Arc<Inner>);

struct Inner {
    endpoint: Endpoint,
    key: usize,
}

impl Inbox {
    /// Adds a connection.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] if it is another endpoint's, or is in an inbox already.
    pub fn add(&self, connection: &Connection) -> Result<(), Error> {
        let driver = self.0.driver();
        if *driver != connection.0.driver {
            return Err(Error::new(
                ErrorKind::Invalid,
                "the connection belongs to another endpoint than the inbox",
            ));
        }
        driver.with(|engine| engine.join_inbox(self.0.key, connection))?
    }

    /// Takes a connection out, with the messages that it still has. Returns whether it was in.
    pub fn remove(&self, connection: &Connection) -> bool {
        let driver = self.0.driver();
        *driver == connection.0.driver
            && driver
                .with(|engine| engine.leave_inbox(self.0.key, connection.0.key))
                .is_ok_and(|member| member.is_some())
    }

    /// The connection whose turn it is, with what [`Connection::recv`] gives on it. After a clean
    /// end or an error, that connection has left the inbox.
    ///
    /// An empty inbox waits for connections to be added, and gives `None` only once the endpoint
    /// has shut down. Dropping the future loses nothing.
    pub fn recv(&self) -> RecvAny {
        RecvAny(Wait::new(self.0.clone(), ReceivingAny))
    }
}

impl AsRef<Driver> for Inner {
    fn as_ref(&self) -> &Driver {
        &self.endpoint.0.driver
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        drop(self.as_ref().with(|engine| engine.remove_inbox(self.key)));
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Inbox(of {:?})", self.0.endpoint)
    }
}

rivelet_core::future! {
    /// The future of [`Inbox::recv`].
    RecvAny(ReceivingAny) -> Option<(Connection, Result<Option<Message>, Error>)>
}

struct ReceivingAny;

impl Operation for ReceivingAny {
    type Source = Engine;
    type Handle = Arc<Inner>;
    type Output = Option<Arrival>;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    fn attempt(&mut self, inbox: &Arc<Inner>, engine: &mut Engine) -> Option<Self::Output> {
        engine.recv_any(inbox.key)
    }

    fn signal<'a>(&self, inbox: &Arc<Inner>, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(engine.inbox_signal(inbox.key))
    }

    fn fail(&mut self, _: Inherited) -> Self::Output {
        None
    }
}
