//! A responder on a stream, which refuses chunks.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};

use rivelet_core::Buffer;
use rivelet_rpcrdma::{Body, Chunks, Header, Screening, TransportError, grant, screen_call};
use slab::Slab;

use super::Socket;
use crate::link::{CallKey, Candidate, Link, Listening, Serving};
use crate::xdr::word_at;
use crate::{Builder, Error, ErrorKind, Message};

pub(crate) fn listen(address: SocketAddr) -> Result<Box<dyn Listening>, Error> {
    let bind = || {
        let tcp = TcpListener::bind(address)?;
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
    tcp: TcpListener,
    address: SocketAddr,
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
        let accept = |settings: &Builder| -> Result<Box<dyn Serving>, Error> {
            Ok(Box::new(Server {
                socket: Socket::new(tcp, settings)?,
                credits: settings.credits,
                open: Slab::new(),
            }))
        };
        Ok(Some((peer, Box::new(accept))))
    }
}

struct Server {
    socket: Socket,
    credits: u32,
    /// The header that each call's reply will have.
    open: Slab<Header>,
}

enum Verdict {
    Serve(Header, Buffer),
    Answer(Header),
    Drop,
}

fn judge(message: &[u8], is_framed: bool, credits: u32) -> Verdict {
    let header = |xid, asked, body| Header::new(xid, grant(asked, credits), body);
    let serve = |xid, asked, call: &[u8]| {
        Verdict::Serve(
            header(xid, asked, Body::Msg(Chunks::default())),
            call.into(),
        )
    };
    if !is_framed {
        return word_at(message, 0).map_or(Verdict::Drop, |xid| serve(xid, credits, message));
    }
    // The framing has already refused what is too long.
    match screen_call(message, u64::MAX) {
        Screening::Drop => Verdict::Drop,
        Screening::Reject(rejection) => Verdict::Answer(rejection.answer(credits)),
        Screening::Accept(call) if call.to_header().body == Body::Msg(Chunks::default()) => {
            serve(call.xid(), call.credit(), call.payload())
        }
        Screening::Accept(call) => Verdict::Answer(header(
            call.xid(),
            call.credit(),
            Body::Error(TransportError::Chunk),
        )),
    }
}

impl Server {
    /// A client that goes past its credit, or does not read its replies, is not read from.
    fn has_room(&self) -> bool {
        self.open.len() < self.credits as usize && self.socket.unsent() <= self.socket.limit
    }

    /// A client may close its half, and still wait for its replies.
    fn is_over(&self) -> bool {
        self.socket.has_ended
            && !self.socket.has_input()
            && self.open.is_empty()
            && self.is_flushed()
    }
}

impl Link for Server {
    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.tcp.as_fd()
    }

    fn wake(&mut self) {
        self.socket.wake();
    }

    fn arm(&mut self) -> bool {
        !((self.has_room() && self.socket.has_input()) || self.socket.can_flush() || self.is_over())
    }
}

impl Serving for Server {
    fn poll(&mut self, calls: &mut Vec<(CallKey, Buffer)>) -> Result<bool, Error> {
        let mut progress = self.socket.flush()? | (self.has_room() && self.socket.fill()?);
        let (is_framed, credits) = (self.socket.is_framed, self.credits);
        while self.has_room()
            && let Some(verdict) = self
                .socket
                .next(|message| judge(message, is_framed, credits))?
        {
            progress = true;
            match verdict {
                Verdict::Serve(header, call) => calls.push((self.open.insert(header), call)),
                Verdict::Answer(header) => self.socket.put(&header, &[]),
                Verdict::Drop => {}
            }
        }
        if self.is_over() {
            return Err(Error::new(ErrorKind::Disconnected, "the client closed it"));
        }
        Ok(progress)
    }

    fn reply(&mut self, call: CallKey, reply: Message) -> Result<(), Error> {
        self.socket.put(&self.open.remove(call), &reply.bytes);
        Ok(())
    }

    fn discard(&mut self, call: CallKey) {
        self.open.remove(call);
    }

    fn is_flushed(&self) -> bool {
        self.socket.unsent() == 0
    }
}
