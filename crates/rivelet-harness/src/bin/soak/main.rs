//! What only many connections, or a long time, would show.
//!
//! Each trial runs in a process of its own, so that none inherits another's memory.
#![expect(clippy::print_stdout, reason = "it is a command")]

mod cancel;
mod churn;
mod crowd;
mod flood;
mod pair;
mod scale;
mod stall;
mod trial;
mod usage;
mod wakeups;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use rivelet::Transport;
use rivelet_harness::sandbox;

use crate::trial::Trial;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Checks rivelet under churn, crowds, back-pressure and racing threads, and prints the figures.
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Args {
    /// Run only these
    checks: Vec<Check>,
    /// The links to run them on
    #[arg(long, value_delimiter = ',', default_value = "shm,ucx,tcp,rudp")]
    link: Vec<Transport>,
    /// Smaller and shorter forms, which judge no time
    #[arg(long)]
    short: bool,
    /// Be one trial's process
    #[arg(long, hide = true)]
    trial: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Check {
    /// A transfer that is cancelled soon returns its memory, although its owner is frozen
    Cancel,
    /// Connects and closes leave nothing behind
    Churn,
    /// One endpoint holds thousands of peers, each cheaply
    Crowd,
    /// A crowd that sends the largest message cannot exhaust a slow reader's memory
    Flood,
    /// Ten times the peers, spans, bytes or waiters cost about ten times as much
    Scale,
    /// A receiver that reads nothing holds its sender back, and then gets everything
    Stall,
    /// Threads, executors and dropped futures lose no wake-up
    Wakeups,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if let Some(trial) = &args.trial {
        return Trial::perform(trial, args.link[0]).map(|()| ExitCode::SUCCESS);
    }
    sandbox::enter()?;
    let checks = match &args.checks[..] {
        [] => Check::value_variants(),
        named => named,
    };
    let mut failures = Vec::new();
    for check in checks {
        let outcome = match check {
            Check::Churn => churn::check(&args),
            Check::Crowd => crowd::check(&args),
            Check::Flood => flood::check(&args),
            Check::Cancel | Check::Scale if args.short && args.checks.is_empty() => {
                println!("\n{check:?} is left out of the short run, since it judges time.");
                continue;
            }
            Check::Cancel => cancel::check(&args),
            Check::Scale => scale::check(&args),
            Check::Stall => stall::check(&args),
            Check::Wakeups => wakeups::check(&args),
        };
        if let Err(error) = outcome {
            failures.push(format!("{check:?} FAILED: {error:#}"));
        }
    }
    // They come last, where the end of a log shows them.
    if !failures.is_empty() {
        println!("\n{}", failures.join("\n"));
        return Ok(ExitCode::FAILURE);
    }
    println!("\nEvery check passed.");
    Ok(ExitCode::SUCCESS)
}
