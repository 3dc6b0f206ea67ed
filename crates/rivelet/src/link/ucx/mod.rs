//! The link on UCX. A frame is an eager active message, and a frame with a body is the header of a
//! rendezvous one.
//!
//! Each link has a worker of its own, because a peer that dies while writing to a shared-memory
//! queue blocks that queue for good.

mod provider;
mod staging;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use rivelet_core::drive::Arm;
use rivelet_core::{Buffer, memlock};
use rivelet_proto::link_io::{
    BodyId, Inbound, LinkProfile, MAX_BODY, MAX_FRAME_WITH_BODY, OfferedBody, OutgoingBody,
};
use rivelet_proto::{Error, ErrorKind};
use rivelet_ucx::{
    EndpointId, Event, Lane, Offer, Posted, Protocol, Status, Worker, WorkerAddress,
};
use slab::Slab;

pub(super) use self::provider::provider;
use self::staging::Staging;
use super::{Effort, Exposure, FabricLink, Link, Parked};

const MESSAGE_ID: u16 = 0;
/// The token of a frame with no body. Every other token is a body's id.
const FRAME: u64 = u64::MAX;
/// Longer frames never go at once from borrowed bytes, so trying would be wasted.
const MAX_BORROWED: usize = 256;
const MAX_QUEUED: usize = 2;

#[cold]
fn link_error(error: impl Into<rivelet_ucx::Error>) -> Error {
    let error = error.into();
    let kind = match error.status() {
        Some(Status::CONNECTION_RESET | Status::ENDPOINT_TIMEOUT) => ErrorKind::Disconnected,
        _ => ErrorKind::Fabric,
    };
    Error::new(kind, error.to_string())
}

/// The inode of this thread's network namespace, or 0 if that is unknown.
fn network_namespace() -> u64 {
    std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino())
}

struct UcxLink {
    worker: Worker,
    /// Why the worker has only shared memory, if it was meant to have RDMA too.
    rdma_failure: Option<Error>,
    endpoint: Option<EndpointId>,
    offers: Slab<Offer>,
    /// Frames without a body that wait in UCX.
    queued: usize,
    is_on_shared_memory: bool,
    /// Whether neither side has a locked-memory limit, at which UCX would abort on an RDMA device.
    may_pin: bool,
    staging: Staging,
}

impl UcxLink {
    fn new(worker: Worker, rdma_failure: Option<Error>, staging: Staging) -> Self {
        Self {
            worker,
            rdma_failure,
            endpoint: None,
            offers: Slab::new(),
            queued: 0,
            is_on_shared_memory: false,
            may_pin: memlock::limit().is_none(),
            staging,
        }
    }

    /// The network namespace as a little-endian `u64`, whether it may pin, and the worker's address.
    fn params(&self) -> Result<Vec<u8>, Error> {
        let address = self.worker.address().map_err(link_error)?.to_bytes();
        Ok([
            &network_namespace().to_le_bytes()[..],
            &[self.may_pin.into()],
            &address,
        ]
        .concat())
    }

    fn has_bodies(&self) -> bool {
        self.may_pin || !self.staging.is_needed
    }

    fn lanes(&self) -> Vec<Lane> {
        self.endpoint
            .and_then(|endpoint| self.worker.lanes(endpoint).ok())
            .unwrap_or_default()
    }

