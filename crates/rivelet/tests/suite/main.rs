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
mod secrets;
mod shared_memory;
mod shortages;
mod stats;
mod steady;
mod strangers;
mod streams;
#[cfg(feature = "__testing")]
mod under_the_lock;

use rivelet::Transport;

use crate::runner::{Test, tests};

fn main() -> std::process::ExitCode {
    // A new fabric is one more line here: whether it is built, and the tests that are its alone.
    let on_shared_memory = [shared_memory::TESTS, steady::SHARED_MEMORY_TESTS].concat();
    runner::run(
        &[
            (Transport::Tcp, true, large_numbers::TESTS),
            (Transport::Ucx, cfg!(feature = "ucx"), &on_shared_memory),
            (Transport::Rudp, true, datagrams::TESTS),
            #[cfg(feature = "__testing")]
            (Transport::Unix, true, under_the_lock::TESTS),
        ],
        &executor::NAMES,
    )
}
