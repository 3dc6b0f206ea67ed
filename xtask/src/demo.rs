//! The main job, from end to end.

use std::fs;

use anyhow::{Result, ensure};

use crate::process::{self, Background, command};

const FILE_SIZE: usize = 256 << 20;

pub(crate) fn run() -> Result<()> {
    let rivelet = process::build_rivelet("--no-default-features")?;
    let rivelet = |arguments| {
        let mut rivelet = command(&rivelet, arguments);
        rivelet.envs([process::SECRET]);
        rivelet
    };

    println!("\nRound trips between two processes");
    let (server, address) = Background::listen(&mut rivelet("serve"))?;
    process::run(rivelet("ping --count 100000").arg(address))?;
    drop(server);

    println!("\nA file of 256 MiB, from one process to another");
    let folder = tempfile::tempdir()?;
    let [original, copy] = ["original", "copy"].map(|name| folder.path().join(name));
    let mut bytes = vec![0; FILE_SIZE];
    fastrand::fill(&mut bytes);
    fs::write(&original, &bytes)?;
    let (receiver, address) = Background::listen(rivelet("recv --out").arg(&copy))?;
    process::run(rivelet("send").arg(original).arg(address))?;
    receiver.finish()?;
    ensure!(
        fs::read(copy)? == bytes,
        "the copy differs from the original"
    );
    println!("The copy is identical, byte for byte.");
    Ok(())
}
