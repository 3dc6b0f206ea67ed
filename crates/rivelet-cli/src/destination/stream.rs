//! A descriptor, FIFO or device, which gets its bytes as they come.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use filedescriptor::FileDescriptor;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, fcntl_getfl, open};
use rustix::io::Errno;

const FLAGS: OFlags = OFlags::WRONLY.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

pub(super) enum Stream {
    Open(File),
    /// A FIFO that has no reader yet. One may be waiting for this command to listen.
    Unread(PathBuf),
}

impl Stream {
    pub(super) fn inherited(fd: RawFd) -> Result<Self> {
        let file = FileDescriptor::dup(&fd)?.as_file()?;
        ensure!(
            fcntl_getfl(&file)?.intersects(OFlags::WRONLY | OFlags::RDWR),
            "that descriptor is not open for writing"
        );
        Ok(Self::Open(file))
    }

    pub(super) fn open(path: &Path) -> Result<Self> {
        let file_type = path.metadata()?.file_type();
        let mut flags = FLAGS | OFlags::NONBLOCK;
        // Another process's descriptor can be a log.
        flags.set(OFlags::APPEND, file_type.is_file());
        match open(path, flags, Mode::empty()) {
            Ok(fd) => Ok(Self::Open(fd.into())),
            Err(Errno::NXIO) if file_type.is_fifo() => Ok(Self::Unread(path.to_owned())),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }

    /// Waits for a FIFO's reader.
    fn file(&mut self) -> io::Result<&File> {
        match self {
            Self::Open(file) => Ok(file),
            Self::Unread(path) => {
                *self = Self::Open(open(&*path, FLAGS, Mode::empty())?.into());
                self.file()
            }
        }
    }

    /// The descriptor may be non-blocking, and that flag may be shared with other processes.
    pub(super) fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let mut file = self.file()?;
        while !bytes.is_empty() {
            match file.write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(len) => bytes = &bytes[len..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let mut fds = [PollFd::new(file, PollFlags::OUT)];
                    rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        let file = self.file()?;
        let file_type = file.metadata()?.file_type();
        if file_type.is_file() || file_type.is_block_device() {
            file.sync_all()?;
        }
        Ok(())
    }
}
