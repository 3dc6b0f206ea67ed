//! Whether a program that was written against an earlier revision still compiles.

use anyhow::Result;

use crate::process::{self, cargo, step};

pub(crate) fn run(revision: &str) -> Result<()> {
    process::install("build semver")?;
    // No release may break a program, so the versions' numbers excuse nothing.
    let check = "semver-checks --workspace --all-features --release-type minor --baseline-rev";
    step(cargo(check).arg(revision))
}
