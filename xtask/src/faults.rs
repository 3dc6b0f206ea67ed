//! The harness's programs that try rivelet against faults, and against scale and time.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::lab;
use crate::process::{self, step};

/// The lab's processor is emulated, so it gets fewer faults, and more time for each.
const IN_LAB: &str = "--faults 100 --nodes 3 --pace 1s --liveness 20s";

/// Without any of these flags, the faults on processes are followed by those on rails.
const ONE_RUN: [&str; 5] = ["--rails", "--nodes", "--device", "--help", "-h"];

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// Passed to the program, whose --help lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub(crate) fn chaos(args: &Args) -> Result<()> {
    let arguments = Vec::from_iter(args.arguments.iter().map(|it| it.to_string_lossy()));
    let words = arguments.join("=");
    let mut from_device = words.split('=').skip_while(|&word| word != "--device");
    let program = build("chaos")?;
    let mut chaos = Command::new(&program);
    if from_device.nth(1).is_some_and(lab::provides) {
        chaos = lab::vm()?;
        // The program bounds its own time.
        (chaos.env("RDMA_VM_TIMEOUT", "0").arg(program)).args(IN_LAB.split(' '));
    }
    process::run(chaos.args(&args.arguments))?;
    if !(words.split('=')).any(|word| ONE_RUN.contains(&word)) {
        process::run(chaos.arg("--rails"))?;
    }
    Ok(())
}

pub(crate) fn soak(args: &Args) -> Result<()> {
    process::run(Command::new(build("soak")?).args(&args.arguments))
}

/// Short runs, whose bounds allow for a machine that is busy with other work.
pub(crate) fn briefly() -> Result<()> {
    let chaos = build("chaos")?;
    for faults in [
        "--faults 40 --nodes 9 --pace 500ms",
        "--faults 40 --rails --spare",
    ] {
        let arguments = format!("--seed 1 {faults} --liveness 4s --slack 2s");
        step(&mut process::command(&chaos, &arguments))?;
    }
    step(&mut process::command(build("soak")?, "--short"))
}

fn build(name: &str) -> Result<PathBuf> {
    process::install("build faults")?;
    // With these flags it shares what the tests have built.
    let build = format!("build --workspace --all-features --locked --bin {name}");
    Ok(process::executables(&build, name)?.remove(0))
}
