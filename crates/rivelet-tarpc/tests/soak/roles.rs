//! The processes of the soak. Each ends when its standard input does, and then checks its pool.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rivelet::{BlockPool, Endpoint};
use tarpc::client::RpcError;

use crate::model::{BLOCK, is_right};
use crate::reader::Reader;
use crate::server;

const PATIENCE: Duration = Duration::from_secs(60);
/// The deadline of a request that is not hurried.
const AMPLE: Duration = Duration::from_secs(2);

fn say(line: impl std::fmt::Display) {
    // The parent has gone if it fails.
    let _ = writeln!(std::io::stdout(), "{line}");
}

async fn input_ends() {
    let read = || std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    tokio::task::spawn_blocking(read).await.unwrap().unwrap();
}

async fn eventually(what: &str, holds: impl Fn() -> bool) -> Result<()> {
    let start = Instant::now();
    while !holds() {
        ensure!(start.elapsed() < PATIENCE, "{what} never happened");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

pub(crate) async fn play(role: &str, at: &str) -> Result<()> {
    let endpoint = Endpoint::builder().from_env()?.build()?;
    let pool = BlockPool::new(if role == "owner" { 4096 } else { 1000 }, BLOCK)?;
    if role == "owner" {
        let listener = endpoint.listen(at)?;
        say(listener.local_addr());
        tokio::select! {
            ended = server::serve(listener, pool.clone()) => ended?,
            () = input_ends() => {}
        }
    } else {
        tokio::select! {
            failed = read_for_ever(&endpoint, at, &pool) => failed?,
            () = input_ends() => {}
        }
    }
    // The endpoint is not shut down, which would end its leases.
    eventually("the return of every block", || {
        pool.available() == pool.capacity()
    })
    .await?;
    eventually("the end of every lease and transfer", || {
        let stats = endpoint.stats();
        (stats.leases, stats.transfers, stats.parked_bytes) == (0, 0, 0)
    })
    .await
}

/// It hurries as many requests as it takes for a third to be late. Half of those are dropped, and the
/// others have a deadline.
async fn read_for_ever(endpoint: &Endpoint, at: &str, pool: &BlockPool) -> Result<()> {
    let (mut usual, mut whole, mut late) = (Duration::from_millis(10), 0, 0);
    loop {
        let Ok(reader) = Reader::connect(endpoint, at, pool).await else {
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        loop {
            let mut limits = [AMPLE, PATIENCE];
            if 2 * late <= whole {
                limits[fastrand::usize(..2)] = usual.mul_f64(fastrand::f64());
            }
            let (prompt, start) = (fastrand::u64(..6), Instant::now());
            match tokio::time::timeout(limits[1], reader.read(prompt, start + limits[0])).await {
                Ok(Ok(blocks)) => {
                    (usual, whole) = (start.elapsed().min(2 * usual), whole + 1);
                    say(if is_right(prompt, &blocks) {
                        "whole"
                    } else {
                        "wrong"
                    });
                }
                Ok(Err(error))
                    if start.elapsed() < limits[0]
                        || matches!(error.downcast_ref(), Some(RpcError::Shutdown)) =>
                {
                    break say("cut");
                }
                Ok(Err(_)) | Err(_) => {
                    ensure!(start.elapsed() < PATIENCE, "a request hangs");
                    late += 1;
                    say("late");
                }
            }
        }
    }
}
