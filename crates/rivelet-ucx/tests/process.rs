//! What linking UCX does to the process around it.

use std::fs;

use rivelet_ucx::{Context, Version, Worker};

#[test]
fn no_signal_handler_is_installed() {
    let _worker = Worker::new(&Context::builder().build().unwrap(), 0..=0).unwrap();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let caught = status
        .lines()
        .find_map(|line| line.strip_prefix("SigCgt:"))
        .unwrap();
    let caught = u64::from_str_radix(caught.trim(), 16).unwrap();
    // UCX sets its handlers together. Rust's runtime has its own for SIGSEGV and SIGBUS.
    for signal in [libc::SIGHUP, libc::SIGILL, libc::SIGFPE] {
        assert_eq!(caught >> (signal - 1) & 1, 0, "signal {signal}");
    }
}

#[test]
fn ucx_is_linked_statically_and_once() {
    let _worker = Worker::new(&Context::builder().build().unwrap(), 0..=0).unwrap();
    assert_eq!(Version::current().to_string(), "1.12.1");
    assert!(
        !fs::read_to_string("/proc/self/maps")
            .unwrap()
            .contains("/libuc")
    );
}
