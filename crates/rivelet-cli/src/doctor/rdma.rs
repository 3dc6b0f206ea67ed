//! Devices, ports and GIDs.

use rivelet_verbs::{Device, Domain, Error, GidEntry, GidType, LinkLayer, Port};
use serde_json::{Value, json};

use super::Findings;

pub(super) fn examine(findings: &mut Findings) {
    let names = Device::names().unwrap_or_else(|error| {
        findings.lines.push("RDMA devices: none".to_owned());
        findings.advice.push(error.to_string());
        Vec::new()
    });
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
    let limits = *Domain::new(&device)?.limits();
    let (pairs, depth) = (limits.max_queue_pairs, limits.max_queue_depth);
    // Some devices claim windows and cannot make one.
    let windows = if limits.has_windows {
        limits.max_windows
    } else {
        0
    };
    findings.lines.push(format!(
        "RDMA device {name}: {pairs} queue pairs of depth {depth}, {windows} memory windows"
    ));
    let lack = device.check_connectable().err();
    let mut ports = Vec::new();
    for port in device.ports()? {
        ports.push(examine_port(&port, findings));
        if lack.is_none() && port.check().is_ok() {
            findings.rdma_ports += 1;
            let is_full_member = device.is_full_member(&port)?;
            let advice = advice(
                &port.name(),
                port.link_layer(),
                &gids_of(&port),
                is_full_member,
            );
            findings.advice.extend(advice);
        }
    }
    (findings.advice).extend(lack.map(|lack| {
        format!(
            "{lack}, so the verbs link passes it over; if the card has a RoCE mode, switch to that"
        )
    }));
    Ok(
        json!({"name": name, "max_queue_pairs": pairs, "max_queue_depth": depth, "max_windows": windows, "ports": ports}),
    )
}

/// The type of each GID, and whether it is link-local.
fn gids_of(port: &Port) -> Vec<(GidType, bool)> {
    let describe = |entry: &GidEntry| (entry.gid_type(), entry.gid().is_link_local());
    port.gids().iter().map(describe).collect()
}

/// What keeps an active port from reaching most peers.
fn advice(
    port: &str,
    link_layer: LinkLayer,
    gids: &[(GidType, bool)],
    is_full_member: bool,
) -> Option<String> {
    if !is_full_member {
        Some(format!(
            "port {port} is a full member of no partition, so it reaches only ports that are; make it one in the subnet manager"
        ))
    } else if link_layer == LinkLayer::Ethernet && !gids.contains(&(GidType::RoceV2, false)) {
        Some(format!(
            "port {port} has no routable GID of RoCE v2, so it reaches only its own Ethernet segment; give its network interface an IP address"
        ))
    } else {
        None
    }
}

fn examine_port(port: &Port, findings: &mut Findings) -> Value {
    let (number, state, link_layer, mtu) = (
        port.number(),
        port.state().to_string(),
        port.link_layer().to_string(),
        port.mtu().bytes(),
    );
    let gigabits = f64::from(port.megabits()) / 1000.0;
    (findings.lines).push(format!(
        "  port {number}: {state}, {link_layer}, {gigabits} Gbit/s, MTU {mtu}"
    ));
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
    json!({"port": number, "state": state, "link_layer": link_layer, "lid": port.lid(), "mtu": mtu, "gbit_per_s": gigabits, "gids": gids})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limited_member_and_unroutable_port_have_their_advice() {
        let (infiniband, local) = ([(GidType::InfiniBand, true)], [(GidType::RoceV2, true)]);
        assert_eq!(
            advice("a:1", LinkLayer::InfiniBand, &infiniband, true),
            None
        );
        assert_eq!(
            advice(
                "a:1",
                LinkLayer::Ethernet,
                &[(GidType::RoceV2, false)],
                true
            ),
            None
        );
        let limited = advice("a:1", LinkLayer::InfiniBand, &infiniband, false).unwrap();
        assert!(limited.contains("subnet manager"), "{limited}");
        let unroutable = advice("a:1", LinkLayer::Ethernet, &local, true).unwrap();
        assert!(unroutable.contains("an IP address"), "{unroutable}");
    }
}
