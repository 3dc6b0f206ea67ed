//! The one descriptor that a requester or a responder sleeps on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::Error;

/// An edge-triggered epoll set, so that a connection which is not being read keeps nobody awake.
pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub(crate) fn new() -> Result<Self, Error> {
        epoll::create(CreateFlags::CLOEXEC)
            .map(Self)
            .map_err(|cause| Error::io("make an epoll set", cause))
    }

    pub(crate) fn add(&self, fd: BorrowedFd<'_>, key: usize) -> Result<(), Error> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.0, fd, EventData::new_u64(key as u64), flags)
            .map_err(|cause| Error::io("watch a descriptor", cause))
    }

    /// The keys of some descriptors that have changed. A key can outlive its owner.
    pub(crate) fn changed(&self) -> Vec<usize> {
        let mut events = [MaybeUninit::uninit(); 128];
        let ready = epoll::wait(&self.0, &mut events, Some(&Timespec::default()));
        ready.map_or(Vec::new(), |(ready, _)| {
            ready
                .iter()
                .map(|event| event.data.u64() as usize)
                .collect()
        })
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
