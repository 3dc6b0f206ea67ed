//! What a small message does not cost, once queues have grown to their size.

use std::alloc::System;
use std::io::Write;
use std::time::Duration;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use crate::child::{is_alone, run_alone};
use crate::fixture::{Link, Pair, eventually};

pub(crate) const TESTS: &[crate::Test] = &[(
    "steady_messages_allocate_nothing",
    steady_messages_allocate_nothing,
)];

#[allow(dead_code, reason = "the lab has no shared-memory link")]
pub(crate) const SHARED_MEMORY_TESTS: &[crate::Test] = &[(
    "steady_messages_make_no_system_call",
    steady_messages_make_no_system_call,
)];

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn pair_without_heartbeats(link: Link) -> Pair {
    link.pair_with(|builder| builder.liveness_timeout(Duration::MAX))
}

fn round_trips(pair: &Pair, payload: &[u8], count: usize) {
    for _ in 0..count {
        for (from, to) in [(&pair.near, &pair.far), (&pair.far, &pair.near)] {
            from.send(payload).wait().unwrap();
            assert_eq!(to.recv().wait().unwrap().unwrap().payload(), payload);
        }
    }
}

fn steady_messages_allocate_nothing(link: Link) {
    // No other test's allocations may be counted.
    if !is_alone(link, "steady_messages_allocate_nothing", "") {
        return;
    }
    let pair = pair_without_heartbeats(link);
    let count = || ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations;
    // The first is held inline, and the second in recycled memory.
    // rustls allocates to make a record and to open one, and once more to gather a longer one.
    for (payload, for_each_record) in [(&[1; 8][..], 2), (&[2; 1000], 3)] {
        // Beside the 400 messages, credit goes back in a short record for about every 16 of the longer,
        // and an acknowledgement for every 26.
        let of_tls = if link.is_encrypted() {
            for_each_record * 400 + 2 * (30 + 16)
        } else {
            0
        };
        eventually(|| {
            let before = count();
            round_trips(&pair, payload, 200);
            count() <= before + of_tls
        });
    }
}

/// A busy endpoint still asks its poller about idle links now and then, so most batches make no
/// call, and not all. On a machine that is busy it asks more often, and the test tries again.
fn steady_messages_make_no_system_call(link: Link) {
    eventually(|| has_silent_batches(link));
}

fn has_silent_batches(link: Link) -> bool {
    const BATCHES: usize = 400;
    const MARK: &str = "batch";
    let Some(trace) = run_alone(link, "steady_messages_make_no_system_call", "strace -f") else {
        let pair = pair_without_heartbeats(link);
        for _ in 0..BATCHES {
            round_trips(&pair, &[1; 8], 10);
            std::io::stdout()
                .write_all(format!("{MARK}\n").as_bytes())
                .unwrap();
        }
        return true;
    };
    let is_mark = |line: &str| line.contains(&format!("write(1, \"{MARK}"));
    let first = trace.lines().find(|line| is_mark(line)).unwrap();
    let thread = first.split_inclusive(']').next().unwrap();
    let calls = Vec::from_iter(
        trace
            .lines()
            .filter(|line| line.starts_with(thread) && !line.contains(" resumed>")),
    );
    let silent = calls
        .windows(2)
        .filter(|pair| pair.iter().all(|line| is_mark(line)));
    silent.count() >= BATCHES / 10
}
