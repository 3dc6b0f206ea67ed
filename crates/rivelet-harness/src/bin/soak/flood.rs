//! A server under a cap on its memory reads slowly, while a crowd sends it the largest message.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rivelet::{Buffer, Limits, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::pair::{accept, builder, recv, wait};
use crate::trial::Trial;
use crate::usage::{heap, peak_resident};
use crate::{Args, PATIENCE, crowd};

/// On private writable mappings. It leaves out shared memory, and what is mapped but unusable.
const CAP: u64 = 768 << 20;
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
pub(crate) struct Figures {
    most_granted: usize,
    most_allocated: i64,
    peak_resident: i64,
    time: Duration,
}

pub(crate) fn check(args: &Args) -> Result<()> {
    let senders = if args.short { 20 } else { 1000 };
    let (size, cap) = (Limits::default().max_message >> 20, CAP >> 20);
    println!("\nSenders of {size} MiB each, and a slow reader under a cap of {cap} MiB");
    for &link in &args.link {
        // A thousand of UCX's workers would exceed the cap by themselves.
        let senders = senders.min(crowd::size(link));
        let figures: Figures = Trial::Flood { senders }.run(link)?;
        println!(
            "{link:<5}{senders:>5} senders: at most {} MiB granted, {} allocated and {} resident; all arrived in {:.0?}",
            figures.most_granted >> 20,
            figures.most_allocated >> 20,
            figures.peak_resident >> 20,
            figures.time,
        );
    }
    Ok(())
}

fn largest() -> Vec<u8> {
    let mut bytes = vec![0; Limits::default().max_message];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn allow_descriptors() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

/// It takes the first half through an inbox, and then the rest one by one, latest first.
pub(crate) fn serve(link: Transport, senders: usize) -> Result<Figures> {
    allow_descriptors()?;
    let server = builder(link).build()?;
    let listener = server.listen("127.0.0.1:0")?;
    let host = listener.local_addr();
    let crowd = Trial::Flooders { senders, host }.start(link)?;
    let (current, maximum) = (Some(CAP), Some(CAP));
    setrlimit(Resource::Data, Rlimit { current, maximum })?;

    let (start, expected) = (Instant::now(), largest());
    let mut connections = (0..senders)
        .map(|_| accept(&listener))
        .collect::<Result<Vec<_>>>()?;
    let (inbox, later) = (server.inbox(), connections.split_off(senders / 2));
    connections.iter().try_for_each(|it| inbox.add(it))?;
    let (mut most_granted, mut most_allocated) = (0, 0);
    for turn in 0..senders {
        thread::sleep(PAUSE);
        let message = if turn < connections.len() {
            let (from, message) = wait!(inbox.recv()).context("the inbox ended")?;
            inbox.remove(&from);
            message?.context("a sender closed too soon")?
        } else {
            recv(&later[senders - 1 - turn])?
        };
        ensure!(message.payload() == expected, "a message was changed");
        most_granted = most_granted.max(server.stats().receive_budget_bytes);
        most_allocated = most_allocated.max(heap());
    }
    let time = start.elapsed();
    ensure!(
        wait!(server.shutdown(PATIENCE)).failed == 0,
        "a connection failed"
    );
    crowd.finish::<()>()?;
    Ok(Figures {
        most_granted,
        most_allocated,
        peak_resident: peak_resident()?,
        time,
    })
}

pub(crate) fn send(link: Transport, senders: usize, host: SocketAddr) -> Result<()> {
    allow_descriptors()?;
    let (client, payload) = (builder(link).build()?, Buffer::from(largest()));
    let mut connections = Vec::new();
    for _ in 0..senders {
        let connection = wait!(client.connect(host))?;
        wait!(connection.send(payload.clone()))?;
        connections.push(connection);
    }
    for connection in connections {
        connection.closed().wait()?;
    }
    Ok(())
}
