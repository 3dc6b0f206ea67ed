//! Whether this process can use shared memory at all, tried on a connection to itself.

use anyhow::{Result, bail};
use rivelet::{Endpoint, Transport};
use serde_json::json;

use super::Findings;
use crate::args::Network;

pub(super) fn examine(network: &Network, findings: &mut Findings) {
    let (line, report) = match connect_to_self(network) {
        Ok(()) => ("works", json!({"works": true})),
        Err(error) => {
            let error = format!("{error:#}");
            let advice = format!("peers on this host cannot use shared memory: {error}");
            findings.advice.push(advice);
            ("fails", json!({"works": false, "error": error}))
        }
    };
    findings.add("shm", report, [format!("Shared memory: {line}")]);
}

fn connect_to_self(network: &Network) -> Result<()> {
    let builder = network.builder(Endpoint::builder())?;
    let endpoint = builder
        .transports([Transport::Shm, Transport::Tcp])
        .build()?;
    let listener = endpoint.listen("127.0.0.1:0")?;
    let connection = endpoint.connect(listener.address()).wait()?;
    if let Some(skipped) = connection.path().skipped().first() {
        bail!("{}", skipped.reason());
    }
    connection.ping().wait()?;
    Ok(())
}
