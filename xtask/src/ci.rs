//! Every check, cheapest first.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

use crate::process::{self, cargo, command, step};
use crate::{faults, lab, layering};

/// The harness's workspaces of their own, which `--all` and `--workspace` do not reach.
const APART: [&str; 5] = [
    "compare",
    "fuzz",
    "pure-rust",
    "peers/velo-0.12",
    "peers/velo-0.21",
];

const PYTHON: &str = "crates/rivelet-harness/peers/nixl_reads.py";
const PYTHON_LINTERS: &str = "ruff==0.14.10 mypy==1.19.1";

fn manifest(workspace: &str) -> String {
    format!("crates/rivelet-harness/{workspace}/Cargo.toml")
}

pub(crate) fn run() -> Result<()> {
    let start = Instant::now();
    process::install("build check lab")?;
    step(&mut cargo("fmt --all --check"))?;
    for workspace in APART {
        step(cargo("fmt --check --manifest-path").arg(manifest(workspace)))?;
    }
    let scripts = fs::read_dir("scripts")?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<PathBuf>>>()?;
    step(command("shellcheck", ".ci/run").args(scripts))?;
    let linters = process::python_with("linters", PYTHON_LINTERS)?;
    for (linter, arguments) in [
        ("ruff", "format --check --no-cache"),
        ("ruff", "check --no-cache"),
        ("mypy", "--strict --cache-dir target/mypy"),
    ] {
        step(command(linters.join(linter), arguments).arg(PYTHON))?;
    }
    step(&mut cargo(
        "deny --all-features --locked check licenses bans sources",
    ))?;
    let members = layering::check()?;
    step(&mut cargo(
        "clippy --workspace --all-targets --all-features --locked -- --deny warnings",
    ))?;
    // These are not among `--all-targets`, since a plain `cargo test` must not run them.
    step(&mut cargo(
        "clippy --workspace --test lab --all-features --locked -- --deny warnings",
    ))?;
    // velo's peers are linted by `interop`, since clippy would have to compile velo's UCX.
    for (workspace, features) in [
        ("fuzz", ""),
        ("pure-rust", "--all-targets"),
        ("compare", ""),
        ("compare", "--no-default-features"),
    ] {
        step(&mut cargo(&format!(
            "clippy --manifest-path {} {features} --target-dir target --locked -- --deny warnings",
            manifest(workspace)
        )))?;
    }
    step(
        cargo("doc --workspace --no-deps --all-features --locked")
            .env("RUSTDOCFLAGS", "--deny warnings"),
    )?;
    step(&mut cargo("test --workspace --all-features --locked"))?;
    let without_c = format!(
        "test --lib --manifest-path {} --target-dir target --locked",
        manifest("pure-rust")
    );
    step(cargo(&without_c).envs([("CC", "false"), ("CXX", "false")]))?;
    for example in ["echo", "greeter", "block_store"] {
        step(&mut cargo(&format!(
            "run --example {example} --all-features --locked"
        )))?;
    }

    faults::briefly()?;
    lab::test(None, false)?;

    // Alone, a crate cannot lean on a feature that only another member switches on.
    for member in members {
        for features in ["", "--no-default-features"] {
            step(&mut cargo(&format!(
                "clippy --package {member} --all-targets {features} --locked -- --deny warnings"
            )))?;
        }
    }
    eprintln!("\nEverything passed in {} s.", start.elapsed().as_secs());
    Ok(())
}
