//! A responder on a stream, which refuses chunks.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rivelet_core::Buffer;
use rivelet_core::fork::ParentOnly;
use rivelet_rpcrdma::{Body, Chunks, Header, Screening, TransportError, grant, screen_call};
use rustix::net::{Shutdown, sockopt};
use slab::Slab;

use super::{Socket, broken};
use crate::budget::Grant;
use crate::link::{CallKey, Candidate, Link, Listening, Load, Received, Serving};
use crate::xdr::word_at;
use crate::{Builder, Error, ErrorKind, Message, memory};

/// A client whose host has vanished is noticed after a minute of silence.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 3;

pub(crate) fn listen(address: SocketAddr) -> Result<Box<dyn Listening>, Error> {
    let bind = || {
        let tcp = ParentOnly::open(|| TcpListener::bind(address))?;
        tcp.set_nonblocking(true)?;
        io::Result::Ok(Listener {
            address: tcp.local_addr()?,
            tcp,
        })
    };
    Ok(Box::new(bind().map_err(|cause| {
        Error::io(format_args!("listen on {address}"), cause)
    })?))
}

struct Listener {
    tcp: ParentOnly<TcpListener>,
    address: SocketAddr,
}

impl Drop for Listener {
    /// Closing is not enough: a child that is being spawned has a copy, which would go on listening.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.tcp, Shutdown::Read);
    }
}

impl Listening for Listener {
    fn fd(&self) -> BorrowedFd<'_> {
        self.tcp.as_fd()
    }

    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn next(&mut self) -> Result<Option<(SocketAddr, Candidate)>, Error> {
        let (tcp, peer) = match self.tcp.accept() {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            other => other.map_err(|cause| Error::io("accept a connection", cause))?,
        };
        let tcp = ParentOnly::new(tcp);
        let accept = |settings: &Builder| -> Result<Box<dyn Serving>, Error> {
            keep_alive(&tcp).map_err(|cause| Error::io("set up a socket", cause))?;
            Ok(Box::new(Server {
                socket: Socket::new(tcp, settings, settings.inline_size)?,
                credits: settings.credits,
                max_message: settings.max_message,
                open: Slab::new(),
                grant: None,
                was_woken: false,
            }))
        };
        Ok(Some((peer, Box::new(accept))))
    }
}

fn keep_alive(tcp: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_tcp_keepidle(tcp, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(tcp, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(tcp, KEEPALIVE_PROBES)?;
    sockopt::set_socket_keepalive(tcp, true)
}

struct Server {
    socket: Socket,
    credits: u32,
    max_message: usize,
    /// The header that each call's reply will have.
    open: Slab<Header>,
    /// That of the call which is being read.
    grant: Option<Grant>,
    /// Set when the descriptor shows something, and cleared by the next poll.
    was_woken: bool,
}

enum Verdict {
    Serve(Header, Buffer),
    Answer(Header),
    Drop,
}

fn classify(message: Buffer, is_framed: bool, credits: u32) -> Verdict {
    let header = |xid, asked, body| Header::new(xid, grant(asked, credits), body);
    let plain = || Body::Msg(Chunks::default());
    if !is_framed {
        return match word_at(&message, 0) {
            Some(xid) => Verdict::Serve(header(xid, credits, plain()), message),
            None => Verdict::Drop,
        };
    }
    // The framing has already refused what is too long.
    match screen_call(&message, u64::MAX) {
        Screening::Drop => Verdict::Drop,
        Screening::Reject(rejection) => Verdict::Answer(rejection.answer(credits)),
        Screening::Accept(call) if call.to_header().body == plain() => {
            let (header, len) = (
                header(call.xid(), call.credit(), plain()),
                call.payload().len(),
            );
            Verdict::Serve(header, memory::suffix(message, len))
        }
        Screening::Accept(call) => Verdict::Answer(header(
            call.xid(),
            call.credit(),
            Body::Error(TransportError::Chunk),
        )),
    }
}

impl Server {
    /// A call takes a credit until its reply has left. A client that has none is not read from.
    fn has_room(&self) -> bool {
        self.open.len() + self.socket.writer.messages() < self.credits as usize
    }

    /// A client may close its half, and still wait for its replies.
    fn is_over(&self) -> bool {
        self.socket.reader.has_ended() && self.open.is_empty() && self.socket.writer.messages() == 0
    }

    fn handle_message(&mut self, message: Buffer, calls: &mut Vec<Received>) {
        let mut grant = self.grant.take();
        match classify(message, self.socket.is_framed, self.credits) {
            Verdict::Serve(header, bytes) => {
                if let Some(grant) = &mut grant {
                    grant.shrink_to(bytes.len());
                }
                let key = self.open.insert(header);
                calls.push(Received { key, bytes, grant });
            }
            Verdict::Answer(header) => self.socket.put(&header, Buffer::new()),
            Verdict::Drop => {}
        }
    }
}

impl Link for Server {
    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.tcp.as_fd()
    }

    fn wake(&mut self) {
        self.was_woken = true;
        self.socket.wake();
    }

    fn arm(&mut self) -> bool {
        let can_read = self.has_room() && self.socket.reader.has_work();
        !(can_read || self.was_woken || self.socket.writer.has_work() || self.is_over())
    }
}

impl Serving for Server {
    fn poll(&mut self, calls: &mut Vec<Received>) -> Result<bool, Error> {
        // No read would show a reset of a connection that is held back.
        if std::mem::take(&mut self.was_woken)
            && (!self.has_room() || self.socket.reader.wanted().is_some())
            && let Some(cause) = self.socket.tcp.take_error().map_err(broken)?
        {
            return Err(broken(cause));
        }
        let mut progress = self.socket.flush()?;
        let before = (self.socket.reader.begin_turn(), self.socket.reader.wanted());
        while self.has_room()
            && let Some(message) = self.socket.reader.next(&self.socket.tcp)?
        {
            progress = true;
            self.handle_message(message, calls);
        }
        if self.is_over() {
            return Err(Error::new(ErrorKind::Disconnected, "the client closed it"));
        }
        if self.socket.reader.has_ended() {
            progress |= self.grant.take().is_some();
        }
        Ok(progress || (self.socket.reader.received(), self.socket.reader.wanted()) != before)
    }

    fn admit(&mut self, grant: Grant) {
        self.grant = Some(grant);
        self.socket.reader.admit();
    }

    fn reply(&mut self, call: CallKey, reply: Message) -> Result<(), Error> {
        self.socket.put(&self.open.remove(call), reply.bytes);
        Ok(())
    }

    fn discard(&mut self, call: CallKey) {
        self.open.remove(call);
    }

    fn load(&self) -> Load {
        let Socket { reader, writer, .. } = &self.socket;
        Load {
            // The transport header is not counted, so that the largest call fits the least budget.
            wanted: reader.wanted().map(|len| len.min(self.max_message)),
            is_receiving: self.grant.is_some(),
            unsent: writer.held(),
            is_flushed: writer.messages() == 0,
            moved: reader.received() + writer.sent(),
        }
    }
}
