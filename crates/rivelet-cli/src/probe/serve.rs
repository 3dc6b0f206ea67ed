use std::thread;
use std::time::Duration;

use anyhow::Result;
use rivelet::{Connection, ErrorKind, Message, Reason};

use super::{SERVICE, check_size, tag};
use crate::args::Listening;
use crate::network::{abort_on_error, number, unexpected};
use crate::output::note;

const BATCH: usize = 128;
const GRACE: Duration = Duration::from_secs(5);

pub(crate) fn serve(args: &Listening) -> Result<()> {
    let (endpoint, listener) = args.listen(&SERVICE, GRACE)?;
    while let Some(client) = listener.accept().wait()? {
        let served = client.clone();
        if let Err(error) = thread::Builder::new().spawn(move || attend(&served)) {
            client.abort(Reason::new(
                0,
                &format!("the server cannot start a thread: {error}"),
            ));
        }
    }
    let report = endpoint.shutdown(GRACE).wait();
    note(format_args!(
        "stopped; connections closed: {}, cut off: {}",
        report.closed, report.failed
    ));
    Ok(())
}

fn attend(client: &Connection) {
    let is_closed = |error: &anyhow::Error| {
        error.downcast_ref().map(rivelet::Error::kind) == Some(ErrorKind::Closed)
    };
    let result = answer(client).or_else(|error| {
        if is_closed(&error) {
            Ok(())
        } else {
            Err(error)
        }
    });
    if let Err(error) = abort_on_error(client, result) {
        tracing::warn!("client {}: {error:#}", client.peer_addr());
    }
}

fn answer(client: &Connection) -> Result<()> {
    let mut dropped = 0u64;
    let mut lease = None;
    let (mut batch, mut next) = (Vec::new(), None);
    loop {
        let message = match next.take() {
            Some(message) => message,
            None => match client.recv().wait()? {
                Some(message) => message,
                None => return Ok(()),
            },
        };
        let reply = match message.tag() {
            tag::ECHO => message,
            tag::SINK => {
                dropped += 1;
                continue;
            }
            tag::SINK_MANY => {
                dropped += 1;
                client.try_recv_many(&mut batch, BATCH);
                // The client sends nothing after another kind of message until that is answered.
                next = batch.pop_if(|last| last.tag() != tag::SINK_MANY);
                dropped += batch.drain(..).len() as u64;
                continue;
            }
            tag::COUNT => {
                Message::new(std::mem::take(&mut dropped).to_le_bytes(), []).with_tag(tag::COUNT)
            }
            tag::LEND => {
                let size = number(&message)?.try_into()?;
                check_size(size, client)?;
                let lease = lease.insert(
                    client
                        .lend_mut(vec![0u8; size])
                        .map_err(rivelet::Error::from)?,
                );
                Message::from(lease.token().to_bytes()).with_tag(tag::LEND)
            }
            _ => return Err(unexpected(&message)),
        };
        client.send(reply).wait().map_err(rivelet::Error::from)?;
    }
}
