use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Weak};

use rivelet_blob::Incarnation;
use rivelet_core::BufferMut;
use rivelet_core::drive::{Operation, Unusable};
use rivelet_proto::session::Stage;
use rivelet_proto::{Error, ErrorKind, Failure, Limits, Message, Reason, Undelivered};
use rustls::pki_types::CertificateDer;

use super::io::byte_stream::ByteStream;
use super::io::message_stream::MessageStream;
use super::lease::Lease;
use super::memory::{Memory, MemoryMut, hold, hold_mut};
use super::ops::close::{Close, Closed};
use super::ops::messages::{Flush, Ping, Recv, SendMessage, Sending};
use crate::engine::{
    ConnectionId, ConnectionInfo, ConnectionStats, Datapath, Dispatch, Driver, Engine, Entry,
    OpenConnection, Outcome, Shared,
};
use crate::link::path::{Path, Rail};

// Callers spin on these, so they are made once.
static WINDOW_FULL: LazyLock<Error> = LazyLock::new(|| {
    Error::new(
        ErrorKind::WouldBlock,
        "the peer has a full window of messages yet to receive",
    )
});
static NO_MESSAGE: LazyLock<Error> =
    LazyLock::new(|| Error::new(ErrorKind::WouldBlock, "no message has arrived"));

/// Ordered messages to and from one peer.
///
/// Messages arrive once, whole and in order, or the connection fails. Clones are the same
/// connection, and compare equal. Any number of tasks may wait on it.
///
/// Dropping the last clone, and the last of its futures, closes it in the background; only
/// [`Self::close`] tells whether that worked.
#[derive(Clone)]
pub struct Connection(pub(super) Handle);

/// Refers to a [`Connection`], and does not keep it open. The default refers to none.
#[derive(Clone, Debug, Default)]
pub struct WeakConnection(Weak<Inner>);

impl WeakConnection {
    /// The connection, unless all of its clones have been dropped.
    pub fn upgrade(&self) -> Option<Connection> {
        self.0.upgrade().map(Connection)
    }
}

pub(super) type Handle = Arc<Inner>;

pub(super) struct Inner {
    driver: Driver,
    /// Copies of those in `info`, which spare the hot path a load.
    id: ConnectionId,
    datapath: Arc<Datapath>,
    info: Arc<ConnectionInfo>,
}

