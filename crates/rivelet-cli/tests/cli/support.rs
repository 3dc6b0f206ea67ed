//! Running the command.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const RIVELET: &str = env!("CARGO_BIN_EXE_rivelet");
pub(crate) const TRANSPORTS: &[&str] = if cfg!(feature = "ucx") {
    &["shm", "tcp", "rudp", "ucx"]
} else {
    &["shm", "tcp", "rudp"]
};

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// A folder for one test, in which its commands run, and another that is their home.
pub(crate) struct Place(TempDir, TempDir);

impl Place {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap())
    }

    /// Where its commands keep their default secret.
    pub(crate) fn own_secret(&self) -> PathBuf {
        self.1.path().join(".config/rivelet/secret")
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(
            fs::read_dir(self.0.path())
                .unwrap()
                .map(|entry| entry.unwrap().file_name().into_string().unwrap()),
        );
        names.sort();
        names
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.0.path())
            .env("HOME", self.1.path())
            .env_remove("XDG_CONFIG_HOME")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub(crate) fn rivelet(&self, arguments: &str) -> Command {
        let mut command = self.command(RIVELET);
        command.args(arguments.split_whitespace());
        command
    }

    /// Runs a shell script with mounts of its own. In it `"$@"` is the command with `arguments`.
    pub(crate) fn with_own_mounts(&self, script: &str, arguments: &str) -> Command {
        self.unshared("--mount", script, arguments)
    }

    /// The same with a network of its own, in which `nft` and `ip` are on the path.
    pub(crate) fn with_own_network(&self, script: &str) -> Command {
        self.unshared(
            "--net",
            &format!("PATH=$PATH:/usr/sbin:/sbin; ip link set lo up\n{script}"),
            "",
        )
    }

    fn unshared(&self, kind: &str, script: &str, arguments: &str) -> Command {
        let mut command = self.command("unshare");
        command
            .args(["--map-root-user", kind, "sh", "-ec", script, "sh", RIVELET])
            .args(arguments.split_whitespace());
        command
    }

    /// Starts a listening command, whose address is then `@address`.
    pub(crate) fn listen(&self, command: &mut Command) -> Server {
        let _ = fs::remove_file(self.path("address"));
        let mut child = command
            .args(["--listen", "127.0.0.1:0", "--address-file", "address"])
            .spawn()
            .unwrap();
        let deadline = Instant::now() + PATIENCE;
        while !self.path("address").exists() {
            if child.try_wait().unwrap().is_some() || Instant::now() > deadline {
                child.kill().unwrap();
                panic!("it never listened: {:?}", child.wait_with_output());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Server(Some(child))
    }
}

/// A command that is killed if its test ends first.
pub(crate) struct Server(Option<Child>);

impl Server {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self(Some(command.spawn().unwrap()))
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.0.as_ref().unwrap()), signal).unwrap();
    }

    pub(crate) fn output(mut self) -> Output {
        let deadline = Instant::now() + PATIENCE;
        while self.0.as_mut().unwrap().try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "it never exited");
            std::thread::sleep(Duration::from_millis(2));
        }
        self.0.take().unwrap().wait_with_output().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}

/// What a command said on standard error, apart from where it listens, and UCX's remark that a
/// software RDMA device has no vendor.
fn complaints(output: &Output) -> Vec<&str> {
    str::from_utf8(&output.stderr)
        .unwrap()
        .lines()
        .filter(|line| {
            !line.starts_with("listening on") && !line.contains("could not read device/vendor id")
        })
        .collect()
}

/// The one object that a successful command printed. It must have had no complaint.
#[track_caller]
pub(crate) fn json(output: Output) -> Value {
    assert!(
        output.status.success() && complaints(&output).is_empty(),
        "{output:?}"
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Checks for exit status 1 and one line that has `words`.
#[track_caller]
pub(crate) fn assert_fails(output: Output, words: &str) {
    let is_clear = matches!(complaints(&output)[..], [line] if line.starts_with("rivelet: ") && line.contains(words));
    assert!(
        output.status.code() == Some(1) && output.stdout.is_empty() && is_clear,
        "{output:?}"
    );
}
