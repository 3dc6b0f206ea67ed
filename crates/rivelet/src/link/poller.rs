//! The one descriptor that an endpoint sleeps on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::io_error;
use crate::proto::error::Error;

/// Whose descriptor is ready. An event can outlive its owner, so a key may be stale or reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Token {
    Dialled(usize),
    Routed(usize),
    Listener(usize),
    Remains(usize),
    Datagrams(usize),
    /// A UDP socket that also has ICMP errors to read.
    DatagramErrors(usize),
}

impl Token {
    fn pack(self) -> EventData {
        let (key, kind) = match self {
            Self::Dialled(key) => (key, 0),
            Self::Routed(key) => (key, 1),
            Self::Listener(key) => (key, 2),
            Self::Remains(key) => (key, 3),
            Self::Datagrams(key) | Self::DatagramErrors(key) => (key, 4),
        };
        EventData::new_u64((key as u64) << 3 | kind)
    }

    fn unpack(event: epoll::Event) -> Self {
        let (data, flags) = (event.data.u64(), event.flags);
        let datagrams = if flags.contains(EventFlags::ERR) {
            Self::DatagramErrors
        } else {
            Self::Datagrams
        };
        [
            Self::Dialled,
            Self::Routed,
            Self::Listener,
            Self::Remains,
            datagrams,
        ][data as usize & 7]((data >> 3) as usize)
    }
}

/// A level-triggered epoll set.
pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub(crate) fn new() -> Result<Self, Error> {
        epoll::create(CreateFlags::CLOEXEC)
            .map(Self)
            .map_err(|error| io_error("make an epoll set", error))
    }

    pub(crate) fn add(&self, fd: BorrowedFd<'_>, token: Token) -> Result<(), Error> {
        epoll::add(&self.0, fd, token.pack(), EventFlags::IN)
            .map_err(|error| Error::io("watch a descriptor", error))
    }

    pub(crate) fn change(
        &self,
        fd: BorrowedFd<'_>,
        token: Token,
        writable: bool,
    ) -> Result<(), Error> {
        let flags = if writable {
            EventFlags::IN | EventFlags::OUT
        } else {
            EventFlags::IN
        };
        epoll::modify(&self.0, fd, token.pack(), flags)
            .map_err(|error| Error::io("watch a descriptor", error))
    }

    /// Stops reporting that `fd` is readable, until [`Self::change`].
    pub(crate) fn mute(&self, fd: BorrowedFd<'_>, token: Token) {
        // If it fails, the descriptor is only reported again.
        let _ = epoll::modify(&self.0, fd, token.pack(), EventFlags::empty());
    }

    /// Closing a descriptor is not enough: a child between `fork` and `exec` keeps it in the set.
    pub(crate) fn remove(&self, fd: BorrowedFd<'_>) {
        // It fails only for a descriptor that is not in the set.
        let _ = epoll::delete(&self.0, fd);
    }

    /// Appends some of what is ready now. The kernel hands out the rest in turn.
    pub(crate) fn collect(&self, ready: &mut Vec<Token>) {
        let mut events = [MaybeUninit::uninit(); 128];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) {
            ready.extend(events.iter().copied().map(Token::unpack));
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
