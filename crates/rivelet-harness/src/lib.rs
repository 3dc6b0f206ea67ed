//! What the harness's programs share.
#![expect(clippy::missing_errors_doc, reason = "it is not published")]

pub mod clock;
pub mod network;
pub mod noise;
pub mod sandbox;

/// The manual's Rust, which is thereby run as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/getting-started.md")]
#[doc = include_str!("../../../docs/rails.md")]
#[doc = include_str!("../../../docs/security.md")]
#[doc = include_str!("../../../docs/transfers.md")]
#[doc = include_str!("../../../docs/frameworks.md")]
struct Manual;
