//! The project's chores. This depends on no other member, so it runs before their needs are installed.
#![forbid(unsafe_code)]
#![expect(
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "it is a command for people"
)]

mod bench;
mod ci;
mod demo;
mod faults;
mod fuzz;
mod interop;
mod lab;
mod layering;
mod package;
mod process;
mod semver;

use std::process::ExitCode;

use clap::Parser;

/// The project's chores. Each first installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start two processes, and show their path, round trips and a checked 256 MiB transfer
    Demo,
    /// Run every check and every test
    Ci,
    /// Run a command in a virtual machine that has a Soft-RoCE device
    Lab {
        #[arg(required = true, last = true)]
        command: Vec<std::ffi::OsString>,
    },
    /// Run only the tests that need an RDMA device
    RdmaTests {
        /// A real card to run them on, in place of the virtual machine
        #[arg(long, value_name = "NAME")]
        device: Option<String>,
        /// Also run the whole shared suite encrypted and its core on UCX, and in the lab on each kind of host. It takes long
        #[arg(long)]
        all: bool,
    },
    /// Try rivelet with UCX 1.22, velo and a C program, and its UCX binding under Valgrind
    Interop(interop::Args),
    /// Kill, stop, restart and cut off processes under checked traffic, then cut and restore single rails
    Chaos(faults::Args),
    /// Check for leaks, the cost of many peers, back-pressure and lost wake-ups
    Soak(faults::Args),
    /// Fuzz the parsers, and the protocols against a peer that lies
    Fuzz(fuzz::Args),
    /// Measure rivelet beside its peers, and print the ratios
    Bench(bench::Args),
    /// Check that the public API still has all that it had at a revision
    Semver {
        /// A commit, branch or tag
        revision: String,
    },
    /// Package the last commit, and use each crate and the command from outside the checkout
    Package,
}

fn main() -> ExitCode {
    let task = Task::parse();
    let result = std::env::set_current_dir(process::root())
        .map_err(Into::into)
        .and_then(|()| match task {
            Task::Demo => demo::run(),
            Task::Ci => ci::run(),
            Task::Lab { command } => lab::open(&command),
            Task::RdmaTests { device, all } => lab::test(device.as_deref(), all),
            Task::Interop(args) => interop::run(&args),
            Task::Chaos(args) => faults::chaos(&args),
            Task::Soak(args) => faults::soak(&args),
            Task::Fuzz(args) => fuzz::run(&args),
            Task::Bench(args) => bench::run(&args),
            Task::Semver { revision } => semver::run(&revision),
            Task::Package => package::run(),
        });
    result.map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
