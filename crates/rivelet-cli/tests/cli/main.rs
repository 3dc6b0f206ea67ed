//! The command, run as scripts run it.

mod decode;
mod doctor;
mod files;
mod probes;
mod support;
