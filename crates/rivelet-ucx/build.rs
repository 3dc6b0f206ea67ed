//! Chooses between the bundled UCX and an installed one.
//!
//! A feature would not do: `--all-features` would switch it on, and it could not reach `ucx1-sys`.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{env, fs, io};

const VARIABLE: &str = "RIVELET_UCX_SYSTEM";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    println!("cargo::rustc-check-cfg=cfg(system_ucx)");
    let Some(folder) = env::var_os(VARIABLE).filter(|folder| !folder.is_empty()) else {
        return Ok(());
    };
    let folder = PathBuf::from(folder);
    if !folder.is_absolute() || !folder.join("libucp.so").exists() {
        println!(
            "cargo::error={VARIABLE} must be the absolute path of a folder that has libucp.so, and {folder:?} is not"
        );
        return Ok(());
    }

    // Links in the build directory keep the folder's other libraries from the linker, and are
    // where `cargo run` and `cargo test` have the loader look.
    let links = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("lib");
    if links.exists() {
        fs::remove_dir_all(&links)?;
    }
    fs::create_dir(&links)?;
    for entry in fs::read_dir(&folder)? {
        let name = entry?.file_name();
        let is_library = |prefix| name.to_string_lossy().starts_with(prefix);
        if name == "ucx"
            || ["libucm.so", "libucp.so", "libucs.so", "libuct.so"]
                .into_iter()
                .any(is_library)
        {
            symlink(folder.join(&name), links.join(&name))?;
        }
    }
    println!("cargo::rustc-cfg=system_ucx");
    println!("cargo::rustc-link-search=native={}", links.display());
    Ok(())
}
