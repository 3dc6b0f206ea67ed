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
fn chosen_ucx_is_loaded_and_no_other() {
    let _worker = Worker::new(&Context::builder().build().unwrap(), 0..=0).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mut loaded = maps.lines().filter(|line| line.contains("/libuc"));
    let version = Version::current().to_string();
    if cfg!(system_ucx) {
        let folder =
            fs::canonicalize(option_env!("RIVELET_UCX_SYSTEM").unwrap_or_default()).unwrap();
        assert!(maps.contains("/libucp.so"));
        assert!(
            loaded.all(|line| line.contains(folder.to_str().unwrap())),
            "{maps}"
        );
    } else {
        assert_eq!((&*version, loaded.next()), ("1.12.1", None));
    }
    if let Ok(expected) = std::env::var("RIVELET_TEST_UCX_VERSION") {
        assert_eq!(version, expected);
    }
}
