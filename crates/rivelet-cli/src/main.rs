//! The `rivelet` command.
#![forbid(unsafe_code)]

mod args;
mod completions;
mod decode;
mod destination;
mod doctor;
mod file;
mod input;
mod network;
mod output;
mod probe;
mod secret;
mod units;

use std::process::ExitCode;

use clap::Parser;
use tracing::Level;

use crate::args::{Cli, Command};

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = if cli.verbose {
        Level::DEBUG
    } else {
        Level::WARN
    };
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(level)
        .with_writer(output::notes)
        .init();

    let outcome = match cli.command {
        Command::Serve(args) => probe::serve(&args).map(|()| None),
        Command::Ping(args) => probe::ping(&args).map(Some),
        Command::Bench(args) => probe::bench(&args).map(Some),
        Command::Recv(args) => file::recv(&args).map(Some),
        Command::Send(args) => file::send(&args).map(Some),
        Command::Doctor(args) => doctor::run(&args, cli.json).map(|()| None),
        Command::RpcPing(args) => probe::rpc_ping(&args).map(Some),
        Command::Decode(args) => decode::run(&args).map(Some),
        Command::Completions { shell } => completions::report(shell).map(Some),
    };
    match outcome.and_then(|report| report.map_or(Ok(()), |report| report.print(cli.json))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::failure(&error);
            ExitCode::FAILURE
        }
    }
}
