//! What the kernel says of this host's RDMA devices, without loading a library or opening one.

use std::fs;
use std::path::{Path, PathBuf};

const CLASS: &str = "/sys/class/infiniband";

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().to_string_lossy().into_owned()));
    names.sort();
    names
}

/// An RDMA device that the kernel has. This process may still be unable to open it.
#[derive(Clone, Debug)]
pub struct RdmaDevice(String);

impl RdmaDevice {
    /// Every one, by name.
    pub fn all() -> Vec<Self> {
        names_in(Path::new(CLASS)).into_iter().map(Self).collect()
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

    fn folder(&self) -> PathBuf {
        Path::new(CLASS).join(&self.0)
    }
}
