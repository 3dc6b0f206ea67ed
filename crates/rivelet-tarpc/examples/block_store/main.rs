//! The cache of an inference server as a tarpc service, and its readers in another process.
//!
//! A call answers with the token of a lease on a prompt's 500 scattered blocks, which the reader pulls.
//! Neither side keeps track of a block: each returns to its pool wherever it is dropped.
//!
//! `cargo run --example block_store`

#![expect(clippy::print_stdout, reason = "it is a program")]

#[path = "../common/mod.rs"]
mod common;
mod model;
mod reader;
mod server;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::{join_all, try_join_all};
use rivelet::{BlockPool, Endpoint};

use crate::common::ServerProcess;
use crate::model::{BLOCK, is_right};
use crate::reader::Reader;

const READS: u64 = 24;

#[tokio::main]
async fn main() -> Result<()> {
    let (endpoint, pool) = (
        Endpoint::builder().from_env()?.build()?,
        BlockPool::new(4096, BLOCK)?,
    );
    if let Some(at) = common::serve_at() {
        let listener = endpoint.listen(at)?;
        tokio::spawn(server::serve(listener.clone(), pool));
        return Ok(tokio::task::block_in_place(|| {
            common::announce_and_wait(listener.address())
        })?);
    }
    let server = ServerProcess::start("127.0.0.1:0", &[])?;
    let reader = Reader::connect(&endpoint, &server.address, &pool).await?;
    println!("connected over {}", endpoint.connections()[0].path);
    let read = async |prompt, millis| {
        let blocks = reader
            .read(prompt, Instant::now() + Duration::from_millis(millis))
            .await?;
        anyhow::Ok(is_right(prompt, &blocks))
    };

    let hurried = join_all((0..READS).map(|prompt| read(prompt, 2 * prompt))).await;
    ensure!(
        hurried.iter().flatten().all(|&is_right| is_right),
        "a byte is wrong"
    );
    let late = hurried.iter().filter(|outcome| outcome.is_err()).count();
    println!("{late} of {READS} hurried reads missed their deadlines");

    let patient = try_join_all((0..READS).map(|prompt| read(prompt, 60_000))).await?;
    ensure!(!patient.contains(&false), "a byte is wrong");
    ensure!(pool.available() == pool.capacity(), "blocks are lost");
    println!("{READS} patient ones, which want three times the pool, were all right");
    println!("{pool:?}");
    Ok(server.stop()?)
}
