//! The command, run as scripts run it.

mod admission;
mod completions;
mod decode;
mod doctor;
mod files;
mod probes;
mod rpc_ping;
mod support;