    #[inline(never)]
    fn fetch_bodies(&mut self, inbound: &mut dyn Inbound) -> Result<(), Error> {
        while let Some(placement) = inbound.next_placement() {
            let offer = self.offers.remove(placement.body);
            match placement.target {
                None => self.worker.decline(offer),
                Some((id, targets)) => {
                    let targets = self.staging.targets(id, targets)?;
                    let posted = self.worker.receive(offer, targets, id.0 as u64);
                    if posted.map_err(link_error)? == Posted::Done {
                        self.staging.finish(id)?;
                        inbound.completed(id);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Link for UcxLink {
    fn profile(&self) -> LinkProfile {
        LinkProfile {
            min_body: if self.has_bodies() {
                16 << 10
            } else {
                usize::MAX
            },
            max_body: MAX_BODY,
            max_frame_with_body: self.worker.max_header().min(MAX_FRAME_WITH_BODY),
            is_ordered: false,
        }
    }

    fn has_room(&self) -> bool {
        self.queued < MAX_QUEUED
    }

    /// On shared memory a frame that has been sent is in the peer's queue.
    fn is_flushed(&self) -> bool {
        self.is_on_shared_memory && self.queued == 0
    }

    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        let Some(OutgoingBody { id, bytes, .. }) = body else {
            return self.send(frame);
        };
        let posted = self
            .worker
            .send(
                self.endpoint.expect("a link is joined before it is used"),
                MESSAGE_ID,
                frame.into(),
                self.staging.source(bytes)?.try_into()?,
                Protocol::Rendezvous,
                id.0 as u64,
            )
            .map_err(link_error)?;
        if posted == Posted::Done {
            inbound.completed(id);
        }
        Ok(())
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Error> {
        let endpoint = self.endpoint.expect("a link is joined before it is used");
        let is_sent = frame.len() <= MAX_BORROWED
            && (self.worker.try_send(endpoint, MESSAGE_ID, &[], frame)).map_err(link_error)?;
        if !is_sent {
            let posted = self
                .worker
                .send(
                    endpoint,
                    MESSAGE_ID,
                    Buffer::new(),
                    frame.into(),
                    Protocol::Eager,
                    FRAME,
                )
                .map_err(link_error)?;
            self.queued += usize::from(posted == Posted::Pending);
        }
        Ok(())
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error> {
        let (mut failure, mut landed) = (None, Vec::new());
        let progress = self.worker.spin(effort.tries(), |event| match event {
            Event::Message { data, .. } => _ = inbound.frame(data, None),
            Event::Offer { header, offer, .. } => {
                inbound.frame(
                    header,
                    Some(OfferedBody {
                        id: self.offers.insert(offer),
                        len: offer.size(),
                    }),
                );
            }
            Event::Completed {
                result: Err(error), ..
            }
            | Event::Failed { error, .. } => failure = Some(error),
            Event::Completed { token: FRAME, .. } => self.queued -= 1,
            Event::Completed { token, .. } => match BodyId(token as usize) {
                // UCX lets go of its block only after this call.
                id if self.staging.is_landing(id) => landed.push(id),
                id => inbound.completed(id),
            },
            _ => {}
        });
        if !progress {
            return Ok(false);
        }
        for id in landed {
            self.staging.finish(id)?;
            inbound.completed(id);
        }
        match failure {
            Some(error) => Err(link_error(error)),
            None if self.offers.is_empty() => Ok(true),
            None => self.fetch_bodies(inbound).map(|()| true),
        }
    }

    fn arm(&mut self) -> Result<Arm, Error> {
        self.worker.prepare_to_sleep().map_err(link_error)
    }
}

impl FabricLink for UcxLink {
    fn fd(&self) -> BorrowedFd<'_> {
        self.worker.as_fd()
    }

    fn join(&mut self, params: &[u8]) -> Result<(), Error> {
        let (&[namespace @ .., may_pin], address) = params
            .split_first_chunk::<9>()
            .ok_or_else(|| Error::violation("its UCX parameters are too short"))?;
        #[expect(unsafe_code, reason = "UCX trusts its peers")]
        // SAFETY: the handshake has admitted the peer, and to name UCX is to trust admitted peers.
        let address = unsafe { WorkerAddress::from_bytes(address) }?;
        let endpoint = self.worker.connect(&address).map_err(link_error);
        self.endpoint = Some(endpoint.map_err(|error| self.rdma_failure.take().unwrap_or(error))?);
        let lanes = self.lanes();
        self.is_on_shared_memory = lanes.iter().any(Lane::is_shared_memory);
        self.staging.is_needed = lanes.iter().any(Lane::is_rdma);
        self.may_pin &= may_pin == 1;

        // A peer on shared memory is woken through an abstract Unix socket, which does not reach into
        // another network namespace. The probe cannot tell: it passes whenever both sides are awake.
        let (ours, theirs) = (network_namespace(), u64::from_le_bytes(namespace));
        if self.is_on_shared_memory && ours != theirs && ours != 0 && theirs != 0 {
            let text = "shared memory cannot wake a process in another network namespace";
            return Err(Error::new(ErrorKind::NoRoute, text));
        }
        Ok(())
    }

    fn is_local(&self) -> bool {
        self.is_on_shared_memory
    }

    fn exposure(&self) -> Exposure {
        if self.is_local() {
            Exposure::None
        } else {
            Exposure::Always
        }
    }

    fn details(&self) -> Vec<String> {
        let mut details = Vec::new();
        for lane in self.lanes() {
            let detail = if lane.is_shared_memory() {
                lane.transport().to_owned()
            } else {
                format!("{} on {}", lane.transport(), lane.device())
            };
            if !details.contains(&detail) {
                details.push(detail);
            }
        }
        if !self.has_bodies() {
            details.push("bulk copied: a side has a locked-memory limit".to_owned());
        }
        details
    }

    fn destroy(self: Box<Self>) -> Option<Parked> {
        let parked = self.worker.destroy();
        (parked.size() > 0).then(|| Parked {
            size: parked.size(),
            pieces: (parked.buffers().iter().map(Buffer::piece_range))
                .map(|range| (range.addr().get(), range.len()))
                .collect(),
            _memory: Box::new(parked),
        })
    }
}
