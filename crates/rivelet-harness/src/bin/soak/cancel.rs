//! A transfer that is given up must soon return its memory, although its owner is frozen.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rivelet::{BlockPool, Connection, Endpoint, LeaseToken, Region, Span, Transport};
use rustix::process::Signal;

use crate::Args;
use crate::pair::{accept, builder, recv, wait};
use crate::trial::{Running, Trial};

const BLOCK: usize = 32 << 10;
const BLOCKS: usize = 2000;
const ROUNDS: u32 = 100;
const BOUND: Duration = Duration::from_millis(100);

pub(crate) fn check(args: &Args) -> Result<()> {
    println!(
        "\nCancelling {ROUNDS} pulls and pushes of {BLOCKS} blocks, whose owner freezes in the middle"
    );
    // There the memory comes back only once the owner wakes.
    for &link in args.link.iter().filter(|&&it| it != Transport::Ucx) {
        let longest: Duration = Trial::Cancel.run(link)?;
        println!("{link:<5}the memory was back within {longest:.1?}");
        ensure!(longest < BOUND, "that is over {BOUND:?}");
    }
    Ok(())
}

/// A process that has lent to `endpoint`, and ends once its connection is closed.
pub(crate) fn start_lender(
    endpoint: &Endpoint,
    link: Transport,
) -> Result<(Running, Connection, LeaseToken)> {
    let listener = endpoint.listen("127.0.0.1:0")?;
    let host = listener.local_addr();
    let (owner, connection) = (Trial::Lender { host }.start(link)?, accept(&listener)?);
    let token = LeaseToken::from_bytes(recv(&connection)?.payload())?;
    Ok((owner, connection, token))
}

pub(crate) fn cancel(link: Transport) -> Result<Duration> {
    let endpoint = builder(link).build()?;
    let (owner, connection, token) = start_lender(&endpoint, link)?;
    let (pool, mut longest) = (BlockPool::new(BLOCKS, BLOCK)?, Duration::ZERO);
    for round in 0..ROUNDS {
        let (blocks, all) = (pool.try_take(BLOCKS)?, [Span::whole(&token)]);
        let transfer = match round % 2 {
            0 => endpoint.pull_into(&token, blocks, all),
            _ => endpoint.push_from(&token, blocks, all),
        };
        thread::sleep(Duration::from_micros(fastrand::u64(..3000)));
        owner.signal(Signal::STOP)?;
        thread::sleep(Duration::from_millis(5));

        let start = Instant::now();
        let blocks = wait!(transfer.cancel()).map_or_else(|it| it.into_inner(), Some);
        longest = longest.max(start.elapsed());
        blocks.context("the blocks are lost")?;
        owner.signal(Signal::CONT)?;
        wait!(connection.ping())?;
    }
    wait!(connection.close())?;
    owner.finish::<()>().map(|()| longest)
}

pub(crate) fn lend(link: Transport, host: SocketAddr) -> Result<()> {
    let connection = wait!(builder(link).build()?.connect(host))?;
    let lease = connection.lend_mut(Region::zeroed(BLOCKS * BLOCK).split(BLOCK))?;
    wait!(connection.send(lease.token().to_bytes()))?;
    Ok(connection.closed().wait().map(drop)?)
}
