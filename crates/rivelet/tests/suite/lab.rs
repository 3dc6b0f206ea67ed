//! The shared suite on verbs, on the real device that `RIVELET_TEST_DEVICE` names.

mod budget;
mod child;
mod closing;
mod connecting;
mod dead_peers;
mod dialling;
mod executor;
mod executors;
mod fairness;
mod fixture;
mod forks;
mod inbox;
mod leases;
mod messages;
mod raw_verbs;
mod relay;
mod runner;
mod secrets;
mod shortages;
mod stats;
mod steady;
mod strangers;
mod streams;
mod tasks;
mod verbs;

use crate::runner::{Test, tests};

fn main() -> std::process::ExitCode {
    runner::run(
        &[(
            rivelet::Transport::Verbs,
            true,
            &[verbs::TESTS, raw_verbs::TESTS].concat(),
        )],
        &[],
    )
}
