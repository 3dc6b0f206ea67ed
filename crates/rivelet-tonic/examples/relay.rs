//! Takes plain TCP connections and passes their bytes to a rivelet listener, so that a stock gRPC
//! client can call a service on rivelet.
//!
//! `cargo run --example relay -- LISTEN TARGET`

#![expect(clippy::print_stderr, reason = "it is a program")]

use anyhow::{Result, bail};
use rivelet::{Endpoint, Target, future::Connect};
use tokio::net::{TcpListener, TcpStream};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, listen, target] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: relay LISTEN TARGET");
    };
    let target: Target = target.parse()?;
    let endpoint = Endpoint::builder().from_env()?.build()?;
    let listener = TcpListener::bind(listen).await?;
    loop {
        let (client, from) = listener.accept().await?;
        let server = endpoint.connect(target.clone());
        tokio::spawn(async move {
            if let Err(error) = relay(client, server).await {
                eprintln!("{from}: {error}");
            }
        });
    }
}

async fn relay(mut client: TcpStream, server: Connect) -> Result<()> {
    let server = server.await?;
    eprintln!("{}: relayed over {}", client.peer_addr()?, server.path());
    client.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut server.into_byte_stream()).await?;
    Ok(())
}
