//! The rings' sleep and wake, under every interleaving and reordering that `loom` can find.
//!
//! A lost wake-up shows as a deadlock. On x86 a missing fence would seldom show at all.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

use crate::allowance::Allowance;
use crate::duplex::{Bell, Duplex};
use crate::layout::{MIN_RING, Side, footprint, payload_offset};
use crate::memory::Memory;

/// Two of these fill a ring, which may not grow.
const LEN: usize = MIN_RING / 2;

/// It has the words that such records use, and the first byte of each payload. `loom` objects if
/// accesses to a payload race.
struct Model {
    words: HashMap<usize, AtomicU64>,
    payloads: HashMap<usize, UnsafeCell<u8>>,
}

impl Model {
    fn new() -> Self {
        let (mut words, mut payloads) = (Vec::new(), Vec::new());
        for side in [Side::Maker, Side::Acceptor] {
            let records = [side.ring(), side.ring() + footprint(LEN)];
            words.extend([side.sleep_word(), side.consumed_word()]);
            words.extend(records);
            payloads.extend(records.map(|at| at + payload_offset(LEN)));
        }
        Self {
            words: HashMap::from_iter(words.into_iter().map(|at| (at, AtomicU64::new(0)))),
            payloads: HashMap::from_iter(payloads.into_iter().map(|at| (at, UnsafeCell::new(0)))),
        }
    }
}

impl Memory for &Model {
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.words[&at].load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.words[&at].store(value, order);
    }

    fn swap(&self, at: usize, value: u64) -> u64 {
        self.words[&at].swap(value, Relaxed)
    }

    fn fence(&self) {
        fence(SeqCst);
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: `loom` runs one thread at a time.
        self.payloads[&at].with_mut(|byte| unsafe { *byte = bytes[0] });
    }

    fn populate(&self, _: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    fn release(&self, _: Range<usize>) {}
}

#[derive(Default)]
struct ModelBell {
    has_rung: Mutex<bool>,
    changed: Condvar,
}

impl Bell for &ModelBell {
    fn ring(&self) {
        *self.has_rung.lock().unwrap() = true;
        self.changed.notify_one();
    }
}

struct End<'a> {
    duplex: Duplex<&'a Model, &'a ModelBell>,
    own_bell: &'a ModelBell,
}

impl End<'_> {
    fn sleep(&mut self) {
        *self.own_bell.has_rung.lock().unwrap() = false;
        if self.duplex.arm().unwrap() {
            let mut has_rung = self.own_bell.has_rung.lock().unwrap();
            while !*has_rung {
                has_rung = self.own_bell.changed.wait(has_rung).unwrap();
            }
        }
        self.duplex.disarm();
    }

    fn send(&mut self, byte: u8) {
        while !self.duplex.write(0, [&[byte; LEN]], LEN).unwrap() {
            self.sleep();
        }
        self.duplex.announce();
    }

    fn recv(&mut self) -> u8 {
        loop {
            let Some(header) = self.duplex.peek().unwrap() else {
                self.sleep();
                continue;
            };
            let payload = &self.duplex.memory().payloads[&self.duplex.payload_at(header)];
            // SAFETY: `loom` runs one thread at a time.
            let byte = payload.with(|byte| unsafe { *byte });
            self.duplex.consume(header);
            return byte;
        }
    }
}

fn check(maker: fn(End<'_>), acceptor: fn(End<'_>)) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(3);
    checker.check(move || {
        let shared = Rc::new((Model::new(), <[ModelBell; 2]>::default()));
        let run = move |side: Side, play: fn(End<'_>)| {
            let shared = shared.clone();
            move || {
                let (memory, bells) = &*shared;
                let (bell, no_growth) =
                    (&bells[side.peer() as usize], Allowance::new(Arc::default()));
                play(End {
                    duplex: Duplex::new(memory, bell, side, no_growth),
                    own_bell: &bells[side as usize],
                });
            }
        };
        let other = loom::thread::spawn(run(Side::Acceptor, acceptor));
        run(Side::Maker, maker)();
        other.join().unwrap();
    });
}

#[test]
fn sleeping_reader_is_woken_by_a_record() {
    check(
        |mut end| {
            end.send(1);
            assert_eq!(end.recv(), 2);
        },
        |mut end| {
            assert_eq!(end.recv(), 1);
            end.send(2);
        },
    );
}

#[test]
fn sleeping_writer_is_woken_by_room_and_overwrites_nothing_unread() {
    check(
        |mut end| (1..=3).for_each(|byte| end.send(byte)),
        |mut end| (1..=3).for_each(|byte| assert_eq!(end.recv(), byte)),
    );
}
