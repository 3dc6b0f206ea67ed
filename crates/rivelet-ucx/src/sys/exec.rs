//! Makes UCX's descriptors close on `exec`.
//!
//! It opens its epoll sets, pipes, timers and sockets without that flag, and does not say which they
//! are. So they are found by what a call has added, or by being in a worker's epoll set.

use std::fs;
use std::os::fd::RawFd;

fn is_inheritable(fd: RawFd) -> bool {
    // SAFETY: this only reads a flag, and fails for a number that is not open.
    unsafe { libc::fcntl(fd, libc::F_GETFD) == 0 }
}

fn close_on_exec(fd: RawFd) {
    // SAFETY: this only sets a flag, and fails for a number that is not open.
    unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
}

/// The descriptors that would survive an `exec`. Rust opens none such, so there are few.
fn inheritable() -> Vec<RawFd> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let table_size = status
        .lines()
        .find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok());
    Vec::from_iter((3..table_size.unwrap_or(0)).filter(|&fd| is_inheritable(fd)))
}

/// Runs a call of UCX, and sets `FD_CLOEXEC` on the descriptors that it opens.
pub(crate) fn closing_on_exec<T>(call: impl FnOnce() -> T) -> T {
    let before = inheritable();
    let result = call();
    close_on_exec_if(|fd| before.binary_search(&fd).is_err());
    result
}

pub(crate) fn close_on_exec_if(is_ucxs: impl Fn(RawFd) -> bool) {
    for fd in inheritable().into_iter().filter(|&fd| is_ucxs(fd)) {
        close_on_exec(fd);
    }
}

/// Sets `FD_CLOEXEC` on every member of an epoll set, and of the sets nested in it. This finds the
/// sockets that UCX's TCP transport opens while it is polled.
pub(crate) fn close_members_on_exec(epoll: RawFd) {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{epoll}")).unwrap_or_default();
    for line in info.lines() {
        let member = line
            .strip_prefix("tfd:")
            .and_then(|rest| rest.split_whitespace().next());
        if let Some(fd) = member.and_then(|number| number.parse().ok()) {
            close_on_exec(fd);
            close_members_on_exec(fd);
        }
    }
}
