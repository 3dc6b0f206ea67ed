//! The link on shared memory. A frame is one record of a `rivelet-shm` channel, and its body streams
//! after it in chunks, so that both sides copy at once.

mod reader;
mod writer;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rivelet_core::drive::Arm;
use rivelet_proto::link_io::{
    BodyId, FrameParts, Inbound, LinkProfile, MAX_FRAME_WITH_BODY, OutgoingBody,
};
use rivelet_proto::route::Attempt;
use rivelet_proto::{Error, ErrorKind};
use rivelet_shm::{Channel, Connector, Listener, Ticket};

pub use self::reader::Reader;
pub use self::writer::Writer;
use super::os::io_error;
use super::poller::Poller;
use super::registry::Provider;
use super::{
    Effort, Exposure, FabricLink, FabricProvider, Independence, Link, LinkSettings, Parked, Role,
    Setup,
};

/// The tags of records.
const FRAME: u8 = 0;
/// The body's length as a little-endian `u32`, and then the frame.
const FRAME_WITH_BODY: u8 = 1;
const CHUNK: u8 = 2;

const PROFILE: LinkProfile = LinkProfile {
    min_body: 2048,
    max_body: 256 << 10,
    max_frame_with_body: MAX_FRAME_WITH_BODY,
    is_ordered: true,
};

const ELSEWHERE: &str = "the peer is on another host, or in another network namespace; \
    on one host, name a directory that both can write in `shm_directory` or RIVELET_SHM_DIRECTORY";
const OTHER_DIRECTORY: &str =
    "the peer is on another host, or its `shm_directory` is not the same directory as this side's";

#[cold]
fn link_error(error: rivelet_shm::Error) -> Error {
    match error {
        rivelet_shm::Error::Io { doing, cause } => io_error(doing, cause),
        rivelet_shm::Error::Closed => Error::new(ErrorKind::Disconnected, error.to_string()),
        rivelet_shm::Error::Violation(what) => Error::violation(&format!("it {what}")),
        _ => Error::new(ErrorKind::NoRoute, error.to_string()),
    }
}

pub(super) fn provider(settings: &LinkSettings, _: &Poller) -> Provider {
    Provider::Fabric(Box::new(ShmProvider {
        connector: match &settings.shm_directory {
            Some(path) => Connector::new().directory(path),
            None => Connector::new(),
        },
        has_directory: settings.shm_directory.is_some(),
    }))
}

struct ShmProvider {
    connector: Connector,
    has_directory: bool,
}

impl FabricProvider for ShmProvider {
    fn routes(&self) -> Result<&'static [&'static str], String> {
        Ok(&["shm"])
    }

    /// Within a network namespace, a socket's two ends have one address or are on loopback. Asking a
    /// peer elsewhere would cost every dial between hosts a round trip.
    fn check_reach(&self, local: IpAddr, peer: IpAddr) -> Result<(), &'static str> {
        if self.has_directory || self.is_expected_to_reach(local, peer) {
            Ok(())
        } else {
            Err(ELSEWHERE)
        }
    }

    fn is_expected_to_reach(&self, local: IpAddr, peer: IpAddr) -> bool {
        peer == local || peer.is_loopback()
    }

    fn can_use_rdma(&self) -> bool {
        false
    }

    /// The dialler's parameters are its ticket. The listener makes the memory, so a server maps nothing
    /// that a client has made.
    fn open(
        &self,
        _: &Attempt,
        Setup { role, .. }: &Setup,
    ) -> Result<(Box<dyn FabricLink>, Vec<u8>), Error> {
        let (half, params) = match role {
            Role::Dialler => {
                let listener = self.connector.listen().map_err(link_error)?;
                let ticket = listener.ticket().to_bytes().to_vec();
                (Half::Listening(listener), ticket)
            }
            Role::Listener => {
                let advice = if self.has_directory {
                    OTHER_DIRECTORY
                } else {
                    ELSEWHERE
                };
                (Half::Connecting(self.connector.clone(), advice), Vec::new())
            }
        };
        let link = ShmLink {
            half: Some(Box::new(half)),
            channel: None,
            reader: Reader::default(),
            writer: Writer::default(),
        };
        Ok((Box::new(link), params))
    }
}

