//! Ten times the peers, spans, bytes or waiters must cost about ten times the time and memory.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rivelet::{BlockPool, Frozen, LeaseEnd, Region, Span, Transport};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::pair::{Pair, builder, recv, wait};
use crate::trial::Trial;
use crate::usage::peak_resident;
use crate::{Args, cancel, crowd};

/// The smaller case fits the processor's caches better. Quadratic work would give about 100.
const MAX_RATIO: f64 = 15.0;
const BLOCKS: &str = "blocks";
const MAX_RATIO_OF_BLOCKS: f64 = 11.0;
const BLOCK: usize = 32 << 10;
/// The best of these counts, since noise only ever adds.
const REPEATS: usize = 7;
const SPAN_LEN: usize = 256;

#[derive(Serialize, Deserialize)]
pub(crate) struct Cost {
    time: Duration,
    memory: i64,
}

pub(crate) fn check(args: &Args) -> Result<()> {
    println!("\nTen times the work");
    let mut steep = Vec::new();
    for &link in &args.link {
        let peers = |peers| {
            let figures: crowd::Figures = Trial::Crowd { peers, idle: false }.run(link)?;
            let (time, memory) = (figures.time, figures.after.heap - figures.before.heap);
            Ok(Cost { time, memory })
        };
        let rows: [(_, _, &dyn Fn(usize) -> Result<Cost>); 6] = [
            (BLOCKS, 100_000, &|count| Trial::Blocks { count }.run(link)),
            ("peers", crowd::size(link), &peers),
            ("spans", 100_000, &|count| Trial::Spans { count }.run(link)),
            ("dropped pulls", 100_000, &|count| {
                Trial::Pulls { count }.run(link)
            }),
            ("waiters", 100_000, &|count| {
                Trial::Waiters { count }.run(link)
            }),
            ("bytes", 60_000_000, &|size| {
                Trial::Message { size }.run(link)
            }),
        ];
        for (what, most, cost) in rows {
            let (small, large) = (cost(most / 10)?, cost(most)?);
            let time = large.time.div_duration_f64(small.time);
            let memory = large.memory as f64 / small.memory as f64;
            println!(
                "{link:<5}{:>8} -> {most:<9}{what}: time {:.1?} -> {:.1?} ({time:.1}x), memory {} -> {} KiB ({memory:.1}x)",
                most / 10,
                small.time,
                large.time,
                small.memory >> 10,
                large.memory >> 10,
            );
            let bound = if what == BLOCKS {
                MAX_RATIO_OF_BLOCKS
            } else {
                MAX_RATIO
            };
            steep.extend(
                (time.max(memory) > bound)
                    .then(|| format!("{what} on {link} is over {bound} times")),
            );
        }
    }
    ensure!(steep.is_empty(), "{}", steep.join("; "));
    Ok(())
}

