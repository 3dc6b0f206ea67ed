//! What an open connection needs from the rest of its endpoint.

use rivelet_proto::session::TransferId;

use super::active::ActiveSet;
use super::config::Config;
use super::connection::ConnectionId;
use super::directory::Directory;
use super::draining::Draining;
use super::inboxes::Inboxes;
use super::leases::Leases;
use super::offload::Offload;
use super::shutdown::Shutdown;
use super::timers::Timers;

/// Every method of a connection that has an effect beyond it takes this. No part of it refers to a
/// connection but by id.
pub(crate) struct Shared {
    pub(super) active: ActiveSet,
    pub(super) timers: Timers<ConnectionId>,
    pub(super) deadlines: Timers<(ConnectionId, TransferId)>,
    pub(super) rail_timers: Timers<ConnectionId>,
    /// Connections whose rails have changed, or that have ended, and whose joins must be looked at.
    pub(super) rail_news: Vec<ConnectionId>,
    pub(super) directory: Directory,
    pub(super) leases: Leases,
    pub(super) inboxes: Inboxes,
    pub(super) draining: Draining,
    pub(super) shutdown: Shutdown,
    /// Connections that nobody needs any more, which their table is yet to remove.
    pub(super) unused: Vec<ConnectionId>,
}

impl Shared {
    pub(super) fn new(config: &Config, offload: &Offload) -> Self {
        Self {
            active: ActiveSet::default(),
            timers: Timers::default(),
            deadlines: Timers::default(),
            rail_timers: Timers::default(),
            rail_news: Vec::new(),
            directory: Directory::default(),
            leases: Leases::new(config),
            inboxes: Inboxes::default(),
            draining: Draining::new(offload.clone()),
            shutdown: Shutdown::default(),
            unused: Vec::new(),
        }
    }

    /// Ends a shutdown that has nothing left to wait for.
    pub(super) fn finish_shutdown_if_drained(&mut self) {
        if self.shutdown.is_under_way()
            && self.directory.live() == 0
            && !self.draining.is_destroying()
        {
            self.shutdown.finish(self.leases.end_all());
        }
    }
}
