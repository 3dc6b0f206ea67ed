//! One connection's links: the dialled one, and perhaps a faster one that carries the session.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::poller::{Poller, Token};
use super::remains::Remains;
use super::rudp::RudpLink;
use super::{Armed, Dialled, Link, Routed, poll_frames};
use crate::proto::error::Error;
use crate::proto::leases::Leases;
use crate::proto::port::{Cargo, Inbound, Shape, Ticket};
use crate::proto::session::Session;

/// How often a fabric is polled for the peer's last frames, once the peer is known to have left.
const FINAL_POLLS: usize = 256;

/// How long the dialled link has to tell why a fabric failed. A dying process loses its memory before
/// its sockets, by seconds if it has much. Only between hosts may that link be cut as well.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);
const WAIT_FOR_CAUSE_ON_ONE_HOST: Duration = Duration::from_secs(60);

pub(crate) struct Wire {
    key: usize,
    pub(super) dialled: Box<dyn Dialled>,
    pub(super) routed: Option<Box<dyn Routed>>,
    /// Whether the poller reports that the dialled link can be written.
    watching_writes: bool,
    /// Whether the poller leaves out the faster link until it is next armed.
    muted: bool,
    /// Whether the faster link has failed, and is no longer used.
    broken: bool,
    pub(super) is_on_one_host: bool,
}

impl Wire {
    /// `key` is what the poller's tokens will carry.
    pub(crate) fn new(
        key: usize,
        dialled: Box<dyn Dialled>,
        poller: &Poller,
    ) -> Result<Self, Error> {
        dialled
            .fd()
            .map_or(Ok(()), |fd| poller.add(fd, Token::Dialled(key)))?;
        Ok(Self {
            key,
            dialled,
            routed: None,
            watching_writes: false,
            muted: false,
            broken: false,
            is_on_one_host: false,
        })
    }

    /// This side's address, then the peer's.
    pub(crate) fn addresses(&self) -> (SocketAddr, SocketAddr) {
        self.dialled.addresses()
    }

    pub(crate) fn rudp(&mut self) -> Option<&mut RudpLink> {
        self.dialled.as_rudp()
    }

    /// Frees what a burst of traffic made the dialled link allocate.
    pub(crate) fn shrink(&mut self) {
        self.dialled.shrink();
    }

    /// Whether the peer has sent anything at all.
    pub(crate) fn has_heard(&self) -> bool {
        self.dialled.has_heard()
    }

    pub(super) fn attach(&mut self, routed: Box<dyn Routed>, poller: &Poller) -> Result<(), Error> {
        poller.add(routed.fd(), Token::Routed(self.key))?;
        self.routed = Some(routed);
        Ok(())
    }

    pub(super) fn detach(&mut self, poller: &Poller) -> Option<Box<dyn Routed>> {
        self.routed
            .take()
            .inspect(|routed| poller.remove(routed.fd()))
    }

    /// The link that carries the session.
    #[inline]
    fn link(&self) -> &dyn Link {
        match &self.routed {
            Some(routed) => &**routed,
            None => &*self.dialled,
        }
    }

    #[inline]
    fn link_mut(&mut self) -> &mut dyn Link {
        match &mut self.routed {
            Some(routed) => &mut **routed,
            None => &mut *self.dialled,
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        self.link().shape()
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        !self.broken && self.link().has_room()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        !self.broken && self.link().is_flushed()
    }

    /// Whether polling costs a system call.
    #[inline]
    pub(crate) fn is_socket(&self) -> bool {
        self.routed.is_none()
    }

    /// Gives the session what has arrived. `dialled_ready` is whether the poller reported that link.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        session: &mut Session,
        leases: &mut Leases,
        dialled_ready: bool,
        tries: u32,
    ) -> bool {
        let progress = self.poll_link(session, leases, tries);
        (dialled_ready && self.routed.is_some() && self.read_notice(session, leases)) || progress
    }

    #[inline]
    fn poll_link(&mut self, session: &mut Session, leases: &mut Leases, tries: u32) -> bool {
        !self.broken
            && self
                .link_mut()
                .poll(&mut session.receiver(leases), tries)
                .unwrap_or_else(|error| {
                    self.fail(session, error);
                    true
                })
    }

