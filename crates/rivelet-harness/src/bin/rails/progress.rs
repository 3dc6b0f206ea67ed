//! What the sender and the receiver tell the process that measures, as lines of JSON.

use std::ops::Range;

use anyhow::Result;
use rivelet_harness::clock::Time;
use rivelet_harness::noise;
use serde::{Deserialize, Serialize};

/// A stream is sent and seen to arrive in blocks, each of which takes 1.3 ms at 400 Mbit/s.
pub(crate) const BLOCK: usize = 64 << 10;

/// The bytes of a stream's block.
pub(crate) fn block(number: u64) -> &'static [u8] {
    noise::bytes(number, BLOCK)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Progress {
    Listening,
    Connected { path: String },
    Pulled { bytes: usize, during: Range<Time> },
    BlockArrived(Time),
}

impl Progress {
    pub(crate) fn report(&self) -> Result<()> {
        println!("{}", serde_json::to_string(self)?);
        Ok(())
    }
}
