//! What a channel dials with.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rivelet::{ByteStream, Connection, Endpoint, Target, WeakConnection};
use tonic::transport::Uri;
use tower_service::Service;

/// Weak, so that a connection closes with its channel.
type Latest = Arc<Mutex<WeakConnection>>;

/// What to give to tonic's `connect_with_connector` or `connect_with_connector_lazy`.
///
/// It dials the host and port of the channel's URI, each time that the channel needs a connection.
#[derive(Clone, Debug)]
pub struct Connector {
    endpoint: Endpoint,
    target: Option<Target>,
    latest: Latest,
}

impl Connector {
    /// A connector whose connections belong to `endpoint`.
    pub fn new(endpoint: &Endpoint) -> Self {
        Self {
            endpoint: endpoint.clone(),
            target: None,
            latest: Latest::default(),
        }
    }

    /// Dials `target`, whatever the URI says. An [`Address`](rivelet::Address) names one
    /// incarnation, so a channel to one does not follow its server through a restart.
    #[must_use]
    pub fn target(mut self, target: impl Into<Target>) -> Self {
        (self.target, self.latest) = (Some(target.into()), Latest::default());
        self
    }

    /// The endpoint, through which to pull what the server lends.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The last connection that this connector or a clone has made, while a channel has that. So to
    /// follow one channel through its reconnections, give it a clone of a connector that no other has.
    ///
    /// Sending or receiving on it would break the HTTP/2 stream.
    pub fn connection(&self) -> Option<Connection> {
        self.latest.lock().upgrade()
    }
}

impl Service<Uri> for Connector {
    type Response = TokioIo<ByteStream>;
    type Error = io::Error;
    type Future = Connect;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Connect {
        let target = self.target.clone().unwrap_or_else(|| {
            let authority = uri.authority().map_or("", |authority| authority.as_str());
            authority.rsplit('@').next().unwrap_or_default().into()
        });
        Connect(self.endpoint.connect(target), self.latest.clone())
    }
}

/// The future of a [`Connector`]. Dropping it abandons the attempt.
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct Connect(rivelet::future::Connect, Latest);

impl Future for Connect {
    type Output = io::Result<TokioIo<ByteStream>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let connection = ready!(Pin::new(&mut self.0).poll(cx))?;
        *self.1.lock() = connection.downgrade();
        Poll::Ready(Ok(TokioIo::new(connection.into_byte_stream())))
    }
}
