//! Which rails a dialler opens, and when it tries again.

use std::time::{Duration, Instant};

use rivelet_proto::bond::RailId;

use super::handshake::HandshakeId;
use crate::link::interfaces::Via;
use crate::link::rails::RailState;

/// A join that fails is tried again after a quarter of the time for which they have failed, within these.
const RETRY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(30));
const MAX_RETRY_WHEN_STRANDED: Duration = Duration::from_millis(100);
const MIN_RETRY_OF_UNKNOWN_PATH: Duration = Duration::from_secs(1);

/// What a join is to bring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// A socket on the path with this index.
    Socket(usize),
    Fabric,
}

/// The joins for one goal, of which one runs at a time.
#[derive(Default)]
struct Tries {
    running: Option<HandshakeId>,
    has_worked: bool,
    /// The times of the first and the last of the failures in a row.
    failures: Option<(Instant, Instant)>,
    is_port_closed: bool,
}

impl Tries {
    fn due_at(&self, is_stranded: bool) -> Option<Instant> {
        let (first, last) = self.failures?;
        let wait = ((last - first) / 4).clamp(RETRY.0, RETRY.1);
        Some(match (is_stranded, self.has_worked) {
            (true, _) => last + wait.min(MAX_RETRY_WHEN_STRANDED),
            (false, true) => last + wait,
            (false, false) => last + wait.max(MIN_RETRY_OF_UNKNOWN_PATH),
        })
    }
}

struct SocketPath {
    via: Via,
    /// Oldest first. There are two while one replaces another that has fallen silent.
    rails: Vec<RailId>,
    tries: Tries,
}

/// What is to be done now.
#[derive(Default)]
pub(super) struct Actions {
    pub(super) joins: Vec<(Goal, Via)>,
    pub(super) needless: Vec<RailId>,
    /// Joins that were begun for a silence which has ended.
    pub(super) withdrawals: Vec<HandshakeId>,
    pub(super) next_try: Option<Instant>,
}

pub(super) struct RailPlan {
    /// The first is the one that was dialled.
    paths: Vec<SocketPath>,
    fabric: Tries,
    /// The most ports that this side has had for its fabric, or 0 if it has none.
    ports: usize,
    max: usize,
    allows_sockets: bool,
    /// Whether bulk or a failure has called for every rail.
    wants_all: bool,
}

impl RailPlan {
    pub(super) fn new(dialled: Via, socket: RailId, max: usize, allows_sockets: bool) -> Self {
        let mut plan = Self {
            paths: Vec::with_capacity(1),
            fabric: Tries::default(),
            ports: 0,
            max,
            allows_sockets,
            wants_all: false,
        };
        plan.add_paths(vec![dialled]);
        plan.handle_joined(Goal::Socket(0), socket);
        plan
    }

    pub(super) fn add_paths(&mut self, paths: Vec<Via>) {
        self.paths.extend(paths.into_iter().map(|via| SocketPath {
            via,
            rails: Vec::new(),
            tries: Tries::default(),
        }));
    }

    fn tries(&mut self, goal: Goal) -> &mut Tries {
        match goal {
            Goal::Socket(index) => &mut self.paths[index].tries,
            Goal::Fabric => &mut self.fabric,
        }
    }

    pub(super) fn handle_started(&mut self, goal: Goal, handshake: HandshakeId) {
        self.tries(goal).running = Some(handshake);
    }

    pub(super) fn handle_joined(&mut self, goal: Goal, rail: RailId) {
        *self.tries(goal) = Tries {
            has_worked: true,
            ..Tries::default()
        };
        if let Goal::Socket(index) = goal {
            self.paths[index].rails.push(rail);
        }
    }

    pub(super) fn handle_failed(&mut self, goal: Goal, now: Instant, is_port_closed: bool) {
        let tries = self.tries(goal);
        let first = tries.failures.map_or(now, |it| it.0);
        (tries.running, tries.failures) = (None, Some((first, now)));
        tries.is_port_closed = is_port_closed;
    }

    /// Whether nothing listens on any path.
    pub(super) fn is_listener_gone(&self) -> bool {
        self.paths.iter().all(|it| it.tries.is_port_closed)
    }

    pub(super) fn running(&self) -> impl Iterator<Item = HandshakeId> {
        let tries = self.paths.iter().map(|it| &it.tries).chain([&self.fabric]);
        tries.filter_map(|it| it.running)
    }

