//! A receiver that reads nothing must hold its sender back, and later get everything.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rivelet::{Connection, Limits, Transport};
use rivelet_harness::noise;
use serde::{Deserialize, Serialize};

use crate::Args;
use crate::pair::{Pair, builder, recv, wait};
use crate::trial::Trial;
use crate::usage::heap;

/// The second is just over a size of buffer, and so wastes the most.
const SIZES: [usize; 3] = [8, 2049, 1 << 20];

#[derive(Serialize, Deserialize)]
pub(crate) struct Figures {
    accepted: u64,
    /// By sender and receiver together, at the end of the stall.
    held: i64,
    delivered: u64,
}

/// What `docs/limits.md` says that a peer can make a side hold.
fn stated_memory(size: usize) -> usize {
    let limits = Limits::default();
    4 * (limits.window_bytes + size) + 120 * limits.window_messages
}

pub(crate) fn check(args: &Args) -> Result<()> {
    let seconds = if args.short { 3 } else { 60 };
    println!("\nA receiver that reads nothing for {seconds} s");
    let mut running = Vec::new();
    for &link in &args.link {
        for size in SIZES {
            running.push((link, size, Trial::Stall { size, seconds }.start(link)?));
        }
    }
    let mut greedy = Vec::new();
    for (link, size, trial) in running {
        let (figures, stated): (Figures, _) = (trial.finish()?, stated_memory(size) as i64);
        println!(
            "{link:<5}{size:>8} bytes: {} accepted, {} KiB held of {} allowed, then {} delivered",
            figures.accepted,
            figures.held >> 10,
            stated >> 10,
            figures.delivered,
        );
        greedy.extend((figures.held > stated).then_some((link, size)));
    }
    ensure!(greedy.is_empty(), "{greedy:?} held too much");
    Ok(())
}

fn send(connection: &Connection, size: usize, count: u64) -> Result<()> {
    for number in 0..count {
        connection
            .send(noise::bytes(number, size).to_vec())
            .wait()?;
    }
    Ok(wait!(connection.close())?)
}

pub(crate) fn trial(link: Transport, size: usize, seconds: u64) -> Result<Figures> {
    let (near, far) = Pair::new(builder(link))?.connect()?;
    let limits = near.limits();
    let window = (limits.window_bytes.div_ceil(size)).min(limits.window_messages) as u64;
    let count = 5 * window;
    noise::bytes(0, 0);
    let before = heap();
    let sender = thread::spawn({
        let near = near.clone();
        move || send(&near, size, count)
    });

    let (start, accepted) = (Instant::now(), || near.stats().traffic.messages_sent);
    while start.elapsed().as_secs() < seconds || accepted() < window {
        ensure!(
            start.elapsed().as_secs() < seconds + 60,
            "the window never filled"
        );
        thread::sleep(Duration::from_secs(1));
        wait!(near.ping())?;
    }
    let (accepted, held) = (accepted(), heap() - before);
    ensure!(accepted == window, "{accepted} were accepted, not {window}");

    for number in 0..count {
        let message = recv(&far)?;
        ensure!(
            message.payload() == noise::bytes(number, size),
            "{number} was changed"
        );
    }
    ensure!(wait!(far.recv())?.is_none(), "too many messages came");
    sender.join().expect("a panic aborts")?;
    Ok(Figures {
        accepted,
        held,
        delivered: far.stats().traffic.messages_received,
    })
}