    #[cold]
    pub(crate) fn fail(&mut self, session: &mut Session, error: Error) {
        if self.is_socket() {
            return session.fail(error);
        }
        if std::mem::replace(&mut self.broken, true) {
            return;
        }
        let wait = match self.is_on_one_host {
            true => WAIT_FOR_CAUSE_ON_ONE_HOST,
            false => WAIT_FOR_CAUSE,
        };
        let notice = session.handle_fabric_failure(Instant::now() + wait, error);
        // A link that cannot take it has ended, which the next poll finds out.
        let _ = self.dialled.send(&notice, None);
    }

    /// Returns whether the dialled link shows that the peer has left.
    #[cold]
    fn read_notice(&mut self, session: &mut Session, leases: &mut Leases) -> bool {
        let (notices, result) = poll_frames(&mut *self.dialled);
        if notices.is_empty() && result.is_ok() {
            return false;
        }
        for _ in 0..FINAL_POLLS {
            if !self.poll_link(session, leases, 1) {
                break;
            }
        }
        for notice in notices {
            session.receiver(leases).frame(&notice, None);
        }
        session.fail(
            result.err().unwrap_or_else(|| {
                Error::violation("it sent more than a notice on the dialled link")
            }),
        );
        true
    }

    /// Sends one frame that the session has written. Returns the cargo's ticket if that is complete.
    #[inline]
    pub(crate) fn send(
        &mut self,
        session: &mut Session,
        frame: &[u8],
        cargo: Option<Cargo>,
    ) -> Option<Ticket> {
        self.link_mut().send(frame, cargo).unwrap_or_else(|error| {
            self.fail(session, error);
            None
        })
    }

    /// Sends the session's frames for as long as the link has room and `wanted` holds.
    #[inline(never)]
    pub(crate) fn transmit(
        &mut self,
        session: &mut Session,
        leases: &mut Leases,
        frame: &mut Vec<u8>,
        wanted: impl Fn(&Session) -> bool,
    ) -> bool {
        let mut sent = false;
        while session.may_transmit()
            && wanted(session)
            && self.has_room()
            && let Some(cargo) = session.poll_transmit(frame, leases)
        {
            sent = true;
            if let Some(ticket) = self.send(session, frame, cargo) {
                session.receiver(leases).completed(ticket);
            }
        }
        sent
    }

    /// `routed` is whether the faster link is being polled, and so should be armed too.
    pub(crate) fn arm(&mut self, poller: &Poller, routed: bool) -> Result<Armed, Error> {
        let dialled = self.dialled.arm()?;
        let watch_writes = dialled == Armed::ReadableOrWritable;
        if std::mem::replace(&mut self.watching_writes, watch_writes) != watch_writes
            && let Some(fd) = self.dialled.fd()
        {
            poller.change(fd, Token::Dialled(self.key), watch_writes)?;
        }
        match &mut self.routed {
            Some(link) if routed && !self.broken => {
                let armed = link.arm()?.max(dialled);
                if armed < Armed::Stalled && std::mem::take(&mut self.muted) {
                    poller.change(link.fd(), Token::Routed(self.key), false)?;
                }
                Ok(armed)
            }
            _ => Ok(dialled),
        }
    }

    /// Spares the poller a faster link that is polled anyway.
    pub(crate) fn mute(&mut self, poller: &Poller) {
        if let Some(link) = &self.routed {
            self.muted = true;
            poller.mute(link.fd(), Token::Routed(self.key));
        }
    }

    /// Ends both links. The notice goes first, so that the peer knows why its fabric fails. The
    /// dialled link is finished last, since its end is the proof that this side can touch nothing.
    pub(crate) fn close(mut self, notice: Option<&[u8]>, poller: &Poller) -> Remains {
        self.dialled.let_go();
        if let Some(notice) = notice {
            // A link that cannot take it has ended, which `Remains` finds out.
            let _ = self.dialled.send(notice, None);
        }
        let parked = self.detach(poller).and_then(Routed::destroy);
        self.dialled.finish();
        Remains::new(self.dialled, parked)
    }
}
