//! Honest peers on rails that fail, and a peer that lies about what a rail has brought.

use std::time::Duration;

use super::each_seed;
use super::rail_sim::RailSim;
use super::sim::{LIVENESS, Sim};
use super::traffic::{App, READABLE, WRITABLE, check_the_end, close};
use crate::bond::signal::Signal;
use crate::bond::{HoldingSpace, Tier};
use crate::error::{ErrorKind, Reason};
use crate::link_io::Inbound;
use crate::message::Message;
use crate::session::Stage;

const TICK: Duration = Duration::from_millis(10);

fn rails(sim: &mut Sim) -> &mut RailSim {
    sim.rails.as_mut().unwrap()
}

fn with_streams(seed: u64, count: usize) -> Sim {
    let mut sim = Sim::new(seed);
    sim.rails = Some(RailSim::new(seed, &HoldingSpace::default()));
    (0..count).for_each(|_| _ = join(&mut sim, false, Tier::Best));
    sim
}

fn join(sim: &mut Sim, is_fabric: bool, tier: Tier) -> usize {
    let sessions = sim.sides.each_mut().map(|it| &mut it.session);
    sim.rails.as_mut().unwrap().join(sessions, is_fabric, tier)
}

fn tick(sim: &mut Sim) {
    sim.now += TICK;
    let rails = sim.rails.as_mut().unwrap();
    for (index, side) in sim.sides.iter_mut().enumerate() {
        let (bond, session) = (&mut rails.bonds[index], &mut side.session);
        bond.handle_timeout(sim.now, session);
        if session.end().is_none() && session.handle_timeout(sim.now) {
            bond.handle_heartbeat(session);
        }
        rails.settle(index, session, sim.now);
    }
}

/// Does what the dialler does.
fn rejoin(sim: &mut Sim) {
    let all = rails(sim);
    if !(0..all.len()).any(|it| all.is_sound_stream(it)) {
        let tier = [Tier::Best, Tier::Fallback][sim.random.usize(..2)];
        join(sim, false, tier);
    }
}

fn fault(sim: &mut Sim) {
    let count = rails(sim).len();
    let index = sim.random.usize(count.saturating_sub(4)..count);
    let (ways, is_fabric) = ([sim.random.bool(), sim.random.bool()], sim.random.bool());
    match sim.random.u8(..8) {
        0 => rails(sim).reset(index),
        1 => rails(sim).cut(index, [true; 2]),
        2 => rails(sim).cut(index, ways),
        3 | 4 => rails(sim).cut(index, [false; 2]),
        _ => _ = join(sim, is_fabric, Tier::Best),
    }
}

/// Returns for how long it ran.
fn run_until(sim: &mut Sim, mut is_done: impl FnMut(&mut Sim) -> bool) -> Duration {
    let start = sim.now;
    loop {
        sim.settle();
        if is_done(sim) {
            return sim.now - start;
        }
        assert!(sim.now - start < 2 * LIVENESS, "it never happened");
        tick(sim);
    }
}

fn run_for(sim: &mut Sim, time: Duration) {
    let until = sim.now + time;
    run_until(sim, |sim| sim.now >= until);
}

#[test]
fn cuts_flaps_and_late_frames_lose_repeat_and_reorder_nothing() {
    let failovers = std::sync::atomic::AtomicUsize::new(0);
    each_seed(10_000, |seed| {
        let mut sim = with_streams(seed, 1 + seed as usize % 3);
        let mut apps = [0, 1].map(|side| App::new(&mut sim, side));
        for _ in 0..sim.random.u32(..500) {
            let (side, reads) = (sim.random.usize(..2), sim.random.usize(..8) / 4);
            apps[side].act(&mut sim, side);
            apps[side].collect(&mut sim, side, reads);
            (0..sim.random.u8(..12)).for_each(|_| _ = sim.step());
            match sim.random.u8(..40) {
                0..2 => fault(&mut sim),
                2..7 => tick(&mut sim),
                7..20 => rejoin(&mut sim),
                _ => {}
            }
        }
        (sim.sides[0].session).begin_closing(Stage::Closed, Reason::default());
        run_until(&mut sim, |sim| {
            let ends = sim.sides.each_ref().map(|it| it.session.end().is_some());
            if ends == [false; 2] {
                rejoin(sim);
            }
            ends == [true; 2]
        });
        for side in &sim.sides {
            side.session.end().unwrap().clone().unwrap();
        }
        check_the_end(&mut sim, &mut apps);
        let received = [apps[1].received, apps[0].received];
        assert_eq!(received, [apps[0].sent, apps[1].sent]);
        failovers.fetch_add(
            rails(&mut sim).failovers,
            std::sync::atomic::Ordering::Relaxed,
        );
    });
    assert!(failovers.into_inner() > 0);
}

