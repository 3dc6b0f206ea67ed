//! The rules of `docs/architecture.md` that a program can check.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::process::{self, cargo};

/// Each crate's row, and whether it may use `unsafe`. A crate depends only on lower rows.
const CRATES: &[(&str, u8, bool)] = &[
    ("xtask", 0, false),
    ("rivelet-blob", 1, false),
    ("rivelet-rpcrdma", 1, false),
    ("rivelet-rudp", 1, false),
    ("rivelet-core", 2, true),
    ("rivelet-shm", 3, true),
    ("rivelet-ucx", 3, true),
    ("rivelet-verbs", 3, true),
    ("rivelet-proto", 4, false),
    ("rivelet", 5, false),
    ("rivelet-oncrpc", 5, false),
    ("rivelet-cli", 6, false),
    ("rivelet-tarpc", 6, false),
    ("rivelet-tonic", 6, false),
    ("rivelet-harness", 6, true),
];

/// The facade has one `unsafe` line, which trusts a peer of UCX.
const FACADE_BAN: &str =
    "#![deny(unsafe_code)]\n#![cfg_attr(not(feature = \"ucx\"), forbid(unsafe_code))]";

/// What code without I/O may not name. Time and randomness must reach it as arguments.
const IMPURE: &[&str] = &[
    "std::fs",
    "std::thread",
    "std::process",
    "std::env",
    "std::os",
    "TcpStream",
    "TcpListener",
    "UdpSocket",
    "ToSocketAddrs",
    "Instant::now",
    "SystemTime",
    ".elapsed()",
    "getrandom",
    "rustix",
    "socket2",
    "Driver",
    "after_unlock",
    "rivelet_shm",
    "rivelet_ucx",
    "rivelet_verbs",
];

/// Words that the sources under a folder may not contain, outside their tests.
const BANS: &[(&str, &[&str])] = &[
    ("crates/rivelet-blob/src", IMPURE),
    ("crates/rivelet-rpcrdma/src", IMPURE),
    ("crates/rivelet-rudp/src", IMPURE),
    ("crates/rivelet-proto/src", IMPURE),
    (
        "crates/rivelet/src/link",
        &["thread::spawn", "thread::Builder", "Future"],
    ),
    // A subscriber must not run under a lock, which `rivelet_core::log!` sees to.
    ("crates/rivelet/src", &["tracing::"]),
    ("crates/rivelet-ucx/src", &["tracing::"]),
    ("crates/rivelet-oncrpc/src", &["tracing::"]),
];

/// Every kind of link. In any case of letters, none may be a word or part of a name under these
/// folders, comments included.
const LINKS: &[&str] = &["tcp", "udp", "rudp", "shm", "ucx", "verbs"];
const NAME_NO_LINK: &[&str] = &["crates/rivelet/src/engine", "crates/rivelet-proto/src"];

/// Names that the code under a folder may not use: the folders above it, and the API's handles.
const FOREIGN_NAMES: &[(&str, &[&str])] = &[
    ("crates/rivelet/src/link", &["api", "engine"]),
    (
        "crates/rivelet/src/engine",
        &[
            "api",
            "Builder",
            "ByteStream",
            "Connection",
            "Endpoint",
            "Inbox",
            "Lease",
            "Listener",
            "MessageStream",
        ],
    ),
];

/// Benches and fuzz targets reach other crates as dependencies, and never by `#[path]`.
const NO_PATH_ATTRIBUTE: &[&str] = &["benches", "fuzz/src", "fuzz/targets", "compare/src"];

const NEEDS_C: &[&str] = &["cc", "cmake", "bindgen"];
const RUNTIMES: &[&str] = &["tokio", "async-std", "smol", "async-executor"];

