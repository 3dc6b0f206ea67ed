//! RUDP on real sockets, in a network namespace whose MTU shrinks in mid-transfer.

use std::process::Command;
use std::time::Duration;

use rivelet::{Connection, Endpoint, Transport};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);
const INSIDE: &str = "RIVELET_TEST_HAS_OWN_NETWORK";

fn shell(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    let output = Command::new("sh").args(["-ec", &script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
}

/// Runs this thread's test again in a network namespace of its own, where it calls `test`.
fn with_own_network(test: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return test();
    }
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && text.contains(" 1 passed"),
        "{text}"
    );
}

fn message(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 20];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Sends messages both ways, and calls `meanwhile` when the first are on their way.
fn exchange(ends: [&Connection; 2], meanwhile: impl FnOnce()) {
    let mut meanwhile = Some(meanwhile);
    for seed in 0..3 {
        for end in ends {
            end.send(message(seed))
                .wait_timeout(PATIENCE)
                .unwrap()
                .unwrap();
        }
        if let Some(meanwhile) = meanwhile.take() {
            meanwhile();
        }
        for end in ends {
            let received = end.recv().wait_timeout(PATIENCE).unwrap();
            assert!(received.unwrap().unwrap().payload() == message(seed));
        }
    }
}

/// Runs each of `shrinks` under traffic, on a loopback that `setup` has prepared.
fn survives(address: &str, setup: &str, shrinks: &[&str]) {
    with_own_network(|| {
        shell(&format!("ip link set lo up {setup}"));
        let [client, server] = [(); 2].map(|()| {
            let builder = Endpoint::builder().transports([Transport::Rudp]);
            builder.liveness_timeout(PATIENCE).build().unwrap()
        });
        let listener = server.listen(address).unwrap();
        let near = client.connect(listener.local_addr()).wait().unwrap();
        let far = listener.accept().wait().unwrap().unwrap();
        exchange([&near, &far], || ());
        for shrink in shrinks {
            let before = near.stats().traffic.resent_bytes;
            exchange([&near, &far], || shell(shrink));
            assert!(
                near.stats().traffic.resent_bytes > before,
                "`{shrink}` stopped no packet"
            );
        }
        near.close().wait_timeout(PATIENCE).unwrap().unwrap();
    });
}

/// Drops larger packets as they arrive, so the sender is told nothing.
fn black_hole(mtu: usize) -> String {
    format!(
        "nft 'table inet hole {{ chain input {{ type filter hook input priority 0; meta length > {mtu} drop; }}; }}'"
    )
}

#[test]
fn connection_survives_its_interface_shrinking() {
    let shrinks = [
        "ip link set lo mtu 1500",
        "ip link set lo mtu 1280",
        "ip link set lo mtu 576",
    ];
    survives("127.0.0.1:0", "mtu 9000", &shrinks);
}

#[test]
fn connection_survives_its_interface_shrinking_on_ipv6() {
    survives("[::1]:0", "mtu 1500", &["ip link set lo mtu 1280"]);
}

/// Without offload, the filter sees each datagram alone.
#[test]
fn connection_survives_a_black_hole() {
    let holes = [1500, 1280, 576].map(black_hole);
    survives(
        "127.0.0.1:0",
        "mtu 9000 gso_max_segs 1",
        &holes.each_ref().map(String::as_str),
    );
}
