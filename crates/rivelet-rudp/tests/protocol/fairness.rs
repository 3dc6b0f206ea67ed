//! Congestion control on a 100 Mbit/s bottleneck with a round trip of 20 ms. The clock is virtual,
//! so the figures are the same on every machine.
#![expect(clippy::print_stdout, reason = "`--nocapture` shows the figures")]

use std::time::Duration;

use rivelet_rudp::Config;

use crate::network::{CLIENT, Network, Path, SERVER};

const RATE: f64 = 100e6;

/// The queue holds one round trip's worth.
fn bottleneck(seed: u64, loss: f64) -> Network {
    let delay = Duration::from_millis(10);
    let path = Path {
        loss,
        delay,
        bottleneck: Some((RATE, 2 * delay)),
        ..Path::default()
    };
    Network::new(seed, Config::default().window(1024), path)
}

/// Sends flat out, and returns each flow's share of the bottleneck, counting only messages' bytes.
fn shares<const N: usize>(network: &mut Network, seconds: u64) -> [f64; N] {
    let (mut bytes, message) = ([0; N], vec![0; 60_000]);
    network.run(Duration::from_secs(seconds), |network| {
        for (flow, bytes) in bytes.iter_mut().enumerate() {
            while network
                .side(flow, CLIENT)
                .unwrap()
                .send(&[&message])
                .is_ok()
            {}
            *bytes +=
                std::iter::from_fn(|| network.side(flow, SERVER)?.recv(<[u8]>::len)).sum::<usize>();
        }
        false
    });
    bytes.map(|bytes| bytes as f64 * 8.0 / seconds as f64 / RATE)
}

#[test]
fn one_flow_gets_at_least_85_percent() {
    let [share] = shares(&mut bottleneck(1, 0.0), 10);
    println!("one flow, from its handshake on: {share:.3}");
    assert!(share >= 0.85, "{share}");
}

#[test]
fn late_second_flow_gets_within_2_to_1() {
    let mut network = bottleneck(2, 0.0);
    shares::<1>(&mut network, 2);
    network.add_flow();
    let [first, second] = shares(&mut network, 20);
    println!("two flows: {first:.3} and {second:.3}");
    assert!(
        first + second >= 0.85 && first.max(second) <= 2.0 * first.min(second),
        "{first} and {second}"
    );
}

#[test]
fn at_5_percent_loss_little_is_resent_in_vain() {
    let mut network = bottleneck(3, 0.05);
    shares::<1>(&mut network, 60);
    let ratio = network.end(CLIENT).stats().resent_bytes as f64 / network.lost_data_bytes as f64;
    println!("resent bytes for each lost: {ratio:.3}");
    assert!(
        network.lost_data_bytes > 500_000 && ratio <= 1.5,
        "{ratio} of {}",
        network.lost_data_bytes
    );
}

/// The round trip is 1 ms, and packets are lost in both directions.
#[test]
fn random_loss_slows_a_transfer_only_so_much() {
    for (loss, messages, limit_ms) in [(0.01, 80, 235), (0.05, 32, 285), (0.2, 16, 950)] {
        let delay = Duration::from_micros(500);
        let path = Path {
            loss,
            delay,
            ..Path::default()
        };
        let mut times = Vec::from_iter((0..31).map(|seed| {
            let config = Config::default().window(1024).send_buffer(usize::MAX);
            let mut network = Network::new(seed, config, path);
            let start = network.now;
            for _ in 0..messages {
                network.end(CLIENT).send(&[&[0; 60_000]]).unwrap();
            }
            assert!(network.run(Duration::from_secs(60), |network| {
                if let Some(server) = network.side(0, SERVER) {
                    while server.recv(|_| ()).is_some() {}
                }
                network.end(CLIENT).unacknowledged() == 0
            }));
            (network.now - start).as_millis()
        }));
        times.sort();
        let median = times[times.len() / 2];
        println!("{messages} messages at a loss of {loss}: {median} ms");
        assert!(median <= limit_ms, "{median}");
    }
}