#[test]
fn garbled_and_repeated_frames_leave_no_memory_behind() {
    each_seed(2000, |seed| {
        let mut sim = with_streams(seed, 2);
        join(&mut sim, true, Tier::Best);
        let mut apps = [0, 1].map(|side| App::new(&mut sim, side));
        for _ in 0..200 {
            let side = sim.random.usize(..2);
            apps[side].act(&mut sim, side);
            (0..sim.random.u8(..6)).for_each(|_| _ = sim.step());
            match sim.random.u8(..40) {
                0 => fault(&mut sim),
                1..4 => rails(&mut sim).garble(side),
                _ => {}
            }
        }
        sim.break_link();
        for side in &sim.sides {
            assert_eq!(side.session.transfers_under_way(), 0);
            assert!(
                [READABLE, WRITABLE]
                    .iter()
                    .all(|&it| side.leases.take(it).is_some())
            );
        }
    });
}

#[test]
fn endpoint_that_has_no_space_left_still_delivers() {
    each_seed(50, |seed| {
        let (mut sim, space) = (Sim::new(seed), HoldingSpace::default());
        space.use_up();
        sim.rails = Some(RailSim::new(seed, &space));
        join(&mut sim, false, Tier::Best);
        let mut apps = [0, 1].map(|side| App::new(&mut sim, side));
        for side in [0, 1].repeat(300) {
            apps[side].act(&mut sim, side);
            apps[side].collect(&mut sim, side, 1);
            (0..4).for_each(|_| _ = sim.step());
        }
        close(&mut sim, &mut apps);
        assert_eq!(apps[0].sent, apps[1].received);
    });
}

fn send(sim: &mut Sim) {
    assert!(sim.sides[0].session.send(&mut Message::from("hi")).unwrap());
}

#[test]
fn silent_rail_is_left_within_a_few_ticks() {
    each_seed(20, |seed| {
        let mut sim = with_streams(seed, 2);
        rails(&mut sim).cut(0, [true; 2]);
        send(&mut sim);
        let stall = run_until(&mut sim, |sim| sim.sides[1].session.has_message());
        assert!(stall <= 6 * TICK, "{stall:?}");
        assert_eq!(rails(&mut sim).failovers, 2);
    });
}

#[test]
fn peer_that_stalls_loses_no_rail() {
    let mut sim = with_streams(1, 2);
    (0..2).for_each(|index| rails(&mut sim).cut(index, [true; 2]));
    send(&mut sim);
    run_for(&mut sim, LIVENESS / 2);
    (0..2).for_each(|index| rails(&mut sim).cut(index, [false; 2]));
    run_for(&mut sim, LIVENESS);
    assert!(sim.sides[1].session.has_message());
    assert!((rails(&mut sim).bonds.iter()).all(|it| it.live().count() == 2));
}

#[test]
fn fabric_that_lives_outlasts_its_socket_and_one_that_is_silent_does_not() {
    for is_silent in [false, true] {
        let mut sim = with_streams(1, 1);
        let fabric = join(&mut sim, true, Tier::Best);
        rails(&mut sim).cut(fabric, [is_silent; 2]);
        rails(&mut sim).reset(0);
        run_for(&mut sim, Duration::from_millis(500));
        assert!((sim.sides.iter()).all(|it| it.session.end().is_some() == is_silent));
    }
}

