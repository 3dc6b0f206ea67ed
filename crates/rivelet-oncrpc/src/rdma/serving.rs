//! A responder on RDMA.
//!
//! A call keeps the receive that it came in until its reply is sent. So a requester that ignores its
//! credits finds no receive, and cannot make this side hold more. Its read chunks stay with the
//! requester until the receive budget has room for them.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use rivelet_core::{Buffer, Exposed, Frozen, Pool, log};
use rivelet_rpcrdma::{
    Body, CallPlan, Chunks, Header, PrivateData, Screening, Segment, Source, TransportError, grant,
    screen_call,
};
use rivelet_verbs::{
    Completion, Kind, PairOptions, Registered, RemoteAddress, RemoteKey, Request, Work,
};
use slab::Slab;

use super::placing::{Placed, place};
use super::{BATCH, Channel, private_data, received};
use crate::budget::Grant;
use crate::link::{CallKey, Link, Load, Received, Serving};
use crate::xdr::{length_before, word_at};
use crate::{Builder, Error, ErrorKind, Message, Status, memory};

pub(super) fn accept(
    request: Request,
    settings: &Builder,
    pool: Pool,
) -> Result<Box<dyn Serving>, Error> {
    if !request.allows_reads() {
        return Err(Error::protocol(
            "it allows no RDMA reads; connect with `responder_resources` of at least 1",
        ));
    }
    // A responder exposes nothing, so its connections can share a domain. But on iWARP a read's target
    // is open to the domain's peers.
    let domain = match request.shared_domain()? {
        shared if shared.limits().needs_open_read_targets => shared.sibling()?,
        shared => shared,
    };
    let mut channel = Channel::new(
        &domain,
        PairOptions::reliable().port(request.port()),
        settings,
        settings.credits,
        pool,
    )?;
    let (ours, theirs) = (
        private_data(settings, domain.limits().has_windows),
        PrivateData::find(request.private_data()),
    );
    channel.pair().accept(request, &ours.encode())?;
    Ok(Box::new(Server {
        channel,
        credits: settings.credits,
        max_message: settings.max_message,
        threshold: ours.threshold_to(theirs),
        invalidates: ours.remote_invalidation() && theirs.remote_invalidation(),
        open: Slab::new(),
        deferred: VecDeque::new(),
        admitted: None,
        fetches: 0,
        steps: VecDeque::new(),
        sending: VecDeque::new(),
        unsent: 0,
        moved: 0,
        failure: None,
    }))
}

struct Open {
    xid: u32,
    credit: u32,
    offered: Chunks,
    receive: Registered,
    fetch: Option<Fetch>,
}

/// A call whose read chunks wait for the receive budget.
struct Deferred {
    key: CallKey,
    plan: CallPlan,
    /// Where its inline bytes are in its receive.
    payload_at: usize,
}

/// A call whose read chunks are being read.
struct Fetch {
    whole: Exposed,
    reads_left: usize,
    grant: Grant,
}

/// Work that waits for room in the send queue, or for memory that can be pinned.
enum Step {
    Read(Exposed, Segment, CallKey),
    Write(Frozen, Segment),
    Send {
        header: Header,
        payload: Buffer,
        invalidate: Option<RemoteKey>,
        receive: Registered,
    },
}

struct Server {
    channel: Channel,
    credits: u32,
    max_message: usize,
    /// The longest reply that goes inline, header included.
    threshold: usize,
    invalidates: bool,
    open: Slab<Open>,
    deferred: VecDeque<Deferred>,
    /// The grant for the first deferred call, which the next poll starts to fetch.
    admitted: Option<Grant>,
    /// How many open calls have a `Fetch`.
    fetches: usize,
    steps: VecDeque<Step>,
    /// For each send that has not completed, in order, the size of the reply that is written
    /// before it. `unsent` is their sum.
    sending: VecDeque<usize>,
    unsent: usize,
    moved: u64,
    /// Why the connection must end at the next poll.
    failure: Option<Error>,
}

