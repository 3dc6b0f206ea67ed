//! Reading what `send` sends, and noticing if it changes meanwhile.

use std::cmp::Ordering;
use std::fs::{File, Metadata};
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xxhash_rust::xxh3::Xxh3;

use super::CHUNK;

/// The second reading goes through a buffer that stays in the processor's cache.
const REREAD: usize = 256 << 10;

pub(super) struct Source {
    path: PathBuf,
    file: File,
    /// How a stored file was at the start. A pipe, a device or a file that the kernel makes up as it
    /// is read has no contents to keep to.
    original: Option<Metadata>,
    hash: Xxh3,
    total: u64,
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {path:?}")
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| unreadable(path))?;
        let metadata = file.metadata().with_context(|| unreadable(path))?;
        ensure!(
            !metadata.is_dir(),
            "{}: it is a directory",
            unreadable(path)
        );
        // Files of /proc and /sys are regular, but they and their file systems have no blocks.
        let is_generated = metadata.blocks() == 0
            && rustix::fs::fstatvfs(&file).is_ok_and(|system| system.f_blocks == 0);
        Ok(Self {
            path: path.to_owned(),
            file,
            original: (metadata.is_file() && !is_generated).then_some(metadata),
            hash: Xxh3::new(),
            total: 0,
        })
    }

    /// How many bytes it will have, if that is known.
    pub(super) fn size(&self) -> Option<u64> {
        self.original.as_ref().map(Metadata::len)
    }

    /// The length and hash of what has been read.
    pub(super) fn summary(&self) -> (u64, u128) {
        (self.total, self.hash.digest128())
    }

    /// Replaces `chunk` with the next bytes, of which there are none at the end.
    pub(super) fn read(&mut self, chunk: &mut Vec<u8>) -> Result<()> {
        chunk.clear();
        let read = (&self.file).take(CHUNK as u64).read_to_end(chunk);
        self.total += read.with_context(|| unreadable(&self.path))? as u64;
        self.hash.update(chunk);
        self.check_metadata()
    }

    /// Reads a stored file again, and fails unless it is still what was read.
    ///
    /// Timestamps miss a write within their own tick, one that was under way at the start, and most
    /// writes through a mapping.
    pub(super) fn confirm(&mut self) -> Result<()> {
        if self.original.is_none() {
            return Ok(());
        }
        let hash = self.hash_again().with_context(|| unreadable(&self.path))?;
        self.check_metadata()?;
        ensure!(hash == self.hash.digest128(), self.changed("was rewritten"));
        Ok(())
    }

    fn hash_again(&mut self) -> std::io::Result<u128> {
        self.file.rewind()?;
        let (mut hash, mut buffer) = (Xxh3::new(), vec![0; REREAD]);
        // One byte more is enough to show growth.
        let mut again = (&self.file).take(self.total + 1);
        loop {
            match again.read(&mut buffer)? {
                0 => return Ok(hash.digest128()),
                len => hash.update(&buffer[..len]),
            }
        }
    }

    fn check_metadata(&self) -> Result<()> {
        let Some(old) = &self.original else {
            return Ok(());
        };
        let metadata = self.file.metadata();
        let new = metadata.with_context(|| unreadable(&self.path))?;
        let verb = match new.len().cmp(&old.len()) {
            Ordering::Less => "shrank",
            Ordering::Greater => "grew",
            Ordering::Equal if was_written(old, &new) => bail!(self.changed("was modified")),
            Ordering::Equal => return Ok(()),
        };
        bail!(self.changed(&format!("{verb} from {} to {} bytes", old.len(), new.len())))
    }

    fn changed(&self, how: &str) -> String {
        format!(
            "the file changed while it was being sent: {:?} {how}",
            self.path
        )
    }
}

/// No writer can restore the change time. That also moves when a name is added or removed, as when
/// another file is renamed over this one, which leaves these bytes as they were.
fn was_written(old: &Metadata, new: &Metadata) -> bool {
    let modified = |file: &Metadata| (file.mtime(), file.mtime_nsec());
    let changed = |file: &Metadata| (file.ctime(), file.ctime_nsec());
    modified(old) != modified(new) || (changed(old) != changed(new) && old.nlink() == new.nlink())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn write_that_moves_no_timestamp_is_found_by_reading_again() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(CHUNK as u64 + 1).unwrap();
        let (mut source, mut chunk) = (Source::open(file.path()).unwrap(), Vec::new());
        source.read(&mut chunk).unwrap();
        file.as_file().write_all_at(b"new", 0).unwrap();
        // This is all that coarse timestamps would show.
        source.original = Some(source.file.metadata().unwrap());
        source.read(&mut chunk).unwrap();
        let error = source.confirm().unwrap_err().to_string();
        assert!(error.ends_with("was rewritten"), "{error}");
    }
}
