//! Listening and connecting, on rivelet with its default settings and on tokio's TCP.

use anyhow::{Context, Result, ensure};
use rivelet::{Connection, Endpoint, Listener};
use tokio::net::{TcpListener, TcpStream};

use crate::Args;

/// The benchmark sets only the transports, the secret and whether the network is trusted.
pub(crate) fn endpoint() -> Result<Endpoint> {
    Ok(Endpoint::builder().from_env()?.build()?)
}

pub(crate) fn listen(args: &Args, at: &str) -> Result<Listener> {
    let listener = endpoint()?.listen(at)?;
    args.announce(&listener.address().dial_points()[0])?;
    Ok(listener)
}

pub(crate) fn accept_one(args: &Args, at: &str) -> Result<Connection> {
    (listen(args, at)?.accept().wait()?).context("the listener has closed")
}

/// `count` connections of one endpoint, and the path that they all took.
pub(crate) async fn connect_many(address: &str, count: usize) -> Result<(Vec<Connection>, String)> {
    let (endpoint, mut connections) = (endpoint()?, Vec::new());
    for _ in 0..count {
        connections.push(endpoint.connect(address).await?);
    }
    let mut paths = Vec::from_iter(connections.iter().map(|each| each.path().to_string()));
    paths.dedup();
    ensure!(paths.len() == 1, "the connections differ: {paths:?}");
    Ok((connections, paths.remove(0)))
}

pub(crate) async fn listen_tcp(args: &Args, at: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(at).await?;
    args.announce(listener.local_addr()?)?;
    Ok(listener)
}

pub(crate) async fn accept_tcp(listener: &TcpListener) -> std::io::Result<TcpStream> {
    let (stream, _) = listener.accept().await?;
    stream.set_nodelay(true).map(|()| stream)
}

pub(crate) async fn connect_tcp(address: &str) -> std::io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true).map(|()| stream)
}

/// What a client on tokio's TCP gives as its path.
pub(crate) const TCP: &str = "tokio";
