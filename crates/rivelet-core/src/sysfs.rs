//! What the kernel says of this host's RDMA devices, without loading a library or opening one.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

const CLASS: &str = "/sys/class/infiniband";

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().to_string_lossy().into_owned()));
    names.sort();
    names
}

fn interfaces_in(folder: &Path) -> Vec<(String, u8)> {
    let with_port = |name: String| {
        let index = fs::read_to_string(folder.join(&name).join("dev_port")).ok()?;
        Some((name, index.trim().parse::<u8>().ok()?.checked_add(1)?))
    };
    names_in(folder).into_iter().filter_map(with_port).collect()
}

/// The numbers in a list such as `0-7,16`.
fn cores_in(list: &str) -> impl Iterator<Item = usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    };
    list.trim().split(',').filter_map(range).flatten()
}

/// An RDMA device that the kernel has. This process may still be unable to open it.
#[derive(Clone, Debug)]
pub struct RdmaDevice(String);

impl RdmaDevice {
    /// Every one, by name.
    pub fn all() -> Vec<Self> {
        names_in(Path::new(CLASS)).into_iter().map(Self).collect()
    }

    /// The one of this name. If there is none, it has no ports and no vendor.
    pub fn named(name: &str) -> Self {
        Self(name.to_owned())
    }

    /// Such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// The names of its ports, such as `mlx5_0:1`.
    pub fn ports(&self) -> Vec<String> {
        let numbers = names_in(&self.folder().join("ports"));
        Vec::from_iter(numbers.iter().map(|number| format!("{}:{number}", self.0)))
    }

    /// Whether it is Soft-RoCE or Soft-iWARP, which alone have a parent network interface.
    pub fn is_software(&self) -> bool {
        self.folder().join("parent").exists()
    }

    /// The PCI number of its maker.
    pub fn vendor(&self) -> Option<u16> {
        let text = fs::read_to_string(self.folder().join("device/vendor")).ok()?;
        u16::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
    }

    /// Its card's network interfaces, such as `ib0`, each with the number of its port.
    pub fn interfaces(&self) -> Vec<(String, u8)> {
        interfaces_in(&self.folder().join("device/net"))
    }

    /// Whether this thread may run on a core of its card's NUMA node.
    pub fn is_near(&self) -> bool {
        let list = fs::read_to_string(self.folder().join("device/local_cpulist"));
        match (list, sched_getaffinity(None)) {
            (Ok(list), Ok(ours)) => cores_in(&list).any(|core| ours.is_set(core)),
            _ => true,
        }
    }

    fn folder(&self) -> PathBuf {
        Path::new(CLASS).join(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interface_belongs_to_the_port_after_its_index() {
        let folder = tempfile::tempdir().unwrap();
        for (name, index) in [("ib0", "0\n"), ("ib1", "1\n")] {
            fs::create_dir(folder.path().join(name)).unwrap();
            fs::write(folder.path().join(name).join("dev_port"), index).unwrap();
        }
        let expected = [("ib0".to_owned(), 1), ("ib1".to_owned(), 2)];
        assert_eq!(interfaces_in(folder.path()), expected);
    }

    #[test]
    fn list_of_cores_has_ranges_and_single_numbers() {
        assert_eq!(Vec::from_iter(cores_in("0-2,8\n")), [0, 1, 2, 8]);
        assert_eq!(cores_in("\n").count(), 0);
    }
}
