//! Where `--out` and `--address-file` write: a file that appears whole, or a stream.

mod replacement;
mod stream;

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use self::replacement::Replacement;
use self::stream::Stream;

/// As many symbolic links as Linux follows.
const MAX_LINKS: usize = 40;

/// What a path of the command line leads to.
pub(crate) struct Target {
    given: PathBuf,
    kind: Kind,
    file: Option<FileId>,
}

/// The device and inode of an existing file.
pub(crate) type FileId = (u64, u64);

enum Kind {
    /// One that this process inherited. Reopening it would lose its offset and `O_APPEND`.
    Descriptor(RawFd),
    /// A FIFO, a device or another process's descriptor, which is written in place.
    Special,
    /// A regular file or none, at a path whose last part is no link.
    File(PathBuf),
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {path:?}")
}

impl Target {
    /// Call this before opening anything, or `/dev/fd/N` could name a descriptor of our own.
    pub(crate) fn find(path: &Path) -> Result<Self> {
        let found = if path == "-" {
            Ok((Kind::Descriptor(1), fs::metadata("/dev/stdout").ok()))
        } else {
            classify(path)
        };
        let (kind, metadata) = found.with_context(|| unwritable(path))?;
        Ok(Self {
            given: path.to_owned(),
            kind,
            file: metadata.as_ref().and_then(file_id),
        })
    }

    /// The pipe, socket or file that it streams to.
    pub(crate) fn stream_id(&self) -> Option<FileId> {
        self.file.filter(|_| self.is_stream())
    }

    pub(crate) fn is_stream(&self) -> bool {
        !matches!(self.kind, Kind::File(_))
    }

    /// Fails now for whatever is known to fail the writing or the commit.
    pub(crate) fn open(self) -> Result<Destination> {
        let sink = match self.kind {
            Kind::Descriptor(fd) => Stream::inherited(fd).map(Sink::Stream),
            Kind::Special => Stream::open(&self.given).map(Sink::Stream),
            Kind::File(path) => Replacement::begin(&path).map(Sink::File),
        };
        Ok(Destination {
            sink: sink.with_context(|| unwritable(&self.given))?,
            given: self.given,
        })
    }
}

/// A terminal or `/dev/null` has none, since nothing that is written there is read back as data.
pub(crate) fn file_id(metadata: &fs::Metadata) -> Option<FileId> {
    (!metadata.file_type().is_char_device()).then(|| (metadata.dev(), metadata.ino()))
}

fn classify(given: &Path) -> Result<(Kind, Option<fs::Metadata>)> {
    // The kernel follows the links first, so that its refusals stand.
    let metadata = match fs::metadata(given) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        other => Some(other?),
    };
    let file_type = metadata.as_ref().map(fs::Metadata::file_type);
    ensure!(
        !file_type.is_some_and(|found| found.is_dir()),
        "it is not a regular file, but a directory"
    );
    let mut path = given.to_owned();
    for _ in 0..MAX_LINKS {
        // `Path` would drop a last "/" or "/.".
        let mut parts = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
        ensure!(
            !matches!(parts.next(), Some(b"" | b"." | b"..")),
            "it names a directory; give the file's own name"
        );
        let folder = folder_of(&path);
        if let Some(is_ours) = descriptor_table(folder) {
            ensure!(metadata.is_some(), "that descriptor is not open");
            let number = path
                .file_name()
                .and_then(|name| name.to_str()?.parse().ok());
            let kind = number
                .filter(|_| is_ours)
                .map_or(Kind::Special, Kind::Descriptor);
            return Ok((kind, metadata));
        }
        if let Ok(link) = fs::read_link(&path) {
            path = folder.join(link);
            continue;
        }
        let kind = match file_type {
            Some(found) if found.is_socket() => bail!("it is not a regular file, but a socket"),
            Some(found) if !found.is_file() => Kind::Special,
            _ => Kind::File(path),
        };
        return Ok((kind, metadata));
    }
    Err(io::Error::from(rustix::io::Errno::LOOP).into())
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != "" => parent,
        _ => Path::new("."),
    }
}

/// If `folder` lists a process's descriptors, whether that is this process.
fn descriptor_table(folder: &Path) -> Option<bool> {
    let folder = folder.canonicalize().ok()?;
    let is_table = folder.starts_with("/proc") && folder.ends_with("fd");
    is_table.then(|| fs::canonicalize("/proc/self").is_ok_and(|ours| folder.starts_with(ours)))
}

/// An open [`Target`]. A file that is dropped before its commit leaves no trace.
pub(crate) struct Destination {
    given: PathBuf,
    sink: Sink,
}

enum Sink {
    File(Replacement),
    Stream(Stream),
}

impl Destination {
    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = match &mut self.sink {
            Sink::File(file) => file.write(bytes),
            Sink::Stream(stream) => stream.write(bytes),
        };
        written.with_context(|| unwritable(&self.given))
    }

    /// Puts what was written on its disk, if it has one.
    pub(crate) fn sync(&mut self) -> Result<()> {
        let synced = match &mut self.sink {
            Sink::File(file) => file.sync(),
            Sink::Stream(stream) => stream.sync(),
        };
        synced.with_context(|| unwritable(&self.given))
    }

    /// Makes a file appear.
    pub(crate) fn commit(self) -> Result<()> {
        match self.sink {
            Sink::File(file) => file.commit().with_context(|| unwritable(&self.given)),
            Sink::Stream(_) => Ok(()),
        }
    }
}
