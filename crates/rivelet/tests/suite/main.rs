//! The shared suite: every promise of the facade, tested on every link.

mod child;
mod closing;
mod connecting;
mod datagrams;
mod dead_peers;
mod executors;
mod fixture;
mod leases;
mod messages;
mod strangers;

use libtest_mimic::{Arguments, Trial};
use rivelet::Transport;

use crate::fixture::Link;

/// A new fabric is one more line here.
const LINKS: &[Link] = &[
    Link {
        transport: Transport::Tcp,
        is_built: true,
    },
    Link {
        transport: Transport::Ucx,
        is_built: cfg!(feature = "ucx"),
    },
    Link {
        transport: Transport::Rudp,
        is_built: true,
    },
];

type Test = (&'static str, fn(Link));

/// Declares a module's tests, each of which is given the link to run on.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub(crate) const TESTS: &[crate::Test] = &[$((stringify!($name), $name)),*];
    };
}
use tests;

fn main() -> std::process::ExitCode {
    if child::play_role_if_given() {
        return std::process::ExitCode::SUCCESS;
    }
    let modules = [
        connecting::TESTS,
        messages::TESTS,
        closing::TESTS,
        leases::TESTS,
        dead_peers::TESTS,
        strangers::TESTS,
        executors::TESTS,
    ];
    let mut trials = Vec::new();
    for &link in LINKS {
        let own = if link.transport == Transport::Rudp {
            datagrams::TESTS
        } else {
            &[]
        };
        for (name, test) in [&modules.concat(), own].concat() {
            let trial = Trial::test(format!("{}::{name}", link.transport), move || {
                fixture::within_time(move || test(link));
                Ok(())
            });
            let kind = if link.is_built {
                ""
            } else {
                "SKIPPED: its feature is off"
            };
            trials.push(trial.with_kind(kind).with_ignored_flag(!link.is_built));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
