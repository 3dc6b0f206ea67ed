//! What the harness's programs share.

pub mod noise;
pub mod sandbox;
