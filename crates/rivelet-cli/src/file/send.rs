use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rivelet::{Connection, Lease, Message};
use serde_json::json;

use super::source::Source;
use super::{CHUNK, SERVICE, WINDOW, tag};
use crate::args::Send;
use crate::network::{abort_on_error, expect, hang_up};
use crate::output::Report;
use crate::units::{byte_rate, significant};

/// How long a sender that has failed waits for the chunks that are on their way.
const DRAIN_TIME: Duration = Duration::from_secs(5);

pub(crate) fn send(args: &Send) -> Result<Report> {
    let mut source = Source::open(&args.file)?;
    let (_endpoint, receiver) = args.peer.connect(&SERVICE)?;

    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let bar = ProgressBar::new(source.size().unwrap_or(0))
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let start = Instant::now();
    // The leases outlive an abort, so that the receiver hears its reason and not that they ended.
    let mut lent = VecDeque::new();
    let sent = lend_chunks(&receiver, &mut source, &mut lent, &bar);
    if sent.is_err() {
        drain(&receiver, lent.len());
    }
    let bytes = abort_on_error(&receiver, sent)?;
    let seconds = start.elapsed().as_secs_f64();
    hang_up(&receiver);

    Ok(Report::of(
        &receiver,
        format!(
            "{bytes} bytes sent, checked and stored in {} s, {}",
            significant(seconds),
            byte_rate(bytes as f64 / seconds)
        ),
        json!({"bytes": bytes, "seconds": seconds}),
    ))
}

/// Lets the pulls of `chunks` finish. An abort that cuts one short cannot carry its reason.
fn drain(receiver: &Connection, chunks: usize) {
    let deadline = Instant::now() + DRAIN_TIME;
    for _ in 0..chunks {
        let left = deadline.saturating_duration_since(Instant::now());
        if !matches!(receiver.recv().wait_timeout(left), Some(Ok(Some(_)))) {
            return;
        }
    }
}

fn lend_chunks(
    receiver: &Connection,
    source: &mut Source,
    lent: &mut VecDeque<Lease<Vec<u8>>>,
    bar: &ProgressBar,
) -> Result<u64> {
    loop {
        let mut chunk = if lent.len() < WINDOW {
            Vec::with_capacity(CHUNK)
        } else {
            expect(receiver, tag::PULLED)?;
            let oldest = lent.pop_front().expect("the window is full");
            oldest.reclaim(Duration::from_secs(60)).wait()?
        };
        source.read(&mut chunk)?;
        if chunk.is_empty() {
            break;
        }
        bar.inc(chunk.len() as u64);
        let token = lent.push_back_mut(receiver.lend(chunk)?).token().to_bytes();
        receiver
            .send(Message::from(token).with_tag(tag::CHUNK))
            .wait()?;
    }

    let (total, hash) = source.summary();
    receiver
        .send(Message::new(total.to_le_bytes(), hash.to_le_bytes()).with_tag(tag::END))
        .wait()?;
    // Meanwhile the receiver pulls the last chunks, and syncs.
    source.confirm()?;
    receiver
        .send(Message::default().with_tag(tag::COMMIT))
        .wait()?;
    for _ in 0..lent.len() {
        expect(receiver, tag::PULLED)?;
    }
    expect(receiver, tag::STORED)?;
    Ok(total)
}