/// Returns the names of the workspace's members.
pub(crate) fn check() -> Result<Vec<String>> {
    eprintln!("\nChecking the layering rules");
    let (mut members, mut faults) = (Vec::new(), Vec::new());
    for package in process::metadata()?["packages"]
        .as_array()
        .into_iter()
        .flatten()
    {
        let name = package["name"].as_str().unwrap_or_default();
        let &(_, row, may_be_unsafe) =
            entry(name).with_context(|| format!("{name} has no row in xtask/src/layering.rs"))?;
        let dependencies = package["dependencies"].as_array().into_iter().flatten();
        faults.extend(upward(
            name,
            row,
            dependencies.filter_map(|dependency| dependency["name"].as_str()),
        ));

        let sources =
            Path::new(package["manifest_path"].as_str().unwrap_or_default()).with_file_name("src");
        let is_library = !sources.join("main.rs").exists();
        let top = fs::read_to_string(sources.join(if is_library { "lib.rs" } else { "main.rs" }))?;
        let ban = match name {
            "rivelet" => FACADE_BAN,
            _ => "#![forbid(unsafe_code)]",
        };
        if !may_be_unsafe && !top.contains(ban) {
            faults.push(format!("{name} must forbid unsafe code"));
        }
        if is_library {
            faults.extend(banned_words(
                &sources,
                &["signal_hook", "sigaction", "libc::signal"],
            )?);
            faults.extend(exposed_sys_types(&sources)?);
        }
        for folder in NO_PATH_ATTRIBUTE
            .iter()
            .map(|it| sources.with_file_name(it))
        {
            if folder.exists() {
                faults.extend(banned_words(&folder, &["#[path", "include!"])?);
            }
        }
        if row == 1 || name == "rivelet" {
            let tree = process::output(&mut cargo(&format!(
                "tree --package {name} --no-default-features --edges normal,build --prefix none --locked"
            )))?;
            let used = tree.lines().filter_map(|line| line.split(' ').next());
            faults.extend(
                used.filter(|used| NEEDS_C.contains(used) || RUNTIMES.contains(used))
                    .map(|used| format!("{name} pulls in {used} with no feature")),
            );
        }
        members.push(name.to_owned());
    }
    for (folder, words) in BANS {
        faults.extend(banned_words(Path::new(folder), words)?);
    }
    for folder in NAME_NO_LINK {
        faults.extend(named_links(Path::new(folder))?);
    }
    for (folder, names) in FOREIGN_NAMES {
        faults.extend(foreign_names(Path::new(folder), names)?);
    }
    ensure!(
        faults.is_empty(),
        "the layering rules are broken:\n  {}",
        faults.join("\n  ")
    );
    Ok(members)
}

fn entry(name: &str) -> Option<&'static (&'static str, u8, bool)> {
    CRATES.iter().find(|entry| entry.0 == name)
}

fn upward<'a>(name: &str, row: u8, dependencies: impl Iterator<Item = &'a str>) -> Vec<String> {
    let not_below = dependencies
        .filter_map(entry)
        .filter(|dependency| dependency.1 >= row || dependency.1 == 0);
    not_below
        .map(|dependency| format!("{name} may not depend on {}", dependency.0))
        .collect()
}

struct Source {
    path: PathBuf,
    /// All but its tests.
    text: String,
}

impl Source {
    /// The text less its comments.
    fn code(&self) -> String {
        let lines = self.text.lines();
        Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n")
    }

    fn fault(&self, what: &str) -> String {
        format!("{} {what}", self.path.display())
    }
}

fn sources(folder: &Path) -> Result<Vec<Source>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))? {
        let path = entry?.path();
        if path.file_stem().is_some_and(|stem| stem == "tests") {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path)?);
            continue;
        }
        let mut text = fs::read_to_string(&path)?;
        text.truncate(text.find("#[cfg(test)]\nmod tests {").unwrap_or(text.len()));
        found.push(Source { path, text });
    }
    Ok(found)
}

fn banned_words(folder: &Path, words: &[&str]) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for source in sources(folder)? {
        let code = source.code();
        for word in words.iter().filter(|word| code.contains(**word)) {
            faults.push(source.fault(&format!("may not use {word}")));
        }
    }
    Ok(faults)
}

/// The words of prose and of identifiers, in lower case.
fn words(text: &str) -> Vec<String> {
    let (mut spaced, mut is_after_lower) = (String::new(), false);
    for letter in text.chars() {
        if std::mem::replace(&mut is_after_lower, letter.is_lowercase()) && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(letter.to_ascii_lowercase());
    }
    Vec::from_iter(
        spaced
            .split(|it: char| !it.is_alphabetic())
            .map(str::to_owned),
    )
}

fn named_links(folder: &Path) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for source in sources(folder)? {
        let words = words(&source.text);
        for link in LINKS
            .iter()
            .filter(|link| words.iter().any(|word| word.starts_with(**link)))
        {
            faults.push(source.fault(&format!("may not name {link}")));
        }
    }
    Ok(faults)
}

