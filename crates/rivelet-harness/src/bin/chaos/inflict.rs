//! Inflicts the planned kills, stops, restarts and cuts, each at its time.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rivelet_harness::sandbox::Sandbox;
use rustix::process::Signal;

use crate::Args;
use crate::cluster::Cluster;
use crate::event::{Order, Process};
use crate::history::{Harm, History};
use crate::node::edge_address;
use crate::plan::{Edge, Step};

const FIREWALL: &str = "
    table ip chaos {
        set cut { type ipv4_addr; }
        chain input {
            type filter hook input priority 0;
            ip saddr @cut drop
            ip daddr @cut drop
        }
    }";

pub(crate) fn run(
    args: &Args,
    seed: u64,
    steps: &[(Duration, Step)],
    sandbox: Option<&Sandbox>,
) -> Result<History> {
    sandbox.iter().try_for_each(|inside| inside.nft(FIREWALL))?;
    let mut cluster = Cluster::start(args, seed, 0..args.nodes, &|_, program| {
        Command::new(program)
    })?;
    let start = Instant::now() + 2 * args.pace;
    for &(at, step) in steps {
        while cluster.hear(start + at) {}
        take(&mut cluster, step, sandbox)?;
    }
    cluster.finish()
}

fn take(cluster: &mut Cluster<'_>, step: Step, sandbox: Option<&Sandbox>) -> Result<()> {
    let process = |node| cluster.process(node);
    match step {
        Step::Surge(node) => cluster.order(node, &Order::Surge),
        Step::Kill(node) => cluster.kill(node, Harm::Kill(process(node)))?,
        Step::Start(node) => {
            let life = process(node).life + 1;
            cluster.spawn(Process { node, life })?;
        }
        Step::Restart(node) => {
            cluster.kill(node, Harm::Restart(process(node)))?;
            take(cluster, Step::Start(node), sandbox)?;
        }
        Step::Stop(node) => cluster.inflict(Harm::Stop(process(node)), |it| {
            it.signal(node, Signal::STOP)
        })?,
        Step::Resume(node) => cluster.lift(Harm::Stop(process(node)), |it| {
            it.signal(node, Signal::CONT)
        })?,
        Step::Cut(edge) => cluster.inflict(Harm::Cut(edge), |_| firewall(sandbox, "add", edge))?,
        Step::Heal(edge) => cluster.lift(Harm::Cut(edge), |_| firewall(sandbox, "delete", edge))?,
    }
    Ok(())
}

fn firewall(sandbox: Option<&Sandbox>, verb: &str, edge: Edge) -> Result<()> {
    let sandbox = sandbox.context("a cut needs a namespace")?;
    let address = edge_address(edge);
    sandbox.nft(&format!("{verb} element ip chaos cut {{ {address} }}"))
}
