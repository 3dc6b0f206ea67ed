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
    let mut rows = shared_memory();
    rows.extend(other_links());
    rows.extend(on_rails());
    rows.extend(under_tokio_main());
    rows.extend(on_one_thread());
    rows.extend(disturbances());
    rows
}

#[rustfmt::skip]
fn shared_memory() -> Vec<Row> {
    use Link::Shm;
    use Target::{AtLeast, AtMost};

    let command = |arguments: &str, figure| Side::Rivelet {
        link: Shm,
        arguments: arguments.to_owned(),
        figure,
    };
    let messages = command("--test bandwidth --size 1MiB --messages", "/mib_per_s");
    let reads = |name, blocks: usize, size: usize, least| {
        let shape = format!("--blocks {blocks} --size {size}");
        row(name, "MiB/s", facade(&format!("pulls {shape}"), Shm), Side::Nixl(shape), AtLeast(least))
    };
    vec![
        row("shm-latency", "µs", facade("echo", Shm), Side::UcxLatency(8), AtMost(1.5)),
        row("shm-iceoryx", "µs", facade("echo", Shm), plain("iceoryx", "iceoryx2"), AtMost(0.4)),
        row("shm-velo", "µs", facade("echo", Shm), Side::Velo, AtMost(0.1)),
        row("shm-rate-singly", "messages/s", facade("stream", Shm), Side::UcxRate, AtLeast(1.5)),
        row("shm-rate-fed", "messages/s", command("--test rate --singly", "/msgs_per_s"), Side::UcxRate, Target::None),
        row("shm-rate", "messages/s", command("--test rate", "/msgs_per_s"), Side::UcxRate, AtLeast(1.5)),
        row("shm-bandwidth", "MiB/s", facade(&format!("hot-pulls --size {MIB}"), Shm), Side::UcxBandwidth(MIB), AtLeast(1.2)),
        row("shm-bandwidth-messages", "MiB/s", messages, Side::UcxBandwidth(MIB), Target::None),
        reads("shm-read-64m", 1, 64 * MIB, 1.2),
        reads("shm-scatter-32k", 4096, 32 << 10, 1.8),
        reads("shm-scatter-4k", 100_000, 4 << 10, 3.5),
    ]
}

#[rustfmt::skip]
fn other_links() -> Vec<Row> {
    use Link::{Rudp, Tcp, TrustedTcp};
    use Target::{AtLeast, AtMost};

    vec![
        row("ucx-latency", "µs", plain("ucx", "ucx (posix, cma)"), Side::UcxLatency(8), AtMost(1.25)),
        row("tcp-latency", "µs", Side::latency(TrustedTcp, 8), plain("socket", "socket"), AtMost(1.2)),
        row("tcp-bandwidth", "MiB/s", Side::pushes(TrustedTcp, MIB), Side::Iperf, AtLeast(0.9)),
        row("tcp-scatter-4k", "MiB/s", facade("pulls --blocks 100000 --size 4096", TrustedTcp), facade(&format!("pulls --size {}", 64 * MIB), TrustedTcp), AtLeast(0.7)),
        row("tls-bandwidth", "MiB/s", Side::pushes(Tcp, MIB), plain("tls-bandwidth", "tokio-rustls"), AtLeast(0.95)),
        row("tls-bandwidth-cost", "MiB/s", Side::pushes(Tcp, MIB), Side::pushes(TrustedTcp, MIB), AtLeast(0.55)),
        row("tls-latency-cost", "µs", Side::latency(Tcp, 8), Side::latency(TrustedTcp, 8), AtMost(1.15)),
        row("file-long-path", "MiB/s", Side::FileOnLongPath, Side::IperfOnLongPath, AtLeast(0.8)),
        row("rudp-latency", "µs", Side::latency(Rudp, 8), plain("quic-latency", "quic"), AtMost(0.4)),
        row("rudp-bandwidth", "MiB/s", Side::pushes(Rudp, MIB), plain("quic-bandwidth", "quic"), AtLeast(2.0)),
    ]
}

/// On veth pairs, whose rates in Mbit/s are low enough that two cores can fill four.
#[rustfmt::skip]
fn on_rails() -> Vec<Row> {
    use Target::{AtLeast, Under};

    let side = |link, work, rates, figure| Side::Rails {
        link,
        arguments: format!("{work} --rates {rates}"),
        figure,
    };
    let bulk = |name, rates, least| {
        let [ours, peer] = [rates, "400"].map(|rates| side(Some(Link::Tcp), "bulk", rates, "/mib_per_s"));
        row(name, "MiB/s", ours, peer, AtLeast(least))
    };
    let stall = |name, figure, target| {
        row(name, "ms", side(Some(Link::Tcp), "stall", "400,400", figure), side(None, "mptcp-stall", "400,400", figure), target)
    };
    vec![
        bulk("rails-2", "400,400", 1.8),
        bulk("rails-4", "400,400,400,400", 3.5),
        bulk("rails-unequal", "400,40", 1.0),
        stall("rails-stall", "/lost_ms", Under(200.0)),
        stall("rails-stall-longest", "/longest_ms", Target::None),
    ]
}