/// What a link has until it is joined.
enum Half {
    Listening(Listener),
    /// With what to say if the dialler's socket cannot be seen.
    Connecting(Connector, &'static str),
}

impl Half {
    fn join(self, params: &[u8]) -> Result<Channel, Error> {
        match self {
            Self::Listening(listener) => listener.accept().map_err(link_error),
            Self::Connecting(connector, advice) => {
                let ticket = (params.try_into().map(Ticket::from_bytes))
                    .map_err(|_| Error::violation("its ticket has the wrong length"))?;
                connector.connect(ticket).map_err(|error| match error {
                    rivelet_shm::Error::Unreachable => Error::new(ErrorKind::NoRoute, advice),
                    error => link_error(error),
                })
            }
        }
    }
}

struct ShmLink {
    half: Option<Box<Half>>,
    channel: Option<Channel>,
    reader: Reader,
    writer: Writer,
}

const JOINED: &str = "a link is joined before it is used";

impl Link for ShmLink {
    fn profile(&self) -> LinkProfile {
        PROFILE
    }

    fn independence(&self) -> Independence {
        Independence::Always
    }

    fn has_room(&self) -> bool {
        self.writer.is_idle()
    }

    /// The peer keeps the memory.
    fn is_flushed(&self) -> bool {
        self.writer.is_idle()
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Error> {
        (self.writer).send_parts(self.channel.as_mut().expect(JOINED), [frame])
    }

    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        if let Some(id) = (self.writer).send(self.channel.as_mut().expect(JOINED), frame, body)? {
            inbound.completed(id);
        }
        Ok(())
    }

    fn send_parts(&mut self, parts: FrameParts<'_>, _: &mut Vec<u8>) -> Result<(), Error> {
        let channel = self.channel.as_mut().expect(JOINED);
        (self.writer).send_parts(channel, [&parts.head, parts.header, parts.payload])
    }

    fn let_go(&mut self, id: BodyId) -> bool {
        self.reader.let_go(id) || self.writer.let_go(id)
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error> {
        let channel = self.channel.as_mut().expect(JOINED);
        if !self.writer.is_idle() {
            let wrote = self.writer.flush(channel, inbound)?;
            return Ok(self.reader.read(channel, inbound)? || wrote);
        }
        for _ in 0..effort.tries() {
            if channel.has_record() {
                return self.reader.read(channel, inbound);
            }
        }
        Ok(false)
    }

    fn arm(&mut self) -> Result<Arm, Error> {
        (self.channel.as_mut().expect(JOINED).arm()).map_err(link_error)
    }

    fn disarm(&mut self) {
        self.channel.as_mut().expect(JOINED).disarm();
    }

    fn shrink(&mut self) {
        self.channel.as_mut().expect(JOINED).shrink();
        self.reader.shrink();
        self.writer.shrink();
    }
}

impl FabricLink for ShmLink {
    fn fd(&self) -> BorrowedFd<'_> {
        self.channel.as_ref().expect(JOINED).as_fd()
    }

    fn acknowledge(&mut self) -> bool {
        self.channel.as_mut().expect(JOINED).acknowledge()
    }

    fn join(&mut self, params: &[u8]) -> Result<(), Error> {
        let half = self.half.take().expect("a link is joined once");
        self.channel = Some(half.join(params)?);
        Ok(())
    }

    fn is_local(&self) -> bool {
        true
    }

    fn exposure(&self) -> Exposure {
        Exposure::None
    }

    fn details(&self) -> Vec<String> {
        Vec::new()
    }

    /// The peer has only ever seen copies.
    fn destroy(self: Box<Self>) -> Option<Parked> {
        None
    }
}
