//! What is compared with what.

use std::fmt;

use super::side::{Build, Cores, Link, Side};

pub(super) struct Row {
    pub(super) name: String,
    pub(super) unit: &'static str,
    pub(super) ours: Side,
    pub(super) peer: Side,
    pub(super) target: Target,
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    /// Of the ratio.
    AtMost(f64),
    AtLeast(f64),
    /// Of our figure.
    Under(f64),
    /// The row only informs.
    None,
}

impl Target {
    pub(super) fn is_met(self, ours: f64, ratio: f64) -> bool {
        match self {
            Self::AtMost(most) => ratio <= most,
            Self::AtLeast(least) => ratio >= least,
            Self::Under(limit) => ours < limit,
            Self::None => true,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(most) => write!(f, "at most {most:.2}"),
            Self::AtLeast(least) => write!(f, "at least {least:.2}"),
            Self::Under(limit) => write!(f, "ours under {limit}"),
            Self::None => f.write_str("none"),
        }
    }
}

const MIB: usize = 1 << 20;

fn row(name: &str, unit: &'static str, ours: Side, peer: Side, target: Target) -> Row {
    Row {
        name: name.to_owned(),
        unit,
        ours,
        peer,
        target,
    }
}

/// A workload of `compare` that is not on rivelet's facade, and the path that it must report.
fn plain(arguments: &str, path: &'static str) -> Side {
    Side::Compare {
        arguments: arguments.to_owned(),
        link: None,
        path,
        cores: Cores::OneEach,
        build: Build::Adapters,
    }
}

fn facade(arguments: &str, link: Link) -> Side {
    Side::Compare {
        arguments: arguments.to_owned(),
        link: Some(link),
        path: link.path(),
        cores: Cores::OneEach,
        build: Build::Adapters,
    }
}

/// The rows that need no RDMA device.
pub(super) fn on_one_host() -> Vec<Row> {
    let mut rows = Vec::from(links());
    rows.extend(on_tokio());
    rows.extend(disturbances());
    rows
}

#[rustfmt::skip]
fn links() -> [Row; 12] {
    use Link::{Rudp, Shm, Tcp};
    use Target::{AtLeast, AtMost};

    let messages = Side::Rivelet {
        link: Shm,
        arguments: "--test bandwidth --size 1MiB --messages".to_owned(),
        figure: "/mib_per_s",
    };
    let rate = |flag| Side::Rivelet {
        link: Shm,
        arguments: format!("--test rate --size 8 {flag}"),
        figure: "/msgs_per_s",
    };
    [
        row("ucx-latency", "µs", plain("ucx", Shm.path()), Side::UcxLatency(8), AtMost(1.25)),
        row("shm-latency", "µs", Side::latency(Shm, 8), Side::UcxLatency(8), AtMost(2.5)),
        row("shm-rate", "messages/s", rate(""), Side::UcxRate, AtLeast(1.5)),
        row("shm-rate-singly", "messages/s", rate("--singly"), Side::UcxRate, Target::None),
        row("shm-bandwidth", "MiB/s", Side::pushes(Shm, MIB), Side::UcxBandwidth(MIB), AtLeast(0.9)),
        row("shm-bandwidth-messages", "MiB/s", messages, Side::UcxBandwidth(MIB), Target::None),
        row("shm-velo", "µs", Side::latency(Shm, 8), Side::Velo, AtMost(0.1)),
        row("tcp-latency", "µs", Side::latency(Tcp, 8), plain("socket", "socket"), AtMost(1.2)),
        row("tcp-bandwidth", "MiB/s", Side::pushes(Tcp, MIB), Side::Iperf, AtLeast(0.9)),
        row("file-long-path", "MiB/s", Side::FileOnLongPath, Side::IperfOnLongPath, AtLeast(0.8)),
        row("rudp-latency", "µs", Side::latency(Rudp, 8), plain("quic-latency", "quic"), AtMost(0.4)),
        row("rudp-bandwidth", "MiB/s", Side::pushes(Rudp, MIB), plain("quic-bandwidth", "quic"), AtLeast(2.0)),
    ]
}

/// Each workload beside itself on tokio's TCP: on the current-thread runtime, on the multi-thread
/// one, and without rivelet's `tokio` feature. The last two need only be no worse than TCP.
fn on_tokio() -> Vec<Row> {
    use Target::{AtLeast, AtMost};

    let workloads = [
        ("crowded", "calls/s", "calls --clients 16", AtLeast(2.0)),
        ("one-core", "calls/s", "calls", AtLeast(1.0)),
        ("tarpc", "µs", "tarpc", AtMost(1.0 / 3.0)),
        ("tonic", "µs", "tonic", AtMost(1.0 / 1.5)),
    ];
    let variants = [
        ("", "", Cores::OneEach, Build::Adapters),
        (
            "-multi-thread",
            "--multi-thread",
            Cores::Any,
            Build::Adapters,
        ),
        ("-no-feature", "", Cores::OneEach, Build::Plain),
    ];
    let mut rows = Vec::new();
    for (suffix, flag, cores, build) in variants {
        for (name, unit, workload, target) in workloads {
            let side = |link: Option<Link>| Side::Compare {
                arguments: format!("{workload} {flag} {}", link.map_or("--tcp", |_| "")),
                link,
                path: link.map_or("tokio", Link::path),
                cores: if name == "one-core" {
                    Cores::Same
                } else {
                    cores
                },
                build,
            };
            let target = match target {
                _ if suffix.is_empty() => target,
                AtMost(_) => AtMost(1.0),
                _ => AtLeast(1.0),
            };
            let name = format!("{name}{suffix}");
            rows.push(row(&name, unit, side(Some(Link::Shm)), side(None), target));
        }
    }
    rows
}

/// What idleness and bulk cost. The peer is rivelet without the disturbance, except in `idle`.
fn disturbances() -> Vec<Row> {
    // Long enough for a heartbeat from every peer.
    let idle = "idle --idle 200 --seconds 2.1";
    let mut rows = vec![
        row(
            "idle",
            "% of a core",
            facade(idle, Link::Shm),
            plain(&format!("{idle} --tcp"), "tokio"),
            Target::Under(1.0),
        ),
        row(
            "idle-peers",
            "calls/s",
            facade("calls --seconds 2.1 --idle 200", Link::Shm),
            facade("calls", Link::Shm),
            Target::AtLeast(1.0 / 1.2),
        ),
    ];
    for (name, link) in [("shm", Link::Shm), ("tcp", Link::Tcp), ("rudp", Link::Rudp)] {
        let [ours, peer] = ["delay --seconds 1 --bulk", "delay --seconds 1"]
            .map(|arguments| facade(arguments, link));
        rows.push(row(
            &format!("{name}-under-bulk"),
            "µs at p99",
            ours,
            peer,
            Target::Under(1000.0),
        ));
    }
    rows
}

pub(super) fn on_device() -> Vec<Row> {
    vec![
        row(
            "verbs-latency",
            "µs",
            Side::latency(Link::Verbs, 8),
            Side::IbSendLatency,
            Target::AtMost(1.3),
        ),
        row(
            "verbs-bandwidth",
            "MiB/s",
            Side::pushes(Link::Verbs, MIB),
            Side::IbReadBandwidth,
            Target::AtLeast(0.8),
        ),
    ]
}

pub(super) fn names() -> Vec<String> {
    let rows = on_one_host().into_iter().chain(on_device());
    rows.map(|row| row.name).collect()
}
