//! What is compared with what.

pub(super) struct Row {
    pub(super) name: &'static str,
    pub(super) unit: &'static str,
    /// Arguments of `rivelet bench`, and where its figure is.
    pub(super) ours: (&'static str, &'static str),
    pub(super) peer: Peer,
}

pub(super) struct Peer {
    /// One of the `perftest` package, which needs a device. `None` is `ucx_perftest`.
    pub(super) program: Option<&'static str>,
    pub(super) arguments: &'static str,
    /// How many numbers its result line has, which to take, and what to scale that by.
    pub(super) figure: (usize, usize, f64),
}

const LATENCY: (&str, &str) = ("--test latency --size 8", "/rtt_us/mean");
const PUSHES: (&str, &str) = ("--test bandwidth --size 1MiB", "/mib_per_s");

/// Its result line is the iterations; median, recent and overall latency; then recent and overall
/// bandwidth and message rate.
const fn ucx(arguments: &'static str, column: usize, scale: f64) -> Peer {
    Peer {
        program: None,
        arguments,
        figure: (8, column, scale),
    }
}

const UCX_BANDWIDTH: Peer = ucx("-t ucp_am_bw -s 1048576 -n 3000 -w 300", 5, 1.0);

/// Latencies are means, and both kinds of peer report half a round trip.
pub(super) const ROWS: &[Row] = &[
    Row {
        name: "shm-latency",
        unit: "µs",
        ours: LATENCY,
        peer: ucx("-t ucp_am_lat -s 8 -n 1000000 -w 100000", 3, 2.0),
    },
    Row {
        name: "shm-rate",
        unit: "messages/s",
        ours: ("--test rate --size 8", "/msgs_per_s"),
        peer: ucx("-t ucp_am_bw -s 8 -n 4000000 -w 400000", 7, 1.0),
    },
    Row {
        name: "shm-bandwidth",
        unit: "MiB/s",
        ours: PUSHES,
        peer: UCX_BANDWIDTH,
    },
    Row {
        name: "shm-bandwidth-messages",
        unit: "MiB/s",
        ours: ("--test bandwidth --size 1MiB --messages", "/mib_per_s"),
        peer: UCX_BANDWIDTH,
    },
    // Bytes, iterations; least, most, typical and mean latency; deviation and two percentiles.
    Row {
        name: "verbs-latency",
        unit: "µs",
        ours: LATENCY,
        peer: Peer {
            program: Some("ib_send_lat"),
            arguments: "-s 8 -n 10000",
            figure: (9, 5, 2.0),
        },
    },
    // Bytes, iterations; peak and mean bandwidth; message rate. A push is read by its receiver.
    Row {
        name: "verbs-bandwidth",
        unit: "MiB/s",
        ours: PUSHES,
        peer: Peer {
            program: Some("ib_read_bw"),
            arguments: "-s 1048576 -n 200",
            figure: (5, 3, 1.0),
        },
    },
];
