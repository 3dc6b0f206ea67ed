//! Results and notes, and which standard stream each goes to.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use rivelet::{Connection, Rail};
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
    pub(crate) fn of(connection: &Connection, text: impl Display, json: Value) -> Self {
        let (path, rails) = (connection.live_path(), connection.rails());
        let failovers = connection.stats().traffic.failovers;
        let mut all = json!({
            "transport": path.transport().name(),
            "encrypted": path.is_encrypted(),
            "path": path.to_string(),
            "rails": Vec::from_iter(rails.iter().map(rail_json)),
            "failovers": failovers,
        });
        for (key, value) in json.as_object().into_iter().flatten() {
            all[key] = value.clone();
        }
        let mut lines = vec![format!("path: {path}")];
        lines.extend(rail_lines(&rails, failovers));
        Self {
            text: format!("{}\n{text}", lines.join("\n")),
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

/// There are none for a connection that has only ever had one rail.
pub(crate) fn rail_lines(rails: &[Rail], failovers: u64) -> Vec<String> {
    if rails.len() <= 1 && failovers == 0 {
        return Vec::new();
    }
    Vec::from_iter((rails.iter().map(rail_line)).chain([format!("failovers: {failovers}")]))
}

fn rail_json(rail: &Rail) -> Value {
    json!({
        "transport": rail.lane.transport().name(),
        "encrypted": rail.lane.is_encrypted(),
        "path": rail.lane.to_string(),
        "local": rail.local_addr.to_string(),
        "peer": rail.peer_addr.to_string(),
        "active": rail.is_active,
        "bytes_sent": rail.bytes_sent,
        "bytes_received": rail.bytes_received,
    })
}

fn rail_line(rail: &Rail) -> String {
    let state = match rail.is_active {
        true => format!(
            "{} bytes sent, {} received",
            rail.bytes_sent, rail.bytes_received
        ),
        false => "standing by".to_owned(),
    };
    format!(
        "rail from {} to {}: {}; {state}",
        rail.local_addr, rail.peer_addr, rail.lane
    )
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