/// Beside the same on tokio's TCP, as most programs run: on its multi-thread runtime, with no pinning.
#[rustfmt::skip]
fn under_tokio_main() -> Vec<Row> {
    use Target::{AtLeast, AtMost};

    const CALLS: &str = "calls/s";
    const LOAD: &str = "% of a core";
    let (level, cheap) = (AtLeast(0.95), AtMost(1.5));
    let workloads = [
        ("tarpc-1", CALLS, "tarpc", AtLeast(4.0), level),
        ("tarpc-16", CALLS, "tarpc --clients 16", AtLeast(2.0), level),
        ("tarpc-256", CALLS, "tarpc --clients 256", AtLeast(1.5), level),
        ("tonic-1", CALLS, "tonic", AtLeast(2.5), level),
        ("tonic-16", CALLS, "tonic --clients 16", AtLeast(1.3), level),
        ("tonic-1mb", CALLS, "tonic --clients 4 --size 1000000", AtLeast(1.3), level),
        ("echo-100", CALLS, "calls --size 64 --clients 100", AtLeast(5.0), level),
        ("echo-400", CALLS, "calls --size 64 --clients 400", AtLeast(4.0), level),
        ("computing", CALLS, "tarpc --clients 4 --work 1000", level, level),
        ("load-100", LOAD, "tarpc-load --rate 100 --seconds 1", cheap, cheap),
        ("load-5000", LOAD, "tarpc-load --rate 5000", cheap, cheap),
    ];
    let mut rows = Vec::new();
    for (name, unit, workload, on_shm, on_tcp) in workloads {
        let arguments = format!("{workload} --multi-thread");
        let side = |link| on_tokio(&arguments, link, Cores::Any, Build::Adapters);
        for (suffix, link, target) in [("shm", Link::Shm, on_shm), ("tcp", Link::TrustedTcp, on_tcp)] {
            rows.push(row(&format!("{name}-{suffix}"), unit, side(Some(link)), side(None), target));
        }
        if name.starts_with("tarpc") || name.starts_with("tonic") {
            let peer = Side::Compare {
                arguments: format!("{arguments} --tls"),
                link: None,
                path: "tokio-rustls",
                cores: Cores::Any,
                build: Build::Adapters,
            };
            rows.push(row(&format!("{name}-tls"), unit, side(Some(Link::Tcp)), peer, level));
        }
    }
    let threads = |arguments| on_tokio(arguments, Some(Link::Shm), Cores::Any, Build::Adapters);
    rows.push(row("two-threads", CALLS, threads("threads"), threads("threads --separate"), AtLeast(0.85)));
    rows
}

/// A workload of `compare` on a link, or else on tokio's own TCP.
fn on_tokio(arguments: &str, link: Option<Link>, cores: Cores, build: Build) -> Side {
    Side::Compare {
        arguments: format!("{arguments} {}", link.map_or("--tcp", |_| "")),
        link,
        path: link.map_or("tokio", Link::path),
        cores,
        build,
    }
}

/// Shared memory beside tokio's TCP on the current-thread runtime, with and without rivelet's `tokio`
/// feature. Without it, it need only be no worse.
fn on_one_thread() -> Vec<Row> {
    let workloads = [
        ("crowded", "calls --clients 16", Cores::OneEach, 2.0),
        ("one-core", "calls", Cores::Same, 1.0),
        ("tarpc", "tarpc", Cores::OneEach, 3.0),
        ("tonic", "tonic", Cores::OneEach, 1.5),
    ];
    let mut rows = Vec::new();
    for (suffix, build) in [("", Build::Adapters), ("-no-feature", Build::Plain)] {
        for (name, workload, cores, least) in workloads {
            let [ours, peer] =
                [Some(Link::Shm), None].map(|link| on_tokio(workload, link, cores, build));
            let target = Target::AtLeast(if suffix.is_empty() { least } else { 1.0 });
            rows.push(row(
                &format!("{name}{suffix}"),
                "calls/s",
                ours,
                peer,
                target,
            ));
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
            Side::latency(Link::TrustedVerbs, 8),
            Side::IbSendLatency,
            Target::AtMost(1.3),
        ),
        row(
            "verbs-bandwidth",
            "MiB/s",
            Side::pushes(Link::TrustedVerbs, MIB),
            Side::IbReadBandwidth,
            Target::AtLeast(0.8),
        ),
        row(
            "verbs-without-windows",
            "MiB/s",
            Side::pushes(Link::VerbsWithoutWindows, MIB),
            Side::IbReadBandwidth,
            Target::AtLeast(0.8),
        ),
    ]
}

pub(super) fn names() -> Vec<String> {
    let rows = on_one_host().into_iter().chain(on_device());
    rows.map(|row| row.name).collect()
}
