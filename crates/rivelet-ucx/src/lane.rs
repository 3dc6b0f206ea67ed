use std::ffi::CStr;

use crate::context::settings::RDMA;

/// A transport on a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    transport: String,
    device: String,
}

impl Lane {
    /// Whether it is on shared memory, whose device UCX calls `memory`.
    pub fn is_shared_memory(&self) -> bool {
        self.device() == "memory"
    }

    /// Whether it is on an RDMA device, where UCX pins the memory that it is given.
    pub fn is_rdma(&self) -> bool {
        RDMA.contains(&self.transport())
    }

    /// UCX's name for the transport, such as `posix`, `cma`, `rc_verbs` or `tcp`.
    pub fn transport(&self) -> &str {
        &self.transport
    }

    /// UCX's name for the device, such as `memory`, `mlx5_0:1` or `lo`.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Parses the lines of a `ucp_*_print_info` report that contain `marker`. UCX 1.12 has no other way
    /// to query lanes.
    pub(crate) fn from_report(marker: &str, print: impl FnOnce(*mut ucx1_sys::FILE)) -> Vec<Self> {
        let mut report = vec![0u8; 64 << 10];
        // SAFETY: the stream writes only inside `report`, and leaves its last byte NUL.
        let stream =
            unsafe { libc::fmemopen(report.as_mut_ptr().cast(), report.len() - 1, c"w".as_ptr()) };
        if !stream.is_null() {
            print(stream.cast());
            // SAFETY: the stream is open, and is not used again.
            unsafe { libc::fclose(stream) };
        }
        let report = CStr::from_bytes_until_nul(&report)
            .unwrap_or_default()
            .to_string_lossy();
        report
            .lines()
            .filter(|line| line.contains(marker))
            .filter_map(Self::from_line)
            .collect()
    }

    /// A context names a lane as `posix/memory`, and an endpoint as `2:posix/memory.0`.
    fn from_line(line: &str) -> Option<Self> {
        let (transport, device) = line
            .split_whitespace()
            .find_map(|word| word.split_once('/'))?;
        let (transport, device) = match transport.split_once(':') {
            Some((_, transport)) => (transport, device.rsplit_once('.')?.0),
            None => (transport, device),
        };
        Some(Self {
            transport: transport.to_owned(),
            device: device.to_owned(),
        })
    }
}
