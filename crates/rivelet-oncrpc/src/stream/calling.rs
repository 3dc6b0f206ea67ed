//! A requester on a stream, which offers no chunks.

use std::collections::HashSet;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rivelet_core::Buffer;
use rivelet_core::fork::ParentOnly;
use rivelet_rpcrdma::{Body, Chunks, Credits, Header};

use super::Socket;
use crate::link::{Answers, Calling, Link};
use crate::{Builder, Error, ErrorKind, Request, memory, replies};

pub(crate) fn dial(
    settings: &Builder,
    address: SocketAddr,
    timeout: Duration,
) -> Result<Box<dyn Calling>, Error> {
    let tcp = TcpStream::connect_timeout(&address, timeout.max(Duration::from_millis(1))).map_err(
        |cause| {
            Error::new(
                ErrorKind::Unreachable,
                format_args!("cannot connect to {address}: {cause}"),
            )
        },
    )?;
    Ok(Box::new(Caller {
        socket: Socket::new(ParentOnly::new(tcp), settings, settings.max_message)?,
        max_unsent: settings.max_message,
        credits: Credits::new(settings.credits),
        open: HashSet::new(),
    }))
}

struct Caller {
    socket: Socket,
    /// Calls wait while more bytes than this are queued.
    max_unsent: usize,
    /// Record marking has no grants, so there only what is asked for counts.
    credits: Credits,
    open: HashSet<u32>,
}

impl Caller {
    /// The XID and outcome of the call that `message` answers, if it answers one.
    fn handle_message(&mut self, message: Buffer) -> Option<(u32, Result<Buffer, Error>)> {
        if !self.socket.is_framed {
            let xid = replies::xid_of(&message).filter(|xid| self.open.remove(xid))?;
            return Some((xid, Ok(message)));
        }
        let reply = replies::screen(&message).filter(|reply| self.open.remove(&reply.xid()))?;
        self.credits.handle_reply(reply.credit());
        let (xid, len) = (reply.xid(), reply.payload().len());
        let checked = replies::check(&reply, &Chunks::default());
        Some((xid, checked.map(|()| memory::suffix(message, len))))
    }
}

impl Link for Caller {
    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.tcp.as_fd()
    }

    fn wake(&mut self) {
        self.socket.wake();
    }

    fn arm(&mut self) -> bool {
        !self.socket.reader.has_work() && !self.socket.writer.has_work()
    }
}

impl Calling for Caller {
    fn send(&mut self, xid: u32, request: &mut Request) -> Result<bool, Error> {
        let may_send = if self.socket.writer.held() > self.max_unsent {
            false
        } else if self.socket.is_framed {
            self.credits.try_spend()
        } else {
            self.open.len() < self.credits.asked() as usize
        };
        if may_send {
            self.open.insert(xid);
            self.socket.put(
                &Header::new(xid, self.credits.asked(), Body::Msg(Chunks::default())),
                request.message.bytes.clone(),
            );
        }
        Ok(may_send)
    }

    fn abandon(&mut self, xid: u32) -> bool {
        !self.socket.is_framed && self.open.remove(&xid)
    }

    fn poll(&mut self, answers: &mut Answers) -> Result<bool, Error> {
        let before = self.socket.reader.begin_turn();
        while let Some(message) = self.socket.reader.next(&self.socket.tcp)? {
            match self.handle_message(message) {
                Some(answer) => answers.finished.push(answer),
                None => answers.dropped += 1,
            }
        }
        if self.socket.reader.has_ended() {
            return Err(Error::new(ErrorKind::Disconnected, "the server closed it"));
        }
        Ok(self.socket.flush()? || self.socket.reader.received() > before)
    }
}
