//! Connects and closes, in every way that a connection can end, must leave nothing behind.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use rivelet::{ErrorKind, Reason, Transport};
use rivelet_harness::noise;

use crate::Args;
use crate::pair::{Pair, accept, builder, recv, wait};
use crate::trial::Trial;
use crate::usage::Usage;

/// Tables keep the size of their busiest moment, and the allocator counts its caches as used. Over
/// 10,000 rounds, a leak of one allocation of the smallest size in each would be 312 KiB.
const HEAP_TOLERANCE: i64 = 256 << 10;
const RESIDENT_TOLERANCE: i64 = 4 << 20;
/// An RUDP listener cannot tell that a dial was abandoned halfway, and keeps it this long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn check(args: &Args) -> Result<()> {
    let rounds = if args.short { 300 } else { 10_000 };
    println!("\n{rounds} connects and closes, of which half are aborted: before -> after");
    let mut leaking = Vec::new();
    for &link in &args.link {
        let [before, after]: [Usage; 2] = Trial::Churn { rounds }.run(link)?;
        let both = |figure: fn(Usage) -> i64| format!("{} -> {}", figure(before), figure(after));
        println!(
            "{link:<5} heap {} KiB, resident {} KiB, descriptors {}, threads {}, shared memory {} KiB",
            both(|it| it.heap >> 10),
            both(|it| it.resident >> 10),
            both(|it| it.descriptors as i64),
            both(|it| it.threads as i64),
            both(|it| it.shared >> 10),
        );
        let is_back = counts(after) == counts(before)
            && after.heap - before.heap <= HEAP_TOLERANCE
            && after.resident - before.resident <= RESIDENT_TOLERANCE;
        leaking.extend((!is_back).then_some(link));
    }
    ensure!(leaking.is_empty(), "{leaking:?} left something behind");
    Ok(())
}

fn counts(usage: Usage) -> (usize, usize, i64) {
    (usage.descriptors, usage.threads, usage.shared)
}

pub(crate) fn trial(link: Transport, rounds: u32) -> Result<[Usage; 2]> {
    let pair = Pair::new(builder(link).connect_timeout(CONNECT_TIMEOUT))?;
    on_own_thread(|| warm_background_threads(&pair))?;
    let mut random = Rng::with_seed(0);
    let mut churn = |numbers: std::ops::Range<u32>| {
        let rounds =
            || (numbers.into_iter()).try_for_each(|number| round(&pair, link, number, &mut random));
        on_own_thread(rounds)?;
        if link == Transport::Rudp {
            thread::sleep(CONNECT_TIMEOUT);
        }
        settle(&pair)
    };
    // Tables are made on first need, which for some is rare.
    let warm_up = (rounds / 4).max(120);
    Ok([churn(0..warm_up)?, churn(warm_up..warm_up + rounds)?])
}

/// A thread that polls makes buffers on first need, and keeps them until it ends. They exceed the tolerance.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).expect("a panic aborts")
}

/// The background threads outlast the trial, and in the rounds chance decides whether one ever reads
/// bulk. Here each has to, since no caller polls the receiver.
fn warm_background_threads(pair: &Pair) -> Result<()> {
    let ((near, far), (other_near, other_far)) = (pair.connect()?, pair.connect()?);
    for (sender, _receiver) in [(near, far), (other_far, other_near)] {
        wait!(sender.send(noise::bytes(0, 1 << 20).to_vec()))?;
        wait!(sender.close())?;
    }
    Ok(())
}

/// Waits until the ends of connections have been dealt with, which takes up to two seconds.
fn settle(pair: &Pair) -> Result<Usage> {
    let endpoints = [&pair.client, &pair.server];
    let (start, mut last) = (Instant::now(), None);
    loop {
        // An abandoned dial may have been let in.
        on_own_thread(|| {
            while pair
                .listener
                .accept()
                .wait_timeout(Duration::ZERO)
                .is_some()
            {}
        });
        thread::sleep(Duration::from_millis(1100));
        let usage = Usage::now(&endpoints)?;
        let stats = endpoints.map(|endpoint| endpoint.stats());
        let is_empty = (stats.iter()).all(|it| it.connections == 0 && it.parked_bytes == 0);
        if last.replace(counts(usage)) == Some(counts(usage)) && is_empty {
            return Ok(usage);
        }
        ensure!(
            start.elapsed() < crate::PATIENCE,
            "it never settled: {stats:?}"
        );
    }
}

fn round(pair: &Pair, link: Transport, number: u32, random: &mut Rng) -> Result<()> {
    // Some rounds have an endpoint, and so a thread, of their own.
    let client = match number % 41 {
        0 => builder(link).build()?,
        _ => pair.client.clone(),
    };
    if number.is_multiple_of(10) {
        let mut abandoned = client.connect(pair.listener.address());
        abandoned.wait_timeout(Duration::from_micros(random.u64(..2000)));
    }
    let hello = number.to_le_bytes();
    let near = wait!(client.connect(pair.listener.address()).hello(hello))?;
    let far = loop {
        let far = accept(&pair.listener)?;
        if far.peer_hello() == hello {
            break far;
        }
    };

    let (small, large) = (noise::bytes(0, 100), noise::bytes(number.into(), 100_000));
    wait!(near.send(small))?;
    ensure!(recv(&far)?.payload() == small, "a message was changed");
    let lease = far.lend(large.to_vec())?;
    wait!(far.send(large.to_vec()))?;
    let pull = client.pull(lease.token());
    match number % 4 {
        0 => {
            wait!(near.close())?;
            ensure!(recv(&near)?.payload() == large, "a message was changed");
        }
        1 => drop((near, far)),
        side => {
            let (one, other) = if side == 2 { (near, far) } else { (far, near) };
            one.abort(Reason::default());
            let kind = wait!(other.closed()).map_err(|error| error.kind());
            ensure!(
                kind == Err(ErrorKind::Aborted),
                "an abort ended as {kind:?}"
            );
        }
    }
    drop(pull);
    wait!(lease.reclaim(crate::PATIENCE))?;
    Ok(())
}
