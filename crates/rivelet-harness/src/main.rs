//! Our side of a conversation with each peer that `cargo xtask interop` builds.
#![expect(clippy::print_stdout, reason = "it is a command")]

mod peer;
mod plain;
mod velo;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use rivelet_ucx::Request;
use rivelet_ucx::velo::Version;

use crate::peer::Fabric;

/// Only a conversation that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(20);

/// Talks to a peer on each fabric, and prints what was done.
#[derive(Parser)]
enum Conversation {
    /// With `peers/velo.rs`
    Velo {
        program: PathBuf,
        /// The version of velo's protocol that it speaks
        protocol: u8,
    },
    /// With `peers/ucp.c`
    Plain { program: PathBuf },
}

fn main() -> Result<()> {
    let conversation = Conversation::parse();
    let mut summary = String::new();
    for fabric in [Fabric::SharedMemory, Fabric::Tcp] {
        summary = match &conversation {
            Conversation::Velo { program, protocol } => {
                let version = Version::ALL
                    .iter()
                    .find(|version| version.number() == *protocol);
                velo::converse(
                    program,
                    *version.context("no such version of velo's protocol")?,
                    fabric,
                )
            }
            Conversation::Plain { program } => plain::converse(program, fabric),
        }
        .with_context(|| format!("on {fabric:?}"))?;
    }
    println!("{summary}, on shared memory and TCP");
    Ok(())
}

fn finish<T: Send + 'static>(mut request: Request<T>) -> Result<T> {
    Ok(request
        .wait_timeout(PATIENCE)
        .context("the peer never answered")??)
}

/// `peers/ucp.c` makes the same bytes.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed + at) % 251) as u8).collect()
}
