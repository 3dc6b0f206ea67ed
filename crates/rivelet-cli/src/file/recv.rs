use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rivelet::future::Pull;
use rivelet::{Connection, Endpoint, LeaseToken, Listener, Message, Reason};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;
use xxhash_rust::xxh3::Xxh3;

use super::{CHUNK, SERVICE, WINDOW, tag};
use crate::args::Recv;
use crate::destination::{Destination, Target};
use crate::network::{abort_on_error, expect, hang_up, number, unexpected};
use crate::output::{self, Report};

/// What the sender has announced, in order.
enum Step {
    Chunk(Pull),
    End(Message),
    Failed(anyhow::Error),
}

pub(crate) fn recv(args: &Recv) -> Result<Report> {
    let (target, address_file) = (Target::find(&args.out)?, args.listening.address_target()?);
    let is_stream = target.is_stream();
    if let Some(data) = target.stream_id() {
        ensure!(
            address_file.as_ref().and_then(Target::stream_id) != Some(data),
            "--out and --address-file lead to the same stream"
        );
        output::keep_out_of(data);
    }
    // Caught, a limit on file size fails the write in place of killing the process.
    flag::register(SIGXFSZ, Arc::default()).context("cannot catch signals")?;
    let out = target.open()?;
    let (endpoint, listener) = args
        .listening
        .listen(&SERVICE, address_file, Duration::ZERO)?;
    let sender = listener
        .accept()
        .wait()?
        .context("interrupted before a file arrived")?;
    // The port stays open, since the sender's further rails come to it.
    thread::Builder::new()
        .spawn(move || turn_away(&listener))
        .context("cannot start a thread")?;
    if is_stream {
        // A write can block for as long as its reader likes, and a stream leaves nothing to remove.
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, Arc::new(true.into()))
                .context("cannot catch signals")?;
        }
    }

    // One thread starts each pull as soon as its token comes, while this one hashes and writes.
    let bytes = thread::scope(|scope| {
        let (announce, steps) = sync_channel(WINDOW);
        let (endpoint, sender) = (&endpoint, &sender);
        let stored = thread::Builder::new()
            .spawn_scoped(scope, move || start_pulls(endpoint, sender, &announce))
            .context("cannot start a thread")
            .and_then(|_| store(sender, steps, out));
        // An abort also ends the other thread's wait.
        abort_on_error(sender, stored)
    })?;
    // The file is whole, whether or not the sender is still there to hear it.
    sender
        .send(Message::default().with_tag(tag::STORED))
        .wait_timeout(Duration::from_millis(500));
    hang_up(&sender);

    let from = sender.peer_addr();
    let fate = if is_stream { "written to" } else { "stored in" };
    Ok(Report::of(
        &sender,
        format!(
            "{bytes} bytes received from {from}, checked and {fate} {:?}",
            args.out
        ),
        json!({"sender": from.to_string(), "sender_id": sender.peer_id().to_string(), "bytes": bytes}),
    ))
}

fn turn_away(listener: &Listener) {
    while let Ok(Some(latecomer)) = listener.accept().wait() {
        latecomer.abort(Reason::new(
            0,
            "this `rivelet recv` is already receiving a file",
        ));
    }
}

fn start_pulls(endpoint: &Endpoint, sender: &Connection, announce: &SyncSender<Step>) {
    loop {
        let step = next_step(endpoint, sender).unwrap_or_else(Step::Failed);
        let is_last = !matches!(step, Step::Chunk(_));
        if announce.send(step).is_err() || is_last {
            return;
        }
    }
}

fn next_step(endpoint: &Endpoint, sender: &Connection) -> Result<Step> {
    let message = sender
        .recv()
        .wait()?
        .context("the connection closed before the file was whole")?;
    match message.tag() {
        tag::CHUNK => {
            let token = LeaseToken::from_bytes(message.payload())?;
            ensure!(
                token.size() <= CHUNK as u64,
                "the sender offered a chunk of {} bytes, over the limit of {CHUNK}",
                token.size()
            );
            Ok(Step::Chunk(endpoint.pull(&token)))
        }
        tag::END => Ok(Step::End(message)),
        _ => Err(unexpected(&message)),
    }
}

fn store(sender: &Connection, steps: Receiver<Step>, mut out: Destination) -> Result<u64> {
    let (mut hash, mut total) = (Xxh3::new(), 0u64);
    let end = loop {
        let pull = match steps.recv()? {
            Step::Chunk(pull) => pull,
            Step::End(end) => break end,
            Step::Failed(error) => return Err(error),
        };
        // A pull that began after the connection failed says only that there is none.
        let chunk = pull.wait().map_err(|error| {
            let ending = sender.closed().wait_timeout(Duration::ZERO);
            ending.and_then(Result::err).unwrap_or(error)
        })?;
        sender
            .send(Message::default().with_tag(tag::PULLED))
            .wait()?;
        hash.update(&chunk);
        total += chunk.len() as u64;
        out.write(&chunk)?;
    };
    ensure!(
        number(&end)? == total && end.payload() == hash.digest128().to_le_bytes(),
        "the file was damaged on the way: its checksum differs from the sender's"
    );
    out.sync()?;
    expect(sender, tag::COMMIT)?;
    out.commit()?;
    Ok(total)
}
