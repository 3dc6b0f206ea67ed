//! Sending and receiving on a connection.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rivelet_core::drive::{Operation, Signal, Wait};
use rivelet_core::fork::Inherited;

use super::connection::{Connection, Handle};
use super::engine::Engine;
use crate::proto::error::{Error, ErrorKind, Failure};
use crate::proto::message::{Message, Undelivered};

impl Connection {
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
        SendMessage(Wait::new(
            self.0.clone(),
            Sending {
                message: message.into(),
                flush: true,
            },
        ))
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
        SendMessage(Wait::new(
            self.0.clone(),
            Sending {
                message: message.into(),
                flush: false,
            },
        ))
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
            flush: true,
        };
        let sent = self.0.driver.try_now(
            |engine| Some(engine.writable(self.0.key)),
            |engine| sending.attempt(&self.0, engine),
        );
        match sent {
            Ok(Some(sent)) => sent,
            Ok(None) => Err(Failure::new(WINDOW_FULL.clone(), sending.message)),
            Err(error) => sending.fail(error),
        }
    }

    /// Sends what [`Self::feed`] held back, and waits until every accepted message has left this
    /// process, so that an exit would lose none. Dropping the future loses nothing.
    ///
    /// # Errors
    ///
    /// The connection's failure.
    pub fn flush(&self) -> Flush {
        Flush(Wait::new(self.0.clone(), Flushing(None)))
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
        Recv(Wait::new(self.0.clone(), Receiving::default()))
    }

    /// Like [`Self::recv`], but fails with [`ErrorKind::WouldBlock`] in place of waiting.
    ///
    /// # Errors
    ///
    /// That, or any error of [`Self::recv`].
    #[inline]
    pub fn try_recv(&self) -> Result<Option<Message>, Error> {
        let received = self.0.driver.try_now(
            |engine| Some(engine.readable(self.0.key)),
            |engine| engine.recv(self.0.key),
        )?;
        received.unwrap_or_else(|| Err(NO_MESSAGE.clone()))
    }

    /// Times a round trip to the peer's endpoint, which answers whatever its application is doing.
    /// Dropping the future has no effect on the connection.
    ///
    /// # Errors
    ///
    /// The connection has ended or failed.
    pub fn ping(&self) -> Ping {
        Ping(Wait::new(self.0.clone(), Pinging(None)))
    }

    /// After a failure, takes the messages that certainly never arrived and counts those in doubt.
    /// While the connection lives it returns nothing.
    pub fn take_undelivered(&self) -> Undelivered {
        self.0
            .driver
            .with(|engine| engine.session(self.0.key).take_undelivered())
            .unwrap_or_default()
    }
}

// Callers spin on these, so they are made once.
static WINDOW_FULL: LazyLock<Error> = LazyLock::new(|| {
    Error::new(
        ErrorKind::WouldBlock,
        "the peer has a full window of messages yet to receive",
    )
});
static NO_MESSAGE: LazyLock<Error> =
    LazyLock::new(|| Error::new(ErrorKind::WouldBlock, "no message has arrived"));

rivelet_core::future! {
    /// The future of [`Connection::send`] and [`Connection::feed`].
    SendMessage(Sending) -> Result<(), Failure<Message>>
}

rivelet_core::future! {
    /// The future of [`Connection::flush`].
    Flush(Flushing) -> Result<(), Error>
}

rivelet_core::future! {
    /// The future of [`Connection::recv`].
    Recv(Receiving<false>) -> Result<Option<Message>, Error>
}

rivelet_core::future! {
    /// The future of [`Connection::ping`].
    Ping(Pinging) -> Result<Duration, Error>
}

pub(super) struct Sending {
    pub(super) message: Message,
    pub(super) flush: bool,
}

impl Operation for Sending {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<(), Failure<Message>>;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    #[inline(always)]
    fn attempt(&mut self, connection: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        match engine.send(connection.key, &mut self.message, self.flush) {
            Ok(accepted) => accepted.then_some(Ok(())),
            Err(error) => Some(Err(Failure::new(error, std::mem::take(&mut self.message)))),
        }
    }

    fn signal<'a>(&self, connection: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(engine.writable(connection.key))
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(Failure::new(
            error.into(),
            std::mem::take(&mut self.message),
        ))
    }
}

/// How many messages had been accepted when it began. Later ones cannot hold it up.
struct Flushing(Option<u64>);

impl Operation for Flushing {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<(), Error>;

    fn attempt(&mut self, connection: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let accepted = || engine.session(connection.key).traffic().messages_sent;
        let count = *self.0.get_or_insert_with(accepted);
        engine.flush(connection.key, count)
    }

    fn signal<'a>(&self, connection: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(engine.writable(connection.key))
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(error.into())
    }
}

#[derive(Default)]
pub(super) struct Receiving<const IN_STREAM: bool> {
    has_begun: bool,
}

impl<const IN_STREAM: bool> Operation for Receiving<IN_STREAM> {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<Option<Message>, Error>;
    const POLLS_ONCE: bool = IN_STREAM;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    #[inline(always)]
    fn attempt(&mut self, connection: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        match std::mem::replace(&mut self.has_begun, true) {
            false => engine.recv(connection.key),
            true => engine.recv_again(connection.key),
        }
    }

    fn signal<'a>(&self, connection: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(engine.readable(connection.key))
    }

    fn cancel(&mut self, connection: &Handle, engine: &mut Engine) {
        engine.cancel_recv(connection.key);
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(error.into())
    }
}

struct Pinging(Option<(u64, Instant)>);

impl Operation for Pinging {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<Duration, Error>;

    fn attempt(&mut self, connection: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let rtt = engine.with_session(connection.key, |session| {
            let (number, sent) = *self
                .0
                .get_or_insert_with(|| (session.ping(), Instant::now()));
            Some(session.poll_pong(number)?.map(|()| sent.elapsed()))
        })?;
        Some(rtt.inspect(|&rtt| engine.note_rtt(connection.key, rtt)))
    }

    fn signal<'a>(&self, connection: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.progressed(connection.key)
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(error.into())
    }
}
