//! A regular file that takes its name only once it is whole.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use rustix::fs::{AtFlags, Mode, StatxAttributes, StatxFlags, renameat, statx, unlinkat};

use super::folder_of;

pub(super) struct Replacement {
    file: AtomicWriteFile,
    folder: File,
    /// `file` is committed under this short name and then renamed. Its commit goes through a name
    /// that is 8 bytes longer than the one it is given, which the longest names have no room for.
    interim: String,
    name: OsString,
}

impl Replacement {
    pub(super) fn begin(path: &Path) -> Result<Self> {
        let name = path.file_name().context("it has no file name")?.to_owned();
        let folder = File::open(folder_of(path))?;
        let interim = format!(".rivelet-{:016x}", fastrand::u64(..));
        let file = AtomicWriteFile::open(path.with_file_name(&interim))?;
        if let Ok(old) = fs::metadata(path) {
            check_replaceable(&folder, &name, &old)?;
            // Only root can give a file away. Anyone else's replacement is their own.
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
            file.set_permissions(old.permissions())?;
        }
        Ok(Self {
            file,
            folder,
            interim,
            name,
        })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    pub(super) fn commit(self) -> io::Result<()> {
        let (folder, interim) = (&self.folder, &self.interim);
        let rename = |()| Ok(renameat(folder, interim, folder, &self.name)?);
        if let Err(error) = self.file.commit().and_then(rename) {
            let _ = unlinkat(folder, interim, AtFlags::empty());
            return Err(error);
        }
        folder.sync_all()
    }
}

/// Refuses what `rename` would refuse at the end.
fn check_replaceable(folder: &File, name: &OsString, old: &fs::Metadata) -> Result<()> {
    if let Ok(status) = statx(folder, name, AtFlags::empty(), StatxFlags::empty()) {
        let has = |attributes| status.stx_attributes.intersects(attributes);
        ensure!(
            !has(StatxAttributes::MOUNT_ROOT),
            "it is a mount point, which cannot be replaced; mount its directory, or use `-` and redirect"
        );
        ensure!(
            !has(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND),
            "it is immutable or append-only"
        );
    }
    let (folder, user) = (folder.metadata()?, rustix::process::geteuid().as_raw());
    let is_sticky = Mode::from_raw_mode(folder.mode()).contains(Mode::SVTX);
    ensure!(
        !is_sticky || [0, folder.uid(), old.uid()].contains(&user),
        "it is another user's, in a sticky directory"
    );
    Ok(())
}
