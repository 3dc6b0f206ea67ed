//! Unary tonic calls, on one connection.

mod generated {
    tonic::include_proto!("greeter");
}

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response};

use self::generated::greeter_client::GreeterClient;
use self::generated::greeter_server::{Greeter, GreeterServer};
use self::generated::{Greeting, Guest};
use crate::load::{self, Caller};
use crate::{Args, Outcome, net, tls};

struct Host;

#[tonic::async_trait]
impl Greeter for Host {
    async fn greet(&self, request: Request<Guest>) -> tonic::Result<Response<Greeting>> {
        let text = format!("Welcome, with {} bytes", request.get_ref().name.len());
        Ok(Greeting { text }.into())
    }
}

pub(crate) async fn serve(args: &Args, at: &str) -> Result<()> {
    let server = Server::builder().add_service(GreeterServer::new(Host));
    if args.tcp {
        let incoming = TcpIncoming::from(net::listen_tcp(args, at).await?);
        return Ok(server
            .serve_with_incoming(incoming.with_nodelay(Some(true)))
            .await?);
    }
    if args.tls {
        let client = stream::once(tls::accept_one(args, at));
        return Ok(server
            .serve_with_incoming(client.chain(stream::pending()))
            .await?);
    }
    Ok(server
        .serve_with_incoming(streams::incoming(net::listen(args, at)?))
        .await?)
}

async fn channel_on(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<Channel> {
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().context("the connection was lost"))
    });
    Ok(Channel::from_static("http://localhost")
        .connect_with_connector(connector)
        .await?)
}

pub(crate) async fn rate(args: &Args, address: &str) -> Result<Outcome> {
    let (channel, path) = if args.tcp {
        let dialler = Channel::from_shared(format!("http://{address}"))?;
        (dialler.connect().await?, net::TCP.to_owned())
    } else if args.tls {
        (
            channel_on(tls::connect(address).await?).await?,
            tls::PATH.to_owned(),
        )
    } else {
        // This is the stream that the adapter's connector gives, but here its path can be seen.
        let (mut connections, path) = net::connect_many(address, 1).await?;
        (
            channel_on(streams::stream(connections.remove(0))).await?,
            path,
        )
    };
    let visitor = Visitor {
        client: GreeterClient::new(channel),
        name: "a".repeat(args.size),
        welcome: format!("Welcome, with {} bytes", args.size),
    };
    load::measure(args, vec![visitor; args.clients], path).await
}

#[derive(Clone)]
struct Visitor {
    client: GreeterClient<Channel>,
    name: String,
    welcome: String,
}

impl Caller for Visitor {
    async fn call(&mut self, _: u64) -> Result<()> {
        let name = self.name.clone();
        let greeting = self.client.greet(Guest { name }).await?.into_inner();
        ensure!(greeting.text == self.welcome, "the answer was changed");
        Ok(())
    }
}

#[cfg(feature = "adapters")]
mod streams {
    pub(super) fn stream(connection: rivelet::Connection) -> rivelet::ByteStream {
        connection.into_byte_stream()
    }

    pub(super) fn incoming(listener: rivelet::Listener) -> rivelet_tonic::Incoming {
        listener.into()
    }
}

#[cfg(not(feature = "adapters"))]
mod streams {
    use std::io::Result;
    use std::pin::Pin;
    use std::task::{Context, Poll};

    use futures_util::{Stream, TryStreamExt};
    use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
    use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

    pub(super) struct Bytes(Compat<rivelet::ByteStream>);

    pub(super) fn stream(connection: rivelet::Connection) -> Bytes {
        Bytes(connection.into_byte_stream().compat())
    }

    pub(super) fn incoming(listener: rivelet::Listener) -> impl Stream<Item = Result<Bytes>> {
        listener.into_stream().map_ok(stream).err_into()
    }

    impl tonic::transport::server::Connected for Bytes {
        type ConnectInfo = ();

        fn connect_info(&self) {}
    }

    impl AsyncRead for Bytes {
        fn poll_read(
            mut self: Pin<&mut Self>,
            cx: &mut Context,
            target: &mut ReadBuf,
        ) -> Poll<Result<()>> {
            Pin::new(&mut self.0).poll_read(cx, target)
        }
    }

    impl AsyncWrite for Bytes {
        fn poll_write(
            mut self: Pin<&mut Self>,
            cx: &mut Context,
            bytes: &[u8],
        ) -> Poll<Result<usize>> {
            Pin::new(&mut self.0).poll_write(cx, bytes)
        }

        fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
            Pin::new(&mut self.0).poll_flush(cx)
        }

        fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
            Pin::new(&mut self.0).poll_shutdown(cx)
        }
    }
}
