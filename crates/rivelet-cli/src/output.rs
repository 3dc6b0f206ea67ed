//! Results and notes, and which standard stream each goes to.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::destination::{FileId, file_id};

/// Whether each standard stream is carrying a received file.
static STDOUT_HAS_DATA: AtomicBool = AtomicBool::new(false);
static STDERR_HAS_DATA: AtomicBool = AtomicBool::new(false);

/// A command's result, for people and for scripts.
pub(crate) struct Report {
    pub(crate) text: String,
    pub(crate) json: Value,
}

impl Report {
    /// Begins both forms with how a connection's traffic travelled. `json` is an object.
    pub(crate) fn of_path(path: &rivelet::Path, text: impl Display, json: Value) -> Self {
        let mut all = json!({"transport": path.transport().name(), "encrypted": path.is_encrypted(), "path": path.to_string()});
        for (key, value) in json.as_object().into_iter().flatten() {
            all[key] = value.clone();
        }
        Self {
            text: format!("path: {path}\n{text}"),
            json: all,
        }
    }

    pub(crate) fn print(&self, as_json: bool) -> Result<()> {
        let shown: &dyn Display = if as_json { &self.json } else { &self.text };
        if STDOUT_HAS_DATA.load(Relaxed) {
            note(shown);
            return Ok(());
        }
        writeln!(io::stdout(), "{shown}").context("cannot write to standard output")
    }
}

/// From now on nothing is printed to a standard stream that leads to `data`.
pub(crate) fn keep_out_of(data: FileId) {
    for (path, has_data) in [
        ("/dev/stdout", &STDOUT_HAS_DATA),
        ("/dev/stderr", &STDERR_HAS_DATA),
    ] {
        let is_same = std::fs::metadata(path).is_ok_and(|found| file_id(&found) == Some(data));
        has_data.store(is_same, Relaxed);
    }
}

/// Where notes and logs go: standard error, unless that has data.
pub(crate) fn notes() -> Box<dyn Write> {
    if STDERR_HAS_DATA.load(Relaxed) {
        Box::new(io::sink())
    } else {
        Box::new(io::stderr())
    }
}

/// Writes a line to [`notes`]. If that is closed, there is nobody to tell.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(notes(), "{line}");
}

/// Says why the command failed. Any data before it on standard error is void by then.
pub(crate) fn failure(error: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "rivelet: {error:#}");
}
