//! The command, run as scripts run it.

mod decode;
mod files;
mod probes;
mod support;
