//! The secret that a user has by default, in a file that is made at first use.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use data_encoding::HEXLOWER;
use rivelet::Credentials;
use rustix::fs::OFlags;
use tempfile::NamedTempFile;

const OPTIONS: &str = "set XDG_CONFIG_HOME to a directory of your own, give --secret-file or RIVELET_SECRET, or let anyone in with --no-secret";
/// More than any secret may have.
const MAX_READ: u64 = 1 << 16;

/// The XDG Base Directory Specification has a relative path ignored.
pub(crate) fn default_path() -> Result<PathBuf> {
    let absolute = |path: &PathBuf| path.is_absolute();
    let config = (std::env::var_os("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .filter(absolute))
    .or_else(|| Some(std::env::home_dir().filter(absolute)?.join(".config")))
    .with_context(|| format!("there is no home directory to keep a secret in; {OPTIONS}"))?;
    Ok(config.join("rivelet/secret"))
}

pub(crate) fn read_or_make(path: &Path) -> Result<Credentials> {
    let file = match open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            make(path).and_then(|()| open(path))
        }
        opened => opened,
    };
    let file = file
        .map_err(|error| anyhow::anyhow!("cannot keep a secret in {path:?}: {error}; {OPTIONS}"))?;
    let found = file.metadata()?;
    ensure!(
        found.is_file() && found.uid() == rustix::process::geteuid().as_raw(),
        "the secret {path:?} is not a file of your own, so another user may know it; remove it, or {OPTIONS}"
    );
    ensure!(
        found.mode() & 0o077 == 0,
        "others can read or write the secret {path:?}; remove it to get a new one, or run `chmod 600` on it"
    );
    let mut bytes = Vec::new();
    (file
        .take(MAX_READ)
        .read_to_end(&mut bytes)
        .map_err(anyhow::Error::from))
    .and_then(|_| Ok(Credentials::secret(bytes)?))
    .with_context(|| format!("cannot use the file {path:?}"))
}

/// A FIFO in its place must not hold the command up.
fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::NONBLOCK.bits() as i32;
    OpenOptions::new().read(true).custom_flags(flags).open(path)
}

/// The file appears whole, with mode 0600, and never in place of one that another process has just made.
fn make(path: &Path) -> io::Result<()> {
    let folder = path.parent().expect("it is in a folder");
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(|error| io::Error::other(error.to_string()))?;
    let mut draft = NamedTempFile::new_in(folder)?;
    writeln!(draft, "{}", HEXLOWER.encode(&secret))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(refused) if refused.error.kind() != io::ErrorKind::AlreadyExists => Err(refused.error),
        _ => Ok(()),
    }
}
