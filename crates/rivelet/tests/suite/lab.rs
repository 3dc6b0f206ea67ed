//! The shared suite on verbs, and its core on UCX, on the real device that `RIVELET_TEST_DEVICE` names.

mod blocks;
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
mod giving_up;
mod inbox;
mod lab_host;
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
mod ucx_on_rdma;
mod verbs;
mod verbs_memory;
mod verbs_ports;
mod verbs_rails;

use rivelet::Transport::{Ucx, Verbs};

use crate::fixture::Link;
use crate::runner::{Test, shared_and, tests};

/// An emulated processor is slow. So most encrypted tests, and the core on UCX, run only if this is set.
const ALL: &str = "RIVELET_TEST_ALL";

fn main() -> std::process::ExitCode {
    let both = [
        verbs::CAPTURE,
        verbs_memory::ALSO_ENCRYPTED,
        verbs_rails::ALSO_ENCRYPTED,
    ]
    .concat();
    let plain = shared_and(&[
        verbs::TESTS,
        verbs_memory::TESTS,
        verbs_ports::TESTS,
        verbs_rails::TESTS,
        raw_verbs::TESTS,
        ucx_on_rdma::TESTS,
        &both,
    ]);
    let (encrypted, on_ucx) = match std::env::var_os(ALL) {
        Some(_) => (
            shared_and(&[&both]),
            [
                messages::TESTS,
                streams::TESTS,
                leases::TESTS,
                closing::TESTS,
            ]
            .concat(),
        ),
        None => (
            [connecting::TESTS, closing::TESTS, privacy::TESTS, &both].concat(),
            Vec::new(),
        ),
    };
    runner::run(
        &[
            (Link::plain(Verbs), true, plain),
            (Verbs.into(), true, encrypted),
            (Ucx.into(), true, on_ucx),
        ],
        &[],
    )
}
