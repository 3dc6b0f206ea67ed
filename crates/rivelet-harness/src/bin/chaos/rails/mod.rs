//! Faults on single rails, which no connection may feel.
//!
//! Each pair of nodes has a network of its own. `plan` turns the seed into its steps, and `pair`
//! takes them beside the other pairs.

mod pair;
mod plan;

use std::fmt::Write;
use std::thread;

use anyhow::{Result, ensure};
use rivelet::Transport;
use rivelet_harness::network::Network;
use rivelet_harness::sandbox::Hosts;

pub(crate) use self::plan::Damage;
use crate::Args;
use crate::history::History;
use crate::judge::spread;

/// In Mbit/s. Bulk then queues on a rail, so that it is striped and a fault finds it on its way.
const RATE: u32 = 200;

/// A dialler, and the listener whose number follows. Four pairs have each link on two rails and on three.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pair(u8);

impl Pair {
    pub(crate) fn of(node: u8) -> Self {
        Self(node / 2)
    }

    pub(crate) fn all(args: &Args) -> impl Iterator<Item = Self> {
        (0..args.pairs).map(Self)
    }

    pub(crate) fn dialler(self) -> u8 {
        2 * self.0
    }

    pub(crate) fn listener(self) -> u8 {
        2 * self.0 + 1
    }

    pub(crate) fn link(self) -> Transport {
        [Transport::Tcp, Transport::Rudp][usize::from(self.0 % 2)]
    }

    pub(crate) fn rails(self) -> u8 {
        2 + self.0 / 2 % 2
    }
}

/// Returns what happened, and a table of how soon each pair recovered.
pub(crate) fn run(args: &Args, seed: u64, hosts: &Hosts) -> Result<(History, String)> {
    let outcomes = thread::scope(|scope| {
        let threads = Vec::from_iter(Pair::all(args).map(|pair| {
            scope.spawn(move || {
                let rates = vec![RATE; pair.rails().into()];
                let network = Network::new(hosts, &format!("pair{}", pair.0), &rates)?;
                pair::run(args, seed, pair, &network, &plan::draw(args, seed, pair))
            })
        }));
        let joined = threads.into_iter().map(|thread| thread.join());
        Result::<Vec<_>>::from_iter(joined.map(|outcome| outcome.expect("a pair does not panic")))
    })?;

    let mut all = History::default();
    let mut table = "nodes  link  rails  faults  progress            rails back\n".to_owned();
    for (pair, (history, tally)) in Pair::all(args).zip(outcomes) {
        ensure!(
            tally.resets_that_hit > 0 || tally.resets < 5,
            "no reset found a connection; `ss --kill` needs a kernel with CONFIG_INET_DIAG_DESTROY"
        );
        writeln!(
            table,
            "{:<7}{:<6}{:>5}{:>8}  {:<20}{}",
            format!("{}>{}", pair.dialler(), pair.listener()),
            pair.link().to_string(),
            pair.rails(),
            history.faults.len(),
            spread(&tally.progress),
            spread(&tally.returns),
        )?;
        all.faults.extend(history.faults);
        all.events.extend(history.events);
    }
    table += "Progress and rails back: how many were awaited, then the median and the worst wait in ms.\n";
    Ok((all, table))
}
