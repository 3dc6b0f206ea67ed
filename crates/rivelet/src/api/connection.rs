use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;

use rivelet_blob::Incarnation;
use rivelet_core::BufferMut;

use super::engine::{Driver, Facts, PeerKey};
use crate::proto::path::Path;
use crate::proto::settings::Limits;

/// Ordered messages to and from one peer.
///
/// Messages arrive once, whole and in order, or the connection fails. Clones are the same
/// connection, and compare equal. Any number of tasks may wait on it.
///
/// Dropping the last clone, and the last of its futures, closes it in the background; only
/// [`Self::close`] tells whether that worked.
#[derive(Clone)]
pub struct Connection(pub(super) Handle);

pub(super) type Handle = Arc<Inner>;

pub(super) struct Inner {
    pub(super) driver: Driver,
    pub(super) key: PeerKey,
    facts: Arc<Facts>,
}

impl Connection {
    pub(super) fn new(driver: Driver, key: PeerKey, facts: Arc<Facts>) -> Self {
        Self(Arc::new(Inner { driver, key, facts }))
    }

    /// How the connection's traffic travels, and what each side passed over.
    pub fn path(&self) -> &Path {
        &self.0.facts.path
    }

    /// The incarnation of the peer's endpoint.
    pub fn peer_id(&self) -> Incarnation {
        self.0.facts.peer
    }

    /// The peer's end of the socket that was dialled.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.facts.peer_addr
    }

    /// This side's end of the socket that was dialled.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.facts.local_addr
    }

    /// The hello that the peer's application sent, which may be empty.
    pub fn peer_hello(&self) -> &[u8] {
        &self.0.facts.hello
    }

    /// The limits that the two sides agreed.
    pub fn limits(&self) -> Limits {
        self.0.facts.limits
    }

    /// An empty buffer from the endpoint's pool, to serialise a payload into and then send. It has
    /// room for at least `capacity` bytes, and grows.
    ///
    /// A large payload leaves straight from it. A small one is copied into a frame, as any is.
    #[inline]
    pub fn buffer(&self, capacity: usize) -> BufferMut {
        self.0.facts.pool.buffer(capacity)
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Connection {}

impl Hash for Connection {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl AsRef<Driver> for Inner {
    #[inline]
    fn as_ref(&self) -> &Driver {
        &self.driver
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.driver.tidy(|engine| engine.release(self.key));
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Connection({} over {})",
            self.peer_addr(),
            self.path().transport()
        )
    }
}