impl Server {
    fn handle_message(
        &mut self,
        receive: Registered,
        len: usize,
        calls: &mut Vec<Received>,
    ) -> Result<(), Error> {
        let call = match screen_call(received(&receive, len), self.max_message as u64) {
            Screening::Accept(call) => call,
            Screening::Drop => {
                self.channel.repost(receive);
                return Ok(());
            }
            Screening::Reject(rejection) => {
                log!(DEBUG, "{rejection}");
                let header = rejection.answer(self.credits);
                self.sending.push_back(0);
                self.steps.push_back(Step::Send {
                    header,
                    payload: Buffer::new(),
                    invalidate: None,
                    receive,
                });
                return Ok(());
            }
        };
        let key = self.open.vacant_key();
        let (Body::Msg(offered) | Body::NoMsg(offered)) = call.to_header().body else {
            unreachable!("an error is dropped")
        };
        if offered.reads.is_empty() {
            calls.push(Received {
                key,
                bytes: memory::copy(call.payload())?,
                grant: None,
            });
        } else {
            self.deferred.push_back(Deferred {
                key,
                plan: CallPlan::new(&call, self.max_message as u64).map_err(Error::protocol)?,
                payload_at: len - call.payload().len(),
            });
        }
        let (xid, credit) = (call.xid(), grant(call.credit(), self.credits));
        self.open.insert(Open {
            xid,
            credit,
            offered,
            receive,
            fetch: None,
        });
        Ok(())
    }

    fn start_fetching(&mut self, grant: Grant, calls: &mut Vec<Received>) {
        let Deferred {
            key,
            plan,
            payload_at,
        } = self.deferred.pop_front().expect("it asked for the grant");
        let whole = match self.channel.pool.take(plan.size() as usize) {
            Ok(piece) => piece.expose(),
            Err(error) => {
                log!(DEBUG, "{error}");
                return self.refuse(key, Status::SystemError);
            }
        };
        let (call, before) = (&mut self.open[key], self.steps.len());
        for part in plan.parts() {
            let at = part.at as usize;
            match &part.source {
                Source::Inline(range) => {
                    let message = received(&call.receive, payload_at + range.end);
                    whole
                        .copy_in(at, &message[payload_at + range.start..])
                        .expect("a pool holds host memory");
                }
                &Source::Remote(from) => self.steps.push_back(Step::Read(
                    whole.slice(at..at + from.length as usize),
                    from,
                    key,
                )),
            }
        }
        call.fetch = Some(Fetch {
            whole,
            reads_left: self.steps.len() - before,
            grant,
        });
        self.fetches += 1;
        self.settle(key, calls);
    }

    /// Hands over a call whose last chunk has been read, if it is sound.
    fn settle(&mut self, key: CallKey, calls: &mut Vec<Received>) {
        let call = &mut self.open[key];
        let Some(Fetch { whole, grant, .. }) = call.fetch.take_if(|fetch| fetch.reads_left == 0)
        else {
            return;
        };
        self.fetches -= 1;
        let whole = whole.seal().expect("every read has ended").freeze();
        let bytes = Buffer::try_from(whole).expect("a pool holds host memory");
        if word_at(&bytes, 0) != Some(call.xid) {
            self.finish(key, None);
        } else if !lengths_agree(&bytes, &call.offered) {
            self.refuse(key, Status::GarbageArguments);
        } else {
            let grant = Some(grant);
            calls.push(Received { key, bytes, grant });
        }
    }

    /// Answers a call that the server never sees.
    fn refuse(&mut self, key: CallKey, status: Status) {
        let call = &self.open[key];
        let reply = status.to_reply(call.xid);
        let placed = place(&call.offered, reply.into(), self.threshold);
        self.finish(key, placed);
    }

    /// Ends a call with its reply, or else with ERR_CHUNK.
    fn finish(&mut self, key: CallKey, placed: Option<Placed>) {
        let Open {
            xid,
            credit,
            offered,
            receive,
            ..
        } = self.open.remove(key);
        let Placed {
            body,
            payload,
            writes,
        } = placed.unwrap_or(Placed {
            body: Body::Error(TransportError::Chunk),
            payload: Buffer::new(),
            writes: Vec::new(),
        });
        // The writes share the reply's memory, which is free only after the last of them.
        let held = writes.iter().map(|(bytes, _)| bytes.len()).sum();
        self.sending.push_back(held);
        self.unsent += held;
        self.steps
            .extend(writes.into_iter().map(|(bytes, to)| Step::Write(bytes, to)));
        let reads = offered.reads.iter().map(|read| &read.segment);
        let segment = offered
            .writes
            .iter()
            .chain(&offered.reply)
            .flatten()
            .chain(reads)
            .find(|segment| segment.length > 0);
        let invalidate = segment
            .filter(|_| self.invalidates && !matches!(body, Body::Error(_)))
            .map(|segment| RemoteKey(segment.handle));
        self.steps.push_back(Step::Send {
            header: Header::new(xid, credit, body),
            payload,
            invalidate,
            receive,
        });
    }

