//! Shell completions, made from the command line's own definition.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::args::Cli;
use crate::output::Report;

pub(crate) fn report(shell: Shell) -> Result<Report> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "rivelet", &mut script);
    let text = String::from_utf8(script)?;
    let json = json!({ "script": text });
    Ok(Report { text, json })
}
