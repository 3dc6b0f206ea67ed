//! What a server accepts from.

use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use futures_core::Stream;
use rivelet::{ByteStream, Endpoint, Listener};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::layer::{ConnectionLayer, Registration, Registry};

/// Listens at `host:port`. For more settings, make an [`Incoming`] from a [`Listener`].
///
/// # Errors
///
/// As [`Endpoint::listen`].
pub fn listen(endpoint: &Endpoint, address: impl fmt::Display) -> io::Result<Incoming> {
    Ok(endpoint.listen(address)?.into())
}

/// What to give to tonic's `serve_with_incoming` or `serve_with_incoming_shutdown`. It ends when
/// the endpoint shuts down, and dropping it closes the port.
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct Incoming {
    connections: rivelet::Incoming,
    registry: Option<Registry>,
}

impl Incoming {
    /// The listener, which knows its address.
    pub fn listener(&self) -> &Listener {
        self.connections.listener()
    }

    /// Also returns a layer for tonic's `Server::layer`, which gives each request its [`Connection`](rivelet::Connection)
    /// as an extension: for the peer's id, hello and path, or to lend it memory. Sending or receiving
    /// on it would break the HTTP/2 stream.
    pub fn with_connections(mut self) -> (Self, ConnectionLayer) {
        let layer = ConnectionLayer(self.registry.get_or_insert_default().clone());
        (self, layer)
    }
}

impl From<Listener> for Incoming {
    fn from(listener: Listener) -> Self {
        Self {
            connections: listener.into_stream(),
            registry: None,
        }
    }
}

impl Stream for Incoming {
    type Item = Result<Accepted, rivelet::Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let accepted = Pin::new(&mut self.connections).poll_next(cx);
        accepted.map_ok(|connection| Accepted {
            registration: self.registry.as_ref().map(|it| it.register(&connection)),
            bytes: connection.into_byte_stream(),
        })
    }
}

/// A client's [`ByteStream`], in the form that tonic serves.
#[derive(Debug)]
pub struct Accepted {
    bytes: ByteStream,
    registration: Option<Registration>,
}

impl Accepted {
    fn bytes(self: Pin<&mut Self>) -> Pin<&mut ByteStream> {
        Pin::new(&mut self.get_mut().bytes)
    }
}

impl Connected for Accepted {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        let connection = self.bytes.connection();
        let local = connection.local_addr();
        TcpConnectInfo {
            local_addr: Some(
                self.registration
                    .as_ref()
                    .map_or(local, |it| it.mark(local)),
            ),
            remote_addr: Some(connection.peer_addr()),
        }
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.bytes().poll_read(cx, target)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.bytes().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.bytes().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.bytes.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.bytes().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.bytes().poll_shutdown(cx)
    }
}
