//! quinn with its default settings, on one stream that stays open.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use quinn::{ClientConfig, Connection, Endpoint, ServerConfig};

use crate::timing::Timer;
use crate::{Args, Outcome, Workload, tls};

const MIB: usize = 1 << 20;

pub(crate) async fn serve(args: &Args, at: &str) -> Result<()> {
    let (certificate, key) = tls::self_signed()?;
    let config = ServerConfig::with_single_cert(vec![certificate.clone()], key)?;
    let endpoint = Endpoint::server(config, at.parse()?)?;
    tls::announce(args, endpoint.local_addr()?, &certificate)?;

    let client = endpoint.accept().await.context("it closed")?.await?;
    loop {
        let (mut answers, mut requests) = client.accept_bi().await?;
        let (mut count, mut chunks) = (0, [const { Bytes::new() }; 64]);
        while let Some(filled) = requests.read_chunks(&mut chunks).await? {
            match args.workload {
                Workload::QuicLatency => answers.write_all_chunks(&mut chunks[..filled]).await?,
                _ => count += chunks[..filled].iter().map(Bytes::len).sum::<usize>() as u64,
            }
        }
        answers.write_all(&count.to_le_bytes()).await?;
    }
}

async fn connect(address: &str) -> Result<Connection> {
    let (address, roots) = tls::parse(address)?;
    let config = ClientConfig::with_root_certificates(roots)?;
    let endpoint = Endpoint::client("127.0.0.1:0".parse()?)?;
    Ok(endpoint.connect_with(config, address, tls::NAME)?.await?)
}

fn outcome(figure: f64) -> Outcome {
    Outcome::new(figure, "quic")
}

pub(crate) async fn latency(args: &Args, address: &str) -> Result<Outcome> {
    let (mut requests, mut answers) = connect(address).await?.open_bi().await?;
    let (mut timer, mut answer) = (Timer::new(args.time()), [0; 8]);
    loop {
        requests.write_all(b"8 bytes.").await?;
        answers.read_exact(&mut answer).await?;
        ensure!(&answer == b"8 bytes.", "the echo was changed");
        if let Some(mean) = timer.count(1) {
            return Ok(outcome(mean));
        }
    }
}

/// Counts what the server says that it received. The first, short stream warms up.
pub(crate) async fn bandwidth(args: &Args, address: &str) -> Result<Outcome> {
    let (server, payload) = (connect(address).await?, Bytes::from(vec![0xa5; MIB]));
    let mut rate = 0.0;
    for time in [args.time() / 10, args.time()] {
        let (mut requests, mut answers) = server.open_bi().await?;
        let (start, mut count) = (Instant::now(), [0; 8]);
        while start.elapsed() < time {
            requests.write_chunk(payload.clone()).await?;
        }
        requests.finish()?;
        answers.read_exact(&mut count).await?;
        rate = u64::from_le_bytes(count) as f64 / MIB as f64 / start.elapsed().as_secs_f64();
    }
    Ok(outcome(rate))
}
