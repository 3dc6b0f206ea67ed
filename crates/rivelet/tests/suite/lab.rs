//! The shared suite on verbs, on the real device that `RIVELET_TEST_DEVICE` names.

mod budget;
mod certificates;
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
mod privacy;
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

use rivelet::Transport::Verbs;

use crate::fixture::Link;
use crate::runner::{Test, shared_and, tests};

/// An emulated processor encrypts slowly, so only some tests run encrypted unless this is set.
const ALL: &str = "RIVELET_TEST_ALL";

fn main() -> std::process::ExitCode {
    let encrypted = match std::env::var_os(ALL) {
        Some(_) => shared_and(&[]),
        None => [connecting::TESTS, closing::TESTS, privacy::TESTS].concat(),
    };
    runner::run(
        &[
            (
                Link::plain(Verbs),
                true,
                shared_and(&[verbs::TESTS, raw_verbs::TESTS, verbs::CAPTURE]),
            ),
            (Verbs.into(), true, [&encrypted, verbs::CAPTURE].concat()),
        ],
        &[],
    )
}
