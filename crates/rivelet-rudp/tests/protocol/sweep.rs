//! One flow on paths of every length, rate and depth of queue, with no random loss. The clock is
//! virtual, so the figures are the same on every machine.
#![expect(clippy::print_stdout, reason = "`--nocapture` shows the figures")]

use std::time::Duration;

use rivelet_rudp::{Config, Header};

use crate::network::{CLIENT, Network, Path, SERVER};

const RATES: [f64; 5] = [1e6, 1e7, 1e8, 1e9, 1e10];
/// The facade's largest window.
const WINDOW: u16 = 1024;
const FRAME_BITS: f64 = 1500.0 * 8.0;
const PAYLOAD_BITS: f64 = (1452 - Header::LEN) as f64 * 8.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Queue {
    /// A tenth of the round trip, and at least four frames.
    Shallow,
    /// One round trip, and at least 16 frames.
    Usual,
    /// Four round trips, and at least half a second.
    Deep,
}

/// Times are in seconds, and the rate in bits a second.
#[derive(Clone, Copy)]
struct Cell {
    rate: f64,
    rtt: f64,
    queue: Queue,
    window: u16,
}

impl Cell {
    fn new(rate: f64, rtt_ms: f64, queue: Queue) -> Self {
        Self {
            rate,
            rtt: rtt_ms / 1e3,
            queue,
            window: WINDOW,
        }
    }

    fn queue_time(&self) -> f64 {
        match self.queue {
            Queue::Shallow => (self.rtt / 10.0).max(self.time_for(4.0)),
            Queue::Usual => self.rtt.max(self.time_for(16.0)),
            Queue::Deep => (self.rtt * 4.0).max(0.5),
        }
    }

    fn path(&self) -> Path {
        Path {
            delay: Duration::from_secs_f64(self.rtt / 2.0),
            bottleneck: Some((self.rate, Duration::from_secs_f64(self.queue_time()))),
            ..Path::default()
        }
    }

    fn network(&self) -> Network {
        let config = Config::default().window(self.window).send_buffer(64 << 20);
        Network::new(1, config, self.path())
    }

    /// The bits of messages a second that the link and the window allow. Headers count against the flow.
    fn allowed(&self) -> f64 {
        self.rate
            .min(f64::from(self.window) * PAYLOAD_BITS / self.rtt)
    }

    fn time_for(&self, frames: f64) -> f64 {
        frames * FRAME_BITS / self.rate
    }

    /// A round trip with as much queued as the queue and the window allow.
    fn longest_round_trip(&self) -> f64 {
        let whole_window = self.time_for(self.window.into());
        (self.rtt + self.queue_time()).min(whole_window.max(self.rtt))
    }

    /// Lets the flow start, measures it, and returns whether it met the targets.
    fn judge(&self, network: &mut Network, note: &str) -> bool {
        let round_trip = self.longest_round_trip();
        let start = transfer(network, (20.0 * round_trip).max(self.time_for(20_000.0)));
        let seconds = (60.0 * round_trip).max(self.time_for(10_000.0));
        let (delivered, resent) = transfer(network, seconds);
        let share = delivered * 8.0 / seconds / self.allowed();
        println!(
            "{:>5} Mbit/s, {:>5} ms{note}, {:?}: takes {:.1} %, resends {:.2} % ({:.2} % with its start)",
            self.rate / 1e6,
            self.rtt * 1e3,
            self.queue,
            share * 100.0,
            resent / delivered * 100.0,
            (start.1 + resent) / (start.0 + delivered) * 100.0,
        );
        let target = match self.queue {
            Queue::Shallow => 0.7,
            Queue::Usual | Queue::Deep => 0.8,
        };
        share >= target && resent < 0.05 * delivered
    }
}

