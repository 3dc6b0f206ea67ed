//! Whether a program that was written against an earlier revision still compiles.
//!
//! Left to itself, `cargo semver-checks` would compile the dependencies anew for each crate and each
//! revision. So each revision is documented here, as one workspace.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::process::{self, cargo, command, step};

const FOLDER: &str = "target/semver";

pub(crate) fn run(revision: &str) -> Result<()> {
    process::install("build semver")?;
    let folder = process::root().join(FOLDER);
    let [sources, old, new] = ["sources", "old", "new"].map(|name| folder.join(name));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&sources)?;
    let archive = folder.join("sources.tar");
    step(
        command("git", "archive --output")
            .arg(&archive)
            .arg(revision),
    )?;
    step(
        command("tar", "--extract --file")
            .arg(&archive)
            .current_dir(&sources),
    )?;
    document(&sources, &old)?;
    document(process::root(), &new)?;

    let mut broken = Vec::new();
    for file in fs::read_dir(&old)? {
        let name = file?.file_name();
        // No release may break a program, so the versions' numbers excuse nothing.
        let mut check = cargo("semver-checks --release-type minor --baseline-rustdoc");
        check
            .arg(old.join(&name))
            .arg("--current-rustdoc")
            .arg(new.join(&name));
        if step(&mut check).is_err() {
            broken.push(name);
        }
    }
    ensure!(broken.is_empty(), "these have changed: {broken:?}");
    Ok(())
}

/// Moves the JSON documentation of the workspace at `sources` to the new folder `into`.
fn document(sources: &Path, into: &Path) -> Result<()> {
    let target = sources.join("target");
    // Cargo would take the files that it finds there for up to date.
    if target.join("doc").exists() {
        fs::remove_dir_all(target.join("doc"))?;
    }
    let mut doc =
        cargo("doc --workspace --exclude rivelet-harness --lib --no-deps --all-features --locked");
    doc.arg("--manifest-path").arg(sources.join("Cargo.toml"));
    let rustdoc = process::root().join("scripts/rustdoc-json");
    step(doc.arg("--target-dir").arg(&target).env("RUSTDOC", rustdoc))?;
    fs::create_dir_all(into)?;
    for file in fs::read_dir(target.join("doc"))? {
        let file = file?;
        if file.path().extension().is_some_and(|it| it == "json") {
            fs::rename(file.path(), into.join(file.file_name()))?;
        }
    }
    Ok(())
}
