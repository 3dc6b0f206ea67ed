//! The limits that a container usually gets wrong.

use indicatif::BinaryBytes;
use rivelet_core::memlock;
use rustix::process::{Resource, getrlimit};
use serde_json::json;

use super::Findings;

/// Room for about 100 peers on UCX's shared memory. Docker's default is exactly this much in all.
const ENOUGH_SHARED_MEMORY: u64 = 64 << 20;
const ENOUGH_LOCKED_MEMORY: u64 = 64 << 20;
/// What one connection must be able to pin.
const UCX_FOR_EACH_PORT: u64 = 16 << 20;

/// `None` is unlimited.
struct Host {
    locked_memory: Option<u64>,
    open_files: Option<u64>,
    free_shared_memory: u64,
    /// The cores that this process may run on, and how many of them its quota pays for.
    cores: usize,
    usable_cores: usize,
}

impl Host {
    fn read() -> Self {
        let usable_cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            locked_memory: memlock::limit(),
            open_files: getrlimit(Resource::Nofile).current,
            free_shared_memory: rustix::fs::statvfs("/dev/shm")
                .map_or(0, |stats| stats.f_bavail.saturating_mul(stats.f_frsize)),
            cores: rustix::thread::sched_getaffinity(None)
                .map_or(usable_cores, |set| set.count() as usize),
            usable_cores,
        }
    }

    fn advice(&self, rdma_ports: u64, is_ucx_named: bool) -> Vec<String> {
        let mut advice = Vec::new();
        if let Some(limit) = self.locked_memory.filter(|_| rdma_ports > 0) {
            let effect = if is_ucx_named && limit < rdma_ports * UCX_FOR_EACH_PORT {
                Some("UCX goes without RDMA")
            } else if is_ucx_named {
                Some("UCX copies all bulk on RDMA, as under any limit")
            } else {
                (limit < ENOUGH_LOCKED_MEMORY)
                    .then_some("verbs has room for few peers, and copies much of its bulk")
            };
            advice.extend(effect.map(|effect| {
                format!(
                    "the locked-memory limit is {}, so {effect}; {}",
                    BinaryBytes(limit),
                    memlock::ADVICE
                )
            }));
        }
        if is_ucx_named && self.free_shared_memory <= ENOUGH_SHARED_MEMORY {
            let free = BinaryBytes(self.free_shared_memory);
            advice.push(format!("/dev/shm has {free} free, and on UCX each peer on this host takes about 0.65 MiB; enlarge it, with `--shm-size` for a container"));
        }
        if self.usable_cores < self.cores {
            let (quota, cores) = (self.usable_cores, self.cores);
            advice.push(format!("a CPU quota pays for about {quota} of {cores} cores, so spinning can get the process throttled; pin it to cores instead, or set RIVELET_SPIN=0s"));
        }
        advice
    }
}

pub(super) fn examine(is_ucx_named: bool, findings: &mut Findings) {
    let host = Host::read();
    findings
        .advice
        .extend(host.advice(findings.rdma_ports, is_ucx_named));
    let Host {
        locked_memory,
        open_files,
        free_shared_memory,
        usable_cores,
        ..
    } = host;
    let line = format!(
        "Limits: locked memory {}, open files {}, free in /dev/shm {}, cores {usable_cores}",
        locked_memory.map_or("unlimited".to_owned(), |bytes| BinaryBytes(bytes)
            .to_string()),
        open_files.map_or("unlimited".to_owned(), |count| count.to_string()),
        BinaryBytes(free_shared_memory),
    );
    findings.add("limits", json!({"locked_memory": locked_memory, "open_files": open_files, "free_shared_memory": free_shared_memory, "cores": usable_cores}), [line]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_usual_fault_of_a_container_has_its_advice() {
        let roomy = Host {
            locked_memory: None,
            open_files: None,
            free_shared_memory: 1 << 30,
            cores: 8,
            usable_cores: 8,
        };
        assert!(roomy.advice(1, true).is_empty());
        let container = Host {
            locked_memory: Some(8 << 20),
            free_shared_memory: 64 << 20,
            usable_cores: 2,
            ..roomy
        };
        let [locked, shared, quota] = &container.advice(1, true)[..] else {
            panic!()
        };
        assert!(
            locked.contains("limit is 8.00 MiB")
                && shared.contains("--shm-size")
                && quota.contains("2 of 8 cores")
        );
        assert!(locked.contains("UCX goes without RDMA"));
        assert!(container.advice(1, false)[0].contains("room for few peers"));
        assert_eq!(container.advice(0, false).len(), 1);
        let limited = Host {
            locked_memory: Some(1 << 30),
            ..roomy
        };
        assert!(limited.advice(1, false).is_empty());
        assert!(limited.advice(1, true)[0].contains("UCX copies all bulk"));
    }
}
