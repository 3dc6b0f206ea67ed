//! Runs every test on each of some links.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use rivelet::Transport;

use crate::fixture::{Link, within_time};
use crate::{child, closing, connecting, dead_peers, executors, leases, messages, strangers};

pub(crate) type Test = (&'static str, fn(Link));

/// Declares a module's tests, each of which is given the link to run on.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub(crate) const TESTS: &[crate::Test] = &[$((stringify!($name), $name)),*];
    };
}
pub(crate) use tests;

const SHARED: &[&[Test]] = &[
    connecting::TESTS,
    messages::TESTS,
    closing::TESTS,
    leases::TESTS,
    dead_peers::TESTS,
    strangers::TESTS,
    executors::TESTS,
];

/// Each link comes with whether it is built, and the tests that are its alone.
pub(crate) fn run(links: &[(Transport, bool, &[Test])]) -> ExitCode {
    if child::play_role_if_given() {
        return ExitCode::SUCCESS;
    }
    let mut trials = Vec::new();
    for &(transport, is_built, own) in links {
        for (name, test) in [&SHARED.concat(), own].concat() {
            let trial = Trial::test(format!("{transport}::{name}"), move || {
                within_time(move || test(Link { transport }));
                Ok(())
            });
            let kind = if is_built {
                ""
            } else {
                "SKIPPED: its feature is off"
            };
            trials.push(trial.with_kind(kind).with_ignored_flag(!is_built));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
