//! Many senders, and one endpoint whose budget has room for few of their messages.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::each_seed;
use super::sim::{LIVENESS, MAX_MESSAGE, Sim};
use crate::Limits;
use crate::budget::{Budget, INITIAL_QUOTA, SessionKey, cost};
use crate::error::{ErrorKind, Reason};
use crate::frame::{Record, begin_frame};
use crate::link_io::Inbound;
use crate::message::Message;
use crate::session::{Session, Stage};

const SERVER: usize = 0;
const CLIENT: usize = 1;
const LARGEST: usize = cost(MAX_MESSAGE as u64) as usize;

struct Crowd {
    sims: Vec<Sim>,
    budget: Budget,
    now: Instant,
    /// By connection: the sizes of the messages that were sent, and how many were received.
    sent: Vec<Vec<usize>>,
    received: Vec<usize>,
}

impl Crowd {
    fn new(seed: u64, clients: usize, budget: usize) -> Self {
        let (now, budget) = (Instant::now(), Budget::new(budget, MAX_MESSAGE));
        let sim = |key| {
            let budgets = [budget.clone(), Budget::new(LARGEST, MAX_MESSAGE)];
            Sim::with_budgets(
                seed * 100 + key as u64,
                now,
                &budgets,
                SessionKey(key as u64),
            )
        };
        Self {
            sims: (0..clients).map(sim).collect(),
            budget,
            now,
            sent: vec![Vec::new(); clients],
            received: vec![0; clients],
        }
    }

    fn session(&mut self, key: usize, side: usize) -> &mut Session {
        &mut self.sims[key].sides[side].session
    }

    fn send(&mut self, key: usize, size: usize) -> bool {
        let mut message = Message::from(vec![self.sent[key].len() as u8; size]);
        let accepted = self.session(key, CLIENT).send(&mut message).unwrap();
        self.sent[key].extend(accepted.then_some(size));
        accepted
    }

    fn try_recv(&mut self, key: usize) -> bool {
        let Some(message) = self.session(key, SERVER).recv() else {
            return false;
        };
        let number = self.received[key];
        assert!(message.unwrap().unwrap().payload() == vec![number as u8; self.sent[key][number]]);
        self.received[key] += 1;
        true
    }

    /// Waits for a message as the engine would, and returns how long that took.
    fn recv(&mut self, key: usize) -> Duration {
        let start = self.now;
        for round in 0.. {
            if self.try_recv(key) {
                break;
            }
            assert!(round < 10_000, "connection {key} is deadlocked");
            if !self.settle() {
                self.pass(Duration::from_millis(50));
            }
        }
        self.now - start
    }

    fn serve_budget(&mut self) -> bool {
        let (now, any) = (self.now, self.budget.has_woken());
        while let Some(key) = self.budget.poll_woken() {
            self.session(key.0 as usize, SERVER).handle_budget(now);
        }
        any
    }

    /// Returns whether anything happened.
    fn settle(&mut self) -> bool {
        let mut any = false;
        while self
            .sims
            .iter_mut()
            .fold(false, |moved, sim| sim.step() | moved)
            | self.serve_budget()
        {
            any = true;
        }
        any
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        for side in self.sims.iter_mut().flat_map(|sim| &mut sim.sides) {
            if side.session.poll_timeout().is_some_and(|at| at <= self.now) {
                side.session.handle_timeout(self.now);
            }
        }
        self.settle();
    }

    fn is_flushed(&mut self, key: usize) -> bool {
        self.session(key, CLIENT).is_flushed()
    }

    /// The cost of the messages that are whole at the server and unread, beyond the initial quotas.
    fn held(&self) -> u64 {
        let unread = |(key, sim): (usize, &Sim)| {
            let whole = sim.sides[SERVER].session.whole_messages() as usize;
            let sizes = &self.sent[key][self.received[key]..whole];
            let total: u64 = sizes.iter().map(|&size| cost(size as u64)).sum();
            total.saturating_sub(INITIAL_QUOTA)
        };
        self.sims.iter().enumerate().map(unread).sum()
    }
}

#[test]
fn any_order_of_reading_gets_every_message_within_the_budget() {
    each_seed(300, |seed| {
        let mut random = Rng::with_seed(seed);
        let (clients, total) = (random.usize(2..8), random.usize(LARGEST..5 * LARGEST));
        let mut crowd = Crowd::new(seed, clients, total);
        for _ in 0..1500 {
            let key = random.usize(..clients);
            match random.u8(..40) {
                0..6 => _ = crowd.send(key, random.usize(..=MAX_MESSAGE) >> (random.u8(..4) * 4)),
                // A `recv` that is never tried again, and one that is dropped.
                6 | 7 => _ = crowd.try_recv(key),
                8 => crowd.session(key, SERVER).set_awaited(false),
                9 if crowd.received[key] < crowd.sent[key].len() => _ = crowd.recv(key),
                10 if random.u8(..4) == 0 => crowd.pass(Duration::from_millis(random.u64(..600))),
                11..16 => _ = crowd.serve_budget(),
                _ => (0..random.u8(..8)).for_each(|_| _ = crowd.sims[key].step()),
            }
            assert!(crowd.held() <= crowd.budget.in_use() as u64 && crowd.budget.in_use() <= total);
        }
        for key in 0..clients {
            while crowd.received[key] < crowd.sent[key].len() {
                crowd.recv(key);
            }
            let client = crowd.session(key, CLIENT);
            client.begin_closing(Stage::Closed, Reason::default());
            crowd.settle();
            assert!(matches!(crowd.session(key, CLIENT).end(), Some(Ok(()))));
        }
        assert_eq!(crowd.budget.in_use(), 0);
    });
}

