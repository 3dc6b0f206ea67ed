//! What a server accepts from.

use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use futures_core::Stream;
use rivelet::{ByteStream, Connection, Endpoint, Listener};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::{Connected, TcpConnectInfo};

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
///
/// Each request has an `Info` among its extensions. The default is the one that
/// `Request::remote_addr` and `Request::local_addr` read.
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct Incoming<Info = TcpConnectInfo> {
    connections: rivelet::Incoming,
    describe: fn(&Connection) -> Info,
}

impl<Info> Incoming<Info> {
    /// The listener, which knows its address.
    pub fn listener(&self) -> &Listener {
        self.connections.listener()
    }

    /// Gives each request its [`Connection`] as the extension: for the peer's id, hello and path, or
    /// to lend it memory. Sending or receiving on it would break the HTTP/2 stream.
    ///
    /// tonic allows one such extension, so `Request::remote_addr` then gives `None`.
    pub fn with_connections(self) -> Incoming<Connection> {
        Incoming {
            connections: self.connections,
            describe: Connection::clone,
        }
    }
}

impl From<Listener> for Incoming {
    fn from(listener: Listener) -> Self {
        Self {
            connections: listener.into_stream(),
            describe: |connection| TcpConnectInfo {
                local_addr: Some(connection.local_addr()),
                remote_addr: Some(connection.peer_addr()),
            },
        }
    }
}

impl<Info> Stream for Incoming<Info> {
    type Item = Result<Accepted<Info>, rivelet::Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let accepted = Pin::new(&mut self.connections).poll_next(cx);
        accepted.map_ok(|connection| Accepted {
            bytes: connection.into_byte_stream(),
            describe: self.describe,
        })
    }
}

/// A client's [`ByteStream`], in the form that tonic serves.
#[derive(Debug)]
pub struct Accepted<Info = TcpConnectInfo> {
    bytes: ByteStream,
    describe: fn(&Connection) -> Info,
}

impl<Info> Accepted<Info> {
    fn bytes(self: Pin<&mut Self>) -> Pin<&mut ByteStream> {
        Pin::new(&mut self.get_mut().bytes)
    }
}

impl<Info: Clone + Send + Sync + 'static> Connected for Accepted<Info> {
    type ConnectInfo = Info;

    fn connect_info(&self) -> Info {
        (self.describe)(self.bytes.connection())
    }
}

impl<Info> AsyncRead for Accepted<Info> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.bytes().poll_read(cx, target)
    }
}

impl<Info> AsyncWrite for Accepted<Info> {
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
