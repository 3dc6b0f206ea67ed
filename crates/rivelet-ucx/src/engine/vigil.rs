//! Notices the death of a peer on shared memory, which UCX 1.12 never does and 1.22 only at a keepalive.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Engine;
use crate::{EndpointId, Status};

/// The gate's name for the worker. Each watched process has its index.
pub(super) const WORKER: EventData = EventData::new_u64(u64::MAX);

pub(super) struct Watched {
    endpoint: EndpointId,
    process: OwnedFd,
}

impl Engine {
    /// Watches the peer's process if the endpoint is on shared memory, which proves that the peer is
    /// on this host. Without `pidfd_open` that is left to UCX.
    pub(super) fn keep_vigil(&mut self, endpoint: EndpointId, pid: Pid) {
        let lanes = self.worker.lanes(endpoint).unwrap_or_default();
        if !lanes.iter().any(|lane| lane.device() == "memory") {
            return;
        }
        let index = EventData::new_u64(self.watched.vacant_key() as u64);
        let opened = pidfd_open(pid, PidfdFlags::empty()).and_then(|process| {
            epoll::add(&self.gate, &process, index, EventFlags::IN).map(|()| process)
        });
        match opened {
            Ok(process) => {
                let index = self.watched.insert(Watched { endpoint, process });
                self.watched_by_endpoint.insert(endpoint, index);
            }
            Err(Errno::SRCH) => self.dead.push(endpoint),
            Err(error) => tracing::debug!(%error, "cannot watch a peer's process"),
        }
    }

    pub(super) fn end_vigil(&mut self, endpoint: EndpointId) {
        if let Some(index) = self.watched_by_endpoint.remove(&endpoint) {
            // Closing would not do, while a child that is being started has a copy. It fails only
            // for a descriptor that is not in the set.
            let _ = epoll::delete(&self.gate, &self.watched.remove(index).process);
        }
    }

    pub(super) fn look_for_deaths(&mut self) {
        if self.watched.is_empty() {
            return;
        }
        let mut events = [MaybeUninit::uninit(); 16];
        let Ok((events, _)) = epoll::wait(&self.gate, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            if let Some(&Watched { endpoint, .. }) = self.watched.get(event.data.u64() as usize) {
                self.end_vigil(endpoint);
                self.dead.push(endpoint);
            }
        }
    }

    /// Fails the endpoints of dead peers. The worker must be idle, so that all they sent has been taken.
    pub(super) fn bury_dead(&mut self) {
        for endpoint in std::mem::take(&mut self.dead) {
            self.fail(
                endpoint,
                &Status::CONNECTION_RESET.into_error("reach the peer"),
            );
        }
    }
}
