//! One side of a benchmark's row on rails: bulk between two hosts, or the stall when a rail is cut.
//!
//! This process makes the network, starts a sender and a receiver, and prints one object of JSON.
//! They run `ours` or `mptcp`, and `measure` reads the receiver's progress.
#![expect(clippy::print_stdout, reason = "it is a command")]

mod measure;
mod mptcp;
mod ours;
mod progress;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use rivelet_harness::network::Network;
use rivelet_harness::sandbox;
use serde_json::json;

const PORT: u16 = 7400;

/// Measures on veth pairs that `tc` limits. rivelet takes its settings from the environment, and needs a secret.
#[derive(Parser)]
struct Args {
    work: Work,
    /// The rate of each rail, in Mbit/s. The first is dialled
    #[arg(long, value_delimiter = ',', default_value = "400,400")]
    rates: Vec<u32>,
    /// Be one of the two processes
    #[arg(long, hide = true)]
    role: Option<Role>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Work {
    /// Pulls of 64 MiB, one after another
    Bulk,
    /// A stream of messages, whose busiest rail is cut silently
    Stall,
    /// The same bytes and the same cut, on Linux's MPTCP
    MptcpStall,
}

/// The sender listens.
#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Sender,
    Receiver,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(role) = args.role {
        sandbox::die_with_parent()?;
        return match (role, args.work) {
            (Role::Sender, Work::Bulk) => ours::lend(),
            (Role::Receiver, Work::Bulk) => ours::pull(),
            (Role::Sender, Work::Stall) => ours::send(),
            (Role::Receiver, Work::Stall) => ours::receive(),
            (Role::Sender, Work::MptcpStall) => mptcp::send(),
            (Role::Receiver, Work::MptcpStall) => mptcp::receive(),
        };
    }
    let hosts = sandbox::enter()?.allow_hosts()?;
    let network = Network::new(&hosts, "bench", &args.rates)?;
    let result = match args.work {
        Work::Bulk => measure::bulk(&network)?,
        Work::Stall => measure::stall(&network, false)?,
        Work::MptcpStall => match mptcp::lack()? {
            Some(lack) => json!({"lack": lack}),
            None => {
                mptcp::announce_rails(&network)?;
                measure::stall(&network, true)?
            }
        },
    };
    println!("{result}");
    Ok(())
}
