//! A connection as a `Sink` and a `Stream`.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_sink::Sink;
use rivelet_core::drive::Wait;

use super::connection::Connection;
use super::halves::{Finisher, Reader};
use super::messages::Sending;
use crate::proto::error::{Error, ErrorKind};
use crate::proto::message::Message;

impl Connection {
    /// The connection as a [`Sink`] and a [`Stream`] of messages. To read and write in different
    /// tasks, make one from each of two clones.
    pub fn into_message_stream(self) -> MessageStream {
        MessageStream {
            connection: self,
            reader: Reader::default(),
            held: None,
            needs_flush: false,
            finisher: Finisher::default(),
        }
    }
}

/// A connection as a [`Sink`] and a [`Stream`] of messages.
///
/// - The stream ends when the peer finishes or closes, and after it has given an error.
/// - The sink holds one message until the peer has room for it. Meanwhile neither `poll_ready` nor
///   `poll_flush` is ready, and dropping the sink drops that message unsent.
/// - `start_send` refuses a message that is over the limit, and the connection lives.
/// - Messages share frames until a flush, after which they are on their way with no further call.
/// - Closing is [`Connection::finish`]: it waits until the peer has confirmed every message, so the
///   process may then exit, and the stream goes on.
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct MessageStream {
    connection: Connection,
    reader: Reader,
    held: Option<Wait<Sending>>,
    /// Whether an accepted message may be waiting for others to share its frame.
    needs_flush: bool,
    finisher: Finisher,
}

impl MessageStream {
    /// The connection.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    #[inline]
    fn poll_held(&mut self, cx: &mut Context<'_>, flush: bool) -> Poll<Result<(), Error>> {
        if let Some(held) = &mut self.held {
            held.operation_mut().flush = flush;
            let sent = ready!(Pin::new(held).poll(cx));
            (self.held, self.needs_flush) = (None, !flush);
            sent?;
        }
        Poll::Ready(Ok(()))
    }
}

impl Stream for MessageStream {
    type Item = Result<Message, Error>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.reader.has_ended() {
            return Poll::Ready(None);
        }
        this.reader
            .poll(&this.connection, cx)
            .map(Result::transpose)
    }
}

impl Sink<Message> for MessageStream {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_held(cx, false)
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, message: Message) -> Result<(), Error> {
        if self.held.is_some() {
            return Err(Error::new(
                ErrorKind::WouldBlock,
                "`start_send` was called before `poll_ready` was ready",
            ));
        }
        self.connection.limits().check(&message)?;
        let sending = Sending {
            message,
            flush: false,
        };
        self.held = Some(Wait::new(self.connection.0.clone(), sending));
        Ok(())
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let held = self.poll_held(cx, true)?;
        // Even if one is still held: its credit may depend on those before it.
        if std::mem::take(&mut self.needs_flush) {
            let inner = &self.connection.0;
            inner.driver.with(|engine| engine.send_fed(inner.key))?;
        }
        held.map(Ok)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let this = self.get_mut();
        ready!(this.poll_held(cx, true))?;
        this.finisher.poll(&this.connection, cx)
    }
}
