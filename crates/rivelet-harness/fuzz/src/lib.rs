//! Fuzz targets for every parser, and for the protocols against a peer that lies.

pub mod bond;
pub mod formats;
pub mod handshake;
mod lies;
mod memory;
pub mod rpc;
pub mod rudp;
pub mod session;
pub mod shm;
mod tcp;
pub mod tls;
mod victim;
