//! Calls of 8 bytes each way, with a task for each connection on both sides.

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use rivelet::Connection;
use rustix::time::{ClockId, clock_gettime};
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Args, Outcome, net};

enum Channel {
    Rivelet(Connection),
    Tcp(TcpStream),
}

impl Channel {
    async fn send(&mut self, number: u64) -> Result<()> {
        match self {
            Self::Rivelet(connection) => (connection.send(number.to_le_bytes()).await)
                .map_err(|failure| rivelet::Error::from(failure).into()),
            Self::Tcp(stream) => Ok(stream.write_u64_le(number).await?),
        }
    }

    async fn recv(&mut self) -> Result<u64> {
        match self {
            Self::Rivelet(connection) => {
                let message = connection.recv().await?.unwrap_or_default();
                Ok(u64::from_le_bytes(message.payload().try_into()?))
            }
            // With room to spare, tokio sees that the socket is drained and saves a system call.
            Self::Tcp(stream) => {
                let mut bytes = [0; 16];
                let len = stream.read(&mut bytes).await?;
                Ok(u64::from_le_bytes(bytes[..len].try_into()?))
            }
        }
    }

    async fn echo(mut self) -> Result<()> {
        loop {
            let number = self.recv().await?;
            self.send(number).await?;
        }
    }

    /// Counts the calls that end between the two times.
    async fn call(mut self, from: Instant, until: Instant) -> Result<u64> {
        let mut counted = 0;
        for number in 0.. {
            self.send(number).await?;
            ensure!(self.recv().await? == number, "the echo was changed");
            match Instant::now() {
                now if now >= until => break,
                now => counted += u64::from(now >= from),
            }
        }
        Ok(counted)
    }
}

pub(crate) async fn serve(args: &Args, at: &str) -> Result<()> {
    if args.tcp {
        let listener = net::listen_tcp(args, at).await?;
        loop {
            tokio::spawn(Channel::Tcp(net::accept_tcp(&listener).await?).echo());
        }
    }
    let listener = net::listen(args, at)?;
    while let Some(connection) = listener.accept().await? {
        tokio::spawn(Channel::Rivelet(connection).echo());
    }
    Ok(())
}

/// Returns the connections that will make calls. Each idle one is left with a task that waits on it.
async fn connect(args: &Args, address: &str) -> Result<(Vec<Channel>, String)> {
    let count = args.clients + args.idle;
    let (mut channels, path) = if args.tcp {
        let streams = try_join_all((0..count).map(|_| net::connect_tcp(address))).await?;
        let channels = Vec::from_iter(streams.into_iter().map(Channel::Tcp));
        (channels, net::TCP.to_owned())
    } else {
        let (connections, path) = net::connect_many(address, count).await?;
        let channels = Vec::from_iter(connections.into_iter().map(Channel::Rivelet));
        (channels, path)
    };
    for idle in channels.split_off(args.clients) {
        tokio::spawn(idle.echo());
    }
    Ok((channels, path))
}

pub(crate) async fn rate(args: &Args, address: &str) -> Result<Outcome> {
    let (channels, path) = connect(args, address).await?;
    let from = Instant::now() + args.time() / 10;
    let start = |channel: Channel| tokio::spawn(channel.call(from, from + args.time()));
    let counts = try_join_all(channels.into_iter().map(start)).await?;
    let figure = counts.into_iter().sum::<Result<u64>>()? as f64 / args.seconds;
    Ok(Outcome { figure, path })
}

pub(crate) async fn idle(args: &Args, address: &str) -> Result<Outcome> {
    let (_channels, path) = connect(args, address).await?;
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let before = used()?;
    tokio::time::sleep(args.time()).await;
    let figure = (used()? - before).as_secs_f64() / args.seconds * 100.0;
    Ok(Outcome { figure, path })
}
