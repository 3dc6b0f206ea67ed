//! Text from files and standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_TEXT: u64 = 16 << 20;

/// Reads `path`, or standard input if there is none or it is `-`.
pub(crate) fn read_text(path: Option<&Path>) -> Result<String> {
    let (name, source): (_, io::Result<Box<dyn Read>>) = match path.filter(|&path| path != "-") {
        Some(path) => (
            format!("{path:?}"),
            File::open(path).map(|file| Box::new(file) as _),
        ),
        None => ("standard input".to_owned(), Ok(Box::new(io::stdin()))),
    };
    let mut bytes = Vec::new();
    let read = source.and_then(|source| source.take(MAX_TEXT + 1).read_to_end(&mut bytes));
    ensure!(
        read.with_context(|| format!("cannot read {name}"))? as u64 <= MAX_TEXT,
        "{name} is over the limit of {MAX_TEXT} bytes"
    );
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
