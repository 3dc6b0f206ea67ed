//! The export through the `metrics` crate.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use rivelet::{Endpoint, ErrorKind};

/// Each series by its name and its labels' values, with whether it is a counter.
static SERIES: Mutex<BTreeMap<String, (bool, Arc<AtomicU64>)>> = Mutex::new(BTreeMap::new());

struct Keeper;

fn register(key: &Key, is_counter: bool) -> Arc<AtomicU64> {
    assert_eq!(key.name().ends_with("_total"), is_counter, "{key}");
    let words = [key.name()]
        .into_iter()
        .chain(key.labels().map(|it| it.value()));
    let (name, mut all) = (Vec::from_iter(words).join(" "), SERIES.lock().unwrap());
    all.entry(name)
        .or_insert((is_counter, Arc::default()))
        .1
        .clone()
}

impl Recorder for Keeper {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(register(key, true))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(register(key, false))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

fn value(series: &str) -> f64 {
    match &SERIES.lock().unwrap()[series] {
        (true, count) => count.load(Relaxed) as f64,
        (false, bits) => f64::from_bits(bits.load(Relaxed)),
    }
}

#[test]
fn counters_reach_the_recorder_and_follow_the_endpoint() {
    metrics::set_global_recorder(Keeper).unwrap();
    let [client, server] = [(); 2].map(|()| Endpoint::new().unwrap());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let connection = client.connect(listener.address()).wait().unwrap();
    let lease = connection.lend(vec![0u8; 100]).unwrap();
    connection.send("hello").wait().unwrap();

    let _export = (client.export_metrics("a", Duration::from_millis(5))).unwrap();
    for (series, expected) in [
        ("rivelet_connections a shm", 1),
        ("rivelet_connections a tcp", 0),
        ("rivelet_sent_bytes_total a", 5),
        ("rivelet_lent_bytes a", 100),
        ("rivelet_receive_budget_limit_bytes a", 256 << 20),
        ("rivelet_refused_handshakes_total a protocol", 0),
    ] {
        assert_eq!(value(series), f64::from(expected), "{series}");
    }
    drop(lease);
    let start = Instant::now();
    while value("rivelet_leases a") > 0.0 {
        assert!(start.elapsed().as_secs() < 60, "it is never recorded again");
        std::thread::yield_now();
    }
    let refusal = client.export_metrics("a", Duration::ZERO).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Invalid);
}