    /// Stages steps in order, for as long as there is room.
    fn advance(&mut self) -> Result<(), Error> {
        let remote = |segment: &Segment| RemoteAddress {
            key: RemoteKey(segment.handle),
            address: segment.offset,
        };
        while self.channel.can_send(0)
            && self.channel.pair().fault().is_none()
            && let Some(step) = self.steps.pop_front()
        {
            let work = match &step {
                Step::Read(target, from, key) => self
                    .channel
                    .pin_target(target.clone())
                    .map(|target| Work::read(target, remote(from)).token(*key as u64)),
                Step::Write(bytes, to) => self
                    .channel
                    .pin_source(bytes.clone())
                    .map(|bytes| Work::write(bytes, remote(to))),
                Step::Send { .. } => {
                    let Step::Send {
                        header,
                        payload,
                        invalidate,
                        receive,
                    } = step
                    else {
                        unreachable!()
                    };
                    // A chain posts its receives first, so this one is there before the credit for it (§3.3.1).
                    self.channel.repost(receive);
                    self.channel.stage(&header, &payload, invalidate)?;
                    continue;
                }
            };
            match work {
                Ok(work) => self.channel.pair().stage(work)?,
                // Under a low locked-memory limit, chunks take turns.
                Err(_) if self.is_working() => {
                    self.steps.push_front(step);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        self.channel.pair().submit();
        Ok(())
    }

    fn is_working(&mut self) -> bool {
        self.channel.pair().send_room() < self.channel.send_depth
    }
}

/// Whether each data chunk is as long as the length word before it says, with or without padding (§4.5.2).
fn lengths_agree(call: &[u8], offered: &Chunks) -> bool {
    let mut reads = Vec::from_iter(offered.reads.iter().filter(|read| read.position > 0));
    reads.sort_by_key(|read| read.position);
    reads
        .chunk_by(|a, b| a.position == b.position)
        .all(|chunk| {
            let total: usize = chunk.iter().map(|read| read.segment.length as usize).sum();
            length_before(call, chunk[0].position as usize)
                .is_some_and(|len| len <= total && total <= len.next_multiple_of(4))
        })
}

impl Link for Server {
    fn fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }

    fn wake(&mut self) {
        self.channel.queue.poll_connections();
    }

    fn arm(&mut self) -> bool {
        self.failure.is_none() && self.admitted.is_none() && self.channel.queue.arm()
    }
}

impl Serving for Server {
    fn poll(&mut self, calls: &mut Vec<Received>) -> Result<bool, Error> {
        self.failure.take().map_or(Ok(()), Err)?;
        let mut count = 0;
        if let Some(grant) = self.admitted.take() {
            count += 1;
            self.start_fetching(grant, calls);
        }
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
                (Kind::Send, buffer) => {
                    self.channel.idle.extend(buffer);
                    self.unsent -= self.sending.pop_front().unwrap_or(0);
                }
                (Kind::Write, view) => self.moved += view.map_or(0, |view| view.len() as u64),
                (Kind::Receive, Some(buffer)) => self.handle_message(buffer, len, calls)?,
                (Kind::Read, view) => {
                    self.moved += view.map_or(0, |view| view.len() as u64);
                    let key = token as CallKey;
                    if let Some(fetch) = &mut self.open[key].fetch {
                        fetch.reads_left -= 1;
                    }
                    self.settle(key, calls);
                }
                _ => return Err(Error::protocol("it wrote with an immediate")),
            }
        }
        if count > 0 {
            self.advance()?;
        }
        Ok(count > 0)
    }

    fn admit(&mut self, grant: Grant) {
        self.admitted = Some(grant);
    }

    fn reply(&mut self, key: CallKey, reply: Message) -> Result<(), Error> {
        let len = reply.bytes.len();
        let placed = place(&self.open[key].offered, reply, self.threshold);
        let fits = placed.is_some();
        self.finish(key, placed);
        if let Err(error) = self.advance() {
            return Err(Error::new(
                ErrorKind::Disconnected,
                self.failure.insert(error),
            ));
        }
        fits.then_some(()).ok_or_else(|| {
            Error::new(
                ErrorKind::TooLarge,
                format_args!("a reply of {len} bytes outgrows the room that its call offered"),
            )
        })
    }

    fn discard(&mut self, key: CallKey) {
        self.channel.repost(self.open.remove(key).receive);
        self.channel.pair().submit();
    }

    fn load(&self) -> Load {
        let next = self.deferred.front().filter(|_| self.admitted.is_none());
        Load {
            wanted: next.map(|call| call.plan.size() as usize),
            is_receiving: self.fetches > 0,
            unsent: self.unsent,
            is_flushed: self.sending.is_empty(),
            moved: self.moved,
        }
    }
}
