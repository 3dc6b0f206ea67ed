#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod transport;

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use futures_core::Stream;
pub use rivelet;
use rivelet::{Endpoint, Listener, Target};

pub use crate::transport::Transport;

type Types<Item, SinkItem> = PhantomData<fn(SinkItem) -> Item>;

/// Listens at `host:port`. For more settings, make an [`Incoming`] from a [`Listener`].
///
/// # Errors
///
/// As [`Endpoint::listen`].
pub fn listen<Item, SinkItem>(
    endpoint: &Endpoint,
    address: impl fmt::Display,
) -> io::Result<Incoming<Item, SinkItem>> {
    Ok(endpoint.listen(address)?.into())
}

/// Connects to a listener. For a hello or a timeout, make a [`Transport`] from a connection.
///
/// Nothing happens until the future is polled, and dropping it abandons the attempt.
pub fn connect<Item, SinkItem>(
    endpoint: &Endpoint,
    target: impl Into<Target>,
) -> Connect<Item, SinkItem> {
    Connect(endpoint.connect(target), PhantomData)
}

/// A [`Transport`] for each client. It ends when the endpoint shuts down, and dropping it closes the port.
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct Incoming<Item, SinkItem>(rivelet::Incoming, Types<Item, SinkItem>);

impl<Item, SinkItem> Incoming<Item, SinkItem> {
    /// The listener, which knows its address.
    pub fn listener(&self) -> &Listener {
        self.0.listener()
    }
}

impl<Item, SinkItem> From<Listener> for Incoming<Item, SinkItem> {
    fn from(listener: Listener) -> Self {
        Self(listener.into_stream(), PhantomData)
    }
}

impl<Item, SinkItem> Stream for Incoming<Item, SinkItem> {
    type Item = io::Result<Transport<Item, SinkItem>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let accepted = Pin::new(&mut self.0).poll_next(cx);
        accepted.map_ok(Into::into).map_err(Into::into)
    }
}

/// The future of [`connect`].
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct Connect<Item, SinkItem>(rivelet::future::Connect, Types<Item, SinkItem>);

impl<Item, SinkItem> Future for Connect<Item, SinkItem> {
    type Output = io::Result<Transport<Item, SinkItem>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let connected = Pin::new(&mut self.0).poll(cx);
        connected.map_ok(Into::into).map_err(Into::into)
    }
}
