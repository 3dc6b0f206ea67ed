//! Further rails for connections that are open.
//!
//! A *join* is a handshake that names a connection. Its key exchange needs a secret from that
//! connection's first TLS session and the same two identities, so nobody else can finish it.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use rivelet_core::drive::after_unlock;
use rivelet_proto::bond::{RailId, Tier};
use rivelet_proto::handshake::{Agreement, RailAgreement, Tag};
use rivelet_proto::route::{Route, Routes};
use rivelet_proto::{Error, ErrorKind};

use super::handshake::Finished;
use super::handshakes::Handshakes;
use super::local::{JoinRequest, Local};
use super::rail_plan::{Goal, RailPlan};
use super::{Context, OpeningEvent};
use crate::engine::connection::{ConnectionId, ConnectionInfo};
use crate::engine::offload::{Completion, Offload};
use crate::engine::timers::Timers;
use crate::link::interfaces::Via;
use crate::link::rail::AnyLink;
use crate::link::rails::RailState;
use crate::link::registry::Transport;
use crate::link::tls::{KeyExchange, Peer};
use crate::link::{HeldPort, Role};

/// A join gets this long to connect, and a socket's that long in all, each with four times what the first
/// handshake took. A longer wait would be for the kernel's next try, long after the path has come back.
const CONNECT_TIME: Duration = Duration::from_millis(150);
const JOIN_TIME: Duration = Duration::from_secs(2);

/// The handshake that has opened a connection with rails.
pub(super) struct FirstHandshake {
    pub(super) role: Role,
    pub(super) peer: Peer,
    pub(super) agreement: RailAgreement,
    /// That of its control link.
    pub(super) transport: Transport,
    pub(super) port: Option<HeldPort>,
    pub(super) setup_time: Duration,
}

/// What a connection's first handshake has settled for its joins.
struct Terms {
    peer: Peer,
    tag: Tag,
    max: usize,
    best: Route,
    control: Route,
    /// That of a rail which is the control link of its handshake.
    control_tier: Tier,
    dialler: Option<Dialler>,
}

struct Dialler {
    plan: RailPlan,
    transport: Transport,
    /// A firewall or a NAT may know this side by its port.
    _port: Option<HeldPort>,
    last_number: u32,
    setup_time: Duration,
}

/// Each join has a number, which gives its socket and its fabric their ids.
pub(in crate::engine) fn rail_id(number: u32, is_fabric: bool) -> RailId {
    RailId(number << 1 | u32::from(is_fabric))
}

pub(in crate::engine) fn control_tier(agreement: &RailAgreement) -> Tier {
    match (agreement.route.is_control, agreement.allows_control) {
        (true, _) => Tier::Best,
        (false, true) => Tier::Fallback,
        (false, false) => Tier::Signalling,
    }
}

fn gone() -> Error {
    Error::new(ErrorKind::Refused, "it has no such connection to join")
}

/// The ports that a further rail should leave to those that have them.
fn busy_ports(rails: Vec<RailState>) -> Vec<String> {
    let sound = rails.into_iter().filter(|it| !it.is_overdue);
    Vec::from_iter(sound.filter_map(|it| Some(it.port?.name)))
}

#[derive(Default)]
pub(super) struct Joins {
    terms: BTreeMap<ConnectionId, Box<Terms>>,
    /// Those that were accepted.
    by_tag: HashMap<Tag, ConnectionId>,
    timers: Timers<ConnectionId>,
}

