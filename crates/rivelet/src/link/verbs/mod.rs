//! The link on a reliable queue pair. A frame is a send. A body is read by its receiver, through a
//! window that is open for that body alone, or goes in sends if either side cannot pin it.
//!
//! Each link has a completion queue of its own. All share the process's domain on their device.

mod choice;
mod credit;
mod incoming;
mod outgoing;
mod packet;
mod rings;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rivelet_verbs::{
    Completion, Domain, Failure, Fault, Kind, PairAddress, PairOptions, Registered,
};

use self::incoming::Incoming;
use self::outgoing::Outgoing;
use self::packet::Packet;
use self::rings::Rings;
use super::routes::FabricSettings;
use super::{Armed, Link, Parked, Routed};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::port::{Cargo, Inbound, MAX_BODY, Shape, Ticket};

/// The most completions in one poll.
const BUDGET: usize = 64;

impl From<rivelet_verbs::Error> for Error {
    #[cold]
    fn from(error: rivelet_verbs::Error) -> Self {
        let kind = match error {
            rivelet_verbs::Error::Stopped(Fault::RetriesExhausted) => ErrorKind::Disconnected,
            _ => ErrorKind::Fabric,
        };
        Self::new(kind, error.to_string())
    }
}

impl<T> From<Failure<T>> for Error {
    fn from(failure: Failure<T>) -> Self {
        rivelet_verbs::Error::from(failure).into()
    }
}

/// Makes this side's half of a link, for a peer that was dialled from or at `local`.
pub(super) fn open(
    local: IpAddr,
    settings: &FabricSettings,
) -> Result<(Box<dyn Routed>, Vec<u8>), Error> {
    let (device, port) = choice::choose(settings.device.as_deref(), local)?;
    let options = PairOptions::reliable()
        .port(port.number())
        .service_level(settings.service_level.unwrap_or_default())
        .traffic_class(settings.traffic_class.unwrap_or_default());
    let options = settings
        .gid_index
        .map_or(options, |index| options.gid_index(index.into()));
    let mut rings = Rings::new(&Domain::shared(&device)?, options)?;
    let params = rings.pair().address()?.to_bytes();
    let link = VerbsLink {
        rings,
        incoming: Incoming::default(),
        outgoing: Outgoing::default(),
        backlog: VecDeque::new(),
        is_chunks_turn: false,
        details: vec![port.name()],
    };
    Ok((Box::new(link), params))
}

struct VerbsLink {
    rings: Rings,
    incoming: Incoming,
    outgoing: Outgoing,
    /// Frames that were sent without room.
    backlog: VecDeque<(Vec<u8>, Option<Cargo>)>,
    /// Whether a frame has gone since the last chunk. Chunks otherwise leave room for one.
    is_chunks_turn: bool,
    details: Vec<String>,
}

impl VerbsLink {
    #[inline]
    fn stage_frame(&mut self, frame: &[u8], cargo: Option<Cargo>) -> Result<(), Error> {
        self.is_chunks_turn = true;
        match cargo {
            None => self.rings.stage(Packet::Frame, frame),
            Some(cargo) => self.outgoing.offer(frame, cargo, &mut self.rings),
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
            kind,
            token,
            result,
            len,
            mut buffers,
            ..
        } = completion;
        if let Err(fault) = result {
            let cause = self.rings.pair().fault().unwrap_or(fault);
            return Err(rivelet_verbs::Error::from(cause).into());
        }
        match (kind, buffers.pop()) {
            (Kind::Send, buffer) => self.rings.handle_sent(buffer),
            (Kind::Receive, Some(buffer)) => return self.handle_packet(buffer, len, inbound),
            (Kind::Read, target) => {
                drop(target);
                self.incoming
                    .handle_read(token)
                    .into_iter()
                    .for_each(|ticket| inbound.completed(ticket));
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
            Packet::Credit => {}
            Packet::Done(body) => self.outgoing.handle_answer(body, false)?,
            Packet::Ask(body) => self.outgoing.handle_answer(body, true)?,
            Packet::Chunk(body) => {
                inbound.heard();
                self.incoming
                    .handle_chunk(body, rest)?
                    .into_iter()
                    .for_each(|ticket| inbound.completed(ticket));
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
        self.outgoing
            .finished
            .drain(..)
            .for_each(|ticket| inbound.completed(ticket));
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
    fn shape(&self) -> Shape {
        Shape {
            min_body: 32 << 10,
            max_body: MAX_BODY,
            is_ordered: true,
        }
    }

    fn has_room(&self) -> bool {
        self.backlog.is_empty() && self.rings.packets() > 0
    }

    fn send(&mut self, frame: &[u8], cargo: Option<Cargo>) -> Result<Option<Ticket>, Error> {
        if self.has_room() {
            self.stage_frame(frame, cargo)?;
            self.rings.submit();
        } else {
            self.backlog.push_back((frame.to_vec(), cargo));
        }
        Ok(None)
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, tries: u32) -> Result<bool, Error> {
        let Some(first) = (0..tries).find_map(|_| self.rings.queue.poll()) else {
            return Ok(false);
        };
        let mut wants_more = self.handle_completion(first, inbound)?;
        for _ in 1..BUDGET {
            match wants_more.then(|| self.rings.queue.poll_ready()).flatten() {
                Some(completion) => wants_more = self.handle_completion(completion, inbound)?,
                None => break,
            }
        }
        self.rings.submit();
        if self.rings.pair().fault().is_some() {
            return Ok(true);
        }
        if self.has_bodies() {
            self.move_bodies(inbound)?;
        }
        while self.rings.packets() > 0
            && let Some((frame, cargo)) = self.backlog.pop_front()
        {
            self.stage_frame(&frame, cargo)?;
        }
        if self.rings.credit.must_return() && self.rings.local_room() > 0 {
            self.rings.stage(Packet::Credit, &[])?;
        }
        self.rings.submit();
        Ok(true)
    }

    fn arm(&mut self) -> Result<Armed, Error> {
        Ok(if self.rings.queue.arm() {
            Armed::Readable
        } else {
            Armed::Ready
        })
    }
}

impl Routed for VerbsLink {
    fn fd(&self) -> BorrowedFd<'_> {
        self.rings.queue.as_fd()
    }

    fn join(&mut self, params: &[u8]) -> Result<(), Error> {
        let path = self
            .rings
            .pair()
            .connect(&PairAddress::from_bytes(params)?)?;
        self.details.extend(
            path.gid()
                .map(|entry| format!("{} GID {}", entry.gid_type(), entry.index())),
        );
        self.details.push(format!("MTU {}", path.mtu()));
        Ok(())
    }

    fn details(&self) -> Vec<String> {
        self.details.clone()
    }

    /// Destroying the queue pair closes its windows, so the peer can touch nothing.
    fn destroy(self: Box<Self>) -> Option<Parked> {
        None
    }
}