fn foreign_names(folder: &Path, names: &[&str]) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for source in sources(folder)? {
        for name in identifiers(&source.code()).filter(|it| names.contains(it)) {
            faults.push(source.fault(&format!("may not name {name}")));
        }
    }
    faults.dedup();
    Ok(faults)
}

/// The words of some code, less those in its strings, and two that only share a handle's name.
fn identifiers(code: &str) -> impl Iterator<Item = &str> {
    let outside_strings = code.split('"').step_by(2);
    let parts = outside_strings.flat_map(|part| part.split("thread::Builder"));
    let parts = parts.flat_map(|part| part.split("Role::Listener"));
    parts.flat_map(|part| part.split(|c: char| !c.is_alphanumeric() && c != '_'))
}

fn exposed_sys_types(folder: &Path) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for source in sources(folder)? {
        for item in public_with_sys_types(&source.code()) {
            faults.push(source.fault(&format!("shows a C type in `pub {item}`")));
        }
    }
    Ok(faults)
}

/// The public declarations that name a type of a `-sys` crate, which all keep their C prefixes.
fn public_with_sys_types(code: &str) -> impl Iterator<Item = &str> {
    let declarations = code
        .split("pub ")
        .skip(1)
        .filter_map(|rest| rest.split(['{', ';']).next())
        // A constant's value is no part of its signature.
        .map(|item| match item.split_once(" = ") {
            Some((signature, _)) if item.starts_with("const ") && !item.contains("fn ") => {
                signature
            }
            _ => item,
        });
    declarations.filter(|item| {
        let is_foreign = |word: &str| {
            word.ends_with("_sys")
                || ["ucp_", "ucs_", "uct_", "ibv_"]
                    .iter()
                    .any(|prefix| word.starts_with(prefix))
        };
        !item.contains("as_raw")
            && !item.contains("from_raw")
            && item
                .split(|c: char| !c.is_alphanumeric() && c != '_')
                .any(is_foreign)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lower_rows_may_be_depended_on() {
        let faults = upward(
            "rivelet-core",
            2,
            ["rivelet-blob", "rivelet", "bytes", "xtask"].into_iter(),
        );
        assert_eq!(
            faults,
            [
                "rivelet-core may not depend on rivelet",
                "rivelet-core may not depend on xtask"
            ]
        );
        assert_eq!(upward("xtask", 0, ["rivelet-blob"].into_iter()).len(), 1);
    }

    #[test]
    fn c_types_may_show_only_in_raw_conversions() {
        let code = "pub fn a() -> ucp_ep_h {} pub fn as_raw() -> ucp_ep_h {} pub(crate) fn b(x: ucp_ep_h) {} pub fn c() { ucp_x() }";
        assert_eq!(
            Vec::from_iter(public_with_sys_types(code)),
            ["fn a() -> ucp_ep_h "]
        );
    }

    #[test]
    fn constant_shows_its_type_and_not_its_value() {
        let code = "pub const A: u32 = ibv_a; pub const B: ibv_b = 0; pub type C = ibv_c;";
        assert_eq!(
            Vec::from_iter(public_with_sys_types(code)),
            ["const B: ibv_b", "type C = ibv_c"]
        );
    }

    #[test]
    fn engine_may_name_no_link_and_no_handle() {
        let folder = tempfile::tempdir().unwrap();
        let code = "// Not on RUDP, says a `Connection`.\nuse crate::{api::Lease, link::TcpLink};\n\
                    fn f(_: OpenConnection, _: HashMap<UDPSocket>) { g(\"an Inbox\", Role::Listener) }";
        fs::write(folder.path().join("a.rs"), code).unwrap();
        let mut faults = named_links(folder.path()).unwrap();
        faults.extend(foreign_names(folder.path(), FOREIGN_NAMES[1].1).unwrap());
        let named = Vec::from_iter(faults.iter().filter_map(|it| it.rsplit(' ').next()));
        assert_eq!(named, ["tcp", "udp", "rudp", "api", "Lease"]);
    }

    #[test]
    fn banned_words_count_only_in_code() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(
            folder.path().join("a.rs"),
            "// std::fs\nInstant::now()\n#[cfg(test)]\nmod tests { std::env }",
        )
        .unwrap();
        let faults = banned_words(folder.path(), IMPURE).unwrap();
        assert!(
            matches!(&faults[..], [fault] if fault.ends_with("a.rs may not use Instant::now")),
            "{faults:?}"
        );
    }
}
