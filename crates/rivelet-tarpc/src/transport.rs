//! One value in each message.

use std::io;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_sink::Sink;
use rivelet::{Connection, Message, MessageStream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Types;

/// Room for tarpc's envelope and a few arguments.
const USUAL_SIZE: usize = 512;
/// The most characters of a decoder's error that are kept.
const MAX_COMPLAINT: usize = 512;

/// A connection that receives `Item`s and sends `SinkItem`s, which is what tarpc calls a transport.
///
/// It behaves as a [`MessageStream`] does. A value that is over the connection's limit, or cannot
/// be serialised, is refused by `start_send`; a message that is no `Item` is an error of the
/// kind [`io::ErrorKind::InvalidData`].
#[derive(Debug)]
pub struct Transport<Item, SinkItem>(MessageStream, Types<Item, SinkItem>);

impl<Item, SinkItem> Transport<Item, SinkItem> {
    /// The connection: for its path and counters, or to lend memory to the peer.
    pub fn connection(&self) -> &Connection {
        self.0.connection()
    }

    /// The peer's address.
    ///
    /// # Errors
    ///
    /// None. It has the signature of tarpc's own transport.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.connection().peer_addr())
    }

    /// This side's address.
    ///
    /// # Errors
    ///
    /// None. It has the signature of tarpc's own transport.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.connection().local_addr())
    }

    fn messages(self: Pin<&mut Self>) -> Pin<&mut MessageStream> {
        Pin::new(&mut self.get_mut().0)
    }
}

impl<Item, SinkItem> From<Connection> for Transport<Item, SinkItem> {
    fn from(connection: Connection) -> Self {
        Self(connection.into_message_stream(), PhantomData)
    }
}

fn decode<Item: DeserializeOwned>(message: &Message) -> io::Result<Item> {
    cbor4ii::serde::from_slice(message.payload()).map_err(|error| {
        // It may quote the peer.
        let complaint = String::from_iter(error.to_string().escape_debug().take(MAX_COMPLAINT));
        let text = format!("the peer's message is not one of this service: {complaint}");
        io::Error::new(io::ErrorKind::InvalidData, text)
    })
}

impl<Item: DeserializeOwned, SinkItem> Stream for Transport<Item, SinkItem> {
    type Item = io::Result<Item>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let received = ready!(self.messages().poll_next(cx)?);
        Poll::Ready(received.as_ref().map(decode))
    }
}

impl<Item, SinkItem: Serialize> Sink<SinkItem> for Transport<Item, SinkItem> {
    type Error = io::Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.messages().poll_ready(cx).map_err(Into::into)
    }

    fn start_send(self: Pin<&mut Self>, item: SinkItem) -> io::Result<()> {
        let mut payload = self.connection().buffer(USUAL_SIZE);
        cbor4ii::serde::to_writer(&mut payload, &item)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        Ok(self.messages().start_send(payload.into())?)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.messages().poll_flush(cx).map_err(Into::into)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.messages().poll_close(cx).map_err(Into::into)
    }
}
