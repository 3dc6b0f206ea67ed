//! The one descriptor that an endpoint sleeps on.

use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rivelet_proto::Error;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use super::os::io_error;

const SLOT_BITS: u32 = 4;
/// Set in the epoll data of a shared socket, whose other bits are its demultiplexer's key.
const SHARED: u64 = 1 << 63;

/// The engine's name for whatever holds some links or acceptors. It has at most 59 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OwnerKey(pub(crate) u64);

/// What is ready. A report can outlive its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token {
    pub(crate) owner: OwnerKey,
    /// Which of the owner's links or acceptors it is, from 0 to 15.
    pub(crate) slot: u8,
}

impl Token {
    fn pack(self) -> EventData {
        EventData::new_u64(self.owner.0 << SLOT_BITS | u64::from(self.slot))
    }

    fn unpack(data: u64) -> Self {
        Self {
            owner: OwnerKey(data >> SLOT_BITS),
            slot: (data % (1 << SLOT_BITS)) as u8,
        }
    }
}

/// What a descriptor is watched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interest {
    Nothing,
    Read,
    ReadOrWrite,
}

impl Interest {
    fn flags(self) -> EventFlags {
        match self {
            // A hang-up is reported whatever is asked for. This way it is only once.
            Self::Nothing => EventFlags::ONESHOT,
            Self::Read => EventFlags::IN,
            Self::ReadOrWrite => EventFlags::IN | EventFlags::OUT,
        }
    }
}

/// The reader of a socket that many links share. It [notifies](Poller::notify) those that get something.
pub(super) trait Demultiplexer: Send + Sync {
    /// `active_links` is how many links the engine polls for each call of this.
    fn handle_readable(&self, active_links: usize);

    fn handle_error(&self);
}

/// A level-triggered epoll set, and a list of links that were found ready in user space. Clones are
/// the same poller.
#[derive(Clone)]
pub(crate) struct Poller(Arc<Inner>);

struct Inner {
    epoll: OwnedFd,
    demultiplexers: Mutex<Slab<Weak<dyn Demultiplexer>>>,
    notified: Mutex<Vec<Token>>,
    has_notified: AtomicBool,
}

fn watch_error(error: rustix::io::Errno) -> Error {
    Error::io("watch a descriptor", error)
}

impl Poller {
    pub(crate) fn new() -> Result<Self, Error> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)
            .map_err(|error| io_error("make an epoll set", error))?;
        Ok(Self(Arc::new(Inner {
            epoll,
            demultiplexers: Mutex::default(),
            notified: Mutex::default(),
            has_notified: false.into(),
        })))
    }

    pub(crate) fn add(&self, fd: BorrowedFd<'_>, token: Token) -> Result<(), Error> {
        epoll::add(self, fd, token.pack(), EventFlags::IN).map_err(watch_error)
    }

    pub(super) fn change(
        &self,
        fd: BorrowedFd<'_>,
        token: Token,
        interest: Interest,
    ) -> Result<(), Error> {
        epoll::modify(self, fd, token.pack(), interest.flags()).map_err(watch_error)
    }

    /// Closing a descriptor is not enough: a child between `fork` and `exec` keeps it in the set.
    pub(super) fn remove(&self, fd: BorrowedFd<'_>) {
        // It fails only for a descriptor that is not in the set.
        let _ = epoll::delete(self, fd);
    }

    /// Returns the key for [`Self::remove_shared`].
    pub(super) fn add_shared(
        &self,
        fd: BorrowedFd<'_>,
        reader: Weak<dyn Demultiplexer>,
    ) -> std::io::Result<usize> {
        let mut demultiplexers = self.0.demultiplexers.lock();
        let data = EventData::new_u64(SHARED | demultiplexers.vacant_key() as u64);
        epoll::add(self, fd, data, EventFlags::IN)?;
        Ok(demultiplexers.insert(reader))
    }

    pub(super) fn remove_shared(&self, fd: BorrowedFd<'_>, key: usize) {
        self.remove(fd);
        self.0.demultiplexers.lock().remove(key);
    }

    /// Reports `token` once. It wakes nobody, so call it only under the endpoint's lock.
    pub(super) fn notify(&self, token: Token) {
        self.0.notified.lock().push(token);
        self.0.has_notified.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn has_notified(&self) -> bool {
        self.0.has_notified.load(Relaxed)
    }

    /// Appends what was reported in user space, with no system call.
    pub(crate) fn take_notified(&self, ready: &mut Vec<Token>) {
        if self.has_notified() {
            self.0.has_notified.store(false, Relaxed);
            ready.append(&mut self.0.notified.lock());
        }
    }

    /// Appends some of what is ready now, and returns whether any descriptor was. The kernel hands
    /// out the rest in turn.
    pub(crate) fn collect(&self, ready: &mut Vec<Token>, active_links: usize) -> bool {
        let mut events = [MaybeUninit::uninit(); 128];
        let events = match epoll::wait(self, &mut events, Some(&Timespec::default())) {
            Ok((events, _)) => &*events,
            Err(_) => &[],
        };
        for event in events {
            let (data, flags) = (event.data.u64(), event.flags);
            if data & SHARED == 0 {
                ready.push(Token::unpack(data));
            } else if let Some(reader) = self.demultiplexer((data & !SHARED) as usize) {
                reader.handle_readable(active_links);
                if flags.contains(EventFlags::ERR) {
                    reader.handle_error();
                }
            }
        }
        self.take_notified(ready);
        !events.is_empty()
    }

    fn demultiplexer(&self, key: usize) -> Option<Arc<dyn Demultiplexer>> {
        self.0.demultiplexers.lock().get(key)?.upgrade()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.epoll.as_fd()
    }
}

/// A socket and its entry in a poller, which goes when the socket does.
pub(super) struct Watched<T: AsFd> {
    socket: T,
    poller: Poller,
    token: Option<Token>,
    interest: Interest,
}

impl<T: AsFd> Watched<T> {
    /// It is not reported until it has a token.
    pub(super) fn new(socket: T, poller: &Poller) -> Self {
        Self {
            socket,
            poller: poller.clone(),
            token: None,
            interest: Interest::Read,
        }
    }

    pub(super) fn poller(&self) -> &Poller {
        &self.poller
    }

    pub(super) fn set_token(&mut self, token: Option<Token>) -> Result<(), Error> {
        let fd = self.socket.as_fd();
        match (self.token, token) {
            (None, None) => {}
            (None, Some(token)) => self.poller.add(fd, token)?,
            (Some(_), Some(token)) => self.poller.change(fd, token, Interest::Read)?,
            (Some(_), None) => self.poller.remove(fd),
        }
        (self.token, self.interest) = (token, Interest::Read);
        Ok(())
    }

    pub(super) fn set_interest(&mut self, interest: Interest) -> Result<(), Error> {
        if let Some(token) = self.token
            && interest != self.interest
        {
            self.poller.change(self.socket.as_fd(), token, interest)?;
            self.interest = interest;
        }
        Ok(())
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.socket
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        if self.token.is_some() {
            self.poller.remove(self.socket.as_fd());
        }
    }
}
