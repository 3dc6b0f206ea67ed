//! The link on a TCP stream.
//!
//! Each side first sends [`PREAMBLE`], and then frames as [`deframer`](super::deframer) describes.

pub(crate) mod reader;
mod writer;

use std::io::{self, IoSlice};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;

use rivelet_blob::DialProtocol;
use rivelet_core::drive::Arm;
use rivelet_core::fork::ParentOnly;
use rivelet_proto::link_io::{
    BodyId, FrameParts, Inbound, LinkProfile, MAX_FRAME_WITH_BODY, OutgoingBody,
};
use rivelet_proto::{Error, ErrorKind};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use self::reader::{ReadError, Reader};
use self::writer::Writer;
use super::os::{canonical, unreachable_error};
use super::poller::{Interest, Poller, Token, Watched};
use super::registry::{Provider, Transport};
use super::{Acceptor, Effort, Independence, Link, LinkSettings, SocketLink, SocketProvider};

const PREAMBLE: &[u8; 8] = b"RIVELET\n";
/// The most that waits unsent in the kernel, where a small message cannot overtake it.
const MAX_UNSENT: u32 = 128 << 10;
const ACCEPTS_PER_POLL: usize = 16;

pub(super) fn provider(_: &LinkSettings, poller: &Poller) -> Provider {
    Provider::Socket(Box::new(TcpProvider(poller.clone())))
}

struct TcpProvider(Poller);

fn stream_socket(address: SocketAddr) -> io::Result<ParentOnly<Socket>> {
    let domain = Domain::for_address(address);
    ParentOnly::open(|| Socket::new(domain, Type::STREAM.nonblocking(), None))
}

impl SocketProvider for TcpProvider {
    fn protocol(&self) -> DialProtocol {
        DialProtocol::Tcp
    }

    fn connect(
        &self,
        peer: SocketAddr,
        interface: Option<&str>,
    ) -> Result<Box<dyn SocketLink>, Error> {
        let bound = stream_socket(peer).and_then(|socket| {
            match interface.map(|name| socket.bind_device(Some(name.as_bytes()))) {
                // Before Linux 5.7 that takes a privilege, and the kernel's route has to do.
                Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
                _ => Ok(socket),
            }
        });
        let link = bound.and_then(|socket| match socket.connect(&peer.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            _ => TcpLink::new(socket, &self.0, peer),
        });
        Ok(Box::new(link.map_err(|error| unreachable_error(&error))?))
    }

    fn listen(&self, address: SocketAddr) -> io::Result<(Box<dyn Acceptor>, SocketAddr)> {
        let socket = stream_socket(address)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(4096)?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok((Box::new(TcpAcceptor(Watched::new(socket, &self.0))), bound))
    }
}

struct TcpAcceptor(Watched<ParentOnly<Socket>>);

impl Acceptor for TcpAcceptor {
    fn watch(&mut self, token: Option<Token>) -> Result<(), Error> {
        self.0.set_token(token)
    }

    fn batch_size(&self) -> usize {
        ACCEPTS_PER_POLL
    }

    fn accept(&mut self) -> io::Result<Box<dyn SocketLink>> {
        let mut peer = None;
        let socket = ParentOnly::open(|| {
            let (socket, address) = self.0.accept()?;
            peer = address.as_socket();
            io::Result::Ok(socket)
        })?;
        socket.set_nonblocking(true)?;
        let peer = peer.ok_or(io::ErrorKind::InvalidData)?;
        Ok(Box::new(TcpLink::new(socket, self.0.poller(), peer)?))
    }
}

impl Drop for TcpAcceptor {
    /// Closing is not enough: a child that is being spawned has a copy, which would go on listening.
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Read);
    }
}

struct TcpLink {
    socket: Watched<Arc<ParentOnly<Socket>>>,
    local: SocketAddr,
    peer: SocketAddr,
    reader: Reader,
    writer: Writer,
}

impl TcpLink {
    fn new(socket: ParentOnly<Socket>, poller: &Poller, peer: SocketAddr) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
        // After a failure nothing else would end a connection to a host that has gone.
        socket.set_keepalive(true)?;
        let local = socket.local_addr()?.as_socket();
        Ok(Self {
            socket: Watched::new(Arc::new(socket), poller),
            local: canonical(local.ok_or(io::ErrorKind::InvalidData)?),
            peer: canonical(peer),
            reader: Reader::default(),
            writer: Writer::new(),
        })
    }

    #[cold]
    fn explain(&self, error: &io::Error) -> Error {
        if self.writer.has_written() || self.reader.has_read() {
            let cut = if self.reader.is_mid_frame() {
                " in the middle of a frame"
            } else {
                ""
            };
            let text = match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    format!("the peer's socket closed{cut}: its process has probably ended")
                }
                _ => format!("the connection was cut{cut}: {error}"),
            };
            return Error::new(ErrorKind::Disconnected, text);
        }
        unreachable_error(error)
    }
}

