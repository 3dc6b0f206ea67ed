//! Real processes under checked traffic, which are killed, stopped, restarted and cut off.
//!
//! `plan` turns a seed into faults to `inflict` on a `cluster`. Each process is a `node`, which
//! checks its own `traffic` and reports `event`s. Afterwards `judge` holds those against the faults.
//! `rails` has other faults for the same nodes and judge.
#![expect(clippy::print_stdout, reason = "it is a command")]

mod cluster;
mod event;
mod history;
mod inflict;
mod judge;
mod loans;
mod node;
mod plan;
mod rails;
mod traffic;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use humantime::parse_duration;
use rivelet::Transport;
use rivelet_harness::sandbox;

use crate::rails::Pair;

/// Inflicts faults on processes under checked traffic, and judges what they saw.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos", args_override_self = true)]
struct Args {
    /// How many faults to inflict
    #[arg(long, default_value_t = 1000)]
    faults: u32,
    /// Decides the faults, their order and the traffic; by default it is drawn at random
    #[arg(long)]
    seed: Option<u64>,
    /// How many processes run at once
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u8).range(3..))]
    nodes: u8,
    /// The mean time from one fault to the next
    #[arg(long, default_value = "220ms", value_parser = parse_duration)]
    pace: Duration,
    /// The liveness timeout of every endpoint
    #[arg(long, default_value = "1500ms", value_parser = parse_duration)]
    liveness: Duration,
    /// How late the scheduler may make a process notice a fault
    #[arg(long, default_value = "250ms", value_parser = parse_duration)]
    slack: Duration,
    /// Use verbs on this RDMA device, and only kill and restart. Where there is no rxe0, that name is the lab's
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Only cut, set down, reset and restore single rails, between pairs of processes
    #[arg(long, conflicts_with_all = ["device", "nodes"])]
    rails: bool,
    /// How many such pairs run at once. Four have TCP and RUDP on two rails and on three
    #[arg(long, default_value_t = 4, requires = "rails", value_parser = clap::value_parser!(u8).range(1..128))]
    pairs: u8,
    /// Leave one rail that is in use alone in each round, so that no connection must dial to survive
    #[arg(long, requires = "rails")]
    spare: bool,
    /// Write every fault and event to this file
    #[arg(long, value_name = "PATH")]
    history: Option<std::path::PathBuf>,
    /// Be one of the processes
    #[arg(long, hide = true)]
    node: Option<event::Process>,
}

impl Args {
    /// No fault keeps a call waiting this long, so one that does has hung.
    fn patience(&self) -> Duration {
        Duration::from_secs(15) + 4 * self.liveness + self.slack
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(process) = args.node {
        return node::run(args, process);
    }
    // A new namespace would have no RDMA device.
    let sandbox = args.device.is_none().then(sandbox::enter).transpose()?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let (history, links) = match sandbox {
        Some(sandbox) if args.rails => {
            println!(
                "{} faults on the rails of {} pairs, with --rails --seed {seed}",
                args.faults, args.pairs
            );
            let (history, recoveries) = rails::run(&args, seed, &sandbox.allow_hosts()?)?;
            print!("{recoveries}");
            (history, Vec::from_iter(Pair::all(&args).map(Pair::link)))
        }
        _ => {
            let steps = plan::draw(&args, seed);
            println!(
                "{} faults among {} processes in about {} s, with --seed {seed}",
                args.faults,
                args.nodes,
                steps.last().map_or(0, |step| step.0.as_secs())
            );
            let links = match args.device {
                Some(_) => vec![Transport::Verbs],
                None => vec![
                    Transport::Shm,
                    Transport::Ucx,
                    Transport::Tcp,
                    Transport::Rudp,
                ],
            };
            (inflict::run(&args, seed, &steps, sandbox.as_ref())?, links)
        }
    };
    if let Some(path) = &args.history {
        std::fs::write(path, history.to_string())?;
    }
    let verdict = judge::judge(&history, args.liveness, args.slack);
    print!("{verdict}");
    ensure!(
        verdict.problems.is_empty(),
        "{} promises were broken; {}--seed {seed} inflicts the same faults again",
        verdict.problems.len(),
        if args.rails { "--rails " } else { "" }
    );
    for link in links {
        ensure!(
            verdict.has_tried(&link.to_string()),
            "the run proves nothing of {link}, which lacked messages or transfers"
        );
    }
    println!("No promise was broken.");
    Ok(())
}
