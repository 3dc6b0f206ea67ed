//! Takes the planned steps on one pair's network, and waits for what must follow them.

use std::ffi::OsStr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rivelet_harness::network::{Host, Network};

use super::Pair;
use super::plan::{Damage, Step};
use crate::Args;
use crate::cluster::Cluster;
use crate::event::{Event, Order, Time, now};
use crate::history::{Harm, History};

/// More than handshakes, probes and the last packets of a dead connection come to.
const IN_USE: u64 = 256 << 10;
/// How often bulk is sent, and how often the counters are read, while a rail is awaited.
const SURGE_EVERY: Duration = Duration::from_millis(400);
const LOOK_EVERY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Tally {
    /// How long each wait took.
    pub(super) progress: Vec<Duration>,
    pub(super) returns: Vec<Duration>,
    pub(super) resets: u32,
    pub(super) resets_that_hit: u32,
}

struct Trial<'a> {
    args: &'a Args,
    pair: Pair,
    network: &'a Network,
    cluster: Cluster<'a>,
    in_force: Vec<(u8, Damage)>,
    latest: Option<(u8, Damage)>,
    has_failed: bool,
    tally: Tally,
}

/// It stops at the first broken promise, since later faults would meet no connection or a stuck one.
pub(super) fn run(
    args: &Args,
    seed: u64,
    pair: Pair,
    network: &Network,
    steps: &[Step],
) -> Result<(History, Tally)> {
    let launch = |node, program: &OsStr| match node == pair.dialler() {
        true => network.command(Host::Dialler, program),
        false => network.command(Host::Listener, program),
    };
    let mut trial = Trial {
        args,
        pair,
        network,
        cluster: Cluster::start(args, seed, pair.dialler()..pair.listener() + 1, &launch)?,
        in_force: Vec::new(),
        latest: None,
        has_failed: false,
        tally: Tally::default(),
    };
    trial.await_connection(0);
    for &step in steps {
        if !trial.has_failed {
            trial.take(step)?;
        }
    }
    for (rail, damage) in trial.in_force.clone() {
        trial.restore(rail, damage)?;
    }
    Ok((trial.cluster.finish()?, trial.tally))
}

