//! `decode`.

mod blob;
mod rpcrdma;
mod rudp;

use anyhow::Result;

use crate::args::{Decode, Format};
use crate::input::read_text;
use crate::output::Report;

pub(crate) fn run(args: &Decode) -> Result<Report> {
    let bytes = rivelet_cli::hex::parse(&read_text(args.file.as_deref())?)?;
    match args.format {
        Format::Blob => blob::explain(&bytes),
        Format::Rpcrdma => rpcrdma::explain(&bytes),
        Format::Rudp => rudp::explain(&bytes),
    }
}
