//! A requester on a stream, which offers no chunks.

use std::collections::HashSet;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rivelet_core::Buffer;
use rivelet_rpcrdma::{Body, Chunks, Credits, Header};

use super::Socket;
use crate::link::{Answers, Calling, Link};
use crate::replies;
use crate::{Builder, Error, ErrorKind, Request};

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
        socket: Socket::new(tcp, settings)?,
        credits: Credits::new(settings.credits),
        open: HashSet::new(),
    }))
}

struct Caller {
    socket: Socket,
    /// Record marking has no grants, so there only what is asked for counts.
    credits: Credits,
    open: HashSet<u32>,
}

impl Link for Caller {
    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.tcp.as_fd()
    }

    fn wake(&mut self) {
        self.socket.wake();
    }

    fn arm(&mut self) -> bool {
        !self.socket.has_input() && !self.socket.can_flush()
    }
}

impl Calling for Caller {
    fn send(&mut self, xid: u32, request: &mut Request) -> Result<bool, Error> {
        let may_send = match self.socket.is_framed {
            _ if self.socket.unsent() > self.socket.limit => false,
            true => self.credits.try_spend(),
            false => self.open.len() < self.credits.asked() as usize,
        };
        if may_send {
            self.open.insert(xid);
            self.socket.put(
                &Header::new(xid, self.credits.asked(), Body::Msg(Chunks::default())),
                request.bytes(),
            );
        }
        Ok(may_send)
    }

    fn abandon(&mut self, xid: u32) -> bool {
        !self.socket.is_framed && self.open.remove(&xid)
    }

    fn poll(&mut self, answers: &mut Answers) -> Result<bool, Error> {
        let Self {
            socket,
            credits,
            open,
        } = self;
        let (progress, is_framed) = (socket.fill()?, socket.is_framed);
        let mut read = |message: &[u8]| {
            if !is_framed {
                let xid = replies::xid_of(message).filter(|xid| open.remove(xid))?;
                return Some((xid, Ok(Buffer::from(message))));
            }
            let reply = replies::screen(message).filter(|reply| open.remove(&reply.xid()))?;
            credits.handle_reply(reply.credit());
            Some((
                reply.xid(),
                replies::check(&reply, &Chunks::default()).map(|()| reply.payload().into()),
            ))
        };
        while let Some(answer) = socket.next(&mut read)? {
            answers.dropped += u64::from(answer.is_none());
            answers.finished.extend(answer);
        }
        if socket.has_ended {
            return Err(Error::new(ErrorKind::Disconnected, "the server closed it"));
        }
        Ok(socket.flush()? | progress)
    }
}
