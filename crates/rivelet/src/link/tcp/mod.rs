//! The link on a TCP stream.
//!
//! Each side first sends [`PREAMBLE`]. A frame is its length and its body's length as little-endian
//! `u32`s, then the frame, then the body.

mod reader;
mod writer;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rivelet_core::fork::ParentOnly;
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{Domain, Socket, Type};

use self::reader::Reader;
use self::writer::Writer;
use super::{Armed, Dialled, Link, canonical, unreachable_error};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::path::Transport;
use crate::proto::port::{Cargo, Inbound, Shape, Ticket};

const PREAMBLE: &[u8; 8] = b"RIVELET\n";
const PREFIX: usize = 8;
/// The most that waits unsent in the kernel, where a small message cannot overtake it.
const MAX_UNSENT: u32 = 128 << 10;

fn stream_socket(address: SocketAddr) -> io::Result<ParentOnly<Socket>> {
    let domain = Domain::for_address(address);
    ParentOnly::open(|| Socket::new(domain, Type::STREAM.nonblocking(), None))
}

pub(crate) struct TcpPort(ParentOnly<Socket>);

impl TcpPort {
    pub(crate) fn bind(address: SocketAddr) -> io::Result<(Self, SocketAddr)> {
        let socket = stream_socket(address)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(4096)?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok((Self(socket), bound))
    }

    pub(crate) fn accept(&self) -> io::Result<TcpLink> {
        let mut peer = None;
        let socket = ParentOnly::open(|| {
            let (socket, address) = self.0.accept()?;
            peer = address.as_socket();
            io::Result::Ok(socket)
        })?;
        socket.set_nonblocking(true)?;
        TcpLink::new(socket, peer.ok_or(io::ErrorKind::InvalidData)?)
    }
}

impl AsFd for TcpPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) struct TcpLink {
    socket: ParentOnly<Socket>,
    addresses: (SocketAddr, SocketAddr),
    reader: Reader,
    writer: Writer,
}

impl TcpLink {
    /// Begins to connect. Until that succeeds the link simply has no room.
    pub(crate) fn connect(peer: SocketAddr) -> io::Result<Self> {
        let socket = stream_socket(peer)?;
        match socket.connect(&peer.into()) {
            Err(error)
                if error.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
            {
                Err(error)
            }
            _ => Self::new(socket, peer),
        }
    }

    fn new(socket: ParentOnly<Socket>, peer: SocketAddr) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
        // After a failure nothing else would end a connection to a host that has gone.
        socket.set_keepalive(true)?;
        let local = socket
            .local_addr()?
            .as_socket()
            .ok_or(io::ErrorKind::InvalidData)?;
        let [local, peer] = [local, peer].map(canonical);
        Ok(Self {
            socket,
            addresses: (local, peer),
            reader: Reader::new(),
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
    fn shape(&self) -> Shape {
        Shape {
            min_body: 4096,
            max_body: 512 << 10,
            is_ordered: true,
        }
    }

    fn has_room(&self) -> bool {
        self.writer.is_idle()
    }

    /// An exit with input unread resets the connection, and the kernel then drops what it has not
    /// sent. With a low-water mark of 1, a socket is writable only when there is none of that.
    fn is_flushed(&self) -> bool {
        if !self.writer.is_idle() || self.socket.set_tcp_notsent_lowat(1).is_err() {
            return false;
        }
        let mut socket = [PollFd::new(&self.socket, PollFlags::OUT)];
        let polled = rustix::event::poll(&mut socket, Some(&Timespec::default()));
        let restored = self.socket.set_tcp_notsent_lowat(MAX_UNSENT);
        polled.is_ok() && restored.is_ok() && socket[0].revents() == PollFlags::OUT
    }

    fn send(&mut self, frame: &[u8], cargo: Option<Cargo>) -> Result<Option<Ticket>, Error> {
        self.writer.send(&self.socket, frame, cargo)
    }

    fn poll(&mut self, inbound: &mut dyn Inbound, _tries: u32) -> Result<bool, Error> {
        let wrote = self.writer.flush(&self.socket, inbound)?;
        // A failed write is reported only after all that the peer sent, which may say why.
        match (
            self.reader.read(&self.socket, inbound)?,
            self.writer.failure(),
        ) {
            (Ok(false) | Err(_), Some(error)) => Err(self.explain(error)),
            (Err(error), None) => Err(self.explain(&error)),
            (Ok(read), _) => Ok(read || wrote),
        }
    }

    fn arm(&mut self) -> Result<Armed, Error> {
        Ok(
            if self.reader.is_paused() || self.writer.failure().is_some() {
                Armed::Ready
            } else if self.writer.is_idle() {
                Armed::Readable
            } else {
                Armed::ReadableOrWritable
            },
        )
    }
}

impl Dialled for TcpLink {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn addresses(&self) -> (SocketAddr, SocketAddr) {
        self.addresses
    }

    fn has_heard(&self) -> bool {
        self.reader.has_read()
    }

    fn shrink(&mut self) {
        self.writer.shrink();
    }

    fn let_go(&mut self) {
        self.reader.discard_all();
        self.writer.copy_body();
    }

    fn finish(&mut self) {
        self.writer.finish(&self.socket);
    }
}
