//! The link on a reliable queue pair. A frame is a send. A body is read by its receiver, with a key
//! that covers that body alone, or goes in sends where either side cannot pin it or copying is cheaper.
//! That of a push is written by its sender, who so never waits for a peer to give its memory back.
//! When the link is encrypted it is given only TLS records, which go in sends.
//!
//! Each link has a completion queue of its own. All share the process's domain on their device.

mod buffers;
mod choice;
mod credit;
mod direct;
mod incoming;
mod inventory;
mod keys;
mod outgoing;
pub(crate) mod packet;
mod pinning;
mod provider;
mod ranking;
mod requests;
mod rings;
mod unlocked;

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use rivelet_core::drive::Arm;
use rivelet_proto::link_io::{
    BodyId, Inbound, LinkProfile, MAX_BODY, MAX_FRAME, MAX_FRAME_WITH_BODY, OutgoingBody,
    replace_with_copy,
};
use rivelet_proto::{Error, ErrorKind};
use rivelet_verbs::{Completion, Fault, Kind, Mtu, PairAddress, Port, Registered};

use self::direct::Direct;
use self::incoming::{INCOMING, Incoming};
use self::outgoing::Outgoing;
use self::packet::{Packet, Way};
use self::pinning::{Source, pin_push, pin_source};
use self::provider::Params;
pub(super) use self::provider::provider;
use self::requests::finished_body;
use self::rings::Rings;
use self::unlocked::Unlocked;
use super::{Effort, Exposure, FabricLink, FabricPort, Link, LinkStats, Parked};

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

/// A frame that waits for room, or for its body to be pinned.
struct Unsent {
    /// Its kind, unless it has a body.
    packet: Packet,
    frame: Vec<u8>,
    body: Option<(OutgoingBody, Unlocked<Source>)>,
    /// Whether its memory is wanted back, as soon as that has been pinned.
    is_recalled: bool,
}

struct VerbsLink {
    rings: Rings,
    direct: Option<Direct>,
    is_trusted: bool,
    incoming: Incoming,
    outgoing: Outgoing,
    backlog: VecDeque<Unsent>,
    /// Whether a frame has gone since the last chunk. Chunks otherwise leave room for one.
    is_chunks_turn: bool,
    /// The path's MTU, from joining until the first packet.
    untried_mtu: Option<Mtu>,
    port: FabricPort,
    details: Vec<String>,
}

