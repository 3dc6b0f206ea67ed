//! A real kernel RDMA device, in a virtual machine or on a named card.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use crate::process::{self, command};

const VM: &str = "scripts/rdma-vm";
const HOST: &str = "scripts/rdma-host";
const VM_DEVICE: &str = "rxe0";
const DEBIANS_KERNEL: &str = "linux-image-amd64";
const LINUX_6_12: &str = "linux-image-6.12-amd64";

const DEVICE: &str = "RIVELET_TEST_DEVICE";
const ALL: &str = "RIVELET_TEST_ALL";
const KERNEL: &str = "RDMA_VM_KERNEL";

type Variable = Option<(&'static str, &'static str)>;
const ANY_DEVICE: Variable = Some(("RIVELET_TEST_ANY_DEVICE", "1"));
const UCX_ON_RDMA: Variable = Some(("UCX_TLS", "rc_verbs,ud_verbs"));

/// Further runs of the facade's suite: the kind of host, the kernel, and which tests. The longest come first.
const MATRIX: &[(&str, &str, &str, Variable)] = &[
    ("unprivileged", DEBIANS_KERNEL, "verbs::", None),
    (
        "two-devices",
        DEBIANS_KERNEL,
        "verbs-plain:: --skip ucx",
        ANY_DEVICE,
    ),
    (
        "unprivileged",
        DEBIANS_KERNEL,
        "verbs-plain:: --skip ucx",
        None,
    ),
    ("two-devices", DEBIANS_KERNEL, "ucx::", UCX_ON_RDMA),
    ("limited", DEBIANS_KERNEL, "ucx::", UCX_ON_RDMA),
    ("root", LINUX_6_12, "ucx::", UCX_ON_RDMA),
    // UCX's queues do not fit there, so it must go on without RDMA.
    ("unprivileged", DEBIANS_KERNEL, "ucx::", None),
];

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

/// Runs each crate's `lab` tests: on `device`, or else all in one boot of the lab. With `all`, the
/// facade's whole suite also runs, and in the lab on each kind of host.
pub(crate) fn test(device: Option<&str>, all: bool) -> Result<()> {
    process::install("build lab")?;
    let build = "test --workspace --all-features --locked --test lab --no-run";
    let tests = process::executables(build, "lab")?;
    let each = |arguments: &str| {
        let mut shell = command("sh", "-ec");
        let script = format!(r#"for test; do "$test" --test-threads 1 {arguments}; done"#);
        shell.arg(script).arg("sh").args(&tests);
        shell
    };
    match device {
        None if all => matrix(&each(""), facade_suite(&tests)?),
        None => process::step(&mut in_lab(&each(""), DEBIANS_KERNEL)),
        Some(device) => {
            let mut shell = each("--skip only_in_lab");
            shell.envs(all.then_some((ALL, "1")));
            process::step(shell.env(DEVICE, device))
        }
    }
}

fn in_lab(job: &Command, kernel: &str) -> Command {
    let mut vm = Command::new(VM);
    vm.arg(job.get_program()).args(job.get_args());
    vm.envs(
        job.get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    // The limit only ends a hang. Emulation takes about a fifth of it.
    vm.envs([("RDMA_VM_TIMEOUT", "3600"), (DEVICE, VM_DEVICE)]);
    if std::env::var_os(KERNEL).is_none() || kernel != DEBIANS_KERNEL {
        vm.env(KERNEL, kernel);
    }
    vm
}

/// Every crate's program has the same name, so this goes by the tests that it lists.
fn facade_suite(tests: &[PathBuf]) -> Result<&Path> {
    for test in tests {
        if process::output(command(test, "--list").env(DEVICE, VM_DEVICE))?
            .contains("verbs-plain::")
        {
            return Ok(test);
        }
    }
    bail!("the facade's suite was not built")
}

/// Boots the lab for each kind of host, on as many cores as there are.
fn matrix(every_crate: &Command, suite: &Path) -> Result<()> {
    let mut boots = vec![
        (
            "every crate".to_owned(),
            in_lab(every_crate, DEBIANS_KERNEL),
        ),
        (
            "every crate, Linux 6.12".to_owned(),
            in_lab(every_crate, LINUX_6_12),
        ),
    ];
    for &(host, kernel, filter, variable) in MATRIX {
        let mut job = command(HOST, host);
        job.arg(suite)
            .args(["--test-threads", "1", "--skip", "only_in_lab"]);
        job.args(filter.split(' ')).env(ALL, "1").envs(variable);
        boots.push((format!("{filter}, {host}, {kernel}"), in_lab(&job, kernel)));
    }
    let boots = Mutex::new(boots.into_iter());
    let next = || boots.lock().expect("no thread panics").next();
    let run = || -> Result<Vec<String>> {
        let mut failed = Vec::new();
        while let Some((name, mut vm)) = next() {
            let (start, output) = (Instant::now(), vm.output()?);
            let text = [output.stdout, output.stderr].concat();
            let (text, seconds) = (String::from_utf8_lossy(&text), start.elapsed().as_secs());
            eprintln!("\n# {name}: {} after {seconds} s\n{text}", output.status);
            failed.extend((!output.status.success()).then_some(name));
        }
        Ok(failed)
    };
    let failed = thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers = Vec::from_iter((0..cores).map(|_| scope.spawn(run)));
        (workers
            .into_iter()
            .map(|it| it.join().expect("no thread panics")))
        .collect::<Result<Vec<_>>>()
    })?
    .concat();
    ensure!(failed.is_empty(), "these failed: {}", failed.join("; "));
    Ok(())
}
