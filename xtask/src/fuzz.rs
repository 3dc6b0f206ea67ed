//! Coverage-guided fuzzing with libFuzzer, on the stable compiler.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{self, cargo, command, step};

const MANIFEST: &str = "crates/rivelet-harness/fuzz/Cargo.toml";
const TARGETS: [&str; 8] = [
    "formats",
    "rpc",
    "rudp",
    "session",
    "bond",
    "handshake",
    "tls",
    "shm",
];
/// What `cargo fuzz` passes, less the sanitizer, which needs the nightly compiler.
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only these
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// How long each target runs
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    process::install("build")?;
    // Naming the target keeps the flags from build scripts.
    let host = process::output(&mut command("rustc", "--print host-tuple"))?;
    let host = host.trim();
    let build =
        format!("build --locked --manifest-path {MANIFEST} --target-dir target --target {host}");
    step(cargo(&build).env("RUSTFLAGS", COVERAGE))?;

    for target in TARGETS {
        if !args.targets.is_empty() && !args.targets.iter().any(|name| name == target) {
            continue;
        }
        let corpus = format!("target/fuzz/{target}");
        fs::create_dir_all(&corpus)?;
        if target == "rpc" {
            seed_with_linux_traffic(Path::new(&corpus))?;
        }
        let flags = format!(
            "{corpus} -artifact_prefix={corpus}- -max_total_time={} -max_len=2048 -timeout=20 \
             -verbosity=0 -print_funcs=0 -print_final_stats=1",
            args.seconds
        );
        step(&mut command(
            format!("target/{host}/debug/{target}"),
            &flags,
        ))?;
    }
    eprintln!("\nNothing was found.");
    Ok(())
}

/// Each captured call, with each reply as the target expects it.
fn seed_with_linux_traffic(corpus: &Path) -> Result<()> {
    let captured = fs::read("crates/rivelet-rpcrdma/tests/linux-6.1.json")?;
    let captured: Vec<Value> = serde_json::from_slice(&captured)?;
    let sent_by = |sender: &str| -> Result<Vec<Vec<u8>>> {
        let hex = |message: &Value| {
            let hex = message["hex"].as_str().context("a message has no hex")?;
            Ok(data_encoding::HEXLOWER.decode(hex.as_bytes())?)
        };
        (captured.iter().filter(|it| it["sender"] == sender).map(hex)).collect()
    };
    let replies = sent_by("linux-server")?;
    for (first, call) in sent_by("linux-client")?.iter().enumerate() {
        for (second, reply) in replies.iter().enumerate() {
            let seed = [call, &b"<REPLY>"[..], reply].concat();
            fs::write(corpus.join(format!("linux-{first}-{second}")), seed)?;
        }
    }
    Ok(())
}
