use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rivelet::{Connection, Endpoint, LeaseToken, Message, Span};
use serde_json::json;
use signal_hook::consts::SIGXFSZ;
use xxhash_rust::xxh3::Xxh3;

use super::{CHUNK, SERVICE, tag};
use crate::args::Recv;
use crate::network::{abort_on_error, hang_up, number, unexpected};
use crate::output::{Report, begin_file};

pub(crate) fn recv(args: &Recv) -> Result<Report> {
    // Caught, a limit on file size fails the write in place of killing the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default()).context("cannot catch signals")?;
    let mut file = begin_file(&args.out)?;
    let (endpoint, listener) = args.listening.listen(&SERVICE, Duration::ZERO)?;
    let sender = listener
        .accept()
        .wait()?
        .context("interrupted before a file arrived")?;
    drop(listener);

    let unwritable = || format!("cannot write {:?}", args.out);
    let pulled = pull_chunks(&endpoint, &sender, |chunk| {
        file.write_all(chunk).with_context(unwritable)
    });
    let stored = pulled.and_then(|bytes| file.commit().with_context(unwritable).map(|()| bytes));
    let bytes = abort_on_error(&sender, stored)?;
    // The file is whole, whether or not the sender is still there to hear it.
    sender
        .send(Message::default().with_tag(tag::STORED))
        .wait_timeout(Duration::from_millis(500));
    hang_up(&sender);

    let path = sender.path();
    Ok(Report {
        text: format!(
            "path: {path}\n{bytes} bytes received, checked and stored in {:?}",
            args.out
        ),
        json: json!({"transport": path.transport().name(), "path": path.to_string(), "bytes": bytes}),
    })
}

fn pull_chunks(
    endpoint: &Endpoint,
    sender: &Connection,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    let (mut hash, mut total) = (Xxh3::new(), 0u64);
    let mut buffer = vec![0; CHUNK];
    loop {
        let message = sender
            .recv()
            .wait()?
            .context("the connection closed before the file was whole")?;
        match message.tag() {
            tag::CHUNK => {
                let token = LeaseToken::from_bytes(message.payload())?;
                buffer = endpoint
                    .pull_into(&token, buffer, [Span::new(0, 0, token.size())])
                    .wait()?;
                sender
                    .send(Message::default().with_tag(tag::PULLED))
                    .wait()?;
                let chunk = &buffer[..token.size() as usize];
                hash.update(chunk);
                total += token.size();
                write(chunk)?;
            }
            tag::END => {
                let is_same = number(&message)? == total
                    && message.payload() == hash.digest128().to_le_bytes();
                ensure!(
                    is_same,
                    "the file was damaged on the way: its checksum differs from the sender's"
                );
                return Ok(total);
            }
            _ => return Err(unexpected(&message)),
        }
    }
}