impl Joins {
    /// Takes a connection that has opened with rails.
    pub(super) fn register(
        &mut self,
        info: &ConnectionInfo,
        first: FirstHandshake,
        local: &Local,
        offload: &Offload,
    ) {
        let FirstHandshake {
            role,
            peer,
            agreement,
            transport,
            port,
            setup_time,
        } = first;
        let dialler = (role == Role::Dialler).then(|| {
            let dialled = Via {
                peer: info.peer_addr,
                interface: None,
                is_spare: false,
            };
            let (max, allows_sockets) = (agreement.max, agreement.allows_control);
            Dialler {
                plan: RailPlan::new(dialled, rail_id(0, false), max, allows_sockets),
                transport,
                _port: port,
                last_number: 0,
                setup_time,
            }
        });
        let terms = Terms {
            peer,
            tag: agreement.tag,
            max: agreement.max,
            best: agreement.route,
            control: Route {
                name: transport.name(),
                transport: transport.name(),
                is_control: true,
                has_ports: false,
            },
            control_tier: control_tier(&agreement),
            dialler,
        };
        self.terms.insert(info.id, terms.into());
        if role == Role::Listener {
            self.by_tag.insert(agreement.tag, info.id);
        } else if (agreement.interfaces.iter()).any(|it| it.contains(&info.peer_addr)) {
            let (connection, ends) = (info.id, (info.local_addr.ip(), info.peer_addr));
            let (providers, reporter) = (local.providers().clone(), offload.reporter());
            after_unlock(move || {
                let paths = providers.further_paths(ends, &agreement.interfaces);
                reporter.report(Completion::Opening(OpeningEvent::Paths {
                    connection,
                    paths,
                }));
            });
        }
    }

    pub(super) fn handle_paths(&mut self, cx: &mut Context<'_>, id: ConnectionId, paths: Vec<Via>) {
        if let Some(dialler) = self.dialler(id).filter(|_| !paths.is_empty()) {
            dialler.plan.add_paths(paths);
            cx.with_rails(id, |rails, session| rails.bond().note_spare_path(session));
            cx.shared.rail_news.push(id);
        }
    }

    fn dialler(&mut self, id: ConnectionId) -> Option<&mut Dialler> {
        self.terms.get_mut(&id)?.dialler.as_mut()
    }

