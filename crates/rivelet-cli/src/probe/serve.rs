use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rivelet::{Connection, ErrorKind, Lease, Message, Piece, Reason, Region};

use super::budget::{Budget, Grant};
use super::{SERVICE, SMALL_ECHO, check_size, tag};
use crate::args::Listening;
use crate::network::{abort_on_error, number, unexpected};
use crate::output::note;

const BATCH: usize = 128;
const GRACE: Duration = Duration::from_secs(5);
/// The most bytes of large echoes and leases, for all clients together.
const BUDGET: usize = 256 << 20;
const PATIENCE: Duration = Duration::from_secs(30);
/// A client's replies are flushed at this many bytes, so that they cannot pile up.
const MAX_UNFLUSHED: usize = 16 << 10;
/// About what a queued message takes beside its bytes.
const MESSAGE_COST: usize = 32;

pub(crate) fn serve(args: &Listening) -> Result<()> {
    let (endpoint, listener) = args.listen(&SERVICE, args.address_target()?, GRACE)?;
    let budget = Arc::new(Budget::new(BUDGET, PATIENCE));
    while let Some(client) = listener.accept().wait()? {
        let (served, budget) = (client.clone(), budget.clone());
        if let Err(error) = thread::Builder::new().spawn(move || attend(&served, &budget)) {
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

fn attend(client: &Connection, budget: &Budget) {
    let is_closed = |error: &anyhow::Error| {
        error.downcast_ref().map(rivelet::Error::kind) == Some(ErrorKind::Closed)
    };
    // It outlives an abort, which is what frees an echo that is still queued.
    let mut share = None;
    let result = answer(client, budget, &mut share).or_else(|error| {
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

/// What a client has of the budget, until its connection ends. It can ask once, so that nobody
/// waits while holding some.
struct Share<'a> {
    _lease: Option<Lease<Piece>>,
    _grant: Grant<'a>,
}

fn answer<'a>(
    client: &Connection,
    budget: &'a Budget,
    share: &mut Option<Share<'a>>,
) -> Result<()> {
    let mut dropped = 0u64;
    let (mut max_echo, mut unflushed) = (SMALL_ECHO, 0);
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
            tag::ECHO => {
                let size = message.size();
                ensure!(size <= max_echo, "an echo of {size} bytes was not reserved");
                unflushed += size;
                message
            }
            tag::SINK => {
                dropped += 1;
                continue;
            }
            tag::SINK_MANY => {
                dropped += 1;
                drop(message);
                client.try_recv_many(&mut batch, BATCH);
                // The client sends nothing after another kind of message until that is answered.
                next = batch.pop_if(|last| last.tag() != tag::SINK_MANY);
                dropped += batch.drain(..).len() as u64;
                continue;
            }
            tag::COUNT => {
                drop(message);
                Message::new(std::mem::take(&mut dropped).to_le_bytes(), []).with_tag(tag::COUNT)
            }
            tag::RESERVE => {
                let (size, grant) = wait_for_memory(client, message, budget, share)?;
                *share = Some(Share {
                    _lease: None,
                    _grant: grant,
                });
                max_echo = max_echo.max(size);
                Message::default().with_tag(tag::RESERVE)
            }
            tag::LEND => {
                let (size, grant) = wait_for_memory(client, message, budget, share)?;
                let memory = Region::try_zeroed(size)?.into_piece();
                let lease = client.lend_mut(memory).map_err(rivelet::Error::from)?;
                let token = lease.token().to_bytes();
                *share = Some(Share {
                    _lease: Some(lease),
                    _grant: grant,
                });
                Message::from(token).with_tag(tag::LEND)
            }
            _ => return Err(unexpected(&message)),
        };
        client.send(reply).wait().map_err(rivelet::Error::from)?;
        unflushed += MESSAGE_COST;
        if unflushed >= MAX_UNFLUSHED {
            unflushed = 0;
            client.flush().wait()?;
        }
    }
}

/// Returns the size that `request` names, once the budget has it.
#[cold]
fn wait_for_memory<'a>(
    client: &Connection,
    request: Message,
    budget: &'a Budget,
    share: &Option<Share<'a>>,
) -> Result<(usize, Grant<'a>)> {
    let size = number(&request)?.try_into()?;
    drop(request);
    check_size(size, client)?;
    ensure!(share.is_none(), "a client can ask for memory only once");
    let is_there = || match client.closed().wait_timeout(Duration::ZERO) {
        None => Ok(()),
        Some(Ok(_)) => bail!("the connection closed while it waited for memory"),
        Some(Err(error)) => Err(error.into()),
    };
    Ok((size, budget.acquire(size, is_there)?))
}
