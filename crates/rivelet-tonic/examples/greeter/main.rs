//! A tonic service in one process, and each kind of gRPC call to it from another.
//!
//! `cargo run --example greeter`

#![expect(clippy::print_stdout, reason = "it is a program")]

mod common;
mod service;

use anyhow::{Result, ensure};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use rivelet::Endpoint;
use rivelet_tonic::Connector;
use tonic::transport::{Channel, Server};

use crate::common::ServerProcess;
use crate::service::{GreeterClient, GreeterServer, Greeting, Host, guest};

#[tokio::main]
async fn main() -> Result<()> {
    let endpoint = Endpoint::builder().from_env()?.build()?;
    if let Some(at) = common::serve_at() {
        return serve(&endpoint, &at).await;
    }
    let server = ServerProcess::start("127.0.0.1:0", &[])?;
    let uri = format!("http://{}", server.address.dial_points()[0]);
    let channel = Channel::from_shared(uri)?
        .connect_with_connector(Connector::new(&endpoint))
        .await?;
    let mut client = GreeterClient::new(channel);
    let guests = || stream::iter(["Ada", "Alan"].map(guest));

    let one = client.greet(guest("Ada")).await?.into_inner();
    check("unary", vec![one], &["Welcome, Ada"])?;
    let endless = client.greet_repeatedly(guest("Ada")).await?.into_inner();
    check(
        "server stream",
        endless.take(3).try_collect().await?,
        &["Welcome, Ada"; 3],
    )?;
    let one = client.greet_together(guests()).await?.into_inner();
    check("client stream", vec![one], &["Welcome, Ada and Alan"])?;
    let each = client.greet_each(guests()).await?.into_inner();
    check(
        "two streams",
        each.try_collect().await?,
        &["Welcome, Ada", "Welcome, Alan"],
    )?;

    Ok(server.stop()?)
}

fn check(kind: &str, greetings: Vec<Greeting>, expected: &[&str]) -> Result<()> {
    let texts = Vec::from_iter(greetings.into_iter().map(|greeting| greeting.text));
    println!("{kind}: {texts:?}");
    ensure!(texts == expected, "that should be {expected:?}");
    Ok(())
}

async fn serve(endpoint: &Endpoint, at: &str) -> Result<()> {
    let incoming = rivelet_tonic::listen(endpoint, at)?;
    let address = incoming.listener().address().clone();
    let stop = tokio::task::spawn_blocking(move || common::announce_and_wait(&address));
    let server = Server::builder().add_service(GreeterServer::new(Host));
    Ok(server
        .serve_with_incoming_shutdown(incoming, stop.map(drop))
        .await?)
}
