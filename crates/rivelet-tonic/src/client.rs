//! What a channel dials with.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper_util::rt::TokioIo;
use rivelet::{ByteStream, Endpoint, Target};
use tonic::transport::Uri;
use tower_service::Service;

/// What to give to tonic's `connect_with_connector` or `connect_with_connector_lazy`.
///
/// It dials the host and port of the channel's URI, each time that the channel needs a connection.
#[derive(Clone, Debug)]
pub struct Connector {
    endpoint: Endpoint,
    target: Option<Target>,
}

impl Connector {
    /// A connector whose connections belong to `endpoint`.
    pub fn new(endpoint: &Endpoint) -> Self {
        Self {
            endpoint: endpoint.clone(),
            target: None,
        }
    }

    /// Dials `target`, whatever the URI says. An [`Address`](rivelet::Address) names one
    /// incarnation, so a channel to one does not follow its server through a restart.
    #[must_use]
    pub fn target(mut self, target: impl Into<Target>) -> Self {
        self.target = Some(target.into());
        self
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
        Connect(self.endpoint.connect(target))
    }
}

/// The future of a [`Connector`]. Dropping it abandons the attempt.
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct Connect(rivelet::future::Connect);

impl Future for Connect {
    type Output = io::Result<TokioIo<ByteStream>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let connected = Pin::new(&mut self.0).poll(cx)?;
        connected.map(|connection| Ok(TokioIo::new(connection.into_byte_stream())))
    }
}