/// `once` returns how long its timed part took. The memory is the rise of the resident peak.
fn best_of(mut once: impl FnMut() -> Result<Duration>) -> Result<Cost> {
    let (before, mut time) = (peak_resident()?, Duration::MAX);
    for _ in 0..REPEATS {
        time = time.min(once()?);
    }
    let memory = peak_resident()? - before;
    Ok(Cost { time, memory })
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

/// Lends a list of pieces, pulls each into the opposite place of another list, and reclaims them.
pub(crate) fn spans(link: Transport, count: usize) -> Result<Cost> {
    let pair = Pair::new(builder(link))?;
    let (_near, far) = pair.connect()?;
    let bytes = random_bytes(count * SPAN_LEN);
    let mut source = Region::new(bytes.clone()).split(SPAN_LEN);
    let mut target = Region::new(vec![1u8; bytes.len()]).split(SPAN_LEN);
    let cost = best_of(|| {
        let start = Instant::now();
        let lease = far.lend(std::mem::take(&mut source))?;
        let offsets = (0..count as u64).map(|at| at * SPAN_LEN as u64);
        let spans = (offsets.clone().zip(offsets.rev()))
            .map(|(remote, local)| Span::new(remote, local, SPAN_LEN as u64));
        let mut pull = (pair.client).pull_into(lease.token(), std::mem::take(&mut target), spans);
        target = wait!(pull)?;
        source = wait!(lease.reclaim(crate::PATIENCE))?;
        Ok(start.elapsed())
    })?;
    let mut pieces = target.iter().rev().zip(bytes.chunks(SPAN_LEN));
    ensure!(
        pieces.all(|(piece, bytes)| piece.bytes().is_ok_and(|pulled| pulled == bytes)),
        "a span has the wrong bytes"
    );
    Ok(cost)
}

/// Takes blocks on both sides, lends one side's, pulls them, and frees them all.
pub(crate) fn blocks(link: Transport, count: usize) -> Result<Cost> {
    let pair = Pair::new(builder(link))?;
    let (_near, far) = pair.connect()?;
    let (owner, reader) = (BlockPool::new(count, BLOCK)?, BlockPool::new(count, BLOCK)?);
    best_of(|| {
        let start = Instant::now();
        let token = far.lend(owner.take(count).wait()?)?.detach(Duration::MAX);
        let mut pull =
            (pair.client).pull_into(&token, reader.take(count).wait()?, [Span::whole(&token)]);
        drop(wait!(pull)?);
        wait!(pair.client.release(&token))?;
        while owner.available() + reader.available() < 2 * count {
            ensure!(start.elapsed() < crate::PATIENCE, "blocks are lost");
            std::thread::yield_now();
        }
        Ok(start.elapsed())
    })
}

pub(crate) fn message(link: Transport, size: usize) -> Result<Cost> {
    let (near, far) = Pair::new(builder(link))?.connect()?;
    let payload = rivelet::Buffer::try_from(Frozen::from(random_bytes(size)))?;
    best_of(|| {
        let start = Instant::now();
        wait!(near.send(payload.clone()))?;
        let (message, time) = (recv(&far)?, start.elapsed());
        ensure!(*message.payload() == *payload, "the message was changed");
        Ok(time)
    })
}

/// Gives up pulls that are all still queued. Their owner is frozen, or its answers would be timed too.
pub(crate) fn pulls(link: Transport, count: usize) -> Result<Cost> {
    let endpoint = builder(link).build()?;
    let (owner, connection, token) = cancel::start_lender(&endpoint, link)?;
    let pull = |count| {
        let spans = (0..count).map(|at| Span::new(0, at, 1));
        endpoint.pull_into(&token, vec![0u8; 64], spans)
    };
    let cost = best_of(|| {
        owner.signal(Signal::STOP)?;
        let queued = Vec::from_iter((0..count).map(|_| pull(64)));
        let start = Instant::now();
        drop(queued);
        let time = start.elapsed();
        owner.signal(Signal::CONT)?;
        wait!(pull(1))?;
        Ok(time)
    })?;
    wait!(connection.close())?;
    owner.finish::<()>().map(|()| cost)
}

/// Ends as many leases as there are waiters for that.
pub(crate) fn waiters(link: Transport, count: usize) -> Result<Cost> {
    let endpoint = builder(link).spin(Duration::ZERO).build()?;
    best_of(|| {
        let leases = (0..count).map(|_| endpoint.lend(vec![0u8]));
        let leases = leases.collect::<Result<Vec<_>, _>>()?;
        let mut waiters = Vec::from_iter(leases.iter().map(|lease| lease.ended()));
        for waiter in &mut waiters {
            let polled = Pin::new(waiter).poll(&mut Context::from_waker(Waker::noop()));
            ensure!(polled.is_pending(), "a lease ended too soon");
        }
        let start = Instant::now();
        drop(leases);
        let mut ends = waiters.into_iter().map(|waiter| waiter.wait());
        ensure!(
            ends.all(|end| end == LeaseEnd::Withdrawn),
            "a lease ended for another reason"
        );
        Ok(start.elapsed())
    })
}
