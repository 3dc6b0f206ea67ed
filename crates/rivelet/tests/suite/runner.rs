//! Runs every test on each of some links.

use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Failed, Trial};

use crate::fixture::{Link, within_time};
use crate::{
    blocks, budget, certificates, child, closing, connecting, dead_peers, dialling, executor,
    executors, fairness, forks, giving_up, inbox, leases, messages, privacy, secrets, shortages,
    stats, steady, strangers, streams, tasks,
};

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
    dialling::TESTS,
    messages::TESTS,
    budget::TESTS,
    fairness::TESTS,
    streams::TESTS,
    inbox::TESTS,
    stats::TESTS,
    steady::TESTS,
    closing::TESTS,
    leases::TESTS,
    blocks::TESTS,
    giving_up::TESTS,
    dead_peers::TESTS,
    forks::TESTS,
    strangers::TESTS,
    secrets::TESTS,
    certificates::TESTS,
    privacy::TESTS,
    shortages::TESTS,
    executors::TESTS,
    tasks::TESTS,
];

/// The shared tests, and those that are one link's alone.
pub(crate) fn shared_and(own: &[&[Test]]) -> Vec<Test> {
    [SHARED, own].concat().concat()
}

/// Each link comes with whether it is built, and its tests. Every test runs once with blocking calls,
/// and unless the link is plain, again on each of `executors`.
pub(crate) fn run(links: &[(Link, bool, Vec<Test>)], executors: &[&'static str]) -> ExitCode {
    if child::play_role_if_given() {
        return ExitCode::SUCCESS;
    }
    let mut trials = Vec::new();
    for &(link, is_built, ref tests) in links {
        let kind = if is_built {
            ""
        } else {
            "SKIPPED: its feature is off"
        };
        let mut add =
            |trial: Trial| trials.push(trial.with_kind(kind).with_ignored_flag(!is_built));
        for &(name, test) in tests {
            let name = format!("{link}::{name}");
            add(Trial::test(&name, move || {
                within_time(move || test(link));
                Ok(())
            }));
            for &executor in executors.iter().filter(|_| !link.is_plain) {
                let name = name.clone();
                add(Trial::test(format!("on-{executor}::{name}"), move || {
                    run_on(executor, &name)
                }));
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// An executor is chosen for a whole process, so that the threads of a test share it.
fn run_on(executor: &str, test: &str) -> Result<(), Failed> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command
        .args(["--exact", test])
        .env(executor::VARIABLE, executor)
        .output()?;
    let report = String::from_utf8([output.stdout, output.stderr].concat())?;
    match output.status.success() && report.contains(" 1 passed") {
        true => Ok(()),
        false => Err(report.into()),
    }
}
