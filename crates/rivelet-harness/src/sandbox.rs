//! Keeps a program's traffic, firewall rules, shared memory and children to itself.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Signal, getrlimit, set_parent_process_death_signal, setrlimit};

/// Names the network namespace that the program was started in.
const OUTSIDE: &str = "RIVELET_SANDBOX_OUTSIDE";

/// Proof that this process has a network of its own, with nothing on it but loopback.
#[derive(Debug)]
pub struct Sandbox(());

/// Proof that the network namespaces which this process names are its own, and end with it.
#[derive(Debug)]
pub struct Hosts(());

/// Starts this program again in new namespaces. It returns only there, or with an error.
pub fn enter() -> Result<Sandbox> {
    let network = fs::read_link("/proc/self/ns/net")?;
    let Some(outside) = env::var_os(OUTSIDE) else {
        let error = Command::new("unshare")
            .args(["--map-root-user", "--net", "--mount", "--ipc"])
            .arg(env::current_exe()?)
            .args(env::args_os().skip(1))
            .env(OUTSIDE, network)
            .exec();
        return Err(error).context("cannot run `unshare`");
    };
    ensure!(
        network != outside && outside.to_string_lossy().starts_with("net:"),
        "{OUTSIDE} is set, yet this is no new network namespace"
    );
    run("ip", &["link", "set", "lo", "up"])?;
    run("mount", &["-t", "tmpfs", "tmpfs", "/dev/shm"])?;

    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors)?;
    Ok(Sandbox(()))
}

impl Sandbox {
    /// Lets `ip netns` name further namespaces, in a `/run` that only this sandbox sees.
    pub fn allow_hosts(self) -> Result<Hosts> {
        run("mount", &["-t", "tmpfs", "tmpfs", "/run"])?;
        Ok(Hosts(()))
    }

    /// Gives nftables a script.
    pub fn nft(&self, script: &str) -> Result<()> {
        run("nft", &[script])
    }
}

/// Has the kernel kill this process, even while it is stopped, when the thread that started it ends.
pub fn die_with_parent() -> Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Makes a panic on any thread end the process, so that none goes unseen.
pub fn abort_on_panic() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::abort();
    }));
}

pub(crate) fn tool(program: &str) -> Command {
    // An ordinary user's path leaves out the folders that hold `nft`.
    let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let mut command = Command::new(program);
    command.env("PATH", path);
    command
}

fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let status = tool(program)
        .args(arguments)
        .status()
        .with_context(|| format!("cannot run `{program}`"))?;
    ensure!(
        status.success(),
        "`{program} {}` failed ({status})",
        arguments.join(" ")
    );
    Ok(())
}
