//! Fuzz targets for every parser, and for the protocols against a peer that lies.
//!
//! The facade keeps its protocol private, so that is compiled here from its own sources.

#[allow(
    dead_code,
    unused_imports,
    unfulfilled_lint_expectations,
    reason = "only the facade uses all of it"
)]
#[path = "../../../rivelet/src/proto/mod.rs"]
mod proto;

pub mod formats;
pub mod handshake;
mod lies;
mod memory;
pub mod rpc;
pub mod rudp;
pub mod session;
mod tcp;
