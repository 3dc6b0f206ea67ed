//! Building or fetching the programs that the chosen rows run.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::interop;
use crate::process::{self, cargo};

const FOLDER: &str = "target/bench";
/// What it would bring besides is for GPUs.
const NIXL: &str = "--no-deps nixl-cu12==1.5.1 numpy==2.4.6";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Program {
    Rivelet,
    /// The same, whose device can be made to lack things.
    RiveletWithSwitches,
    Compare,
    ComparePlain,
    /// The harness's `rails`.
    Rails,
    Velo,
    /// A Python that has it.
    Nixl,
    UcxPerftest,
    Iperf,
    IbSendLat,
    IbReadBw,
}

/// Where each is. It travels as JSON to the copy of xtask that measures.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Programs(BTreeMap<Program, PathBuf>);

impl Programs {
    pub(super) fn prepare(
        wanted: impl Iterator<Item = Program>,
        perftest: Option<&Path>,
    ) -> Result<Self> {
        process::install("build bench")?;
        let mut programs = BTreeMap::new();
        for program in wanted {
            if programs.contains_key(&program) {
                continue;
            }
            let path = match (program, perftest) {
                (Program::Rivelet, _) => process::build_rivelet("")?,
                (Program::RiveletWithSwitches, _) => process::build_rivelet(
                    "--no-default-features --features verbs,rivelet/__testing",
                )?,
                (Program::Compare, _) => build("compare", "compare", "", "compare")?,
                (Program::ComparePlain, _) => build(
                    "compare",
                    "compare",
                    "--no-default-features",
                    "compare-plain",
                )?,
                (Program::Rails, _) => {
                    let build = "build --release --locked --package rivelet-harness --bin rails";
                    process::executables(build, "rails")?.remove(0)
                }
                (Program::Velo, _) => build("peers/velo-0.21", "velo-latency", "", "velo-latency")?,
                (Program::Nixl, _) => process::python_with("nixl", NIXL)?.join("python"),
                (Program::UcxPerftest, Some(given)) => given.to_owned(),
                (Program::UcxPerftest, None) => interop::install_ucx()
                    .context("without conda-forge's ucx_perftest, name another with --perftest")?
                    .join("bin/ucx_perftest"),
                (Program::Iperf, _) => "iperf3".into(),
                (Program::IbSendLat, _) => "ib_send_lat".into(),
                (Program::IbReadBw, _) => "ib_read_bw".into(),
            };
            programs.insert(program, path);
        }
        Ok(Self(programs))
    }

    pub(super) fn path(&self, program: Program) -> Result<&Path> {
        let path = self.0.get(&program).map(PathBuf::as_path);
        path.with_context(|| format!("{program:?} was not prepared"))
    }
}

/// Builds `binary` in one of the harness's workspaces, and keeps a copy under `name`.
fn build(workspace: &str, binary: &str, flags: &str, name: &str) -> Result<PathBuf> {
    process::run(&mut cargo(&format!(
        "build --release --locked --target-dir {FOLDER} --bin {binary} {flags} \
         --manifest-path crates/rivelet-harness/{workspace}/Cargo.toml"
    )))?;
    let (folder, copy) = (Path::new(FOLDER), Path::new(FOLDER).join(name));
    fs::copy(folder.join("release").join(binary), &copy)?;
    Ok(copy)
}
