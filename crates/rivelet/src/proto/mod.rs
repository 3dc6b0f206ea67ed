//! The connection protocol. It does no I/O, reads no clock and never asks which link it is on.

pub(crate) mod budget;
pub(crate) mod error;
pub(crate) mod handshake;
pub(crate) mod leases;
pub(crate) mod message;
pub(crate) mod path;
pub(crate) mod port;
mod record;
pub(crate) mod run;
pub(crate) mod session;
pub(crate) mod settings;
#[cfg(test)]
mod tests;
pub(crate) mod traffic;
