//! An [`Operation`](rivelet_core::drive::Operation) and its future for each call that waits on a
//! connection or an endpoint.

pub(crate) mod close;
pub(crate) mod connect;
pub(crate) mod messages;
mod spans;
pub(crate) mod transfer;
