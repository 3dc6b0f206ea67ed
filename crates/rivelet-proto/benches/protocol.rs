//! Two sessions that hand each other frames, with no link, lock or future between.
#![allow(missing_docs, reason = "criterion's macros generate public functions")]

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rivelet_blob::Incarnation;
use rivelet_core::{Buffer, Pool};

use rivelet_proto::Limits;
use rivelet_proto::Message;
use rivelet_proto::budget::{Budget, SessionKey};
use rivelet_proto::handshake::Negotiated;
use rivelet_proto::leases::LeaseTable;
use rivelet_proto::link_io::{Inbound, LinkProfile, MAX_BODY, MAX_FRAME_WITH_BODY};
use rivelet_proto::session::{Resources, Session};

struct Pair {
    sides: [Session; 2],
    frame: Vec<u8>,
}

impl Pair {
    fn new() -> Self {
        let negotiated = Negotiated::symmetric(Limits::default(), Duration::from_secs(10));
        // Nothing here is long enough to be a body, so every byte is copied through a frame.
        let profile = LinkProfile {
            min_body: MAX_BODY,
            max_body: MAX_BODY,
            max_frame_with_body: MAX_FRAME_WITH_BODY,
            is_ordered: true,
        };
        let session = |peer| {
            Session::new(
                Instant::now(),
                Incarnation::new(peer),
                negotiated,
                profile,
                Resources {
                    pool: Pool::new(1 << 20),
                    budget: Budget::new(256 << 20, negotiated.limits.max_message),
                    leases: LeaseTable::default(),
                    key: SessionKey(0),
                },
            )
        };
        Self {
            sides: [1, 2].map(session),
            frame: Vec::new(),
        }
    }

    /// Sends `count` messages, receives them, and returns their credit.
    fn carry(&mut self, payload: &Buffer, count: u64) {
        for _ in 0..count {
            let accepted = self.sides[0].send(&mut Message::from(payload.clone()));
            assert!(accepted.unwrap(), "there is credit");
        }
        // Until the quota has grown, the sender has to ask for more.
        while !self.sides[0].is_flushed() {
            self.deliver(0);
            self.deliver(1);
        }
        for _ in 0..count {
            assert!(self.sides[1].claim());
            black_box(self.sides[1].take_claimed(true));
        }
        self.deliver(1);
    }

    fn deliver(&mut self, from: usize) {
        while self.sides[from].may_transmit()
            && self.sides[from].poll_transmit(&mut self.frame).is_some()
        {
            assert!(self.sides[1 - from].frame(&self.frame, None));
        }
    }
}

fn messages(c: &mut Criterion) {
    let mut group = c.benchmark_group("messages, sent and received");
    for (size, count) in [(8, 1), (8, 1000), (4 << 10, 1), (64 << 10, 1)] {
        let (mut pair, payload) = (Pair::new(), Buffer::from(vec![7; size].as_slice()));
        group.throughput(Throughput::Elements(count));
        group.bench_function(format!("{count} of {size} bytes"), |b| {
            b.iter(|| pair.carry(black_box(&payload), count))
        });
    }
    group.finish();
}

criterion_group!(benches, messages);
criterion_main!(benches);
