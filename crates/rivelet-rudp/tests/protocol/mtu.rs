//! Finding the path's MTU, and living on when it shrinks.

use std::time::Duration;

use rivelet_rudp::Config;

use crate::delivery::{Stream, exchange};
use crate::each_seed;
use crate::network::{CLIENT, Network, Path, SERVER};

const SECOND: Duration = Duration::from_secs(1);

fn network(seed: u64, path: Path) -> Network {
    Network::new(seed, Config::default().send_buffer(300_000), path)
}

fn with_mtu(mtu: usize) -> Path {
    Path {
        mtu,
        ..Path::default()
    }
}

/// Returns how long a message of `len` bytes took to arrive.
fn carry(network: &mut Network, len: usize) -> Duration {
    let (start, message) = (
        network.now,
        Vec::from_iter((0..len).map(|at| (at % 251) as u8)),
    );
    network.end(CLIENT).send(&[&message]).unwrap();
    assert!(
        network.run(60 * SECOND, |network| network.end(CLIENT).unacknowledged()
            == 0)
    );
    assert_eq!(
        network.end(SERVER).recv(|bytes| bytes == message),
        Some(true)
    );
    network.now - start
}

fn settled_size(network: &mut Network) -> usize {
    network.run_for(SECOND);
    network.end(CLIENT).stats().max_datagram
}

#[test]
fn probing_finds_the_paths_size() {
    for (mtu, found) in [(1250, 1200), (1400, 1372), (1472, 1452), (9000, 8952)] {
        let mut network = network(0, with_mtu(mtu));
        carry(&mut network, 100_000);
        assert_eq!(settled_size(&mut network), found);
        assert_eq!(network.end(CLIENT).stats().resent_bytes, 0);
    }
}

#[test]
fn shrinking_path_is_followed_down_and_up_again() {
    let shrinks = [
        (9000, 1472, 1452),
        (1472, 1400, 1372),
        (1472, 1252, 1200),
        (1472, 972, 508),
        (9000, 548, 508),
    ];
    for (before, after, found) in shrinks {
        for is_local in [false, true] {
            let mut network = network(0, with_mtu(before));
            carry(&mut network, 100_000);
            let largest = settled_size(&mut network);

            (network.path.mtu, network.path.mtu_is_local) = (after, is_local);
            let time = carry(&mut network, 100_000);
            let limit = if is_local { SECOND / 20 } else { SECOND / 2 };
            assert!(time < limit, "{before} to {after}: {time:?}");
            // Fragments pass any path, so it may take new packets to show a second black hole.
            carry(&mut network, 100_000);
            assert_eq!(settled_size(&mut network), found);

            network.path.mtu = before;
            network.run_for(10 * SECOND);
            carry(&mut network, 100_000);
            assert_eq!(settled_size(&mut network), largest);
        }
    }
}

#[test]
fn black_hole_on_a_long_path_is_found_within_the_idle_timeout() {
    let delay = Duration::from_millis(300);
    let mut network = network(
        0,
        Path {
            delay,
            ..Path::default()
        },
    );
    carry(&mut network, 200_000);
    assert_eq!(settled_size(&mut network), 1452);
    network.path.mtu = 1252;
    let time = carry(&mut network, 20_000);
    assert!(time < 10 * SECOND, "{time:?}");
}

/// Small packets keep arriving, so no timer expires, and the lost one is not of the full size.
#[test]
fn black_hole_is_found_behind_a_stream_of_small_messages() {
    let mut network = Network::new(0, Config::default().window(4096), with_mtu(9000));
    carry(&mut network, 100_000);
    assert_eq!(settled_size(&mut network), 8952);
    network.path.mtu = 1472;
    network.end(CLIENT).send(&[&[1; 2000]]).unwrap();
    for _ in 0..200 {
        network.end(CLIENT).send(&[b"small"]).unwrap();
        network.run_for(Duration::from_millis(1));
    }
    assert_eq!(network.end(SERVER).recv(<[u8]>::len), Some(2000));
}

#[test]
fn fragments_pass_a_queue_that_is_shorter_than_their_packet() {
    let mut network = network(0, with_mtu(9000));
    carry(&mut network, 100_000);
    assert_eq!(settled_size(&mut network), 8952);
    network.path.mtu = 1472;
    network.path.bottleneck = Some((1e7, Duration::from_millis(4)));
    carry(&mut network, 100_000);
}

#[test]
fn outage_is_not_taken_for_a_black_hole() {
    let mut network = network(0, Path::default());
    carry(&mut network, 100_000);
    assert_eq!(settled_size(&mut network), 1452);
    network.path.loss = 1.0;
    network.end(CLIENT).send(&[&[0; 100_000]]).unwrap();
    network.run_for(5 * SECOND);
    network.path.loss = 0.0;
    assert!(network.run(2 * SECOND, |network| {
        assert_eq!(network.end(CLIENT).stats().max_datagram, 1452);
        network.end(SERVER).has_message()
    }));
}

#[test]
fn nothing_is_lost_on_bad_networks_whose_mtu_keeps_changing() {
    each_seed(300, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let delay = Duration::from_micros(10 << random.u8(..14));
        let path = Path {
            loss: [0.0, 0.05, 0.2][random.usize(..3)],
            repeats: random.f64() * 0.2,
            delay,
            jitter: delay * random.u32(..4),
            mtu: 9000,
            mtu_is_local: random.bool(),
            ..Path::default()
        };
        let config = Config::default()
            .window(1 << random.u8(..11))
            .idle_timeout(None);
        let streams = [150, random.u64(..100)].map(|total| Stream::new(total, 60_000));
        exchange(
            &mut Network::new(seed, config, path),
            streams,
            1,
            |network| {
                if network.end(CLIENT).is_established() && random.u32(..100) == 0 {
                    network.path.mtu = [508, 1000, 1252, 1472, 9000, 9000][random.usize(..6)];
                }
            },
        );
    });
}
