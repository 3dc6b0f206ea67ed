use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rivelet::{Connection, Message};
use serde_json::json;
use xxhash_rust::xxh3::Xxh3;

use super::{CHUNK, SERVICE, tag};
use crate::args::Send;
use crate::network::{abort_on_error, expect, hang_up};
use crate::output::Report;

/// How many chunks are lent at once.
const WINDOW: usize = 8;

pub(crate) fn send(args: &Send) -> Result<Report> {
    let unreadable = || format!("cannot read {:?}", args.file);
    let file = File::open(&args.file).with_context(unreadable)?;
    let metadata = file.metadata().with_context(unreadable)?;
    ensure!(!metadata.is_dir(), "{}: it is a directory", unreadable());
    let (_endpoint, receiver) = args.peer.connect(&SERVICE)?;

    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let bar = ProgressBar::new(metadata.len())
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let mut source = bar.wrap_read(file);
    let start = Instant::now();
    let read = |buffer: &mut Vec<u8>| -> io::Result<usize> {
        source.by_ref().take(CHUNK as u64).read_to_end(buffer)
    };
    let bytes = abort_on_error(&receiver, lend_chunks(&receiver, read, &unreadable))?;
    let seconds = start.elapsed().as_secs_f64();
    hang_up(&receiver);

    let (path, speed) = (receiver.path(), bytes as f64 / seconds / f64::from(1 << 20));
    Ok(Report {
        text: format!(
            "path: {path}\n{bytes} bytes sent, checked and stored in {seconds:.2} s, {speed:.0} MiB a second"
        ),
        json: json!({"transport": path.transport().name(), "path": path.to_string(), "bytes": bytes, "seconds": seconds}),
    })
}

fn lend_chunks(
    receiver: &Connection,
    mut read: impl FnMut(&mut Vec<u8>) -> io::Result<usize>,
    unreadable: &dyn Fn() -> String,
) -> Result<u64> {
    let (mut hash, mut total) = (Xxh3::new(), 0u64);
    let mut lent = VecDeque::new();
    let mut buffer = Vec::with_capacity(CHUNK);
    while let len @ 1.. = read(&mut buffer).with_context(unreadable)? as u64 {
        hash.update(&buffer);
        total += len;
        let lease = receiver.lend(buffer)?;
        receiver
            .send(Message::from(lease.token().to_bytes()).with_tag(tag::CHUNK))
            .wait()?;
        lent.push_back(lease);

        buffer = if lent.len() < WINDOW {
            Vec::with_capacity(CHUNK)
        } else {
            expect(receiver, tag::PULLED)?;
            lent.pop_front()
                .expect("the window is full")
                .reclaim(Duration::from_secs(60))
                .wait()?
        };
        buffer.clear();
    }
    receiver
        .send(Message::new(total.to_le_bytes(), hash.digest128().to_le_bytes()).with_tag(tag::END))
        .wait()?;
    for _ in &lent {
        expect(receiver, tag::PULLED)?;
    }
    expect(receiver, tag::STORED)?;
    Ok(total)
}