impl Link for TcpLink {
    fn profile(&self) -> LinkProfile {
        LinkProfile {
            min_body: 4096,
            max_body: 512 << 10,
            max_frame_with_body: MAX_FRAME_WITH_BODY,
            is_ordered: true,
        }
    }

    fn independence(&self) -> Independence {
        Independence::Always
    }

    fn has_room(&self) -> bool {
        self.writer.has_room()
    }

    /// An exit with input unread resets the connection, and the kernel then drops what it has not
    /// sent. With a low-water mark of 1, a socket is writable only when there is none of that.
    fn is_flushed(&self) -> bool {
        if !self.writer.is_idle() || self.socket.set_tcp_notsent_lowat(1).is_err() {
            return false;
        }
        let mut socket = [PollFd::new(&*self.socket, PollFlags::OUT)];
        let polled = rustix::event::poll(&mut socket, Some(&Timespec::default()));
        let restored = self.socket.set_tcp_notsent_lowat(MAX_UNSENT);
        polled.is_ok() && restored.is_ok() && socket[0].revents() == PollFlags::OUT
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Error> {
        self.writer.push(&[frame], None);
        self.writer.write(&self.socket, drop).map(drop)
    }

    fn send_parts(&mut self, parts: FrameParts<'_>, _: &mut Vec<u8>) -> Result<(), Error> {
        self.writer
            .push(&[&parts.head, parts.header, parts.payload], None);
        self.writer.write(&self.socket, drop).map(drop)
    }

    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error> {
        if self.writer.push(&[frame], body) {
            self.uncork(inbound)?;
        }
        Ok(())
    }

    fn send_records(&mut self, records: &[IoSlice<'_>]) -> Result<(), Error> {
        self.writer.write_records(&self.socket, records)
    }

    fn uncork(&mut self, inbound: &mut dyn Inbound) -> Result<(), Error> {
        if self.writer.has_room() {
            self.writer
                .write(&self.socket, |id| inbound.completed(id))?;
        }
        Ok(())
    }

    fn let_go(&mut self, id: BodyId) -> bool {
        self.reader.let_go(id) || self.writer.let_go(id)
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error> {
        if effort == Effort::Unreported && self.writer.is_idle() && !self.reader.is_paused() {
            return Ok(false);
        }
        let wrote = self
            .writer
            .write(&self.socket, |id| inbound.completed(id))?;
        let read = self.reader.read(&self.socket, inbound);
        // A failed write is reported only after all that the peer sent, which may say why.
        match (read, self.writer.failure()) {
            (Err(ReadError::Stream(error)), _) => Err(error),
            (Ok(false) | Err(ReadError::Socket(_)), Some(error)) => Err(self.explain(error)),
            (Err(ReadError::Socket(error)), None) => Err(self.explain(&error)),
            (Ok(read), _) => Ok(read || wrote),
        }
    }

    fn shrink(&mut self) {
        self.reader.shrink();
        self.writer.shrink();
    }

    fn arm(&mut self) -> Result<Arm, Error> {
        if self.reader.is_paused() || self.writer.failure().is_some() {
            return Ok(Arm::Ready);
        }
        self.socket.set_interest(if self.writer.is_idle() {
            Interest::Read
        } else {
            Interest::ReadOrWrite
        })?;
        Ok(Arm::Sleep(None))
    }
}

impl SocketLink for TcpLink {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn watch(&mut self, token: Option<Token>) -> Result<(), Error> {
        self.socket.set_token(token)
    }

    fn own_socket(&self) -> Option<Arc<dyn AsFd + Send + Sync>> {
        Some(Arc::clone(&self.socket) as _)
    }

    fn is_drained(&self) -> bool {
        self.reader.is_drained()
    }

    fn local_addr(&self) -> SocketAddr {
        self.local
    }

    fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    fn has_heard(&self) -> bool {
        self.reader.has_read()
    }

    fn release_buffers(&mut self) {
        self.reader.discard_all();
        self.writer.copy_bodies();
    }

    fn finish(&mut self) {
        self.writer.finish(&self.socket);
    }
}
