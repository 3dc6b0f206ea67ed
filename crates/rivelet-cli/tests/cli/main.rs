//! The command, run as scripts run it.

mod admission;
mod completions;
mod containers;
mod decode;
mod destinations;
mod doctor;
mod files;
mod own_secret;
mod probes;
mod rails;
mod relay;
mod rpc_ping;
mod serve_memory;
mod sources;
mod support;
