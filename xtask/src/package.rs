//! The published crates as a user meets them: from outside the checkout, without its settings.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::lab;
use crate::process::{self, Background, cargo, command, step};

/// Each library, what it may need, and what else its README's example uses.
const LIBRARIES: &[(&str, Needs, &str)] = &[
    ("rivelet-blob", Needs::Nothing, ""),
    ("rivelet-rpcrdma", Needs::Nothing, ""),
    ("rivelet-rudp", Needs::Nothing, ""),
    ("rivelet-core", Needs::Nothing, ""),
    ("rivelet-shm", Needs::Nothing, ""),
    ("rivelet-proto", Needs::Nothing, ""),
    ("rivelet", Needs::Compiler, ""),
    ("rivelet-oncrpc", Needs::Nothing, ""),
    ("rivelet-tarpc", Needs::Compiler, TARPC),
    ("rivelet-tonic", Needs::Compiler, TONIC),
    ("rivelet-verbs", Needs::Libraries, ""),
    ("rivelet-ucx", Needs::Libraries, ""),
];

/// What a crate's default features may ask of the machine, beside Rust. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Needs {
    Nothing,
    /// For ring.
    Compiler,
    Libraries,
}

const TARPC: &str = r#"anyhow = "1"
futures-util = "0.3"
tarpc = { version = "0.38", features = ["serde1", "tokio1"] }
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }"#;
const TONIC: &str = r#"anyhow = "1"
tonic = "0.14"
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }"#;

/// What the README tells a user to set, and what only this checkout sets.
const FOR_UCX: [(&str, &str); 4] = [
    ("with_java", "no"),
    ("with_go", "no"),
    ("enable_mt", "yes"),
    ("with_pic", "yes"),
];
const OF_CHECKOUT: [&str; 2] = ["CONFIG_SITE", "RIVELET_UCX_CACHE"];

pub(crate) fn run() -> Result<()> {
    process::install("build")?;
    let folder = tempfile::tempdir()?;
    let outside = folder.path();
    let url = format!("file://{}", process::root().display());

    let patches = package(outside)?;
    for &(name, needs, others) in LIBRARIES {
        let by_git = format!("{name} = {{ git = {url:?} }}\n{others}");
        let packaged = format!("{name} = \"*\"\n{others}\n[patch.crates-io]\n{patches}");
        for (way, dependencies) in [("git", by_git), ("packaged", packaged)] {
            run_examples(outside, name, &dependencies, needs)
                .with_context(|| format!("{name} fails as a {way} dependency"))?;
        }
    }
    for flags in ["--no-default-features", ""] {
        move_a_file(outside, &install(outside, &url, flags)?)?;
    }
    eprintln!("\nEvery crate works from outside the checkout.");
    Ok(())
}

fn cargo_in(folder: &Path, arguments: &str) -> Command {
    let mut cargo = cargo(arguments);
    cargo.current_dir(folder).envs(FOR_UCX);
    for name in OF_CHECKOUT {
        cargo.env_remove(name);
    }
    cargo
}

/// Unpacks each `.crate` file, and returns the lines of a manifest that lead to them.
fn package(outside: &Path) -> Result<String> {
    let target = outside.join("packaging");
    let package = "package --workspace --exclude rivelet-harness --exclude xtask --locked";
    step(cargo(package).arg("--target-dir").arg(&target))?;
    let mut patches = String::new();
    for entry in fs::read_dir(target.join("package"))? {
        let file = entry?.path();
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let Some(unpacked) = name.strip_suffix(".crate") else {
            continue;
        };
        process::run(command("tar", "-xf").arg(&file).current_dir(outside))?;
        let (name, _version) = unpacked.rsplit_once('-').context("it has no version")?;
        patches += &format!("{name} = {{ path = {:?} }}\n", outside.join(unpacked));
    }
    Ok(patches)
}

fn run_examples(outside: &Path, name: &str, dependencies: &str, needs: Needs) -> Result<()> {
    let readme = fs::read_to_string(format!("crates/{name}/README.md"))?;
    let examples = examples(&readme);
    ensure!(!examples.is_empty(), "its README has no example");
    let project = outside.join("user");
    fs::create_dir_all(project.join("src"))?;
    fs::write(project.join("Cargo.lock"), "")?;
    let head = "[package]\nname = 'user'\nedition = '2024'\n[profile.dev]\ndebug = false";
    let manifest = format!("{head}\n[dependencies]\n{dependencies}");
    fs::write(project.join("Cargo.toml"), manifest)?;

    for (program, needs_device) in examples {
        eprintln!("\nThe example of {name}");
        fs::write(project.join("src/main.rs"), program)?;
        let mut build = cargo_in(&project, "build --quiet --target-dir target");
        if needs < Needs::Compiler {
            build.envs([("CC", "false"), ("CXX", "false")]);
        }
        if needs < Needs::Libraries {
            build.envs([("CMAKE", "false"), ("LIBCLANG_PATH", "/dev/null")]);
        }
        process::run(&mut build)?;
        let mut runner = if needs_device {
            lab::vm()?
        } else {
            Command::new("env")
        };
        process::run(runner.arg(project.join("target/debug/user")))?;
    }
    Ok(())
}

/// Each block of Rust as a program, as rustdoc would make it, and whether it is marked `no_run`.
fn examples(readme: &str) -> Vec<(String, bool)> {
    let blocks = readme.split("```").skip(1).step_by(2);
    let example = |block: &str| {
        let (marks, code) = block.strip_prefix("rust")?.split_once('\n')?;
        let code = code.replace("\n# ", "\n");
        let program = match code.contains("fn main") {
            true => code,
            false => format!("fn main() -> impl std::process::Termination {{\n{code}}}"),
        };
        Some((program, marks.contains("no_run")))
    };
    blocks.filter_map(example).collect()
}

/// Cargo builds in a folder of its own, and removes that afterwards.
fn install(outside: &Path, url: &str, flags: &str) -> Result<PathBuf> {
    let arguments = format!("install --force --locked --root . rivelet-cli {flags} --git");
    let mut install = cargo_in(outside, &arguments);
    step(install.arg(url).env_remove("CARGO_TARGET_DIR"))?;
    Ok(outside.join("bin/rivelet"))
}

fn move_a_file(outside: &Path, rivelet: &Path) -> Result<()> {
    let mut bytes = vec![0; 8 << 20];
    fastrand::fill(&mut bytes);
    fs::write(outside.join("original"), &bytes)?;
    let installed = |arguments| {
        let mut installed = command(rivelet, arguments);
        installed
            .current_dir(outside)
            .env_remove("LD_LIBRARY_PATH")
            .envs([process::SECRET]);
        installed
    };
    let (receiver, address) = Background::listen(&mut installed("recv --out copy"))?;
    let sent = process::json(installed("send --json original").arg(address))?;
    receiver.finish()?;
    ensure!(sent["transport"] == "shm", "it went over {}", sent["path"]);
    ensure!(fs::read(outside.join("copy"))? == bytes, "the copy differs");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rust_blocks_become_programs() {
        let readme = "```sh\nls\n```\n```rust,no_run\na();\n# b()\n```\n```rust\nfn main() {}\n```";
        let wrapped = "fn main() -> impl std::process::Termination {\na();\nb()\n}";
        assert_eq!(
            examples(readme),
            [
                (wrapped.to_owned(), true),
                ("fn main() {}\n".to_owned(), false)
            ]
        );
    }
}
