//! A connection as a `Sink` and a `Stream`.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_sink::Sink;
use rivelet_core::drive::Wait;
use rivelet_proto::{Error, ErrorKind, Message};

use super::coalescing::Coalescing;
use super::stream_state::{Finisher, Reader};
use crate::api::connection::Connection;
use crate::api::ops::messages::Sending;
use crate::engine::{Datapath, Dispatch};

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
    pending: Option<Wait<Sending>>,
    /// Whether an accepted message may be waiting for others to share its frame.
    needs_flush: bool,
    /// Only where a flush is costly.
    coalescing: Option<Coalescing>,
    finisher: Finisher,
}

impl MessageStream {
    pub(in crate::api) fn new(connection: Connection) -> Self {
        Self {
            coalescing: connection.0.is_on_socket().then(Coalescing::default),
            connection,
            reader: Reader::default(),
            pending: None,
            needs_flush: false,
            finisher: Finisher::default(),
        }
    }

    /// The connection.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    #[inline]
    fn poll_pending(
        &mut self,
        cx: &mut Context<'_>,
        dispatch: Dispatch,
    ) -> Poll<Result<(), Error>> {
        if let Some(pending) = &mut self.pending {
            pending.operation_mut().dispatch = dispatch;
            let sent = ready!(Pin::new(pending).poll(cx));
            (self.pending, self.needs_flush) = (None, dispatch == Dispatch::Corked);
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
        let received = ready!(this.reader.poll(&this.connection, cx));
        if let Some(coalescing) = &mut this.coalescing {
            coalescing.handle_received();
        }
        Poll::Ready(received.transpose())
    }
}

impl Sink<Message> for MessageStream {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_pending(cx, Dispatch::Corked)
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, message: Message) -> Result<(), Error> {
        if self.pending.is_some() {
            return Err(Error::new(
                ErrorKind::WouldBlock,
                "`start_send` was called before `poll_ready` was ready",
            ));
        }
        self.connection.limits().check(&message)?;
        if let Some(coalescing) = &mut self.coalescing {
            coalescing.handle_sent();
        }
        let sending = Sending {
            message,
            dispatch: Dispatch::Corked,
        };
        self.pending = Some(Wait::new(self.connection.0.clone(), sending));
        Ok(())
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let has_unsent = self.pending.is_some() || self.needs_flush;
        if has_unsent
            && self
                .coalescing
                .as_mut()
                .is_some_and(|it| it.should_wait(cx))
        {
            return Poll::Pending;
        }
        let sent = self.poll_pending(cx, Dispatch::AtOnce)?;
        // Even if one is still pending: its credit may depend on those before it.
        if std::mem::take(&mut self.needs_flush)
            && self.connection.0.directly(Datapath::flush).is_none()
        {
            (self.connection.0).with(|connection, shared| connection.flush_queued(shared))?;
        }
        sent.map(Ok)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let this = self.get_mut();
        ready!(this.poll_pending(cx, Dispatch::AtOnce))?;
        this.finisher.poll(&this.connection, cx)
    }
}
