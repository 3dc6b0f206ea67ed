//! What the engine does to a connection's rails.

use std::time::Instant;

use rivelet_core::drive::Arm;
use rivelet_proto::bond::Slot;
use rivelet_proto::session::Session;
use rivelet_proto::{Error, ErrorKind};

use super::OpenConnection;
use crate::engine::draining::FabricRail;
use crate::engine::shared::Shared;
use crate::link::Effort;
use crate::link::links::Links;
use crate::link::path::{Path, Rail};
use crate::link::rail::AnyLink;
use crate::link::rails::{Ended, Rails};

impl OpenConnection<'_> {
    /// Nothing, unless it has rails and has not ended.
    pub(in crate::engine) fn rails(&mut self) -> Option<&mut Rails> {
        self.path.links.as_mut()?.rails()
    }

    /// Changes its rails, sends what that makes ready and wakes waiters.
    pub(in crate::engine) fn with_rails<T>(
        &mut self,
        shared: &mut Shared,
        change: impl FnOnce(&mut Rails, &mut Session) -> T,
    ) -> Option<T> {
        self.rails()?;
        self.activate(shared);
        let path = &mut *self.path;
        let rails = path.links.as_mut()?.rails()?;
        let result = change(rails, &mut path.session);
        rails.settle(&mut path.session);
        self.transmit(shared);
        Some(result)
    }

    /// Acts on what its bond has come to need of the endpoint.
    pub(super) fn attend_to_rails(&mut self, shared: &mut Shared) {
        let Some(rails) = self.path.links.as_mut().and_then(Links::rails) else {
            return;
        };
        let (id, ended, bond) = (self.control.id, rails.take_ended(), rails.bond());
        while let Some(failover) = bond.poll_failover() {
            self.control.meter.note_failover();
            let (name, cause) = (failover.name, failover.cause);
            rivelet_core::log!(WARN, "failed over from {name}: {cause}");
        }
        if bond.take_news() {
            shared.rail_news.push(id);
        }
        if let Some(at) = bond.poll_timeout(Instant::now()) {
            shared.rail_timers.bring_forward(id, at);
        }
        self.dispose_of(shared, ended, false);
    }

    /// Takes down the rails of a session that has ended.
    pub(super) fn close_rails(
        &mut self,
        shared: &mut Shared,
        rails: Rails,
        notice: &[u8],
        end: &Result<(), Error>,
    ) {
        self.control.last_rails = rails.describe();
        shared.rail_news.push(self.control.id);
        shared.rail_timers.set(self.control.id, None);
        // After a failure the peer is unlikely to hear, and transfers want their memory back.
        let has_failed = end
            .as_ref()
            .is_err_and(|it| it.kind() != ErrorKind::Aborted);
        let fabrics_linger = !(has_failed || rails.has_sound_socket());
        self.dispose_of(shared, rails.close(notice), fabrics_linger);
    }

    fn dispose_of(&mut self, shared: &mut Shared, ended: Vec<Ended>, fabrics_linger: bool) {
        for Ended { slot, link } in ended {
            match link {
                AnyLink::Socket(socket) => shared.draining.linger(socket, &mut shared.leases),
                AnyLink::Fabric(fabric) => {
                    self.control.unfenced += 1;
                    let connection = self.control.id;
                    let rail = FabricRail {
                        connection,
                        slot,
                        fabric,
                    };
                    match fabrics_linger {
                        true => shared.draining.fence_soon(rail),
                        false => shared.draining.fence(rail),
                    }
                }
            }
        }
    }

    /// The fabric that was in `slot` has been destroyed.
    pub(in crate::engine) fn handle_fenced(&mut self, shared: &mut Shared, slot: Slot) {
        self.control.unfenced -= 1;
        if self.path.links.is_some() {
            self.with_rails(shared, |rails, session| {
                rails.bond().handle_fenced(slot, session)
            });
        } else if self.control.unfenced == 0 {
            self.handle_link_destroyed(shared, None);
        }
    }

    /// Returns whether the tick led to anything that a waiter might see. While every busy rail is heard
    /// it disturbs nobody who polls the connection.
    pub(in crate::engine) fn handle_rail_timeout(
        &mut self,
        shared: &mut Shared,
        now: Instant,
    ) -> bool {
        let (was_armed, before) = (self.path.is_armed, self.idle_snapshot());
        if let Some(links) = &mut self.path.links
            && links.rails().is_some_and(|it| it.bond().is_any_unheard())
        {
            // What has arrived counts before the silence does: this process may have been stopped.
            links.mark_sockets_due();
            self.activate(shared);
            self.poll_out_of_line(shared, Effort::Reported);
        }
        let path = &mut *self.path;
        if let Some(rails) = path.links.as_mut().and_then(Links::rails) {
            rails.bond().handle_timeout(now, &mut path.session);
            rails.settle(&mut path.session);
            if path.session.may_transmit() || path.session.changes().other {
                self.activate(shared);
                self.transmit(shared);
            }
            self.attend_to_rails(shared);
        }
        if self.path.is_armed || self.control.activity.is_self_polled() {
            return false;
        }
        let is_idle = was_armed && before.is_some() && self.idle_snapshot() == before;
        !(is_idle && matches!(self.arm(shared), Arm::Sleep(_)))
    }

    pub(crate) fn live_path(&mut self) -> Path {
        let active = self.describe_rails().into_iter().filter(|it| it.is_active);
        (self.control.info.path).with_lanes(active.map(|it| it.lane).collect())
    }

    pub(crate) fn describe_rails(&mut self) -> Vec<Rail> {
        let live = self.rails().map(|it| it.describe());
        live.unwrap_or_else(|| self.control.last_rails.clone())
    }
}
