//! How long a small message is under way while its connection also carries a transfer.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rivelet::{Endpoint, Frozen, LeaseToken, Span};
use rustix::time::{ClockId, clock_gettime};

use crate::{Args, Outcome, net};

/// Large enough to fill every window and to leave the processor's caches.
const BULK: usize = 64 << 20;

/// Nanoseconds on a clock that both processes share.
fn now() -> Result<u64> {
    Ok(Duration::try_from(clock_gettime(ClockId::Monotonic))?.as_nanos() as u64)
}

/// Lends a buffer, then answers each message with how long ago it was sent.
pub(crate) async fn serve(args: &Args, at: &str) -> Result<()> {
    let client = net::listen(args, at)?.accept().await?;
    let client = client.context("the listener closed")?;
    let lease = (client.lend_mut(vec![1u8; BULK])).map_err(rivelet::Error::from)?;
    let token = lease.token().to_bytes();
    client.send(token).await.map_err(rivelet::Error::from)?;
    while let Some(message) = client.recv().await? {
        let delay = now()? - u64::from_le_bytes(message.payload().try_into()?);
        (client.send(delay.to_le_bytes()).await).map_err(rivelet::Error::from)?;
    }
    Ok(())
}

async fn push_for_ever(endpoint: Endpoint, token: LeaseToken, source: Frozen) -> Result<()> {
    loop {
        let push = endpoint.push_from(&token, source.clone(), [Span::new(0, 0, BULK as u64)]);
        push.await.map_err(rivelet::Error::from)?;
    }
}

pub(crate) async fn delay(args: &Args, address: &str) -> Result<Outcome> {
    let endpoint = net::endpoint()?;
    let server = endpoint.connect(address).await?;
    let token = LeaseToken::from_bytes(server.recv().await?.unwrap_or_default().payload())?;
    let bulk =
        (args.bulk).then(|| tokio::spawn(push_for_ever(endpoint, token, vec![2u8; BULK].into())));

    // Messages leave on a schedule, so that a slow one does not hold back those after it.
    let sender = server.clone();
    tokio::spawn(async move {
        let mut schedule = tokio::time::interval(Duration::from_millis(1));
        loop {
            schedule.tick().await;
            if sender.send(now()?.to_le_bytes()).await.is_err() {
                return anyhow::Ok(());
            }
        }
    });
    let (start, mut delays) = (Instant::now(), Vec::new());
    while start.elapsed() < args.time() {
        let answer = server.recv().await?.unwrap_or_default();
        delays.push(u64::from_le_bytes(answer.payload().try_into()?));
    }
    if let Some(ended) = bulk.filter(|bulk| bulk.is_finished()) {
        ended.await?.context("the transfer failed")?;
    }
    delays.sort_unstable();
    Ok(Outcome::new(
        delays[delays.len() * 99 / 100] as f64 / 1000.0,
        server.path().to_string(),
    ))
}
