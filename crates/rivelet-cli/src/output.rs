//! Results, notes and files that appear whole.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;

/// A command's result, for people and for scripts.
pub(crate) struct Report {
    pub(crate) text: String,
    pub(crate) json: serde_json::Value,
}

impl Report {
    pub(crate) fn print(&self, as_json: bool) -> Result<()> {
        let shown: &dyn Display = if as_json { &self.json } else { &self.text };
        writeln!(io::stdout(), "{shown}").context("cannot write to standard output")
    }
}

/// Writes a line to standard error. If that is closed, there is nobody to tell.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Starts a file that takes the place of `path` when it is committed, and otherwise leaves no trace.
pub(crate) fn begin_file(path: &Path) -> Result<AtomicWriteFile> {
    // Committing replaces a directory entry, which must not be a link, a device or a directory.
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let replaceable = target
        .symlink_metadata()
        .map_or(true, |found| found.is_file());
    ensure!(
        replaceable,
        "cannot write {path:?}: it exists and is not a regular file"
    );
    AtomicWriteFile::open(target).with_context(|| format!("cannot write {path:?}"))
}