impl VerbsLink {
    fn new(rings: Rings, direct: Option<Direct>, port: FabricPort, is_trusted: bool) -> Self {
        Self {
            rings,
            direct,
            is_trusted,
            incoming: Incoming::default(),
            outgoing: Outgoing::default(),
            backlog: VecDeque::new(),
            is_chunks_turn: false,
            untried_mtu: None,
            details: vec![port.name.clone()],
            port,
        }
    }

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
            let body = body.map(|body| {
                let private =
                    (self.direct).map(|it| self.rings.pair_of(it.serving).domain().clone());
                let shared = self.rings.queue.domain();
                let source = match body.is_push {
                    true => pin_push(shared, &body.bytes),
                    false => pin_source(shared, private.as_ref(), &body.bytes),
                };
                (body, source)
            });
            let frame = frame.to_vec();
            self.backlog.push_back(Unsent {
                packet,
                frame,
                body,
                is_recalled: false,
            });
            self.stage_backlog()?;
        }
        Ok(())
    }

    /// Fills each packet, since a record for each would leave many nearly empty.
    #[inline(never)]
    fn stage_joined(&mut self, records: &[IoSlice<'_>]) -> Result<(), Error> {
        let (mut packet, mut len) = ([0; MAX_FRAME], 0);
        for mut rest in records.iter().map(|it| &**it) {
            while !rest.is_empty() {
                if len == MAX_FRAME {
                    self.stage(Packet::Records, &packet, None)?;
                    len = 0;
                }
                let (part, after) = rest.split_at(rest.len().min(MAX_FRAME - len));
                packet[len..][..part.len()].copy_from_slice(part);
                (len, rest) = (len + part.len(), after);
            }
        }
        self.stage(Packet::Records, &packet[..len], None)
    }

    /// Stages the backlog in order, as far as there is room and its bodies are pinned.
    fn stage_backlog(&mut self) -> Result<(), Error> {
        while self.rings.packets() > 0
            && let Some(Unsent {
                packet,
                frame,
                body,
                ..
            }) = self.backlog.pop_front_if(|unsent| {
                (unsent.body.as_ref()).is_none_or(|(_, source)| source.is_done())
            })
        {
            self.is_chunks_turn = true;
            match body {
                None => self.rings.stage(packet, &frame)?,
                Some((body, source)) => {
                    (self.outgoing).offer(&frame, body, source.wait(), &mut self.rings)?;
                }
            }
        }
        Ok(())
    }

    /// While anything waits for work that runs without the lock: whether any of that has finished.
    #[inline]
    fn jobs(&self) -> Option<bool> {
        let next = self
            .backlog
            .front()
            .filter(|it| it.is_recalled || self.rings.packets() > 0);
        let source = next.and_then(|unsent| Some(unsent.body.as_ref()?.1.is_done()));
        (source.max(self.incoming.job(&self.rings))).max(self.outgoing.job().max(self.rings.job()))
    }

    /// Whether this side's bulk is copied, and why, as of connecting.
    fn describe_bulk(&self) -> String {
        let domain = self.rings.queue.domain();
        match domain.check_room(MAX_BODY) {
            Err(error) => format!("bulk copied: {error}"),
            Ok(()) if domain.limits().has_windows => "bulk moved in place".to_owned(),
            Ok(()) if self.direct.is_some() => "bulk moved in place, without windows".to_owned(),
            Ok(()) => {
                "bulk copied: no memory windows, and a device refused more queue pairs".to_owned()
            }
        }
    }

    /// Returns whether the next completion is wanted now.
    #[inline]
    fn handle_completion(
        &mut self,
        completion: Completion,
        inbound: &mut dyn Inbound,
    ) -> Result<bool, Error> {
        let Completion {
            pair,
            kind,
            token,
            result,
            len,
            mut buffers,
            ..
        } = completion;
        if let Err(fault) = result {
            let cause = self.rings.pair_of(pair).fault().unwrap_or(fault);
            return Err(link_error(cause));
        }
        match (kind, buffers.pop()) {
            (Kind::Send, None) => {}
            (Kind::Send, Some(buffer)) => self.rings.handle_sent(buffer, token),
            (Kind::Receive, Some(buffer)) => {
                return self.handle_packet(buffer, token, len, inbound);
            }
            (Kind::Read | Kind::Write, memory) => {
                drop(memory);
                match finished_body(token) {
                    Some(body) if kind == Kind::Read => self.incoming.handle_read(body),
                    Some(body) => self.outgoing.handle_written(body),
                    None => {}
                }
                self.report_finished(inbound);
            }
            (Kind::Grant, _) if token & INCOMING != 0 => {
                self.incoming.handle_key_ended((token & !INCOMING) as usize);
            }
            (Kind::Grant, _) => self.outgoing.handle_key_ended(token as usize),
            _ => return Err(Error::violation("it wrote to this side's memory")),
        }
        Ok(true)
    }

    #[inline]
    fn handle_packet(
        &mut self,
        buffer: Registered,
        token: u64,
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
            Packet::Offer { body, len, way } => {
                wants_more = inbound.frame(rest, Some(self.incoming.handle_offer(body, len, way)?));
                // Its chunks may be the very next packets.
                if way == Way::Chunks {
                    inbound.place_now();
                }
                self.place_bodies(inbound)?;
            }
            Packet::Records => wants_more = inbound.records(rest)?,
            Packet::Credit | Packet::Drain => {}
            Packet::Done(body) => self.outgoing.handle_answer(body, false)?,
            Packet::Ask(body) => self.outgoing.handle_answer(body, true)?,
            Packet::Chunk(body) => {
                inbound.heard();
                self.incoming.handle_chunk(body, rest)?;
                self.report_finished(inbound);
            }
            Packet::Targets { body, is_direct } => {
                self.outgoing.handle_targets(body, is_direct, rest)?
            }
            Packet::Written(body) => self.incoming.handle_written(body)?,
        }
        (self
            .rings
            .handle_received((buffer, token), (packet, len), granted))
        .map(|()| wants_more)
    }

    /// Returns whether there were any.
    fn place_bodies(&mut self, inbound: &mut dyn Inbound) -> Result<bool, Error> {
        let mut any = false;
        while let Some(placement) = inbound.next_placement() {
            (self.incoming).place(placement, &mut self.rings, self.direct)?;
            any = true;
        }
        Ok(any)
    }

    /// Stages all that bodies need, as far as there is room.
    #[inline(never)]
    fn move_bodies(&mut self, inbound: &mut dyn Inbound) -> Result<(), Error> {
        self.incoming.stage(&mut self.rings, self.direct)?;
        (self.outgoing).stage(&mut self.rings, self.direct.map(|it| it.requesting))?;
        while self.rings.packets() > usize::from(!self.is_chunks_turn)
            && self.outgoing.stage_chunk(&mut self.rings)?
        {
            self.is_chunks_turn = false;
        }
        self.report_finished(inbound);
        Ok(())
    }

    fn report_finished(&mut self, inbound: &mut dyn Inbound) {
        let (incoming, outgoing) = (&mut self.incoming.finished, &mut self.outgoing.finished);
        (incoming.drain(..).chain(outgoing.drain(..))).for_each(|id| inbound.completed(id));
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
        match records {
            [record] if record.len() <= MAX_FRAME => self.stage(Packet::Records, record, None)?,
            _ => self.stage_joined(records)?,
        }
        self.rings.submit();
        Ok(())
    }

    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        let has_body = body.is_some();
        self.stage(Packet::Frame, frame, body)?;
        if has_body {
            self.move_bodies(inbound)?;
        }
        self.rings.submit();
        Ok(())
    }

    fn let_go(&mut self, id: BodyId) -> bool {
        for unsent in &mut self.backlog {
            if let Some((body, source)) = unsent.body.as_mut().filter(|it| it.0.id == id) {
                unsent.is_recalled = !source.is_done();
                if unsent.is_recalled {
                    return false;
                }
                std::mem::replace(source, Unlocked::Done(Source::Copied)).wait();
                return replace_with_copy(&mut body.bytes);
            }
        }
        self.incoming.let_go(id) || self.outgoing.let_go(id)
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error> {
        let has_placed = !self.incoming.is_idle() && self.place_bodies(inbound)?;
        let mut next = (0..effort.tries()).find_map(|_| self.rings.queue.poll());
        if next.is_none() && !has_placed && self.jobs() != Some(true) {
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
        self.rings.grow();
        self.stage_backlog()?;
        if !(self.incoming.is_idle() && self.outgoing.is_idle()) {
            self.move_bodies(inbound)?;
        }
        self.rings.stage_credit()?;
        self.rings.submit();
        Ok(true)
    }

    fn arm(&mut self) -> Result<Arm, Error> {
        Ok(match self.jobs() {
            Some(true) => Arm::Ready,
            Some(false) => Arm::Stalled,
            None if self.rings.queue.arm() => Arm::Sleep(None),
            None => Arm::Ready,
        })
    }

    fn shrink(&mut self) {
        // Only a pair that has stopped refuses, and the next poll says why.
        let _ = self.rings.shrink();
    }

    fn stats(&self) -> LinkStats {
        LinkStats {
            copied_bytes: self.rings.copied,
            ..LinkStats::default()
        }
    }
}

impl FabricLink for VerbsLink {
    fn fd(&self) -> BorrowedFd<'_> {
        self.rings.queue.as_fd()
    }

    fn join(&mut self, params: &[u8]) -> Result<(), Error> {
        let Params { address, direct } = choice::decode(params)?;
        let peer = PairAddress::from_bytes(&address).map_err(link_error)?;
        let path = self.rings.pair().connect(&peer).map_err(link_error)?;
        if let Some(entry) = path.gid() {
            (self.details).push(format!("{} GID {}", entry.gid_type(), entry.index()));
        }
        self.untried_mtu = Some(path.mtu());
        self.details.push(format!("MTU {}", path.mtu()));
        match self.direct.zip(direct) {
            Some((ours, theirs)) => ours.connect(&mut self.rings.queue, &peer, theirs)?,
            None => self.direct = None,
        }
        if self.is_trusted {
            self.details.push(self.describe_bulk());
        }
        Ok(())
    }

    fn exposure(&self) -> Exposure {
        Exposure::Encryptable
    }

    fn port(&self) -> Option<FabricPort> {
        Some(self.port.clone())
    }

    fn details(&self) -> Vec<String> {
        self.details.clone()
    }

    /// Destroying the queue pairs ends every key, so the peer can touch nothing. A job that is under way
    /// has views of memory that its owner is about to get back.
    fn destroy(self: Box<Self>) -> Option<Parked> {
        let domain = self.rings.queue.domain().clone();
        drop(self.rings);
        for (_, source) in self.backlog.into_iter().filter_map(|unsent| unsent.body) {
            source.wait();
        }
        self.incoming.finish_jobs();
        self.outgoing.finish_jobs();
        // A device that is being removed fails its work and its ports before it is seen to have gone.
        let has_port = |ports: Vec<Port>| ports.iter().any(|it| it.check().is_ok());
        if domain.device().is_removed() || !domain.device().ports().is_ok_and(has_port) {
            domain.clear_cache();
        }
        None
    }
}
