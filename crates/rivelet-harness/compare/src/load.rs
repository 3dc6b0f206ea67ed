//! Callers that each make one call after another, as spawned tasks.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;

use crate::{Args, Outcome};

pub(crate) trait Caller: Send + 'static {
    /// Makes a call, and checks its answer.
    fn call(&mut self, number: u64) -> impl Future<Output = Result<()>> + Send;
}

/// The nanoseconds of the calls that end between the two times.
async fn keep_calling(
    mut caller: impl Caller,
    from: Instant,
    until: Instant,
) -> Result<Histogram<u32>> {
    let (mut times, mut start) = (Histogram::new(2)?, Instant::now());
    for number in 0.. {
        caller.call(number).await?;
        let now = Instant::now();
        let time = now - std::mem::replace(&mut start, now);
        if now >= from {
            times.record(time.as_nanos() as u64)?;
        }
        if now >= until {
            break;
        }
    }
    Ok(times)
}

/// Calls a second, and their 99th percentile. A fifth as long again goes first, to warm up.
pub(crate) async fn measure(
    args: &Args,
    callers: Vec<impl Caller>,
    path: String,
) -> Result<Outcome> {
    let from = Instant::now() + args.time() / 5;
    let start = |caller| tokio::spawn(keep_calling(caller, from, from + args.time()));
    let mut all = Histogram::<u32>::new(2)?;
    for times in try_join_all(callers.into_iter().map(start)).await? {
        all.add(times?)?;
    }
    let p99 = Duration::from_nanos(all.value_at_quantile(0.99));
    Ok(Outcome {
        p99_us: Some(p99.as_secs_f64() * 1e6),
        ..Outcome::new(all.len() as f64 / from.elapsed().as_secs_f64(), path)
    })
}
