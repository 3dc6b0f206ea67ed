//! Every message arrives once, whole and in order.

use std::time::Duration;

use rivelet_rudp::{Config, Connection, SendError};

use crate::each_seed;
use crate::network::{CLIENT, Network, Path, SERVER};

const HOUR: Duration = Duration::from_secs(3600);

fn message(number: u64, most: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    let mut bytes = vec![0; random.usize(..=most) >> random.u8(..12)];
    random.fill(&mut bytes);
    bytes
}

/// One direction's numbered messages.
pub(crate) struct Stream {
    total: u64,
    most: usize,
    sent: u64,
    received: u64,
}

impl Stream {
    pub(crate) fn new(total: u64, most: usize) -> Self {
        Self {
            total,
            most,
            sent: 0,
            received: 0,
        }
    }

    fn write(&mut self, to: &mut Connection) {
        while self.sent < self.total {
            match to.send(&[&message(self.sent, self.most)]) {
                Err(SendError::Full) => return,
                other => other.unwrap(),
            }
            self.sent += 1;
        }
        to.close(7);
    }

    fn read(&mut self, from: &mut Connection) {
        while from
            .recv(|bytes| {
                assert!(
                    bytes == message(self.received, self.most),
                    "message {}",
                    self.received
                )
            })
            .is_some()
        {
            self.received += 1;
        }
        assert!(
            from.peer_closed().is_none() || self.received == self.total,
            "the close overtook a message"
        );
    }
}

/// Runs both streams to a confirmed close. Readers take every `pause`th chance, and `meddle` runs at each step.
pub(crate) fn exchange(
    network: &mut Network,
    mut streams: [Stream; 2],
    pause: u32,
    mut meddle: impl FnMut(&mut Network),
) {
    let finished = network.run(HOUR, |network| {
        meddle(network);
        let reads = network.random.u32(..pause) == 0;
        let progress = [CLIENT, SERVER].map(|side| {
            let Some(end) = network.side(0, side) else {
                return false;
            };
            assert_eq!(end.error(), None);
            streams[side].write(end);
            if reads {
                streams[1 - side].read(end);
            }
            end.is_closed() && end.peer_closed() == Some(7) && !end.has_message()
        });
        progress == [true; 2]
    });
    assert!(finished, "it stalled");
    assert!(streams.iter().all(|stream| stream.received == stream.total));
    assert_eq!(
        [CLIENT, SERVER].map(|side| network.end(side).unacknowledged()),
        [0, 0]
    );
}

#[test]
fn a_thousand_bad_networks_lose_nothing() {
    each_seed(1000, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let delay = Duration::from_micros(10 << random.u8(..15));
        let path = Path {
            loss: [0.0, 0.3, random.f64() * 0.3, random.f64() * 0.05][random.usize(..4)],
            burst: [0.0, 0.6][random.usize(..2)],
            repeats: random.f64() * 0.2,
            delay,
            jitter: delay * random.u32(..4),
            mtu: [1200, 1472, 9000][random.usize(..3)],
            bottleneck: random.bool().then_some((1e7, Duration::from_millis(20))),
            ..Path::default()
        };
        let config = Config::default()
            .window(1 << random.u8(..11))
            .send_buffer(1 << random.u8(..20))
            .idle_timeout(Some(Duration::from_secs(300)));
        let streams = [60, random.u64(..60)].map(|total| Stream::new(total, 30_000));
        exchange(
            &mut Network::new(seed, config, path),
            streams,
            1 << random.u8(..5),
            |_| (),
        );
    });
}

/// Acknowledgements must not depend on data going back. It also takes 16 bits round once.
#[test]
fn one_way_traffic_of_100_000_messages_empties_the_senders_queue() {
    let mut network = Network::new(
        1,
        Config::default().send_buffer(64 << 10),
        Path {
            loss: 0.05,
            ..Path::default()
        },
    );
    exchange(
        &mut network,
        [Stream::new(100_000, 64), Stream::new(0, 0)],
        1,
        |_| (),
    );
}

#[test]
fn duplicate_held_back_for_65_536_packets_is_not_taken_for_new() {
    let mut network = Network::connected(Config::default());
    network.log = Some(Vec::new());
    network.end(CLIENT).send(&[b"old"]).unwrap();
    network.run_for(Duration::from_millis(10));
    let held = network.log.take().unwrap().remove(0).1;
    assert!(held.ends_with(b"old"));
    let (mut sent, mut received) = (1, 0);
    assert!(network.run(HOUR, |network| {
        while sent < 65_536 && network.end(CLIENT).send(&[b"new"]).is_ok() {
            sent += 1;
        }
        received += std::iter::from_fn(|| network.end(SERVER).recv(|_| ())).count();
        received == 65_536
    }));
    let now = network.now;
    network.end(SERVER).handle_datagram(now, &held);
    assert!(!network.end(SERVER).has_message());
}

#[test]
fn unread_messages_stop_the_sender_within_the_window() {
    let mut network = Network::connected(Config::default().window(16).send_buffer(100_000));
    let mut sent = 0;
    network.run(Duration::from_secs(60), |network| {
        sent += std::iter::from_fn(|| network.end(CLIENT).send(&[&[1; 1000]]).ok()).count();
        false
    });
    assert!(sent <= 16 + 100, "{sent}");
    assert_eq!(
        std::iter::from_fn(|| network.end(SERVER).recv(|_| ())).count(),
        16
    );

    // The update that opens the window is lost, and the sender must ask.
    network.path.loss = 1.0;
    network.run_for(Duration::from_millis(10));
    network.path.loss = 0.0;
    assert!(network.run(Duration::from_secs(1), |network| {
        network.end(SERVER).has_message()
    }));
}

#[test]
fn message_larger_than_the_window_needs_no_reader_and_one_over_the_limit_is_refused() {
    let mut network = Network::connected(Config::default().window(2).max_message(500_000));
    assert_eq!(
        network.end(CLIENT).send(&[&[0; 500_000], b"x"]),
        Err(SendError::TooLarge {
            size: 500_001,
            limit: 500_000
        })
    );
    network.end(CLIENT).send(&[&[3; 500_000]]).unwrap();
    assert!(network.run(HOUR, |network| network.end(CLIENT).unacknowledged() == 0));
    assert_eq!(network.end(SERVER).recv(<[u8]>::len), Some(500_000));
}

/// A wide window puts gaps beyond the mask, and losing the reports of those must not stall the
/// sender.
#[test]
fn bulk_traffic_survives_lost_reports_of_distant_gaps() {
    each_seed(100, |seed| {
        let mut network = Network::new(seed, Config::default().window(1024), Path::default());
        network.end(CLIENT).send(&[&vec![1; 1 << 20]]).unwrap();
        let mut steps = 0;
        assert!(network.run(HOUR, |network| {
            steps += 1;
            network.path.loss = if steps < 15 + seed % 10 {
                0.0
            } else if steps < 30 {
                0.7
            } else {
                0.05
            };
            assert_eq!(network.end(CLIENT).error(), None);
            network.end(CLIENT).unacknowledged() == 0
        }));
    });
}
