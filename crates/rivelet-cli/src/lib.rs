//! The part of the `rivelet` command that this project's fuzzers call. It is no API.
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod hex;
