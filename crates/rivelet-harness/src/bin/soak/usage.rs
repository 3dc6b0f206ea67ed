//! What this process holds, as the allocator and the kernel count it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use rivelet::Endpoint;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Usage {
    /// Allocated by Rust and by C alike, less the blocks of the pools, which have a cap of their own.
    pub(crate) heap: i64,
    pub(crate) resident: i64,
    pub(crate) descriptors: usize,
    pub(crate) threads: usize,
    /// In `/dev/shm` and in System V segments, of every process in the sandbox; and in this
    /// process's memfds.
    pub(crate) shared: i64,
}

impl Usage {
    pub(crate) fn now(endpoints: &[&Endpoint]) -> Result<Self> {
        let pooled: usize = endpoints.iter().map(|it| it.stats().pool_bytes).sum();
        // SAFETY: it takes no pointer, and the allocator locks itself.
        unsafe { libc::malloc_trim(0) };
        let files = rustix::fs::statvfs("/dev/shm")?;
        let segments = fs::read_to_string("/proc/sysvipc/shm")?;
        let sizes = (segments.lines()).filter_map(|line| line.split_whitespace().nth(3));
        Ok(Self {
            heap: heap() - pooled as i64,
            resident: status_bytes("VmRSS:")?,
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            threads: fs::read_dir("/proc/self/task")?.count(),
            shared: ((files.f_blocks - files.f_bfree) * files.f_frsize) as i64
                + sizes.flat_map(str::parse::<i64>).sum::<i64>()
                + memfd_bytes()?,
        })
    }
}

/// The pages that mapped memfds have allocated, whichever process touched them.
fn memfd_bytes() -> Result<i64> {
    let (maps, page) = (
        fs::read_to_string("/proc/self/maps")?,
        rustix::param::page_size(),
    );
    let mut pages = 0;
    for line in maps.lines().filter(|line| line.contains("/memfd:")) {
        let mut bounds = line
            .split(['-', ' '])
            .map(|at| usize::from_str_radix(at, 16));
        let mut next = || anyhow::Ok(bounds.next().context("a mapping has no range")??);
        let (start, end) = (next()?, next()?);
        let mut states = vec![0u8; (end - start) / page];
        // SAFETY: there is a byte for each page. A range that has since been unmapped is refused.
        unsafe { libc::mincore(start as *mut _, end - start, states.as_mut_ptr()) };
        pages += states.iter().filter(|&&state| state & 1 == 1).count();
    }
    Ok((pages * page) as i64)
}

pub(crate) fn heap() -> i64 {
    // SAFETY: it takes no argument, and the allocator locks itself.
    let counts = unsafe { libc::mallinfo2() };
    (counts.uordblks + counts.hblkhd) as i64
}

pub(crate) fn peak_resident() -> Result<i64> {
    status_bytes("VmHWM:")
}

pub(crate) fn processor_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

fn status_bytes(name: &str) -> Result<i64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    let kib = line.with_context(|| format!("the kernel gives no {name}"))?;
    Ok(kib.trim_end_matches("kB").trim().parse::<i64>()? << 10)
}
