//! One tarpc call after another.

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use tarpc::context::{self, Context};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::{ClientMessage, Response, Transport, serde_transport};

use crate::timing::Timer;
use crate::{Args, Outcome, net};

#[tarpc::service]
trait Echo {
    async fn echo(number: u64) -> u64;
}

#[derive(Clone)]
struct Server;

impl Echo for Server {
    async fn echo(self, _: Context, number: u64) -> u64 {
        number
    }
}

type Call = ClientMessage<EchoRequest>;
type Answer = Response<EchoResponse>;

/// What tarpc's own TCP transport is made of.
macro_rules! framed {
    ($stream:expr) => {
        serde_transport::Transport::from(($stream, Bincode::default()))
    };
}

#[cfg(feature = "adapters")]
macro_rules! on_rivelet {
    ($connection:expr) => {
        rivelet_tarpc::Transport::from($connection)
    };
}

#[cfg(not(feature = "adapters"))]
macro_rules! on_rivelet {
    ($connection:expr) => {
        framed!(tokio_util::compat::FuturesAsyncReadCompatExt::compat(
            $connection.into_byte_stream()
        ))
    };
}

async fn answer(transport: impl Transport<Answer, Call> + Send + 'static) {
    let calls = BaseChannel::with_defaults(transport).execute(Server.serve());
    calls.for_each(async |call| drop(tokio::spawn(call))).await;
}

pub(crate) async fn serve(args: &Args, at: &str) -> Result<()> {
    if args.tcp {
        answer(framed!(
            net::accept_tcp(&net::listen_tcp(args, at).await?).await?
        ))
        .await;
    } else if let Some(client) = net::listen(args, at)?.accept().await? {
        answer(on_rivelet!(client)).await;
    }
    Ok(())
}

pub(crate) async fn latency(args: &Args, address: &str) -> Result<Outcome> {
    let (client, path) = if args.tcp {
        let transport = framed!(net::connect_tcp(address).await?);
        (
            EchoClient::new(Default::default(), transport).spawn(),
            net::TCP.to_owned(),
        )
    } else {
        let (mut connections, path) = net::connect_many(address, 1).await?;
        let transport = on_rivelet!(connections.remove(0));
        (EchoClient::new(Default::default(), transport).spawn(), path)
    };
    let mut timer = Timer::new(args.time());
    loop {
        ensure!(
            client.echo(context::current(), 7).await? == 7,
            "the echo was changed"
        );
        if let Some(figure) = timer.count(1) {
            return Ok(Outcome { figure, path });
        }
    }
}
