//! The shared suite: every promise of the facade, tested on every link that needs no device.

mod budget;
mod child;
mod closing;
mod connecting;
mod datagrams;
mod dead_peers;
mod dialling;
mod executor;
mod executors;
mod fairness;
mod fixture;
mod forks;
mod inbox;
mod large_numbers;
mod leases;
mod messages;
mod relay;
mod runner;
mod same_host;
mod secrets;
mod shm;
mod shortages;
mod stats;
mod steady;
mod strangers;
mod streams;
mod tasks;
mod ucx;
#[cfg(feature = "__testing")]
mod under_the_lock;

use rivelet::Transport;

use crate::runner::{Test, tests};

fn main() -> std::process::ExitCode {
    // A new fabric is one more line here: whether it is built, and the tests that are its alone.
    let on_one_host = |own| [own, same_host::TESTS, steady::SHARED_MEMORY_TESTS].concat();
    runner::run(
        &[
            (Transport::Tcp, true, large_numbers::TESTS),
            (Transport::Shm, true, &on_one_host(shm::TESTS)),
            (
                Transport::Ucx,
                cfg!(feature = "ucx"),
                &on_one_host(ucx::TESTS),
            ),
            (Transport::Rudp, true, datagrams::TESTS),
            #[cfg(feature = "__testing")]
            (Transport::Unix, true, under_the_lock::TESTS),
        ],
        &executor::NAMES,
    )
}