/// A fabric that is in use, beside a socket that has just fallen silent. Also returns the fabric's index.
fn with_silent_standby(tier: Tier) -> (Sim, usize) {
    let mut sim = with_streams(1, 0);
    let (socket, fabric) = (
        join(&mut sim, false, tier),
        join(&mut sim, true, Tier::Best),
    );
    rails(&mut sim).cut(socket, [true; 2]);
    send(&mut sim);
    run_until(&mut sim, |sim| !rails(sim).bonds[0].overdue().is_empty());
    (sim, fabric)
}

#[test]
fn standby_socket_that_answers_late_still_shows_a_death() {
    for tier in [Tier::Fallback, Tier::Signalling] {
        let (mut sim, fabric) = with_silent_standby(tier);
        run_for(&mut sim, LIVENESS / 10);
        rails(&mut sim).cut(fabric, [true; 2]);
        rails(&mut sim).reset(0);
        run_for(&mut sim, Duration::from_millis(500));
        assert!(sim.sides.iter().all(|it| it.session.end().is_some()));
    }
}

#[test]
fn standby_socket_that_stays_silent_is_left_late_unless_it_is_replaced() {
    for (is_replaced, expected) in [
        (false, LIVENESS / 5..=LIVENESS / 4),
        (true, Duration::ZERO..=6 * TICK),
    ] {
        let (mut sim, _) = with_silent_standby(Tier::Fallback);
        if is_replaced {
            join(&mut sim, false, Tier::Fallback);
        }
        let took = run_until(&mut sim, |sim| !rails(sim).bonds[0].live().contains(0));
        assert!(expected.contains(&took), "{took:?}");
        run_for(&mut sim, LIVENESS);
        assert!(sim.sides.iter().all(|it| it.session.end().is_none()));
    }
}

#[test]
fn fabric_that_joins_after_the_last_socket_has_ended_must_answer() {
    for is_silent in [false, true] {
        let mut sim = with_streams(1, 1);
        rails(&mut sim).reset(0);
        run_for(&mut sim, 10 * TICK);
        let fabric = join(&mut sim, true, Tier::Best);
        rails(&mut sim).cut(fabric, [is_silent; 2]);
        run_for(&mut sim, Duration::from_millis(400));
        assert!((sim.sides.iter()).all(|it| it.session.end().is_some() == is_silent));
    }
}

#[test]
fn without_any_path_it_fails_at_the_liveness_timeout_and_counts_what_is_in_doubt() {
    let mut sim = with_streams(1, 3);
    (0..3).for_each(|index| rails(&mut sim).cut(index, [true; 2]));
    send(&mut sim);
    let took = run_until(&mut sim, |sim| sim.sides[0].session.end().is_some());
    assert!((LIVENESS * 4 / 5..=LIVENESS).contains(&took), "{took:?}");
    assert_eq!(sim.sides[0].session.take_undelivered().unconfirmed, 1);
}

#[test]
fn peer_that_lies_about_what_it_received_fails() {
    for (frames, probe) in [(2, 0), (u64::MAX, 0), (1, 5)] {
        let mut sim = with_streams(1, 1);
        send(&mut sim);
        assert!(sim.transmit(0));
        let (mut frame, session) = (Vec::new(), &mut sim.sides[0].session);
        Signal::Ack { frames, probe }.write(&mut frame);
        let bond = &mut sim.rails.as_mut().unwrap().bonds[0];
        assert!(!bond.inbound(0, session).frame(&frame, None));
        let error = session.can_send().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
    }
}

#[test]
fn frames_out_of_turn_are_held_within_a_limit_and_then_cost_their_rail() {
    let mut sim = with_streams(1, 2);
    let (bond, session) = (
        &mut sim.rails.as_mut().unwrap().bonds[0],
        &mut sim.sides[0].session,
    );
    let taken = (1u32..).take_while(|number| {
        let frame = [&[0][..], &number.to_le_bytes(), &[0; 8000]].concat();
        bond.inbound(1, session).frame(&frame, None)
    });
    assert_eq!(taken.count(), (48 << 20) / (8005 + 256));
    assert!(session.end().is_none() && bond.live().eq([0]));
}