    pub(super) fn advance(&mut self, now: Instant, rails: &[RailState], is_bulk: bool) -> Actions {
        let mut actions = Actions::default();
        let state = |id: &RailId| rails.iter().find(|it| it.id == *id);
        let (mut sockets, mut covered) = (0, Vec::new());
        for path in &mut self.paths {
            path.rails.retain(|id| state(id).is_some());
            let mut sound =
                (path.rails.iter()).filter(|id| state(id).is_some_and(|it| !it.is_overdue));
            let has_use = sockets < if path.via.is_spare { 1 } else { self.max };
            let kept = has_use.then(|| sound.next()).flatten();
            actions.needless.extend(sound);
            if kept.is_some() || !has_use {
                actions.withdrawals.extend(path.tries.running);
                (path.tries.failures, path.tries.is_port_closed) = (None, false);
            }
            sockets += usize::from(kept.is_some());
            covered.push(kept.is_some());
        }
        let ports = rails.iter().filter_map(|it| it.port.as_ref());
        self.ports = ports.map(|it| it.of).fold(self.ports, usize::max);
        // A false alarm may have brought a second rail to a port. The older one stays.
        let mut sound = Vec::from_iter(
            (rails.iter().filter(|it| !it.is_overdue))
                .filter_map(|it| Some((&it.port.as_ref()?.name, it.id))),
        );
        sound.sort_unstable();
        let mut fabrics = 0;
        for on_one_port in sound.chunk_by(|a, b| a.0 == b.0) {
            actions
                .needless
                .extend(on_one_port[1..].iter().map(|it| it.1));
            fabrics += 1;
        }
        let is_on_sockets = self.allows_sockets && fabrics == 0;
        let is_stranded = fabrics == 0 && (sockets == 0 || !self.allows_sockets);
        self.wants_all |= is_bulk || sockets == 0 || (self.ports > 0 && fabrics == 0);

        let mut consider = |goal, tries: &Tries, via: &Via| match tries.due_at(is_stranded) {
            _ if tries.running.is_some() => {}
            Some(at) if at > now => {
                actions.next_try = Some(actions.next_try.map_or(at, |it| it.min(at)))
            }
            _ => actions.joins.push((goal, via.clone())),
        };
        // A path that keeps failing does not take the place of one that may work.
        let mut room = self.max - sockets;
        for (index, path) in self.paths.iter().enumerate().filter(|it| !covered[it.0]) {
            if sockets == 0 || (is_on_sockets && self.wants_all && !path.via.is_spare && room > 0) {
                room = room.saturating_sub(path.tries.failures.is_none().into());
                consider(Goal::Socket(index), &path.tries, &path.via);
            }
        }
        if fabrics < self.ports.min(if self.wants_all { self.max } else { 1 })
            && let Some(index) = covered.iter().position(|&it| it)
        {
            consider(Goal::Fabric, &self.fabric, &self.paths[index].via);
        }
        actions
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::FabricPort;

    /// The one that was dialled, another pair of cards, and a spare.
    fn plan(max: usize) -> RailPlan {
        let via = |port, is_spare| Via {
            peer: ([192, 0, 2, 1], port).into(),
            interface: None,
            is_spare,
        };
        let mut plan = RailPlan::new(via(0, false), RailId(0), max, true);
        plan.add_paths(vec![via(1, false), via(2, true)]);
        plan
    }

    fn rail(id: u32, is_overdue: bool) -> RailState {
        RailState {
            id: RailId(id),
            is_overdue,
            port: None,
        }
    }

    fn dialled(actions: &Actions) -> Vec<u16> {
        Vec::from_iter(actions.joins.iter().map(|it| it.1.peer.port()))
    }

    #[test]
    fn bulk_opens_further_cards_and_a_silence_every_path() {
        let next = |max, is_overdue, is_bulk| {
            dialled(&plan(max).advance(Instant::now(), &[rail(0, is_overdue)], is_bulk))
        };
        assert_eq!(next(8, false, false), [0; 0]);
        assert_eq!(next(8, false, true), [1]);
        assert_eq!(next(1, false, true), [0; 0]);
        assert_eq!(next(1, true, false), [0, 1, 2]);
    }

    #[test]
    fn false_alarm_leaves_no_second_rail_on_a_card() {
        let (mut plan, running) = (plan(8), HandshakeId::from_bits(7));
        plan.handle_joined(Goal::Socket(0), RailId(2));
        plan.handle_joined(Goal::Socket(2), RailId(4));
        plan.handle_started(Goal::Socket(0), running);
        let actions = plan.advance(Instant::now(), &[0, 2, 4].map(|id| rail(id, false)), false);
        assert_eq!(actions.needless, [RailId(2), RailId(4)]);
        assert!(actions.withdrawals == [running]);
    }

    #[test]
    fn second_rail_on_a_port_is_retired_and_takes_no_other_ports_place() {
        let on_port = |id, is_overdue| RailState {
            port: Some(FabricPort {
                name: "mlx5_0:1".to_owned(),
                of: 2,
            }),
            ..rail(id, is_overdue)
        };
        let advance = |is_overdue| {
            let rails = [on_port(3, false), rail(0, false), on_port(1, is_overdue)];
            plan(8).advance(Instant::now(), &rails, true)
        };
        let actions = advance(false);
        assert_eq!(actions.needless, [RailId(3)]);
        assert!(matches!(actions.joins[..], [(Goal::Fabric, _)]));
        assert_eq!(advance(true).needless, []);
    }

    #[test]
    fn long_outage_is_tried_seldom_unless_no_rail_is_left() {
        let (mut plan, start) = (plan(8), Instant::now());
        let now = start + Duration::from_secs(40);
        for at in [start, now] {
            plan.handle_failed(Goal::Socket(1), at, false);
        }
        let mut wait = |rails: &[RailState]| plan.advance(now, rails, true).next_try.unwrap() - now;
        assert_eq!(wait(&[rail(0, false)]), Duration::from_secs(10));
        assert_eq!(wait(&[]), MAX_RETRY_WHEN_STRANDED);
    }
}
