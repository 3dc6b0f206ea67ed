//! A tarpc service in one process, and its client in another.
//!
//! `cargo run --example echo`

#![expect(clippy::print_stdout, reason = "it is a program")]

mod common;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use rivelet::Endpoint;
use tarpc::context::{self, Context};
use tarpc::server::{BaseChannel, Channel};

use crate::common::ServerProcess;

const CALLS: usize = 1000;

#[tarpc::service]
trait Echo {
    async fn echo(text: String) -> String;
}

#[derive(Clone)]
struct Server;

impl Echo for Server {
    async fn echo(self, _: Context, text: String) -> String {
        text
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let endpoint = Endpoint::builder().from_env()?.build()?;
    if let Some(at) = common::serve_at() {
        return serve(&endpoint, &at).await;
    }
    let server = ServerProcess::start("127.0.0.1:0", &[])?;
    let transport = rivelet_tarpc::connect(&endpoint, &server.address).await?;
    println!("connected over {}", transport.connection().path());
    let client = EchoClient::new(Default::default(), transport).spawn();

    let texts = Vec::from_iter((0..CALLS).map(|number| format!("{number} ").repeat(number)));
    let calls = texts
        .iter()
        .map(|text| client.echo(context::current(), text.clone()));
    ensure!(try_join_all(calls).await? == texts, "an echo was changed");
    println!("{CALLS} calls at once all came back unchanged");
    Ok(server.stop()?)
}

async fn serve(endpoint: &Endpoint, at: &str) -> Result<()> {
    let mut incoming = rivelet_tarpc::listen(endpoint, at)?;
    let address = incoming.listener().address().clone();
    tokio::spawn(async move {
        while let Some(Ok(transport)) = incoming.next().await {
            let calls = BaseChannel::with_defaults(transport).execute(Server.serve());
            tokio::spawn(calls.for_each_concurrent(None, |call| call));
        }
    });
    Ok(tokio::task::spawn_blocking(move || common::announce_and_wait(&address)).await??)
}
