//! The link on a reliable queue pair. A frame is a send. A body is read by its receiver, through a
//! window that is open for that body alone, or goes in sends if either side cannot pin it. When it is
//! encrypted it is given only TLS records, which go in sends.
//!
//! Each link has a completion queue of its own. All share the process's domain on their device.

mod choice;
mod credit;
mod incoming;
mod outgoing;
pub(crate) mod packet;
mod pinning;
mod rings;

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rivelet_core::drive::Arm;
use rivelet_proto::link_io::{
    Inbound, LinkProfile, MAX_BODY, MAX_FRAME, MAX_FRAME_WITH_BODY, OutgoingBody,
};
use rivelet_proto::{Error, ErrorKind};
use rivelet_verbs::{Completion, Domain, Fault, Kind, Mtu, PairAddress, PairOptions, Registered};

use self::incoming::Incoming;
use self::outgoing::Outgoing;
use self::packet::Packet;
use self::pinning::Pinning;
use self::rings::Rings;
use super::poller::Poller;
use super::registry::{Provider, require_rdma_device};
use super::{
    Effort, Exposure, FabricLink, FabricProvider, Link, LinkSettings, Parked, ProviderCounters,
    Role,
};

const COMPLETIONS_PER_POLL: usize = 64;

#[cold]
fn link_error(error: impl Into<rivelet_verbs::Error>) -> Error {
    let error = error.into();
    let kind = match error {
        rivelet_verbs::Error::Stopped(Fault::RetriesExhausted) => ErrorKind::Disconnected,
        _ => ErrorKind::Fabric,
    };
    Error::new(kind, error.to_string())
}

/// A device tries a packet 8 times, and rounds this up to as much as twice itself. So its patience
/// lasts for between a half of the liveness timeout and all of it.
fn ack_timeout(liveness_timeout: Duration) -> Duration {
    liveness_timeout / 16
}

pub(super) fn provider(settings: &LinkSettings, _: &Poller) -> Provider {
    Provider::Fabric(Box::new(VerbsProvider(settings.clone())))
}

struct VerbsProvider(LinkSettings);

impl FabricProvider for VerbsProvider {
    fn routes(&self) -> Result<&'static [&'static str], String> {
        require_rdma_device()?;
        Ok(&["verbs"])
    }

    fn open(
        &self,
        _: &str,
        local: IpAddr,
        _: Role,
    ) -> Result<(Box<dyn FabricLink>, Vec<u8>), Error> {
        let settings = &self.0;
        let (device, port) = choice::choose(settings.device.as_deref(), local)?;
        let mut options = PairOptions::reliable()
            .port(port.number())
            .ack_timeout(ack_timeout(settings.liveness_timeout))
            .service_level(settings.service_level.unwrap_or_default())
            .traffic_class(settings.traffic_class.unwrap_or_default());
        if let Some(index) = settings.gid_index {
            options = options.gid_index(index.into());
        }
        if let Some(key) = settings.partition_key {
            options = options.partition_key(key);
        }
        let domain = Domain::shared(&device).map_err(link_error)?;
        let mut rings = Rings::new(&domain, options).map_err(link_error)?;
        let params = rings.pair().address().map_err(link_error)?.to_bytes();
        let link = VerbsLink {
            rings,
            incoming: Incoming::default(),
            outgoing: Outgoing::default(),
            backlog: VecDeque::new(),
            is_chunks_turn: false,
            untried_mtu: None,
            details: vec![port.name()],
        };
        Ok((Box::new(link), params))
    }

    fn count(&self, counters: &mut ProviderCounters) {
        counters.pinned_bytes += rivelet_verbs::pinned_bytes();
    }
}

/// A frame that waits for room, or for its body to be pinned.
struct Unsent {
    /// Its kind, unless it has a body.
    packet: Packet,
    frame: Vec<u8>,
    body: Option<(OutgoingBody, Pinning)>,
}

struct VerbsLink {
    rings: Rings,
    incoming: Incoming,
    outgoing: Outgoing,
    backlog: VecDeque<Unsent>,
    /// Whether a frame has gone since the last chunk. Chunks otherwise leave room for one.
    is_chunks_turn: bool,
    /// The path's MTU, from joining until the first packet.
    untried_mtu: Option<Mtu>,
    details: Vec<String>,
}

