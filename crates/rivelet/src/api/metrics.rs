//! An endpoint's counters for the `metrics` crate, under Prometheus' naming.

use std::thread;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};
use metrics::{Label, counter, describe_counter, describe_gauge, gauge};
use rivelet_core::fork::Process;
use rivelet_proto::{Error, ErrorKind};

use super::endpoint::Endpoint;
use crate::engine::{ConnectionSummary, EndpointStats};
use crate::link::os::io_error;
use crate::link::registry::Transport;

/// The result of [`Endpoint::export_metrics`]. Dropping it ends the export, after one last record.
#[derive(Debug)]
#[must_use = "dropping it ends the export"]
pub struct MetricsExport(Option<Sender<()>>, Process);

impl Drop for MetricsExport {
    fn drop(&mut self) {
        // The channel may have been locked at a fork.
        if self.1.check().is_err() {
            std::mem::forget(self.0.take());
        }
    }
}

pub(super) fn export(
    endpoint: Endpoint,
    name: String,
    interval: Duration,
) -> Result<MetricsExport, Error> {
    if interval.is_zero() {
        return Err(Error::new(
            ErrorKind::Invalid,
            "metrics need an interval of more than zero",
        ));
    }
    let (running, ended) = crossbeam_channel::bounded(0);
    endpoint.record_metrics(&name);
    let run = move || {
        while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            endpoint.record_metrics(&name);
        }
        endpoint.record_metrics(&name);
    };
    (thread::Builder::new()
        .name("rivelet-metrics".to_owned())
        .spawn(run))
    .map_err(|error| io_error("start the thread for metrics", error))?;
    Ok(MetricsExport(Some(running), Process::current()))
}

/// No label holds anything that a peer chose, so their number is fixed.
pub(super) fn record(name: &str, stats: &EndpointStats, connections: &[ConnectionSummary]) {
    let labels = |more: Option<(&'static str, &'static str)>| {
        let more = more.map(|(key, value)| Label::new(key, value));
        Vec::from_iter(
            [Label::new("endpoint", name.to_owned())]
                .into_iter()
                .chain(more),
        )
    };
    let count = |metric: &'static str, help: &'static str, label, value| {
        describe_counter!(metric, help);
        counter!(metric, labels(label)).absolute(value);
    };
    let measure = |metric: &'static str, help: &'static str, label, value: u64| {
        describe_gauge!(metric, help);
        gauge!(metric, labels(label)).set(value as f64);
    };
    macro_rules! each {
        ($record:ident: $($metric:literal = $value:expr, $help:literal;)*) => {
            $($record(concat!("rivelet_", $metric), $help, None, $value as u64);)*
        };
    }
    let (traffic, refused) = (stats.traffic, stats.refused_handshakes);
    each! { count:
        "sent_messages_total" = traffic.messages_sent, "Messages that were accepted for sending.";
        "sent_bytes_total" = traffic.bytes_sent, "The bytes of those.";
        "received_messages_total" = traffic.messages_received, "Messages that the application received.";
        "received_bytes_total" = traffic.bytes_received, "The bytes of those.";
        "transfer_sent_bytes_total" = traffic.transfer_bytes_sent, "Bytes of pulls and pushes that left.";
        "transfer_received_bytes_total" = traffic.transfer_bytes_received, "Bytes of pulls and pushes that came.";
        "failed_transfers_total" = traffic.failed_transfers, "Pulls and pushes that failed or were given up.";
        "stalled_seconds_total" = traffic.stalled.as_secs(), "Time for which senders had no credit.";
        "resent_bytes_total" = traffic.resent_bytes, "Bytes that reliable UDP or a failover sent again.";
        "failovers_total" = traffic.failovers, "Rails that were lost, and whose traffic another took over.";
        "copied_bytes_total" = traffic.copied_bytes, "Bytes that were copied through buffers for RDMA.";
        "fallbacks_total" = stats.fallbacks, "Connections on a worse path than this host could give.";
        "dropped_datagrams_total" = stats.dropped_datagrams, "Datagrams that were short, foreign, stale or lying.";
    }
    each! { measure:
        "leases" = stats.leases, "Leases that have not ended.";
        "lent_bytes" = stats.lent_bytes, "The sizes of those.";
        "transfers" = stats.transfers, "Pulls and pushes under way.";
        "receive_budget_used_bytes" = stats.receive_budget_bytes, "What is granted of the receive budget.";
        "receive_budget_limit_bytes" = stats.receive_budget_limit, "The size of the receive budget.";
        "pinned_bytes" = stats.pinned_bytes, "Memory that the whole process has pinned for RDMA.";
        "parked_bytes" = stats.parked_bytes, "Memory that cannot be reused until silent peers have gone.";
        "pool_bytes" = stats.pool_bytes, "Large buffers that are kept for reuse, idle or not.";
    }
    for (cause, value) in [
        ("turned_away", refused.turned_away),
        ("unauthenticated", refused.unauthenticated),
        ("at_limit", refused.at_limit),
        ("restarted", refused.restarted),
        ("incompatible", refused.incompatible),
        ("no_route", refused.no_route),
        ("protocol", refused.protocol),
        ("timed_out", refused.timed_out),
        ("other", refused.other),
    ] {
        let help = "Incoming handshakes that failed.";
        count(
            "rivelet_refused_handshakes_total",
            help,
            Some(("cause", cause)),
            value,
        );
    }
    for transport in Transport::listed() {
        let live = connections
            .iter()
            .filter(|it| it.path.transport() == transport);
        let label = Some(("transport", transport.name()));
        measure(
            "rivelet_connections",
            "Live connections.",
            label,
            live.count() as u64,
        );
    }
}
