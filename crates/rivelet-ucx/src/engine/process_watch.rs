//! Detects the death of a peer on shared memory, through a pidfd.
//!
//! UCX 1.12 never detects it, and 1.22 does only at a keepalive.

use std::collections::HashMap;
use std::mem::{self, MaybeUninit};
use std::os::fd::OwnedFd;

use rivelet_core::log;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use slab::Slab;

use crate::EndpointId;

struct Watched {
    endpoint: EndpointId,
    pidfd: OwnedFd,
}

/// The peer processes that are watched. Every call must be given the same epoll set.
#[derive(Default)]
pub(super) struct ProcessWatch {
    /// Each index is also the pidfd's key in the epoll set.
    watched: Slab<Watched>,
    by_endpoint: HashMap<EndpointId, usize>,
    /// Endpoints whose peers have died, and which have not been failed yet.
    dead: Vec<EndpointId>,
}

impl ProcessWatch {
    /// Watches the process of an endpoint's peer. Without `pidfd_open`, detection is left to UCX.
    pub(super) fn add(&mut self, epoll: &OwnedFd, endpoint: EndpointId, pid: Pid) {
        match self.try_add(epoll, endpoint, pid) {
            Ok(()) => {}
            Err(Errno::SRCH) => self.dead.push(endpoint),
            Err(error) => log!(DEBUG, "cannot watch a peer's process: {error}"),
        }
    }

    fn try_add(&mut self, epoll: &OwnedFd, endpoint: EndpointId, pid: Pid) -> Result<(), Errno> {
        let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
        let index = self.watched.vacant_key();
        epoll::add(
            epoll,
            &pidfd,
            EventData::new_u64(index as u64),
            EventFlags::IN,
        )?;
        self.watched.insert(Watched { endpoint, pidfd });
        self.by_endpoint.insert(endpoint, index);
        Ok(())
    }

    pub(super) fn remove(&mut self, epoll: &OwnedFd, endpoint: EndpointId) {
        if let Some(index) = self.by_endpoint.remove(&endpoint) {
            // Closing the pidfd would leave it in the set while a child, between `fork` and `exec`,
            // has a copy. This fails only for a descriptor that is not in the set.
            let _ = epoll::delete(epoll, &self.watched.remove(index).pidfd);
        }
    }

    /// Records the processes that have exited, without blocking.
    pub(super) fn poll(&mut self, epoll: &OwnedFd) {
        if self.watched.is_empty() {
            return;
        }
        let mut events = [MaybeUninit::uninit(); 16];
        let Ok((events, _)) = epoll::wait(epoll, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for event in events {
            if let Some(&Watched { endpoint, .. }) = self.watched.get(event.data.u64() as usize) {
                self.remove(epoll, endpoint);
                self.dead.push(endpoint);
            }
        }
    }

    pub(super) fn has_dead(&self) -> bool {
        !self.dead.is_empty()
    }

    pub(super) fn take_dead(&mut self) -> Vec<EndpointId> {
        mem::take(&mut self.dead)
    }
}
