//! A real kernel RDMA device, in a virtual machine or on a named card.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::process::{self, cargo, command};

const VM: &str = "scripts/rdma-vm";
pub(crate) const VM_DEVICE: &str = "rxe0";

/// The lab, ready to be given a command.
pub(crate) fn vm() -> Result<Command> {
    process::install("lab").map(|()| Command::new(VM))
}

/// Runs a command in the lab.
pub(crate) fn open(arguments: &[OsString]) -> Result<()> {
    process::run(vm()?.args(arguments))
}

/// Runs each crate's `lab` tests: on `device`, or else all in one boot of the lab.
pub(crate) fn test(device: Option<&str>) -> Result<()> {
    process::install("build lab")?;
    let built = process::output(&mut cargo(
        "test --workspace --all-features --locked --test lab --no-run --message-format json-render-diagnostics",
    ))?;
    let artifacts = built
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let tests = Vec::from_iter(
        artifacts
            .filter(|artifact| artifact["target"]["name"] == "lab")
            .filter_map(|artifact| artifact["executable"].as_str().map(str::to_owned)),
    );
    ensure!(!tests.is_empty(), "cargo built no lab tests");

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
    runner.env("RDMA_VM_TIMEOUT", "2400");
    process::step(runner.env("RIVELET_TEST_DEVICE", device.unwrap_or(VM_DEVICE)))
}
