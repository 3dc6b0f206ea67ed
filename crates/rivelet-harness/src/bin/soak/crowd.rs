//! One endpoint with thousands of peers, which have been busy and are now idle.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rivelet::{Connection, Endpoint, LeaseToken, Span, Transport};
use rivelet_harness::noise;
use serde::{Deserialize, Serialize};

use crate::Args;
use crate::pair::{accept, builder, recv, wait};
use crate::trial::Trial;
use crate::usage::{Usage, processor_time};

/// Of heap, and with all of the shared memory that both ends use.
const MAX_IDLE_HEAP: i64 = 32 << 10;
const MAX_IDLE_COST: i64 = 64 << 10;
/// An endpoint for each peer would take more threads and descriptors than a process gets.
const PEERS_PER_ENDPOINT: usize = 100;
/// Each peer sends these, and is pulled from and pulls, so that every queue has had to grow.
const SIZES: [usize; 4] = [8, 4000, 8000, 70_000];
const SPANS: u64 = 1000;
/// Spare memory is given up at a heartbeat, of which this holds three.
const REST: Duration = Duration::from_millis(6500);

#[derive(Serialize, Deserialize)]
pub(crate) struct Figures {
    /// To let every peer in and talk to it twice.
    pub(crate) time: Duration,
    pub(crate) before: Usage,
    pub(crate) after: Usage,
    /// The share of one core that the idle endpoint took.
    idle_load: f64,
}

pub(crate) fn size(link: Transport) -> usize {
    if link == Transport::Ucx { 200 } else { 5000 }
}

pub(crate) fn check(args: &Args) -> Result<()> {
    println!("\nWhat an idle peer costs an endpoint that holds many");
    let mut costly = Vec::new();
    for &link in &args.link {
        let peers = size(link) / if args.short { 10 } else { 1 };
        let Figures {
            before,
            after,
            idle_load,
            ..
        } = Trial::Crowd { peers, idle: true }.run(link)?;
        let each = |total: i64| total as f64 / peers as f64;
        println!(
            "{link:<5}{peers:>5} peers, each: heap {:.1} KiB, resident {:.1} KiB, {:.1} descriptors, \
             shared memory of both ends {:.0} KiB; in all {:.1}% of a core",
            each(after.heap - before.heap) / 1024.0,
            each(after.resident - before.resident) / 1024.0,
            each((after.descriptors - before.descriptors) as i64),
            each(after.shared - before.shared) / 1024.0,
            100.0 * idle_load,
        );
        let (heap, shared) = (after.heap - before.heap, after.shared - before.shared);
        let is_cheap =
            heap <= MAX_IDLE_HEAP * peers as i64 && heap + shared <= MAX_IDLE_COST * peers as i64;
        if link != Transport::Ucx && !is_cheap {
            costly.push(link);
        }
    }
    ensure!(
        costly.is_empty(),
        "a peer on {costly:?} costs over 32 KiB of heap, or 64 KiB in all"
    );
    Ok(())
}

/// What each side does once it is connected.
fn work(endpoint: &Endpoint, connection: &Connection) -> Result<()> {
    let lent = noise::bytes(0, SPANS as usize * 8);
    let lease = connection.lend(lent.to_vec())?;
    wait!(connection.send(lease.token().to_bytes()))?;
    for size in SIZES {
        wait!(connection.send(noise::bytes(1, size)))?;
    }
    let token = LeaseToken::from_bytes(recv(connection)?.payload())?;
    let spans = (0..SPANS).map(|at| Span::new(8 * at, 8 * at, 8));
    let pulled = wait!(endpoint.pull_into(&token, vec![0; lent.len()], spans))?;
    ensure!(pulled == lent, "a pull gave the wrong bytes");
    wait!(connection.send("pulled"))?;
    for size in SIZES {
        let message = recv(connection)?;
        ensure!(
            message.payload() == noise::bytes(1, size),
            "a message was changed"
        );
    }
    recv(connection).map(drop)
}

pub(crate) fn host(link: Transport, peers: usize, idle: bool) -> Result<Figures> {
    let endpoint = builder(link).build()?;
    let listener = endpoint.listen("127.0.0.1:0")?;
    let host = listener.local_addr();
    let visitors = Trial::Visitors { peers, host }.start(link)?;
    // Its first use allocates, which is no peer's cost.
    noise::bytes(0, 0);
    let (before, start) = (Usage::now(&[&endpoint])?, Instant::now());
    let mut connections = Vec::new();
    for _ in 0..peers {
        let connection = accept(&listener)?;
        work(&endpoint, &connection)?;
        connections.push(connection);
    }
    let mut time = start.elapsed();

    let (rest, busy) = (if idle { REST } else { Duration::ZERO }, processor_time()?);
    thread::sleep(rest);
    let idle_load = (processor_time()? - busy).div_duration_f64(REST);
    let after = Usage::now(&[&endpoint])?;
    ensure!(endpoint.stats().connections == peers, "peers were lost");

    // All speak at once, and all must be answered.
    let (inbox, start) = (endpoint.inbox(), Instant::now());
    for (number, connection) in (0u32..).zip(&connections) {
        inbox.add(connection)?;
        wait!(connection.send(number.to_le_bytes()))?;
    }
    let mut answers = Vec::new();
    for _ in 0..peers {
        let message = wait!(inbox.recv()).context("the endpoint shut down")?.1?;
        let message = message.context("a peer closed too soon")?;
        answers.push(u32::from_le_bytes(message.payload().try_into()?));
    }
    time += start.elapsed();
    answers.sort_unstable();
    ensure!(
        answers.into_iter().eq(0..peers as u32),
        "an answer was wrong"
    );

    let report = wait!(endpoint.shutdown(crate::PATIENCE));
    ensure!(report.closed == peers, "not every peer closed: {report:?}");
    visitors.finish::<usize>()?;
    Ok(Figures {
        time,
        before,
        after,
        idle_load,
    })
}

/// The peers, which are in another process so that their memory does not count. Returns their number.
pub(crate) fn visit(link: Transport, peers: usize, host: SocketAddr) -> Result<usize> {
    let (mut endpoint, mut connections) = (builder(link).build()?, Vec::new());
    for number in 1..=peers {
        let connection = wait!(endpoint.connect(host))?;
        work(&endpoint, &connection)?;
        connections.push(connection);
        if number % PEERS_PER_ENDPOINT == 0 {
            endpoint = builder(link).build()?;
        }
    }
    for connection in &connections {
        wait!(connection.send(recv(connection)?))?;
    }
    for connection in &connections {
        wait!(connection.closed())?;
    }
    Ok(connections.len())
}