    /// Starts the joins that a connection needs now, or forgets one that has ended.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context<'_>,
        id: ConnectionId,
        local: &Local,
        handshakes: &mut Handshakes,
    ) {
        let Some((rails, is_bulk)) = cx.rail_states(id) else {
            return self.forget(id, handshakes);
        };
        let Some(terms) = self.terms.get_mut(&id) else {
            return;
        };
        let (Some(dialler), now) = (&mut terms.dialler, Instant::now()) else {
            return;
        };
        let actions = dialler.plan.advance(now, &rails, is_bulk);
        self.timers.set(id, actions.next_try);
        let busy_ports = busy_ports(rails);
        for (goal, via) in actions.joins {
            dialler.last_number += 1;
            let is_fabric = goal == Goal::Fabric;
            let request = JoinRequest {
                connection: id,
                goal,
                transport: dialler.transport,
                via,
                name: (terms.tag, dialler.last_number),
                peer: &terms.peer,
                route: if is_fabric { terms.best } else { terms.control },
                timeout: (!is_fabric).then(|| JOIN_TIME + 4 * dialler.setup_time),
            };
            match local.start_join(request, handshakes) {
                Ok(handshake) => {
                    let started = handshakes.get_mut(handshake);
                    started.avoid_ports(busy_ports.clone());
                    started.connect_within(CONNECT_TIME + 4 * dialler.setup_time);
                    dialler.plan.handle_started(goal, handshake);
                }
                Err(error) => {
                    dialler
                        .plan
                        .handle_failed(goal, now, error.is_port_closed());
                    cx.shared.rail_news.push(id);
                }
            }
        }
        if dialler.plan.is_listener_gone() {
            cx.with_rails(id, |rails, session| rails.bond().handle_peer_gone(session));
        }
        // One that has been let in is nearly done, and the listener would take its end for a failure.
        for join in actions.withdrawals {
            if !handshakes.get(join).protocol().is_greeted() {
                handshakes.withdraw(join);
            }
        }
        for rail in actions.needless {
            cx.with_rails(id, |rails, session| rails.bond().retire(rail, session));
        }
    }

    fn forget(&mut self, id: ConnectionId, handshakes: &mut Handshakes) {
        self.timers.set(id, None);
        match self.terms.remove(&id).map(|it| (it.tag, it.dialler)) {
            Some((_, Some(dialler))) => dialler
                .plan
                .running()
                .for_each(|it| handshakes.withdraw(it)),
            Some((tag, None)) => _ = self.by_tag.remove(&tag),
            None => {}
        }
    }

    /// The connection that a dialler has named, and the key exchange that only its peer can finish.
    pub(super) fn look_up(&self, tag: &Tag) -> Result<(ConnectionId, KeyExchange), Error> {
        let id = *self.by_tag.get(tag).ok_or_else(gone)?;
        Ok((id, self.terms[&id].peer.exchange_on_route(Role::Listener)))
    }

    /// The routes that a join which has proved itself may try, and the ports that it should leave alone.
    pub(super) fn admit(
        &self,
        cx: &mut Context<'_>,
        id: ConnectionId,
    ) -> Result<(Routes, Vec<String>), Error> {
        let (terms, (rails, _)) = self
            .terms
            .get(&id)
            .zip(cx.rail_states(id))
            .ok_or_else(gone)?;
        // Each may have a replacement, and so may a socket beside them.
        if rails.len() >= 2 * (terms.max + 1) {
            return Err(Error::new(
                ErrorKind::Limit,
                "it has all the rails that it may",
            ));
        }
        let mut available = vec![terms.best, terms.control];
        available.dedup();
        let routes = Routes {
            available,
            unavailable: Vec::new(),
        };
        Ok((routes, busy_ports(rails)))
    }

    /// Gives the connection the rail of a join that has succeeded. `goal` is the dialler's.
    pub(super) fn handle_joined(
        &mut self,
        cx: &mut Context<'_>,
        (id, goal): (ConnectionId, Option<Goal>),
        (finished, agreement): (Finished, Agreement),
        offload: &Offload,
    ) {
        let mut unused = Vec::new();
        let added = self.add_rail(cx, id, finished, agreement, &mut unused);
        for link in unused {
            match link {
                AnyLink::Socket(socket) => cx.shared.draining.linger(socket, &mut cx.shared.leases),
                AnyLink::Fabric(fabric) => offload.discard(fabric),
            }
        }
        match (self.dialler(id).zip(goal), added) {
            (Some((dialler, goal)), Some(rail)) => dialler.plan.handle_joined(goal, rail),
            (Some((dialler, goal)), None) => {
                dialler.plan.handle_failed(goal, Instant::now(), false)
            }
            (None, _) => return,
        }
        cx.shared.rail_news.push(id);
    }

    /// The links that the connection does not take are left in `unused`.
    fn add_rail(
        &self,
        cx: &mut Context<'_>,
        id: ConnectionId,
        mut finished: Finished,
        agreement: Agreement,
        unused: &mut Vec<AnyLink>,
    ) -> Option<RailId> {
        let is_fabric = !finished.links.is_on_socket();
        let tier = (self.terms.get(&id)).map(|it| {
            if is_fabric {
                Tier::Best
            } else {
                it.control_tier
            }
        });
        // Trust covers the transport that the first handshake chose, and no other.
        if tier == Some(Tier::Best) {
            finished.use_trust();
        }
        let (socket, fabric) = finished.links.into_rails(agreement.transport);
        let link = match fabric {
            Some(fabric) => {
                unused.push(socket.into_link());
                fabric
            }
            None => socket,
        };
        let (Some(tier), Some(terms), true) = (tier, agreement.rails, cx.has_rails(id)) else {
            unused.push(link.into_link());
            return None;
        };
        let rail = rail_id(terms.number, is_fabric);
        let added = cx.with_rails(id, |rails, session| {
            rails.add(session, link, rail, tier, finished.setup_time)
        })?;
        added.map(|()| rail).map_err(|link| unused.push(link)).ok()
    }

    pub(super) fn handle_failed(
        &mut self,
        cx: &mut Context<'_>,
        (id, goal): (ConnectionId, Goal),
        error: &Error,
    ) {
        if let Some(dialler) = self.dialler(id) {
            rivelet_core::log!(DEBUG, "a further rail could not be opened: {error}");
            (dialler.plan).handle_failed(goal, Instant::now(), error.is_port_closed());
            cx.shared.rail_news.push(id);
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// A connection that is due to be advanced.
    pub(super) fn pop_due(&mut self, now: Instant) -> Option<ConnectionId> {
        self.timers.pop_due(now)
    }
}
