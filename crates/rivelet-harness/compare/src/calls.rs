//! Echoes of up to 64 bytes, with a task for each connection on both sides.

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use rivelet::Connection;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::load::{self, Caller};
use crate::timing::processor_time;
use crate::{Args, Outcome, net};

const MAX_SIZE: usize = 64;

enum Link {
    Rivelet(Connection),
    Tcp(TcpStream),
}

struct Channel {
    link: Link,
    size: usize,
}

impl Channel {
    fn new(args: &Args, link: Link) -> Self {
        let size = args.size.clamp(8, MAX_SIZE);
        Self { link, size }
    }

    /// A message is its number, repeated.
    async fn send(&mut self, number: u64) -> Result<()> {
        let words = [number.to_le_bytes(); MAX_SIZE / 8];
        let bytes = &words.as_flattened()[..self.size];
        match &mut self.link {
            Link::Rivelet(connection) => (connection.send(bytes).await)
                .map_err(|failure| rivelet::Error::from(failure).into()),
            Link::Tcp(stream) => Ok(stream.write_all(bytes).await?),
        }
    }

    async fn recv(&mut self) -> Result<u64> {
        let size = self.size;
        let number = |bytes: &[u8]| {
            let words = bytes.as_chunks().0;
            let is_whole = bytes.len() == size && words.iter().all(|word| *word == words[0]);
            ensure!(is_whole, "a message was changed");
            Ok(u64::from_le_bytes(words[0]))
        };
        match &mut self.link {
            Link::Rivelet(connection) => {
                number(connection.recv().await?.unwrap_or_default().payload())
            }
            // With room to spare, tokio sees that the socket is drained and saves a system call.
            Link::Tcp(stream) => {
                let mut bytes = [0; 2 * MAX_SIZE];
                let len = stream.read(&mut bytes).await?;
                number(&bytes[..len])
            }
        }
    }

    async fn echo(mut self) -> Result<()> {
        loop {
            let number = self.recv().await?;
            self.send(number).await?;
        }
    }
}

impl Caller for Channel {
    async fn call(&mut self, number: u64) -> Result<()> {
        self.send(number).await?;
        ensure!(self.recv().await? == number, "the echo was changed");
        Ok(())
    }
}

pub(crate) async fn serve(args: &Args, at: &str) -> Result<()> {
    if args.tcp {
        let listener = net::listen_tcp(args, at).await?;
        loop {
            tokio::spawn(Channel::new(args, Link::Tcp(net::accept_tcp(&listener).await?)).echo());
        }
    }
    let listener = net::listen(args, at)?;
    while let Some(connection) = listener.accept().await? {
        tokio::spawn(Channel::new(args, Link::Rivelet(connection)).echo());
    }
    Ok(())
}

/// Returns the connections that will make calls. Each idle one is left with a task that waits on it.
async fn connect(args: &Args, address: &str) -> Result<(Vec<Channel>, String)> {
    let count = args.clients + args.idle;
    let (mut channels, path) = if args.tcp {
        let streams = try_join_all((0..count).map(|_| net::connect_tcp(address))).await?;
        let channels = Vec::from_iter(
            streams
                .into_iter()
                .map(|it| Channel::new(args, Link::Tcp(it))),
        );
        (channels, net::TCP.to_owned())
    } else {
        let (connections, path) = net::connect_many(address, count).await?;
        let channels = Vec::from_iter(
            connections
                .into_iter()
                .map(|it| Channel::new(args, Link::Rivelet(it))),
        );
        (channels, path)
    };
    for idle in channels.split_off(args.clients) {
        tokio::spawn(idle.echo());
    }
    Ok((channels, path))
}

pub(crate) async fn rate(args: &Args, address: &str) -> Result<Outcome> {
    let (channels, path) = connect(args, address).await?;
    load::measure(args, channels, path).await
}

pub(crate) async fn idle(args: &Args, address: &str) -> Result<Outcome> {
    let (_channels, path) = connect(args, address).await?;
    let before = processor_time();
    tokio::time::sleep(args.time()).await;
    let figure = (processor_time() - before).as_secs_f64() / args.seconds * 100.0;
    Ok(Outcome::new(figure, path))
}
