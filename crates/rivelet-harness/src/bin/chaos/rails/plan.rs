//! What is done to the rails of one pair, in which order. It depends on the seed and the flags alone.
//!
//! Faults come in rounds, each of which ends with every rail restored and in use.

use std::time::Duration;

use fastrand::Rng;
use rivelet::Transport;
use rivelet_harness::network::Host;

use super::Pair;
use crate::Args;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Damage {
    /// Packets vanish both ways.
    Cut,
    /// Only those that go to this host do.
    CutTowards(Host),
    Down(Host),
    /// It needs no restoring.
    Reset(Host),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Surge(Host),
    Pause(Duration),
    Harm(u8, Damage),
    Restore(u8, Damage),
    /// Leave the rails as they are until a new message has arrived each way.
    AwaitProgress,
    /// Keep bulk flowing until each rail has carried some.
    AwaitRails,
    /// Close the connection and open another, which has yet to open its further rails.
    Redial,
}

struct Planner<'a> {
    args: &'a Args,
    pair: Pair,
    random: Rng,
    /// What is in force on each rail.
    damage: Vec<Option<Damage>>,
    faults_left: u32,
    steps: Vec<Step>,
}

pub(super) fn draw(args: &Args, seed: u64, pair: Pair) -> Vec<Step> {
    let (pairs, place) = (u32::from(args.pairs), u32::from(pair.0));
    let mut planner = Planner {
        args,
        pair,
        random: Rng::with_seed(seed ^ u64::from(place) << 56),
        damage: vec![None; pair.rails().into()],
        faults_left: args.faults / pairs + u32::from(place < args.faults % pairs),
        steps: Vec::new(),
    };
    let mut is_new = true;
    while planner.faults_left > 0 {
        if is_new && args.spare {
            planner.steps.push(Step::AwaitRails);
        }
        planner.round();
        is_new = planner.faults_left > 0 && planner.random.u8(..5) == 0;
        planner.steps.extend(is_new.then_some(Step::Redial));
    }
    planner.steps
}

impl Planner<'_> {
    fn round(&mut self) {
        let rails = self.pair.rails();
        let spare = self.args.spare.then(|| self.random.u8(..rails));
        let targets = Vec::from_iter((0..rails).filter(|&rail| Some(rail) != spare));
        for _ in 0..self.random.u8(2..=6) {
            if self.faults_left > 0 {
                let rail = targets[self.random.usize(..targets.len())];
                self.strike(rail);
            }
        }
        // A connection must outlive a fault that lasts longer than its liveness timeout.
        if self.random.u8(..6) == 0 {
            self.steps
                .push(Step::Pause(self.args.liveness.mul_f64(1.2)));
            self.steps.push(Step::AwaitProgress);
        }
        (0..rails).for_each(|rail| self.restore(rail));
        self.steps.push(Step::AwaitRails);
    }

    /// One fault, or a flap of several.
    fn strike(&mut self, rail: u8) {
        self.restore(rail);
        let others = Vec::from_iter((0..self.pair.rails()).filter(|&other| other != rail));
        if (others.iter()).all(|&other| self.damage[usize::from(other)].is_some()) {
            let heir = others[self.random.usize(..others.len())];
            self.restore(heir);
        }
        self.pause(self.args.pace);

        let [host, sender] = [(); 2].map(|()| Host::BOTH[self.random.usize(..2)]);
        let kinds = if self.pair.link() == Transport::Tcp {
            9
        } else {
            7
        };
        let damage = match self.random.u8(..kinds) {
            0..3 => Damage::Cut,
            3..5 => Damage::CutTowards(host),
            5..7 => Damage::Down(host),
            _ => Damage::Reset(host),
        };
        if self.random.u8(..4) > 0 {
            self.steps.push(Step::Surge(sender));
            self.pause(Duration::from_millis(25));
        }
        let flaps = match self.random.u8(..5) {
            0 => self.random.u32(2..=5),
            _ => 0,
        };
        for _ in 0..flaps.min(self.faults_left - 1) {
            self.harm(rail, damage);
            self.pause(self.args.pace / 2);
            self.restore(rail);
            self.pause(self.args.pace / 2);
        }
        self.harm(rail, damage);
        self.steps.push(Step::AwaitProgress);
    }

    fn pause(&mut self, longest: Duration) {
        let length = longest.mul_f64(self.random.f64());
        self.steps.push(Step::Pause(length));
    }

    fn harm(&mut self, rail: u8, damage: Damage) {
        self.faults_left -= 1;
        self.damage[usize::from(rail)] = Some(damage).filter(|it| !matches!(it, Damage::Reset(_)));
        self.steps.push(Step::Harm(rail, damage));
    }

    fn restore(&mut self, rail: u8) {
        let damage = self.damage[usize::from(rail)].take();
        (self.steps).extend(damage.map(|damage| Step::Restore(rail, damage)));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use clap::Parser;

    use super::*;

    #[test]
    fn seed_decides_exactly_the_faults_that_were_asked_for() {
        let args = Args::parse_from(["chaos", "--rails", "--pairs=3"]);
        let all = |seed| Vec::from_iter(Pair::all(&args).flat_map(|pair| draw(&args, seed, pair)));
        assert_eq!(all(1), all(1));
        assert_ne!(all(1), all(2));
        let faults = (all(1).into_iter()).filter(|step| matches!(step, Step::Harm(..)));
        assert_eq!(faults.count(), 1000);
    }

    #[test]
    fn one_rail_is_always_whole_and_a_spare_is_for_a_whole_round() {
        for flags in [&["chaos", "--rails"][..], &["chaos", "--rails", "--spare"]] {
            let args = Args::parse_from(flags);
            for pair in Pair::all(&args) {
                let rails = usize::from(pair.rails());
                let (mut broken, mut touched) = (HashSet::new(), HashSet::new());
                for step in draw(&args, 1, pair) {
                    match step {
                        Step::Harm(rail, damage) => {
                            assert!(broken.insert(rail) && broken.len() < rails);
                            if matches!(damage, Damage::Reset(_)) {
                                broken.remove(&rail);
                            }
                            touched.insert(rail);
                            assert!(!args.spare || touched.len() < rails);
                        }
                        Step::Restore(rail, _) => assert!(broken.remove(&rail)),
                        Step::AwaitRails | Step::Redial => {
                            assert!(broken.is_empty());
                            touched.clear();
                        }
                        _ => {}
                    }
                }
                assert!(touched.is_empty());
            }
        }
    }
}
