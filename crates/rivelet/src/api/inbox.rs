//! Receiving from many connections at once.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use rivelet_blob::Incarnation;
use rivelet_core::drive::{Handle, Operation, Signal, Unusable, Wait};
use rivelet_proto::{Error, ErrorKind, Message};

use super::connection::Connection;
use crate::engine::{Arrival, Driver, Engine, InboxId, MemberId, Received};

/// Receives from many connections in one task. Those that have messages take turns, one message
/// each, and an idle one costs nothing.
///
/// It has no queue of its own: a message stays with its connection, and holds the sender's credit,
/// until it is received. Clones are the same inbox, and it keeps its connections open.
#[derive(Clone)]
pub struct Inbox(Arc<Inner>);

struct Inner {
    driver: Driver,
    endpoint: Incarnation,
    id: Result<InboxId, Unusable>,
    /// It is locked only under the endpoint's lock, where no handle may be dropped.
    members: Mutex<BTreeMap<MemberId, Connection>>,
}

impl Inbox {
    pub(super) fn new(driver: Driver, endpoint: Incarnation) -> Self {
        Self(Arc::new(Inner {
            id: driver.with(|engine| engine.inboxes().add()),
            driver,
            endpoint,
            members: Mutex::default(),
        }))
    }

    /// Adds a connection.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] if it is another endpoint's, or is in an inbox already.
    pub fn add(&self, connection: &Connection) -> Result<(), Error> {
        if self.0.driver() != connection.0.driver() {
            let text = "the connection belongs to another endpoint than the inbox";
            return Err(Error::new(ErrorKind::Invalid, text));
        }
        let inbox = self.0.id.clone()?;
        connection.0.with(|state, shared| {
            let member = state.join_inbox(shared, inbox)?;
            self.0.members.lock().insert(member, connection.clone());
            Ok(())
        })?
    }

    /// Takes a connection out, with the messages that it still has. Returns whether it was in.
    pub fn remove(&self, connection: &Connection) -> bool {
        let (Ok(inbox), true) = (&self.0.id, self.0.driver() == connection.0.driver()) else {
            return false;
        };
        let removed = connection.0.with(|state, shared| {
            let member = state.leave_inbox(shared, *inbox)?;
            self.0.members.lock().remove(&member)
        });
        matches!(removed, Ok(Some(_)))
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
        &self.driver
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Ok(id) = self.id {
            self.driver.with_if_usable(|engine| engine.remove_inbox(id));
        }
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Inbox(of Endpoint({}))", self.0.endpoint)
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
    type Output = Option<(Connection, Received)>;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    fn attempt(&mut self, inbox: &Arc<Inner>, engine: &mut Engine) -> Option<Self::Output> {
        let Arrival::From(member, received) = engine.recv_any(*inbox.id.as_ref().ok()?)? else {
            return Some(None);
        };
        let mut members = inbox.members.lock();
        let from = match received {
            Ok(Some(_)) => members.get(&member).cloned(),
            _ => members.remove(&member),
        };
        Some(Some((from.expect("every member has a handle"), received)))
    }

    fn signal<'a>(&self, inbox: &Arc<Inner>, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(engine.inboxes().arrived(*inbox.id.as_ref().ok()?))
    }

    fn fail(&mut self, _: Unusable) -> Self::Output {
        None
    }
}
