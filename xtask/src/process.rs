//! Running other programs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is inside the workspace")
}

/// `arguments` are separated by spaces.
pub(crate) fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace());
    command
}

pub(crate) fn cargo(arguments: &str) -> Command {
    let mut cargo = command(env!("CARGO"), arguments);
    // These describe xtask itself. Build scripts that read them would run again each time.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program())
        .file_name()
        .unwrap_or_default();
    Vec::from_iter(
        [program]
            .into_iter()
            .chain(command.get_args())
            .map(OsStr::to_string_lossy),
    )
    .join(" ")
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run `{}`", describe(command)))?;
    ensure!(
        status.success(),
        "`{}` failed ({status})",
        describe(command)
    );
    Ok(())
}

/// Says what it runs, then runs it.
pub(crate) fn step(command: &mut Command) -> Result<()> {
    eprintln!("\n$ {}", describe(command));
    run(command)
}

pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run `{}`", describe(command)))?;
    ensure!(
        output.status.success(),
        "`{}` failed ({})",
        describe(command),
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

pub(crate) fn json(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_str(&output(command)?)?)
}

/// Installs what is missing of the named sets of tools.
pub(crate) fn install(sets: &str) -> Result<()> {
    run(&mut command("scripts/install-tools.sh", sets))
}

/// Runs a cargo command that builds, and returns the programs that it made for targets called `name`.
pub(crate) fn executables(arguments: &str, name: &str) -> Result<Vec<PathBuf>> {
    let built = output(cargo(arguments).arg("--message-format=json-render-diagnostics"))?;
    let artifacts = (built.lines()).filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let programs = Vec::from_iter(
        artifacts
            .filter(|artifact| artifact["target"]["name"] == name)
            .filter_map(|artifact| artifact["executable"].as_str().map(PathBuf::from)),
    );
    ensure!(!programs.is_empty(), "cargo built no program called {name}");
    Ok(programs)
}

pub(crate) fn metadata() -> Result<Value> {
    json(&mut cargo("metadata --format-version 1 --no-deps --locked"))
}

/// Builds the `rivelet` command with optimisation, and returns its path.
pub(crate) fn build_rivelet(flags: &str) -> Result<PathBuf> {
    if flags.is_empty() && !Path::new("target/ucx/done").exists() {
        eprintln!("The first build compiles UCX, which takes a few minutes.");
    }
    let build = format!("build --release --locked --package rivelet-cli {flags}");
    Ok(executables(&build, "rivelet")?.remove(0))
}

/// With this the `rivelet` command makes no secret in the user's home.
pub(crate) const SECRET: (&str, &str) = ("RIVELET_SECRET", "only for runs of cargo xtask");

/// Makes a Python environment that has `packages`, and returns the folder of its programs.
pub(crate) fn python_with(name: &str, packages: &str) -> Result<PathBuf> {
    let folder = root().join("target/python").join(name);
    let (programs, done) = (folder.join("bin"), folder.join("packages"));
    if !std::fs::read_to_string(&done).is_ok_and(|installed| installed == packages) {
        step(command("python3", "-m venv --clear").arg(&folder))?;
        let install = format!("install --quiet --disable-pip-version-check {packages}");
        step(&mut command(programs.join("pip"), &install))?;
        std::fs::write(done, packages)?;
    }
    Ok(programs)
}

/// A process that is killed when this is dropped.
pub(crate) struct Background(Child);

impl Background {
    /// Starts a server, and waits until it `is_ready`.
    pub(crate) fn start(command: &mut Command, mut is_ready: impl FnMut() -> bool) -> Result<Self> {
        let mut process = Self(
            command
                .spawn()
                .with_context(|| format!("cannot run `{}`", describe(command)))?,
        );
        let deadline = Instant::now() + Duration::from_secs(30);
        while !is_ready() {
            if process.0.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("`{}` never became ready", describe(command));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(process)
    }

    /// Starts `rivelet serve` or `rivelet recv` on a free port, and returns the ADDRESS to dial.
    pub(crate) fn listen(command: &mut Command) -> Result<(Self, String)> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("address");
        command
            .args(["--listen", "127.0.0.1:0", "--address-file"])
            .arg(&file);
        let process = Self::start(command.stdout(Stdio::null()), || file.exists())?;
        Ok((process, std::fs::read_to_string(file)?.trim().to_owned()))
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        let status = self.0.wait()?;
        ensure!(status.success(), "the server failed ({status})");
        Ok(())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Both fail only if it has already ended and been waited for.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
