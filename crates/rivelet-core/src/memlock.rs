//! The limit on locked memory, against which all that an RDMA device pins is counted.

use std::fs;
use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// What ends a message that names the limit.
pub const ADVICE: &str = "raise it with `ulimit -l`, or `--ulimit memlock=-1` for a container";

/// The limit in bytes, unless this thread is exempt. The root of a user namespace only seems to be.
pub fn limit() -> Option<u64> {
    static IS_OUTERMOST: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    });
    let limit = getrlimit(Resource::Memlock).current?;
    let has_capability =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if has_capability && *IS_OUTERMOST {
        return None;
    }
    Some(limit)
}

/// The bytes that the kernel counts as pinned by this process, through any library.
pub fn pinned() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|it| it.strip_prefix("VmPin:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
