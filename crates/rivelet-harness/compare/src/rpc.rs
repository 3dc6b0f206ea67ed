//! tarpc calls, on one connection.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use rustix::time::{ClockId, clock_gettime};
use tarpc::context::{self, Context};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::{ClientMessage, Response, Transport, serde_transport};

use crate::load::{self, Caller};
use crate::timing::processor_time;
use crate::{Args, Outcome, net, tls};

#[tarpc::service]
trait Echo {
    async fn echo(number: u64) -> u64;
    async fn processor_time() -> Duration;
}

#[derive(Clone)]
struct Server {
    work: Duration,
}

impl Echo for Server {
    async fn echo(self, _: Context, number: u64) -> u64 {
        if !self.work.is_zero() {
            // By the thread's own clock, so that time which a spinner takes from it is not counted.
            let used = || clock_gettime(ClockId::ThreadCPUTime);
            let start = used();
            while Duration::try_from(used() - start).is_ok_and(|it| it < self.work) {}
        }
        number
    }

    async fn processor_time(self, _: Context) -> Duration {
        processor_time()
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

async fn answer(args: &Args, transport: impl Transport<Answer, Call> + Send + 'static) {
    let work = Duration::from_micros(args.work);
    let calls = BaseChannel::with_defaults(transport).execute(Server { work }.serve());
    calls.for_each(async |call| drop(tokio::spawn(call))).await;
}

pub(crate) async fn serve(args: &Args, at: &str) -> Result<()> {
    if args.tcp {
        answer(
            args,
            framed!(net::accept_tcp(&net::listen_tcp(args, at).await?).await?),
        )
        .await;
    } else if args.tls {
        answer(args, framed!(tls::accept_one(args, at).await?)).await;
    } else if let Some(client) = net::listen(args, at)?.accept().await? {
        answer(args, on_rivelet!(client)).await;
    }
    Ok(())
}

async fn connect(args: &Args, address: &str) -> Result<(EchoClient, String)> {
    Ok(if args.tcp {
        let transport = framed!(net::connect_tcp(address).await?);
        (
            EchoClient::new(Default::default(), transport).spawn(),
            net::TCP.to_owned(),
        )
    } else if args.tls {
        let transport = framed!(tls::connect(address).await?);
        (
            EchoClient::new(Default::default(), transport).spawn(),
            tls::PATH.to_owned(),
        )
    } else {
        let (mut connections, path) = net::connect_many(address, 1).await?;
        let transport = on_rivelet!(connections.remove(0));
        (EchoClient::new(Default::default(), transport).spawn(), path)
    })
}

impl Caller for EchoClient {
    async fn call(&mut self, number: u64) -> Result<()> {
        let echo = self.echo(context::current(), number).await?;
        ensure!(echo == number, "the echo was changed");
        Ok(())
    }
}

pub(crate) async fn rate(args: &Args, address: &str) -> Result<Outcome> {
    let (client, path) = connect(args, address).await?;
    load::measure(args, vec![client; args.clients], path).await
}

/// A thread paces the calls, since tokio's timers tick only once a millisecond.
pub(crate) async fn server_load(args: &Args, address: &str) -> Result<Outcome> {
    let (mut client, path) = connect(args, address).await?;
    let (gap, count) = (
        Duration::from_secs(1) / args.rate,
        (args.seconds * f64::from(args.rate)) as u32,
    );
    let (pace, mut paced) = tokio::sync::mpsc::unbounded_channel();
    std::thread::spawn(move || {
        let start = Instant::now();
        for number in 0..count + count / 5 {
            std::thread::sleep((start + gap * number).saturating_duration_since(Instant::now()));
            let _ = pace.send(number);
        }
    });
    let mut before = (Duration::ZERO, Instant::now());
    while let Some(number) = paced.recv().await {
        if number == count / 5 {
            before = (
                client.processor_time(context::current()).await?,
                Instant::now(),
            );
        }
        client.call(number.into()).await?;
    }
    let used = client.processor_time(context::current()).await? - before.0;
    Ok(Outcome::new(
        100.0 * used.div_duration_f64(before.1.elapsed()),
        path,
    ))
}
