//! The header, and two state machines that hand each other datagrams with no socket between.
#![allow(missing_docs, reason = "criterion's macros generate public functions")]

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rivelet_rudp::{Acceptor, Admission, Config, Connection, Header, Identity};

struct Pair {
    now: Instant,
    sides: [Connection; 2],
    buffer: Vec<u8>,
}

impl Pair {
    fn new() -> Self {
        let (now, config, mut buffer) = (
            Instant::now(),
            Config::default(),
            vec![0; Config::MAX_DATAGRAM],
        );
        let (acceptor, from) = (Acceptor::new(now, [7; 16]), ([192, 0, 2, 1], 7400).into());
        let mut client = Connection::connect(now, config, Identity::from_random([1; 16]));
        let server = loop {
            let len = client.poll_transmit(now, &mut buffer).unwrap();
            match acceptor.handle_request(now, from, &buffer[..len]) {
                Admission::Answer(retry) => _ = client.handle_datagram(now, &retry),
                Admission::Proven(request) => {
                    break Connection::accept(
                        now,
                        config,
                        Identity::from_random([2; 16]),
                        &request,
                    );
                }
                _ => panic!("the request was dropped"),
            }
        };
        Self {
            now,
            sides: [client, server],
            buffer,
        }
    }

    /// Returns the length of the message that arrived.
    fn carry(&mut self, message: &[u8]) -> usize {
        self.sides[0].send(&[message]).unwrap();
        loop {
            self.now += Duration::from_micros(10);
            for from in 0..2 {
                self.sides[from].handle_timeout(self.now);
                while let Some(len) = self.sides[from].poll_transmit(self.now, &mut self.buffer) {
                    self.sides[1 - from].handle_datagram(self.now, &self.buffer[..len]);
                }
            }
            if let Some(len) = self.sides[1].recv(<[u8]>::len) {
                return len;
            }
        }
    }
}

fn header(c: &mut Criterion) {
    let mut pair = Pair::new();
    pair.carry(b"opens the connection");
    pair.sides[0].send(&[b"8 bytes."]).unwrap();
    let len = pair.sides[0]
        .poll_transmit(pair.now, &mut pair.buffer)
        .unwrap();
    let datagram = &pair.buffer[..len];
    let header = Header::decode(datagram).unwrap().0;

    let mut group = c.benchmark_group("header");
    group.bench_function("decode", |b| b.iter(|| Header::decode(black_box(datagram))));
    group.bench_function("encode", |b| b.iter(|| black_box(&header).encode()));
    group.finish();
}

fn messages(c: &mut Criterion) {
    let mut group = c.benchmark_group("a message, sent and received");
    for size in [8, 60 << 10] {
        let (mut pair, message) = (Pair::new(), vec![7; size]);
        group.throughput(Throughput::Bytes(size as u64));
        group.bench_function(size.to_string(), |b| {
            b.iter(|| pair.carry(black_box(&message)))
        });
    }
    group.finish();
}

criterion_group!(benches, header, messages);
criterion_main!(benches);