impl VerbsLink {
    fn stage(
        &mut self,
        packet: Packet,
        frame: &[u8],
        body: Option<OutgoingBody>,
    ) -> Result<(), Error> {
        if let Some(mtu) = self.untried_mtu.take() {
            // Packets arrive in order, so the probe now fails behind a switch that carries less.
            self.rings
                .stage(Packet::Credit, &vec![0; mtu.bytes() as usize])?;
        }
        if body.is_none() && self.has_room() {
            self.is_chunks_turn = true;
            self.rings.stage(packet, frame)?;
        } else {
            let domain = self.rings.queue.domain();
            let body = body.map(|body| {
                let pinning = Pinning::of_source(domain, &body.bytes);
                (body, pinning)
            });
            let frame = frame.to_vec();
            self.backlog.push_back(Unsent {
                packet,
                frame,
                body,
            });
            self.stage_backlog()?;
        }
        Ok(())
    }

    fn stage_records(&mut self, bytes: &[u8]) -> Result<(), Error> {
        (bytes.chunks(MAX_FRAME)).try_for_each(|part| self.stage(Packet::Records, part, None))
    }

    /// Stages the backlog in order, as far as there is room and its bodies are pinned.
    fn stage_backlog(&mut self) -> Result<(), Error> {
        while self.rings.packets() > 0
            && let Some(Unsent {
                packet,
                frame,
                body,
            }) = self.backlog.pop_front_if(|unsent| {
                (unsent.body.as_ref()).is_none_or(|(_, pinning)| pinning.is_done())
            })
        {
            self.is_chunks_turn = true;
            match body {
                None => self.rings.stage(packet, &frame)?,
                Some((body, pinning)) => {
                    let pinned = pinning.wait().and_then(|mut views| views.pop());
                    self.outgoing.offer(&frame, body, pinned, &mut self.rings)?;
                }
            }
        }
        Ok(())
    }

    /// The registrations that are under way, or done and not yet used.
    fn pinnings(&self) -> impl Iterator<Item = &Pinning> {
        let next = self.backlog.front().filter(|_| self.rings.packets() > 0);
        let outgoing = next.and_then(|unsent| Some(&unsent.body.as_ref()?.1));
        outgoing.into_iter().chain(self.incoming.pinning())
    }

    /// Returns whether the next completion is wanted now.
    #[inline]
    fn handle_completion(
        &mut self,
        completion: Completion,
        inbound: &mut dyn Inbound,
    ) -> Result<bool, Error> {
        let Completion {
            kind,
            token,
            result,
            len,
            mut buffers,
            ..
        } = completion;
        if let Err(fault) = result {
            let cause = self.rings.pair().fault().unwrap_or(fault);
            return Err(link_error(cause));
        }
        match (kind, buffers.pop()) {
            (Kind::Send, buffer) => self.rings.handle_sent(buffer),
            (Kind::Receive, Some(buffer)) => return self.handle_packet(buffer, len, inbound),
            (Kind::Read, target) => {
                drop(target);
                if let Some(id) = self.incoming.handle_read(token) {
                    inbound.completed(id);
                }
            }
            (Kind::Grant, _) => self.outgoing.handle_closed(token as usize),
            _ => return Err(Error::violation("it wrote to this side's memory")),
        }
        Ok(true)
    }

    #[inline]
    fn handle_packet(
        &mut self,
        buffer: Registered,
        len: usize,
        inbound: &mut dyn Inbound,
    ) -> Result<bool, Error> {
        let mut rest = buffer
            .bytes()
            .and_then(|bytes| bytes.get(..len))
            .unwrap_or_default();
        let (packet, granted) = Packet::read(&mut rest)
            .ok_or_else(|| Error::violation("it sent a packet that cannot be read"))?;
        let mut wants_more = true;
        match packet {
            Packet::Frame => wants_more = inbound.frame(rest, None),
            Packet::Offer { body, len, window } => {
                wants_more =
                    inbound.frame(rest, Some(self.incoming.handle_offer(body, len, window)?))
            }
            Packet::Records => wants_more = inbound.records(rest)?,
            Packet::Credit => {}
            Packet::Done(body) => self.outgoing.handle_answer(body, false)?,
            Packet::Ask(body) => self.outgoing.handle_answer(body, true)?,
            Packet::Chunk(body) => {
                inbound.heard();
                if let Some(id) = self.incoming.handle_chunk(body, rest)? {
                    inbound.completed(id);
                }
            }
        }
        // A chain posts its receives before its sends, and so before the credit for them. A pair
        // that refuses one has stopped, and says why after the packets that it still has.
        let _ = self.rings.pair().stage_receive(buffer, 0);
        self.rings
            .credit
            .handle_packet(granted)
            .map(|()| wants_more)
    }

