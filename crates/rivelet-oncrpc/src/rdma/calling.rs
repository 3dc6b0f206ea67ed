//! A requester on RDMA.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rivelet_core::Pool;
use rivelet_rpcrdma::{Body, Chunks, Credits, PrivateData};
use rivelet_verbs::{Completion, Domain, Kind, PairOptions, RemoteKey, Route};

use super::exposure::{Exposure, Pinned};
use super::offer::{Echo, Landing, Offer, Thresholds};
use super::{BATCH, Channel, POOL_SIZE, private_data, received};
use crate::link::{Answers, Calling, Link};
use crate::message::MAX_ITEMS;
use crate::{Builder, Error, Request, replies};

/// Its arguments, its results and its reply.
const MAX_CHUNKS: usize = 2 * MAX_ITEMS + 1;
/// Receives beyond one for each credit, for messages that answer no call.
const SPARE_RECEIVES: u32 = 2;

pub(crate) fn dial(
    settings: &Builder,
    address: SocketAddr,
    timeout: Duration,
) -> Result<Box<dyn Calling>, Error> {
    let start = Instant::now();
    let route = Route::resolve(address, timeout)?;
    // A domain of its own keeps other connections' peers from its keys (§8.1.1).
    let domain = Domain::new(&route.device()?)?;
    let has_windows = settings.windows && domain.limits().has_windows;
    let options = PairOptions::reliable()
        .port(route.port())
        .max_grants(settings.credits * MAX_CHUNKS as u32);
    let mut channel = Channel::new(
        &domain,
        options,
        settings,
        settings.credits + SPARE_RECEIVES,
        Pool::new(POOL_SIZE),
    )?;
    let ours = private_data(settings, has_windows);
    let theirs = PrivateData::find(&channel.pair().dial(
        route,
        &ours.encode(),
        timeout.saturating_sub(start.elapsed()),
    )?);
    Ok(Box::new(Caller {
        channel,
        inline: Thresholds {
            call: ours.threshold_to(theirs),
            reply: theirs.threshold_to(ours),
        },
        max_message: settings.max_message,
        has_windows,
        credits: Credits::new(settings.credits),
        open: HashMap::new(),
        revoking: Vec::new(),
    }))
}

struct Open {
    offered: Chunks,
    landing: Landing,
    exposure: Exposure,
    /// What came of it. It is handed on once the exposure has ended.
    outcome: Option<Result<Echo, Error>>,
}

struct Caller {
    channel: Channel,
    inline: Thresholds,
    max_message: usize,
    has_windows: bool,
    credits: Credits,
    open: HashMap<u32, Open>,
    revoking: Vec<RemoteKey>,
}

impl Caller {
    fn handle_message(&mut self, message: &[u8], answers: &mut Answers) -> Result<(), Error> {
        let call_of = |reply: rivelet_rpcrdma::View<'_>| {
            self.open
                .get(&reply.xid())
                .is_some_and(|call| call.outcome.is_none())
        };
        let Some(reply) = replies::screen(message).filter(|&reply| call_of(reply)) else {
            answers.dropped += 1;
            return Ok(());
        };
        self.credits.handle_reply(reply.credit());
        let call = self.open.get_mut(&reply.xid()).expect("it was just found");
        call.outcome = Some(replies::check(&reply, &call.offered).and_then(|()| Echo::new(&reply)));
        self.revoking.extend(call.exposure.close()?);
        self.settle(reply.xid(), answers);
        Ok(())
    }

    fn settle(&mut self, xid: u32, answers: &mut Answers) {
        if self
            .open
            .get(&xid)
            .is_some_and(|call| call.exposure.windows == 0 && call.outcome.is_some())
            && let Some(Open {
                landing,
                outcome: Some(outcome),
                ..
            }) = self.open.remove(&xid)
        {
            answers
                .finished
                .push((xid, outcome.and_then(|echo| landing.assemble(xid, echo))));
        }
    }

    fn submit(&mut self) {
        let mut pair = self.channel.pair();
        while self
            .revoking
            .pop_if(|key| pair.revoke(*key).is_ok())
            .is_some()
        {}
        pair.submit();
    }
}

impl Link for Caller {
    fn fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }

    fn wake(&mut self) {
        self.channel.queue.poll_connections();
    }

    fn arm(&mut self) -> bool {
        self.channel.queue.arm()
    }
}

impl Calling for Caller {
    fn send(&mut self, xid: u32, request: &mut Request) -> Result<bool, Error> {
        // A call whose windows are still closing has given back its credit, but not its grants.
        if self.credits.available() == 0
            || self.open.len() >= self.credits.asked() as usize
            || !self.channel.can_send(MAX_CHUNKS)
        {
            return Ok(false);
        }
        let Offer {
            mut header,
            payload,
            memory,
            landing,
        } = Offer::new(
            xid,
            self.credits.asked(),
            request,
            self.inline,
            self.max_message,
            &self.channel.pool,
        )?;
        let pinned = memory
            .into_iter()
            .map(|memory| Pinned::new(memory, self.has_windows, &self.channel));
        let pinned = match pinned.collect::<Result<Vec<_>, _>>() {
            // Under a low locked-memory limit, calls take turns.
            Err(_) if !self.open.is_empty() => return Ok(false),
            other => other?,
        };

        let (Body::Msg(chunks) | Body::NoMsg(chunks)) = &mut header.body else {
            unreachable!("a call is no error")
        };
        let reads = chunks.reads.iter_mut().map(|read| &mut read.segment);
        let segments = reads.chain(chunks.writes.iter_mut().chain(&mut chunks.reply).flatten());
        let mut exposure = Exposure::default();
        let exposed = segments.zip(pinned).try_for_each(|(segment, pinned)| {
            let at = exposure.add(pinned, xid, &mut self.channel)?;
            (segment.handle, segment.offset) = (at.key.0, at.address);
            Ok(())
        });
        let mut call = Open {
            offered: chunks.clone(),
            landing,
            exposure,
            outcome: None,
        };
        match exposed.and_then(|()| self.channel.stage(&header, &payload, None)) {
            Ok(()) => {
                let is_spent = self.credits.try_spend();
                debug_assert!(is_spent, "a credit was available");
            }
            Err(error) if call.exposure.windows == 0 => return Err(error),
            Err(error) => {
                call.outcome = Some(Err(error));
                self.revoking.extend(call.exposure.close()?);
            }
        }
        self.open.insert(xid, call);
        self.submit();
        Ok(true)
    }

    fn poll(&mut self, answers: &mut Answers) -> Result<bool, Error> {
        let mut count = 0;
        while count < BATCH
            && let Some(Completion {
                kind,
                token,
                len,
                mut buffers,
                ..
            }) = self.channel.poll()?
        {
            count += 1;
            match (kind, buffers.pop()) {
                (Kind::Send, buffer) => self.channel.idle.extend(buffer),
                (Kind::Receive, Some(buffer)) => {
                    self.handle_message(received(&buffer, len), answers)?;
                    self.channel.repost(buffer);
                }
                (Kind::Grant, view) => {
                    drop(view);
                    self.open
                        .entry(token as u32)
                        .and_modify(|call| call.exposure.windows -= 1);
                    self.settle(token as u32, answers);
                }
                _ => return Err(Error::protocol("it wrote with an immediate")),
            }
        }
        if count > 0 {
            self.submit();
        }
        Ok(count > 0)
    }
}
