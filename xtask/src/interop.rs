//! rivelet against other implementations, and its UCX binding under Valgrind.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::process::{self, cargo, command, step};

/// The release that velo bundles. Releases cannot be mixed, so every other side runs it too.
const UCX: &str = "1.22.0";
const HARNESS: &str = "crates/rivelet-harness";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Try only these
    peers: Vec<Peer>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Peer {
    Ucx,
    #[value(name = "velo-0.12")]
    Velo12,
    #[value(name = "velo-0.21")]
    Velo21,
    C,
    Valgrind,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    process::install("build")?;
    let peers = match &args.peers[..] {
        [] => Peer::value_variants(),
        named => named,
    };
    let results = Vec::from_iter(peers.iter().map(|peer| match peer {
        Peer::Ucx => (format!("UCX {UCX}"), tests()),
        Peer::Velo12 => ("velo 0.12.0".to_owned(), velo("0.12", 1)),
        Peer::Velo21 => ("velo 0.21.0".to_owned(), velo("0.21", 2)),
        Peer::C => (format!("C on UCX {UCX}"), plain_ucp()),
        Peer::Valgrind => ("Valgrind".to_owned(), valgrind()),
    }));
    eprintln!();
    for (name, result) in &results {
        match result {
            Ok(summary) => println!("{name:<18}ok      {}", summary.trim()),
            Err(error) => println!("{name:<18}FAILED  {error:#}"),
        }
    }
    ensure!(
        results.iter().all(|(_, result)| result.is_ok()),
        "not every peer passed"
    );
    Ok(())
}

fn place(name: &str) -> PathBuf {
    process::root().join("target/interop").join(name)
}

/// Returns the prefix of conda-forge's UCX.
pub(crate) fn install_ucx() -> Result<PathBuf> {
    let prefix = place(&format!("ucx-{UCX}"));
    if !prefix.join("lib/libucp.so").exists() {
        let arguments = format!(
            "create --yes --quiet --override-channels --channel conda-forge ucx={UCX} --prefix"
        );
        step(command("micromamba", &arguments).arg(&prefix))
            .context("micromamba is needed, to fetch UCX from conda-forge")?;
    }
    Ok(prefix)
}

fn cargo_on_installed_ucx(arguments: &str) -> Result<Command> {
    let mut cargo = cargo(arguments);
    cargo
        .env("RIVELET_UCX_SYSTEM", install_ucx()?.join("lib"))
        .env("RIVELET_TEST_UCX_VERSION", UCX)
        // ucx1-sys does not notice that the choice of UCX has changed.
        .env("CARGO_TARGET_DIR", place("system"));
    Ok(cargo)
}

fn harness(conversation: &str, program: &Path) -> Result<Command> {
    let mut harness = cargo_on_installed_ucx("run --quiet --locked --package rivelet-harness --")?;
    harness.arg(conversation).arg(program);
    Ok(harness)
}

fn tests() -> Result<String> {
    // They are built together, so the version that rivelet-ucx's tests assert is the suite's too.
    step(&mut cargo_on_installed_ucx(
        "test --locked --package rivelet-ucx --package rivelet --all-features",
    )?)?;
    Ok("the tests of rivelet-ucx, and the shared suite".to_owned())
}

fn cargo_on_velo_peer(verb: &str, release: &str) -> Command {
    let mut cargo = cargo(&format!(
        "{verb} --locked --manifest-path {HARNESS}/peers/velo-{release}/Cargo.toml --target-dir"
    ));
    // velo compiles its own UCX, which need not be fast.
    cargo.arg(place("velo")).env("CFLAGS", "-O0");
    cargo
}

fn velo(release: &str, protocol: u8) -> Result<String> {
    step(&mut cargo_on_velo_peer("build", release))?;
    // Clippy too needs velo's UCX to be compiled, which is too slow for `ci`.
    step(cargo_on_velo_peer("clippy", release).args(["--", "--deny", "warnings"]))?;
    let program = place(&format!(
        "velo/debug/velo-peer-{}",
        release.replace('.', "-")
    ));
    process::output(harness("velo", &program)?.arg(protocol.to_string()))
}

fn plain_ucp() -> Result<String> {
    let (ucx, program) = (install_ucx()?, place("ucp"));
    let mut compiler = command(
        "cc",
        &format!("-std=gnu11 -Wall -Wextra -Werror {HARNESS}/peers/ucp.c -lucp -lucs"),
    );
    for (flag, folder) in [
        ("-isystem", "include"),
        ("-L", "lib"),
        ("-Wl,-rpath,", "lib"),
    ] {
        compiler.arg(format!("{flag}{}", ucx.join(folder).display()));
    }
    step(compiler.arg("-o").arg(&program))?;
    process::output(&mut harness("plain", &program)?)
}

fn valgrind() -> Result<String> {
    process::install("valgrind")?;
    let version = process::output(&mut command("valgrind", "--version"))?;
    let runner = format!(
        "target.'cfg(unix)'.runner = ['valgrind', '--quiet', '--error-exitcode=9', '--fair-sched=yes', \
         '--leak-check=full', '--show-leak-kinds=definite', '--errors-for-leak-kinds=definite', \
         '--num-callers=30', '--suppressions=../../{HARNESS}/valgrind.supp']"
    );
    let mut test = cargo("test --locked --package rivelet-ucx --test ucp --config");
    // Valgrind 3.19 has no `pidfd_open`, which is how the one test that is left out learns of a death.
    step(
        test.arg(runner)
            .args(["--", "--test-threads=1", "--skip=process_that_dies"]),
    )?;
    Ok(format!(
        "{}: no error or leak in the tests of rivelet-ucx's endpoints",
        version.trim()
    ))
}