#[test]
fn room_goes_to_senders_in_the_order_of_asking() {
    let mut crowd = Crowd::new(1, 6, 2 * LARGEST);
    let order = [3, 0, 5, 1, 4, 2];
    for key in order {
        // Later ones are smaller, and would fit sooner.
        crowd.send(key, MAX_MESSAGE - 1000 * crowd.sent.concat().len());
        crowd.settle();
    }
    for (place, key) in order.into_iter().enumerate() {
        assert_eq!(
            order.map(|key| crowd.is_flushed(key)),
            [0, 1, 2, 3, 4, 5].map(|at| at <= place)
        );
        assert!(crowd.try_recv(key));
        crowd.settle();
    }
}

#[test]
fn unused_quota_is_taken_back_for_a_sender_that_needs_it() {
    let mut crowd = Crowd::new(2, 2, 2 * LARGEST);
    crowd.send(0, MAX_MESSAGE);
    crowd.recv(0);
    crowd.settle();
    assert!(crowd.budget.in_use() > LARGEST / 2);
    crowd.send(1, MAX_MESSAGE);
    crowd.settle();
    assert!(crowd.is_flushed(1));
}

#[test]
fn idle_peer_gives_its_quota_back_when_the_budget_is_low() {
    let mut crowd = Crowd::new(2, 1, 2 * LARGEST);
    crowd.send(0, MAX_MESSAGE);
    crowd.recv(0);
    (0..3).for_each(|_| crowd.pass(LIVENESS / 5));
    assert_eq!(crowd.budget.in_use(), 0);
}

#[test]
fn message_that_nobody_takes_after_all_leaves_the_reserve_and_comes_again() {
    let mut crowd = Crowd::new(3, 2, LARGEST);
    (0..2).for_each(|key| _ = crowd.send(key, MAX_MESSAGE));
    crowd.settle();
    assert_eq!(crowd.budget.in_use(), 0);
    assert!(!crowd.try_recv(0));
    crowd.settle();
    assert_eq!(crowd.budget.in_use(), LARGEST);
    assert!(!crowd.is_flushed(0));

    assert_eq!(crowd.recv(1), Duration::from_millis(250));
    assert_eq!(crowd.recv(0), Duration::ZERO);
    crowd.settle();
    assert!(crowd.is_flushed(0) && crowd.is_flushed(1));
}

#[test]
fn connection_that_ends_holds_the_budget_only_for_its_unread_messages() {
    let mut crowd = Crowd::new(4, 1, 4 * LARGEST);
    crowd.send(0, MAX_MESSAGE);
    crowd.settle();
    crowd.sims[0].break_link();
    assert_eq!(crowd.budget.in_use(), LARGEST - INITIAL_QUOTA as usize);
    assert!(crowd.try_recv(0));
    assert_eq!(crowd.budget.in_use(), 0);
}

#[test]
fn close_does_not_wait_for_messages_that_only_the_caller_could_make_room_for() {
    let mut crowd = Crowd::new(5, 1, LARGEST);
    crowd.send(0, MAX_MESSAGE);
    let server = crowd.session(0, SERVER);
    server.begin_closing(Stage::Closed, Reason::default());
    crowd.settle();
    assert!(matches!(
        crowd.session(0, SERVER).poll_closed(),
        Some(Ok(()))
    ));
    assert!(crowd.session(0, CLIENT).poll_closed().is_none());
    crowd.session(0, SERVER).discard_messages();
    crowd.settle();
    assert!(matches!(crowd.session(0, CLIENT).end(), Some(Ok(()))));
}

#[test]
fn peer_that_sits_on_a_grant_while_others_wait_fails_alone() {
    let mut crowd = Crowd::new(6, 2, 2 * LARGEST);
    let mut frames = 0..;
    let mut lie = |crowd: &mut Crowd, record: Record<'_>| {
        let mut frame = Vec::new();
        begin_frame(frames.next().unwrap(), &mut frame);
        record.write(&mut frame);
        let side = &mut crowd.sims[0].sides[SERVER];
        side.session.frame(&frame, None);
    };
    crowd.sims[0].silence(CLIENT);
    let next = LARGEST as u64;
    lie(
        &mut crowd,
        Record::Blocked {
            next,
            backlog: next,
        },
    );
    crowd.send(1, MAX_MESSAGE);
    crowd.settle();
    for beat in 0..7 {
        assert!(beat > 5 || !crowd.is_flushed(1));
        lie(&mut crowd, Record::Ping(beat));
        crowd.pass(LIVENESS / 5);
    }
    let error = crowd.session(0, SERVER).can_send().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
    assert!(crowd.is_flushed(1));
}

#[test]
fn quota_grows_until_a_whole_window_crosses_in_one_round_trip() {
    let (limits, budgets) = (
        Limits::default(),
        [(); 2].map(|()| Budget::new(256 << 20, 64 << 20)),
    );
    let (random, now) = (Rng::with_seed(1), Instant::now());
    let mut sim = Sim::with_limits(random, now, &budgets, SessionKey(0), limits);
    let mut most_in_a_round = 0;
    // After a gentle start the receiver renews the quota before it reads that the sender is blocked.
    for offered in [[20; 100].as_slice(), &[limits.window_messages; 10]].concat() {
        for _ in 0..offered {
            let client = &mut sim.sides[CLIENT].session;
            client.send(&mut "8 bytes.".into()).unwrap();
        }
        while sim.transmit(CLIENT) {}
        let mut count = 0;
        while sim.deliver(SERVER) {
            while sim.sides[SERVER].session.recv().is_some() {
                count += 1;
            }
        }
        while sim.transmit(SERVER) | sim.deliver(CLIENT) {}
        most_in_a_round = most_in_a_round.max(count);
    }
    assert!(
        most_in_a_round >= limits.window_messages * 3 / 4,
        "{most_in_a_round}"
    );
}