    /// Stages all that bodies need, as far as there is room.
    #[inline(never)]
    fn move_bodies(&mut self, inbound: &mut dyn Inbound) -> Result<(), Error> {
        while let Some(placement) = inbound.next_placement() {
            self.incoming.place(placement, &self.rings);
        }
        self.incoming.use_pinned();
        self.outgoing.stage_revocations(&mut self.rings)?;
        self.incoming.stage_reads(&mut self.rings)?;
        while self.rings.packets() > 0
            && let Some(answer) = self.incoming.answers.pop_front()
        {
            self.rings.stage(answer, &[])?;
        }
        while self.rings.packets() > usize::from(!self.is_chunks_turn)
            && self.outgoing.stage_chunk(&mut self.rings)?
        {
            self.is_chunks_turn = false;
        }
        for id in self.outgoing.finished.drain(..) {
            inbound.completed(id);
        }
        Ok(())
    }

    fn has_bodies(&self) -> bool {
        !(self.incoming.is_empty()
            && self.incoming.answers.is_empty()
            && self.outgoing.is_empty()
            && self.outgoing.finished.is_empty())
    }
}

impl Link for VerbsLink {
    fn profile(&self) -> LinkProfile {
        LinkProfile {
            min_body: 32 << 10,
            max_body: MAX_BODY,
            max_frame_with_body: MAX_FRAME_WITH_BODY,
            is_ordered: true,
        }
    }

    fn has_room(&self) -> bool {
        self.backlog.is_empty() && self.rings.packets() > 0
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Error> {
        self.stage(Packet::Frame, frame, None)?;
        self.rings.submit();
        Ok(())
    }

    fn send_records(&mut self, records: &[IoSlice<'_>]) -> Result<(), Error> {
        if let [record] = records {
            self.stage_records(record)?;
        } else {
            // A record for each packet would leave many of those nearly empty.
            self.stage_records(&Vec::from_iter(records.iter().map(|it| &**it)).concat())?;
        }
        self.rings.submit();
        Ok(())
    }

    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        _: &mut dyn Inbound,
    ) -> Result<(), Error> {
        self.stage(Packet::Frame, frame, body)?;
        self.rings.submit();
        Ok(())
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error> {
        let mut next = (0..effort.tries()).find_map(|_| self.rings.queue.poll());
        if next.is_none() && !self.pinnings().any(Pinning::is_done) {
            return Ok(false);
        }
        let mut count = 1;
        while let Some(completion) = next.take() {
            if self.handle_completion(completion, inbound)? && count < COMPLETIONS_PER_POLL {
                next = self.rings.queue.poll_ready();
                count += 1;
            }
        }
        self.rings.submit();
        if self.rings.pair().fault().is_some() {
            return Ok(true);
        }
        if self.has_bodies() {
            self.move_bodies(inbound)?;
        }
        self.stage_backlog()?;
        if self.rings.credit.must_return() && self.rings.local_room() > 0 {
            self.rings.stage(Packet::Credit, &[])?;
        }
        self.rings.submit();
        Ok(true)
    }

    fn arm(&mut self) -> Result<Arm, Error> {
        let is_pinned = self.pinnings().next().map(Pinning::is_done);
        Ok(match is_pinned {
            Some(true) => Arm::Ready,
            Some(false) => Arm::Stalled,
            None if self.rings.queue.arm() => Arm::Sleep(None),
            None => Arm::Ready,
        })
    }
}

impl FabricLink for VerbsLink {
    fn fd(&self) -> BorrowedFd<'_> {
        self.rings.queue.as_fd()
    }

    fn join(&mut self, params: &[u8]) -> Result<(), Error> {
        let peer = PairAddress::from_bytes(params).map_err(link_error)?;
        let path = self.rings.pair().connect(&peer).map_err(link_error)?;
        if let Some(entry) = path.gid() {
            (self.details).push(format!("{} GID {}", entry.gid_type(), entry.index()));
        }
        self.untried_mtu = Some(path.mtu());
        self.details.push(format!("MTU {}", path.mtu()));
        Ok(())
    }

    fn exposure(&self) -> Exposure {
        Exposure::Encryptable
    }

    fn details(&self) -> Vec<String> {
        self.details.clone()
    }

    /// Destroying the queue pair closes its windows, so the peer can touch nothing. A registration
    /// that is under way has views of memory that its owner is about to get back.
    fn destroy(self: Box<Self>) -> Option<Parked> {
        let outgoing = self.backlog.into_iter().filter_map(|unsent| unsent.body);
        for pinning in (outgoing.map(|(_, pinning)| pinning)).chain(self.incoming.into_pinning()) {
            pinning.wait();
        }
        None
    }
}
