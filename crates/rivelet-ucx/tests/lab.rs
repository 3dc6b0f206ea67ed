//! Two workers on the real device that `RIVELET_TEST_DEVICE` names.

#[path = "ucp/exchanges.rs"]
mod exchanges;
#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "ucp/support.rs"]
mod support;

use std::time::Duration;

use rivelet_ucx::{Context, EndpointOptions};

use crate::support::{Pair, with_everything, worker};

#[test]
fn tags_streams_and_active_messages_pass_over_the_device() {
    let device = std::env::var("RIVELET_TEST_DEVICE").expect("run these through `cargo xtask`");
    let port = format!("{device}:1");
    let builder = Context::builder()
        .set("TLS", "rc_verbs,ud_verbs")
        .set("NET_DEVICES", &port);
    // The lab has one processor, which a waiter must leave to its peer.
    let pair = Pair::with(
        || with_everything(builder.clone()),
        &worker().spin(Duration::ZERO),
        &EndpointOptions::new(),
    );
    let lanes = pair.to_far.lanes().unwrap();
    assert!(lanes.iter().all(|lane| lane.device() == port), "{lanes:?}");
    assert!(
        lanes.iter().any(|lane| lane.transport() == "rc_verbs"),
        "{lanes:?}"
    );
    exchanges::tagged(&pair);
    exchanges::streams(&pair);
    exchanges::active_messages(&pair);
    pair.to_far.close().wait().unwrap();
}
