//! The shared suite: every promise of the facade, tested on every link that needs no device.

mod blocks;
mod budget;
mod certificates;
mod child;
mod closing;
mod connecting;
mod datagrams;
mod dead_peers;
mod dialling;
mod executor;
mod executors;
mod failover;
mod fairness;
mod fixture;
mod forks;
mod giving_up;
mod inbox;
mod large_numbers;
mod leases;
mod messages;
mod privacy;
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
mod tampering;
mod tasks;
mod ucx;
#[cfg(feature = "__testing")]
mod under_the_lock;

use rivelet::Transport;

use crate::fixture::Link;
use crate::runner::{Test, shared_and, tests};

fn main() -> std::process::ExitCode {
    use Transport::{Rudp, Shm, Tcp, Ucx};

    // A new fabric is one more line here: whether it is built, and the tests that are its alone.
    let on_one_host = |own| shared_and(&[own, same_host::TESTS, steady::SHARED_MEMORY_TESTS]);
    let on_tcp = [large_numbers::TESTS, failover::TESTS, failover::TCP_TESTS].concat();
    runner::run(
        &[
            (Tcp.into(), true, shared_and(&[&on_tcp, tampering::TESTS])),
            (Link::plain(Tcp), true, shared_and(&[&on_tcp])),
            (Shm.into(), true, on_one_host(shm::TESTS)),
            (Ucx.into(), cfg!(feature = "ucx"), on_one_host(ucx::TESTS)),
            (
                Rudp.into(),
                true,
                shared_and(&[datagrams::TESTS, failover::TESTS]),
            ),
            (
                Link::plain(Rudp),
                true,
                shared_and(&[datagrams::TESTS, failover::TESTS]),
            ),
            #[cfg(feature = "__testing")]
            (
                Transport::Unix.into(),
                true,
                shared_and(&[under_the_lock::TESTS]),
            ),
        ],
        &executor::NAMES,
    )
}
