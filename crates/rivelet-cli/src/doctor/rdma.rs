//! Devices, ports and GIDs.

use rivelet_verbs::{Device, Error, Port};
use serde_json::{Value, json};

use super::Findings;

pub(super) fn examine(findings: &mut Findings) {
    let names = Device::names().unwrap_or_else(|error| {
        findings.lines.push("RDMA devices: none".to_owned());
        findings.advice.push(error.to_string());
        Vec::new()
    });
    findings.has_rdma = !names.is_empty();
    let devices = Vec::from_iter(names.iter().map(|name| {
        examine_device(name, findings).unwrap_or_else(|error| {
            findings.advice.push(error.to_string());
            json!({"name": name, "ports": []})
        })
    }));
    findings.add("devices", devices.into(), []);
}

fn examine_device(name: &str, findings: &mut Findings) -> Result<Value, Error> {
    let device = Device::open(name)?;
    let limits = device.limits()?;
    let (pairs, depth, windows) = (
        limits.max_queue_pairs,
        limits.max_queue_depth,
        limits.max_windows,
    );
    findings.lines.push(format!(
        "RDMA device {name}: {pairs} queue pairs of depth {depth}, {windows} memory windows"
    ));
    let ports = Vec::from_iter(
        device
            .ports()?
            .iter()
            .map(|port| examine_port(port, findings)),
    );
    Ok(
        json!({"name": name, "max_queue_pairs": pairs, "max_queue_depth": depth, "max_windows": windows, "ports": ports}),
    )
}

fn examine_port(port: &Port, findings: &mut Findings) -> Value {
    let (number, state, link_layer, mtu) = (
        port.number(),
        port.state().to_string(),
        port.link_layer().to_string(),
        port.mtu().bytes(),
    );
    findings
        .lines
        .push(format!("  port {number}: {state}, {link_layer}, MTU {mtu}"));
    findings
        .advice
        .extend(port.check().err().map(|error| error.to_string()));
    let gids = Vec::from_iter(port.gids().iter().map(|entry| {
        let (index, gid, kind, netdev) = (
            entry.index(),
            entry.gid(),
            entry.gid_type(),
            entry.netdev_name(),
        );
        findings.lines.push(format!(
            "    GID {index}: {gid}  {kind}  {}",
            netdev.unwrap_or_default()
        ));
        json!({"index": index, "gid": gid, "type": kind, "netdev": netdev})
    }));
    json!({"port": number, "state": state, "link_layer": link_layer, "lid": port.lid(), "mtu": mtu, "gids": gids})
}