impl Trial<'_> {
    fn node(&self, host: Host) -> u8 {
        match host {
            Host::Dialler => self.pair.dialler(),
            Host::Listener => self.pair.listener(),
        }
    }

    fn take(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Surge(host) => self.cluster.order(self.node(host), &Order::Surge),
            Step::Pause(length) => self.listen(length),
            Step::Harm(rail, damage) => self.harm(rail, damage)?,
            Step::Restore(rail, damage) => self.restore(rail, damage)?,
            Step::AwaitProgress => self.await_progress(),
            Step::AwaitRails => self.await_rails()?,
            Step::Redial => {
                let from = self.cluster.events().len();
                self.cluster.order(self.pair.dialler(), &Order::Redial);
                self.await_connection(from);
            }
        }
        Ok(())
    }

    fn harm(&mut self, rail: u8, damage: Damage) -> Result<()> {
        let (network, tally) = (self.network, &mut self.tally);
        let harm = Harm::Rail(self.pair, rail, damage);
        self.cluster.inflict(harm, |_| match damage {
            Damage::Cut => on_both(|host| network.drop_arrivals(host, rail)),
            Damage::CutTowards(host) => network.drop_arrivals(host, rail),
            Damage::Down(host) => network.set_link(host, rail, false),
            Damage::Reset(host) => {
                tally.resets += 1;
                tally.resets_that_hit += u32::from(network.reset(host, rail)? > 0);
                Ok(())
            }
        })?;
        self.in_force.push((rail, damage));
        self.latest = Some((rail, damage));
        match damage {
            Damage::Reset(_) => self.restore(rail, damage),
            _ => Ok(()),
        }
    }

    fn restore(&mut self, rail: u8, damage: Damage) -> Result<()> {
        let (network, harm) = (self.network, Harm::Rail(self.pair, rail, damage));
        self.in_force.retain(|&(other, _)| other != rail);
        self.cluster.lift(harm, |_| match damage {
            Damage::Cut => on_both(|host| network.admit_arrivals(host, rail)),
            Damage::CutTowards(host) => network.admit_arrivals(host, rail),
            Damage::Down(host) => network.set_link(host, rail, true),
            Damage::Reset(_) => Ok(()),
        })
    }

    fn object(&mut self, text: &str) {
        let text = match self.latest {
            Some((rail, damage)) => format!(
                "{text} after {damage:?} on rail {rail}, with {:?} in force",
                self.in_force
            ),
            None => format!("{text} before any fault"),
        };
        let dialler = self.cluster.process(self.pair.dialler());
        self.cluster.blame(dialler, text);
        self.has_failed = true;
    }

    /// Takes one report. Returns whether there was one before the deadline, and all is still well.
    fn hear(&mut self, deadline: Instant) -> bool {
        if self.has_failed || !self.cluster.hear(deadline) {
            return false;
        }
        match self.cluster.events().last() {
            Some((_, _, Event::Ended { end, .. })) if end.error.is_some() => {
                self.object("the connection failed")
            }
            Some((_, _, Event::Wrong(_))) => self.has_failed = true,
            _ => {}
        }
        !self.has_failed
    }

    fn listen(&mut self, length: Duration) {
        let deadline = Instant::now() + length;
        while self.hear(deadline) {}
    }

    /// Waits until both nodes have reported such an event, after the first `from`. Returns when the later did.
    fn await_both(&mut self, from: usize, is_it: fn(&Event) -> bool, lack: &str) -> Option<Time> {
        let deadline = Instant::now() + self.args.patience();
        loop {
            let events = &self.cluster.events()[from..];
            let times = Host::BOTH.map(|host| {
                let mut own = events.iter().filter(|it| it.1.node == self.node(host));
                own.find(|it| is_it(&it.2)).map(|it| it.0)
            });
            if let [Some(one), Some(other)] = times {
                return Some(one.max(other));
            }
            if !self.hear(deadline) {
                if !self.has_failed {
                    self.object(lack);
                }
                return None;
            }
        }
    }

    fn await_connection(&mut self, from: usize) {
        let is_opened = |event: &Event| matches!(event, Event::Opened { .. });
        self.await_both(from, is_opened, "no connection opened");
    }

    /// A mark arrives only after every earlier message has, and the transfers that those offered have ended.
    fn await_progress(&mut self) {
        let (from, start) = (self.cluster.events().len(), now());
        for host in Host::BOTH {
            self.cluster.order(self.node(host), &Order::Mark);
        }
        let is_marked = |event: &Event| matches!(event, Event::Marked);
        let end = self.await_both(from, is_marked, "traffic made no progress");
        self.tally.progress.extend(end.map(|end| end - start));
    }

    fn await_rails(&mut self) -> Result<()> {
        let (start, process) = (Instant::now(), self.cluster.pid(self.pair.dialler()));
        let before = self.network.carried(process)?;
        let mut unused = Vec::from_iter(0..before.len());
        let mut surges = 0;
        while !unused.is_empty() && !self.has_failed {
            if start.elapsed() >= SURGE_EVERY * surges {
                self.take(Step::Surge(Host::BOTH[surges as usize % 2]))?;
                surges += 1;
            }
            self.listen(LOOK_EVERY);
            let Ok(carried) = self.network.carried(process) else {
                self.object("the process has gone");
                break;
            };
            let used = unused.extract_if(.., |&mut rail| carried[rail] - before[rail] >= IN_USE);
            self.tally.returns.extend(used.map(|_| start.elapsed()));
            if !unused.is_empty() && start.elapsed() > self.args.patience() {
                self.object(&format!("rails {unused:?} were whole and carried no bulk"));
            }
        }
        Ok(())
    }
}

/// Acts on both hosts at once, so that a cut is not one-way for long.
fn on_both(act: impl Fn(Host) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let other = scope.spawn(|| act(Host::Listener));
        act(Host::Dialler).and(other.join().expect("running a tool does not panic"))
    })
}
