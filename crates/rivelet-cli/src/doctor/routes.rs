//! Trying each transport against a running `serve`.

use std::time::Duration;

use anyhow::Result;
use rivelet::{Endpoint, Target, Transport};
use serde_json::json;

use super::Findings;
use crate::args::Network;
use crate::network::{Settings, hang_up, parse_target};
use crate::output::{Report, rail_lines};
use crate::probe::{SERVICE, call_for_rails};

const ALL: [Transport; 5] = [
    Transport::Shm,
    Transport::Verbs,
    Transport::Tcp,
    Transport::Rudp,
    Transport::Ucx,
];

/// Returns whether any transport works. A failure holds the reason of whichever end had one.
pub(super) fn examine(address: &str, network: &Network, findings: &mut Findings) -> Result<bool> {
    let target = parse_target(address)?;
    let settings = network.settings(Endpoint::builder().connect_timeout(Duration::from_secs(4)))?;
    let (mut routes, mut lines, mut reached) = (Vec::new(), Vec::new(), false);
    for &transport in network.transport.as_deref().unwrap_or(&ALL) {
        let (line, route) = match try_route(settings.clone(), transport, target.clone()) {
            Ok(report) => {
                reached = true;
                (report.text, report.json)
            }
            Err(error) => (
                error.to_string(),
                json!({"transport": transport.name(), "encrypted": false, "works": false, "error": error.to_string()}),
            ),
        };
        lines.push(format!("Route {transport}: {line}"));
        routes.push(route);
    }
    findings.add("routes", routes.into(), lines);
    Ok(reached)
}

fn try_route(mut settings: Settings, transport: Transport, target: Target) -> Result<Report> {
    settings.builder = settings.builder.transports([transport]);
    let (_endpoint, connection) = settings.connect(target, &SERVICE)?;
    // The first round trip wakes the peer.
    let rtt = connection.ping().wait()?.min(connection.ping().wait()?);
    let (path, rtt_us) = (connection.path(), rtt.as_secs_f64() * 1e6);
    if !connection.rails().is_empty() && !connection.peer_addr().ip().is_loopback() {
        call_for_rails(&connection)?;
    }
    hang_up(&connection);
    let mut lines = vec![format!("works: {path}, round trip {rtt_us:.0} µs")];
    let failovers = connection.stats().traffic.failovers;
    lines.extend(rail_lines(&connection.rails(), failovers));
    Ok(Report {
        text: lines.join("\n  "),
        ..Report::of(&connection, "", json!({"works": true, "rtt_us": rtt_us}))
    })
}