impl Inner {
    /// The connection's state in its own engine.
    #[inline(always)]
    pub(super) fn state<'a>(&self, engine: &'a mut Engine) -> (OpenConnection<'a>, &'a mut Shared) {
        engine.connection(self.id)
    }

    #[inline(always)]
    pub(super) fn entry<'a>(&self, engine: &'a mut Engine) -> &'a mut Entry {
        engine.entry(self.id)
    }

    #[inline]
    pub(super) fn datapath(&self) -> &Datapath {
        &self.datapath
    }

    pub(super) fn is_on_socket(&self) -> bool {
        self.info.is_on_socket
    }

    /// Makes a call on the datapath alone, and tells the engine only if it has to know. The driver
    /// must have allowed a direct access.
    #[inline(always)]
    pub(super) fn on_datapath<T>(&self, call: impl FnOnce(&Datapath) -> Outcome<T>) -> Option<T> {
        let outcome = call(&self.datapath);
        if outcome.needs_engine {
            self.tell_engine();
        }
        outcome.result
    }

    #[cold]
    fn tell_engine(&self) {
        self.with_if_usable(|connection, shared| connection.flush_queued(shared));
    }

    /// Like [`Self::on_datapath`], outside an operation.
    #[inline(always)]
    pub(super) fn directly<T>(&self, call: impl FnOnce(&Datapath) -> Outcome<T>) -> Option<T> {
        self.driver.directly(|| self.on_datapath(call))
    }

    /// Changes that state under the lock.
    #[inline]
    pub(super) fn with<T>(
        &self,
        change: impl FnOnce(&mut OpenConnection<'_>, &mut Shared) -> T,
    ) -> Result<T, Unusable> {
        self.driver.with(|engine| {
            let (mut connection, shared) = self.state(engine);
            change(&mut connection, shared)
        })
    }

    /// Like [`Self::with`], for a call that has no way to report an error.
    fn with_if_usable(&self, change: impl FnOnce(&mut OpenConnection<'_>, &mut Shared)) {
        self.with(change).unwrap_or_default();
    }
}

impl Connection {
    /// Takes over the hold that the engine gave with `info`.
    pub(super) fn new(driver: Driver, info: Arc<ConnectionInfo>) -> Self {
        let (id, datapath) = (info.id, info.datapath.clone());
        Self(Arc::new(Inner {
            driver,
            id,
            datapath,
            info,
        }))
    }

    /// Sends a message, waiting while the peer has a full window of them yet to receive. Calls that
    /// wait go in the order in which they began to.
    ///
    /// Success means accepted, ordered and on its way with no further call. It does not mean
    /// delivered: [`Self::finish`] and [`Self::close`] tell that. If the future is dropped before
    /// it is done, nothing is sent.
    ///
    /// # Errors
    ///
    /// Gives the message back with [`ErrorKind::TooLarge`] if it is over the limit, and the
    /// connection lives; with [`ErrorKind::Closed`] after a close; or with the connection's
    /// failure.
    #[inline]
    pub fn send(&self, message: impl Into<Message>) -> SendMessage {
        SendMessage::new(self.0.clone(), message.into(), Dispatch::AtOnce)
    }

    /// Like [`Self::send`], but lets the message wait for others to share its frame. That is much
    /// faster for many small messages. Follow the last with [`Self::flush`]. If the future is
    /// dropped before it is done, nothing is sent.
    ///
    /// # Errors
    ///
    /// As [`Self::send`].
    #[inline]
    pub fn feed(&self, message: impl Into<Message>) -> SendMessage {
        SendMessage::new(self.0.clone(), message.into(), Dispatch::Batched)
    }

    /// Like [`Self::send`], but gives the message back with [`ErrorKind::WouldBlock`] in place of waiting.
    ///
    /// # Errors
    ///
    /// That, or any error of [`Self::send`].
    #[inline]
    pub fn try_send(&self, message: impl Into<Message>) -> Result<(), Failure<Message>> {
        let mut sending = Sending {
            message: message.into(),
            dispatch: Dispatch::AtOnce,
        };
        if let Some(()) =
            (self.0).directly(|path| path.send(&mut sending.message, sending.dispatch))
        {
            return Ok(());
        }
        let sent = self.0.driver.try_now(
            |engine| Some(self.0.entry(engine).writable()),
            |engine| sending.attempt(&self.0, engine),
        );
        match sent {
            Ok(Some(sent)) => sent,
            Ok(None) => Err(Failure::new(WINDOW_FULL.clone(), sending.message)),
            Err(error) => sending.fail(error),
        }
    }

    /// [Feeds](Self::feed) as many of `messages` as the peer has credit for, from the first on, and
    /// returns how many. It never waits: after a short count, `feed` the next one.
    ///
    /// # Errors
    ///
    /// That of [`Self::send`] for the first message. A later one that would fail only ends the count.
    pub fn try_feed_many(&self, messages: &[Message]) -> Result<usize, Error> {
        let fed = self.0.driver.try_now(
            |engine| Some(self.0.entry(engine).writable()),
            |engine| {
                let (mut connection, shared) = self.0.state(engine);
                Some(connection.feed_many(shared, messages))
            },
        )?;
        fed.unwrap_or(Ok(0))
    }

    /// Sends what [`Self::feed`] held back, and waits until every accepted message has left this
    /// process, so that an exit would lose none. Dropping the future loses nothing.
    ///
    /// # Errors
    ///
    /// The connection's failure.
    pub fn flush(&self) -> Flush {
        Flush::new(self.0.clone())
    }

    /// The next message, or `None` once the peer has finished or closed and all are received.
    ///
    /// Calls that wait get messages in the order in which they began to. Dropping the future loses
    /// nothing.
    ///
    /// # Errors
    ///
    /// The connection's failure, once the messages that arrived whole have been received.
    #[inline]
    pub fn recv(&self) -> Recv {
        Recv::new(self.0.clone())
    }

    /// Like [`Self::recv`], but fails with [`ErrorKind::WouldBlock`] in place of waiting.
    ///
    /// # Errors
    ///
    /// That, or any error of [`Self::recv`].
    #[inline]
    pub fn try_recv(&self) -> Result<Option<Message>, Error> {
        if let Some(message) = self.0.directly(|path| path.try_recv()) {
            return message.map(Some).ok_or_else(|| NO_MESSAGE.clone());
        }
        let received = self.0.driver.try_now(
            |engine| Some(self.0.entry(engine).readable()),
            |engine| {
                let (mut connection, shared) = self.0.state(engine);
                connection.recv(shared)
            },
        )?;
        received.unwrap_or_else(|| Err(NO_MESSAGE.clone()))
    }

    /// Appends to `into` up to `limit` of the messages that have already arrived, and returns how many.
    ///
    /// It neither waits nor polls the link, and tells of no end or failure. So call it after each
    /// [`Self::recv`], which does.
    pub fn try_recv_many(&self, into: &mut Vec<Message>, limit: usize) -> usize {
        let before = into.len();
        self.0.with_if_usable(|connection, shared| {
            connection.with_session(shared, |session| session.take_many(into, limit));
        });
        into.len() - before
    }

    /// An empty buffer from the endpoint's pool, to serialise a payload into and then send. It has
    /// room for at least `capacity` bytes, and grows.
    ///
    /// A large payload leaves straight from it. A small one is copied into a frame, as any is.
    #[inline]
    pub fn buffer(&self, capacity: usize) -> BufferMut {
        self.0.info.pool.buffer(capacity)
    }

    /// Times a round trip to the peer's endpoint, which answers whatever its application is doing.
    /// Dropping the future has no effect on the connection.
    ///
    /// # Errors
    ///
    /// The connection has ended or failed.
    pub fn ping(&self) -> Ping {
        Ping::new(self.0.clone())
    }

    /// Lets this peer alone read `memory`, on this connection or a later one, until it releases it
    /// or [is lost](crate::Builder::borrower_timeout).
    ///
    /// # Errors
    ///
    /// As [`Endpoint::lend`](crate::Endpoint::lend).
    pub fn lend<M: Memory>(&self, memory: M) -> Result<Lease<M>, Failure<M>> {
        Lease::new(&self.0.driver, hold(memory), Some(self.peer_id()))
    }

    /// Like [`Self::lend`], and the peer may also write.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::lend`](crate::Endpoint::lend).
    pub fn lend_mut<M: MemoryMut>(&self, memory: M) -> Result<Lease<M>, Failure<M>> {
        Lease::new(&self.0.driver, hold_mut(memory), Some(self.peer_id()))
    }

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
        self.0.with_if_usable(|connection, shared| {
            connection.with_session(shared, |session| session.begin_closing(stage, reason));
        });
        Close::new(self.0.clone(), stage)
    }

    /// Fails the connection at once, on both sides, with [`ErrorKind::Aborted`].
    pub fn abort(&self, reason: Reason) {
        self.0.with_if_usable(|connection, shared| {
            connection.with_session(shared, |session| session.abort(reason));
        });
    }

    /// Waits for the connection to end. A clean end gives the reason that the peer closed with.
    /// Dropping the future has no effect on the connection.
    ///
    /// # Errors
    ///
    /// The connection's failure, or an abort with its reason.
    pub fn closed(&self) -> Closed {
        Closed::new(self.0.clone())
    }

    /// After a failure, takes the messages that certainly never arrived and counts those in doubt.
    /// While the connection lives it returns nothing.
    pub fn take_undelivered(&self) -> Undelivered {
        let taken = self.0.with(|connection, _| connection.take_undelivered());
        taken.unwrap_or_default()
    }

    /// The connection as a `Sink` and a `Stream` of messages. To read and write in different
    /// tasks, make one from each of two clones.
    pub fn into_message_stream(self) -> MessageStream {
        MessageStream::new(self)
    }

    /// The connection as a stream of bytes. To read and write in different tasks, make one from
    /// each of two clones.
    pub fn into_byte_stream(self) -> ByteStream {
        ByteStream::new(self)
    }

    /// A reference that does not keep it open.
    pub fn downgrade(&self) -> WeakConnection {
        WeakConnection(Arc::downgrade(&self.0))
    }

    /// A snapshot of its counters, which stay readable after it has ended.
    pub fn stats(&self) -> ConnectionStats {
        let stats = self.0.with(|connection, _| connection.stats());
        stats.unwrap_or_default()
    }

    /// How the connection's traffic travelled when it opened, and what each side passed over.
    pub fn path(&self) -> &Path {
        &self.0.info.path
    }

    /// A snapshot of how it travels now, with a lane for each active rail. While there is none,
    /// it is [`Self::path`].
    pub fn live_path(&self) -> Path {
        let path = self.0.with(|connection, _| connection.live_path());
        path.unwrap_or_else(|_| self.path().clone())
    }

    /// A snapshot of the links between which it shares its traffic, and to which it can fail over. There
    /// are none on shared memory and UCX. After the end they are those that it ended with.
    pub fn rails(&self) -> Vec<Rail> {
        let rails = self.0.with(|connection, _| connection.describe_rails());
        rails.unwrap_or_default()
    }

    /// The incarnation of the peer's endpoint, which it has proved.
    pub fn peer_id(&self) -> Incarnation {
        self.0.info.peer
    }

    /// The peer's end of the socket that was dialled.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.info.peer_addr
    }

    /// This side's end of the socket that was dialled.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.info.local_addr
    }

    /// The hello that the peer's application sent, which may be empty.
    pub fn peer_hello(&self) -> &[u8] {
        &self.0.info.hello
    }

    /// The certificates that the peer showed and this side checked, its own first. There are none unless
    /// the endpoint's [credentials](crate::Credentials) were a certificate when the connection opened.
    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        &self.0.info.certificates
    }

    /// The limits that the two sides agreed.
    pub fn limits(&self) -> Limits {
        self.0.info.limits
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
        self.with_if_usable(|connection, shared| connection.release(shared));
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