/// Sends flat out, and returns the bytes that were delivered and those that were resent.
fn transfer(network: &mut Network, seconds: f64) -> (f64, f64) {
    let (message, mut delivered) = ([0; 28_640], 0);
    let resent_before = network.end(CLIENT).stats().resent_bytes;
    network.run(Duration::from_secs_f64(seconds), |network| {
        let client = network.end(CLIENT);
        while client.unsent() < 1 << 20 {
            client.send(&[&message]).unwrap();
        }
        if let Some(server) = network.side(0, SERVER) {
            while let Some(len) = server.recv(<[u8]>::len) {
                delivered += len;
            }
        }
        false
    });
    let resent = network.end(CLIENT).stats().resent_bytes - resent_before;
    (delivered as f64, resent as f64)
}

fn sweep_steady_paths(queue: Queue) {
    let mut misses = 0;
    for rate in RATES {
        for rtt_ms in [0.1, 1.0, 5.0, 20.0, 100.0, 200.0, 600.0] {
            let cell = Cell::new(rate, rtt_ms, queue);
            misses += u32::from(!cell.judge(&mut cell.network(), ""));
        }
    }
    assert_eq!(misses, 0);
}

/// Each jump is a change of route, which brings a queue of its own size.
fn sweep_jumps(queue: Queue, jumps_ms: &[(f64, f64)]) {
    let mut misses = 0;
    for rate in RATES {
        for &(from, to) in jumps_ms {
            let [before, after] = [from, to].map(|rtt_ms| Cell::new(rate, rtt_ms, queue));
            let mut network = before.network();
            transfer(&mut network, 30.0 * before.longest_round_trip());
            network.path = after.path();
            // Packets on the old path must land, and the flow starts anew from then.
            transfer(&mut network, before.longest_round_trip());
            misses += u32::from(!after.judge(&mut network, &format!(" after {from}")));
        }
    }
    assert_eq!(misses, 0);
}

#[test]
fn flow_fills_a_path_with_a_shallow_queue() {
    sweep_steady_paths(Queue::Shallow);
}

#[test]
fn flow_fills_a_path_with_a_queue_of_one_round_trip() {
    sweep_steady_paths(Queue::Usual);
}

#[test]
fn flow_fills_a_path_with_a_deep_queue() {
    sweep_steady_paths(Queue::Deep);
}

#[test]
fn flow_follows_a_round_trip_that_rises() {
    for queue in [Queue::Shallow, Queue::Deep] {
        sweep_jumps(queue, &[(20.0, 400.0), (0.1, 600.0), (1.0, 20.0)]);
    }
}

#[test]
fn flow_follows_a_round_trip_that_falls() {
    for queue in [Queue::Shallow, Queue::Deep] {
        sweep_jumps(queue, &[(400.0, 20.0), (600.0, 0.1), (20.0, 1.0)]);
    }
}

/// With one packet in flight at a time, every acknowledgement may be of a packet that was resent.
#[test]
fn single_messages_learn_a_long_round_trip() {
    let resent_of = |network: &mut Network, messages: u32| {
        let before = network.end(CLIENT).stats().resent_bytes;
        for _ in 0..messages {
            network.end(CLIENT).send(&[b"call"]).unwrap();
            network.run_for(Duration::from_secs(1));
            network.end(SERVER).recv(|_| ()).unwrap();
        }
        network.end(CLIENT).stats().resent_bytes - before
    };
    let cell = |rtt_ms| Cell::new(1e8, rtt_ms, Queue::Deep);

    let mut network = cell(600.0).network();
    network.run_for(Duration::from_secs(2));
    assert_eq!(resent_of(&mut network, 20), 0);

    let mut network = cell(20.0).network();
    assert_eq!(resent_of(&mut network, 20), 0);
    network.path = cell(400.0).path();
    resent_of(&mut network, 1);
    assert_eq!(resent_of(&mut network, 20), 0);
}

#[test]
fn largest_window_fills_a_long_fast_path() {
    for (rate, rtt_ms, queue) in [(1e10, 10.0, Queue::Shallow), (1e9, 600.0, Queue::Deep)] {
        let cell = Cell {
            window: Config::MAX_WINDOW,
            ..Cell::new(rate, rtt_ms, queue)
        };
        assert!(cell.judge(&mut cell.network(), ", largest window"));
    }
}
