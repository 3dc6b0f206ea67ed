use std::fs;

use crate::support::{Pair, shared_memory, until};

fn threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name == "rivelet-ucx\n").count()
}

/// It waits for the other tests' workers too. Running last, it leaves Valgrind none that the exit cuts short.
#[test]
fn thread_ends_with_its_workers_last_handle() {
    let pair = Pair::new(shared_memory);
    drop((pair.near, pair.far));
    until(|| threads() >= 2);
    drop((pair.to_far, pair.to_near));
    until(|| threads() == 0);
}
