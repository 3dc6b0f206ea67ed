//! A real kernel RDMA device, in a virtual machine or on a named card.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::{self, command};

const VM: &str = "scripts/rdma-vm";
const VM_DEVICE: &str = "rxe0";

/// Whether `device` means the lab's, which it does unless this machine has one of that name.
pub(crate) fn provides(device: &str) -> bool {
    device == VM_DEVICE && !Path::new("/sys/class/infiniband").join(device).exists()
}

/// The lab, ready to be given a command.
pub(crate) fn vm() -> Result<Command> {
    process::install("lab").map(|()| Command::new(VM))
}

/// Runs a command in the lab.
pub(crate) fn open(arguments: &[OsString]) -> Result<()> {
    process::run(vm()?.args(arguments))
}

/// Runs each crate's `lab` tests: on `device`, or else all in one boot of the lab.
pub(crate) fn test(device: Option<&str>, all: bool) -> Result<()> {
    process::install("build lab")?;
    let build = "test --workspace --all-features --locked --test lab --no-run";
    let tests = process::executables(build, "lab")?;

    let (mut runner, filter) = match device {
        Some(_) => (command("sh", "-ec"), "--skip only_in_lab"),
        None => (command(VM, "sh -ec"), ""),
    };
    runner
        .arg(format!(
            r#"for test; do "$test" --test-threads 1 {filter}; done"#
        ))
        .arg("sh")
        .args(tests);
    // The limit only ends a hang. Emulation takes about a fifth of it.
    runner.env("RDMA_VM_TIMEOUT", if all { "7200" } else { "2400" });
    runner.envs(all.then_some(("RIVELET_TEST_ALL", "1")));
    process::step(runner.env("RIVELET_TEST_DEVICE", device.unwrap_or(VM_DEVICE)))
}
