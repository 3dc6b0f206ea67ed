//! A fabric on a Unix socket, which exists only for tests. It shows that a link needs nothing but its
//! own file and its entry in the registry.
//!
//! Each half listens at an abstract name. The first to join connects, and the other accepts.
//!
//! The setting `device` provokes faults: with the path of a file, opening removes that and waits until
//! it is back; with `panics`, a link that has been sent a body panics when the background thread arms it.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use rivelet_core::drive::Arm;
use rivelet_proto::link_io::{Inbound, LinkProfile, MAX_FRAME, MAX_FRAME_WITH_BODY, OutgoingBody};
use rivelet_proto::route::Attempt;
use rivelet_proto::{Error, ErrorKind};
use rustix::net::SendFlags;
use socket2::{Domain, SockAddr, Socket, Type};

use super::os::{io_error, random};
use super::poller::{Interest, OwnerKey, Poller, Token, Watched};
use super::registry::Provider;
use super::{
    Effort, Exposure, FabricLink, FabricProvider, Link, LinkSettings, Parked, Setup, inline_body,
};

const MAX_BODY: usize = 60 << 10;
const READS_PER_POLL: usize = 8;

pub(super) fn provider(settings: &LinkSettings, _: &Poller) -> Provider {
    Provider::Fabric(Box::new(UnixProvider {
        fault: settings.devices.first().cloned().unwrap_or_default(),
    }))
}

struct UnixProvider {
    fault: String,
}

fn packet_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
}

fn address(name: &[u8]) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0rivelet-{}", name.escape_ascii()))
}

impl FabricProvider for UnixProvider {
    fn routes(&self) -> Result<&'static [&'static str], String> {
        Ok(&["unix"])
    }

    fn open(&self, _: &Attempt, _: &Setup) -> Result<(Box<dyn FabricLink>, Vec<u8>), Error> {
        if self.fault.starts_with('/') && std::fs::remove_file(&self.fault).is_ok() {
            while !Path::new(&self.fault).exists() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        let name = random::<16>()?.to_vec();
        let listen = || {
            let socket = packet_socket()?;
            socket.bind(&address(&name)?)?;
            socket.listen(1).map(|()| socket)
        };
        let socket = listen().map_err(|error| io_error("open a Unix socket", error))?;
        let link = UnixLink {
            socket: Watched::new(socket, &Poller::new()?),
            unsent: VecDeque::new(),
            buffer: vec![0; inline_body::max_message(MAX_BODY)],
            should_panic: self.fault == "panics",
            has_had_body: false,
        };
        Ok((Box::new(link), name))
    }
}

struct UnixLink {
    /// It has a poller of its own, whose descriptor is readable when the socket can be written too.
    socket: Watched<Socket>,
    unsent: VecDeque<Vec<u8>>,
    buffer: Vec<u8>,
    should_panic: bool,
    has_had_body: bool,
}

impl UnixLink {
    fn send_message(&mut self, frame: &[u8], body: Option<&OutgoingBody>) -> Result<(), Error> {
        let flags = SendFlags::NOSIGNAL.bits() as i32;
        inline_body::encode(frame, body, |parts| {
            let slices = [0, 1, 2].map(|at| io::IoSlice::new(parts[at]));
            if !self.unsent.is_empty()
                || (self.socket.send_vectored_with_flags(&slices, flags)).is_err()
            {
                self.unsent.push_back(parts.concat());
            }
        })
    }

    /// Returns whether it sent anything. Reading reports a peer that has gone, after its last frames.
    fn flush(&mut self) -> bool {
        let (waiting, flags) = (self.unsent.len(), SendFlags::NOSIGNAL.bits() as i32);
        while let Some(message) = self.unsent.front()
            && self.socket.send_with_flags(message, flags).is_ok()
        {
            self.unsent.pop_front();
        }
        self.unsent.len() < waiting
    }
}

impl Link for UnixLink {
    fn profile(&self) -> LinkProfile {
        LinkProfile {
            min_body: 4096,
            max_body: MAX_BODY,
            max_frame_with_body: MAX_FRAME_WITH_BODY,
            is_ordered: true,
        }
    }

    fn has_room(&self) -> bool {
        self.unsent.is_empty()
    }

    fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Error> {
        self.send_message(frame, None)
    }

    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        self.send_message(frame, body.as_ref())?;
        inline_body::complete(body, inbound);
        Ok(())
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, _: Effort) -> Result<bool, Error> {
        let mut progress = self.flush();
        for _ in 0..READS_PER_POLL {
            match (&*self.socket).read(&mut self.buffer) {
                Ok(0) => return Err(Error::new(ErrorKind::Disconnected, "the peer has gone")),
                Ok(len) => {
                    progress = true;
                    self.has_had_body |= len > 2 * MAX_FRAME;
                    if !inline_body::deliver(&self.buffer[..len], inbound)? {
                        break;
                    }
                }
                // It comes once, ahead of what the peer sent before it closed.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(Error::io("read a Unix socket", error)),
            }
        }
        Ok(progress)
    }

    fn arm(&mut self) -> Result<Arm, Error> {
        if self.should_panic && self.has_had_body {
            let is_background = std::thread::current().name() == Some("rivelet");
            assert!(!is_background, "the link was told to panic");
            return Ok(Arm::Stalled);
        }
        self.socket.set_interest(if self.unsent.is_empty() {
            Interest::Read
        } else {
            Interest::ReadOrWrite
        })?;
        Ok(Arm::Sleep(None))
    }
}

impl FabricLink for UnixLink {
    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.poller().as_fd()
    }

    fn join(&mut self, params: &[u8]) -> Result<(), Error> {
        let connected = match self.socket.accept() {
            Ok((socket, _)) => socket.set_nonblocking(true).map(|()| socket),
            Err(_) => packet_socket().and_then(|it| it.connect(&address(params)?).map(|()| it)),
        };
        let socket = connected.map_err(|error| io_error("join a Unix socket", error))?;
        self.socket = Watched::new(socket, self.socket.poller());
        let (owner, slot) = (OwnerKey(0), 0);
        self.socket.set_token(Some(Token { owner, slot }))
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

    fn destroy(self: Box<Self>) -> Option<Parked> {
        None
    }
}
