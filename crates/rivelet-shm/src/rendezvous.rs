//! The Unix sockets at which two processes meet: one in the abstract namespace, and perhaps one in a
//! directory.
//!
//! Others may be able to write that directory. So its entries are reached through descriptors, which
//! follows no link that was planted there, and also lifts the limit on the length of a socket's path.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rivelet_core::fork::ParentOnly;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

pub(crate) type Socket = ParentOnly<OwnedFd>;

/// How many strangers may be ahead of the peer.
pub(crate) const BACKLOG: u16 = 1024;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn socket() -> Result<Socket> {
    ParentOnly::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None))
}

fn listen_at(address: &SocketAddrUnix) -> Result<Socket> {
    let socket = socket()?;
    net::bind(&socket, address)?;
    net::listen(&socket, BACKLOG.into()).map(|()| socket)
}

fn connect_to(address: &SocketAddrUnix) -> Result<Socket> {
    let socket = socket()?;
    net::connect(&socket, address).map(|()| socket)
}

fn path_of(file: &OwnedFd) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}

fn open_directory(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::open(path, flags, Mode::empty())
}

fn open_socket_file(directory: &OwnedFd, name: &str) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = fs::openat(directory, name, flags, Mode::empty())?;
    let stat = fs::fstat(&file)?;
    if FileType::from_raw_mode(stat.st_mode) != FileType::Socket || stat.st_nlink != 1 {
        return Err(Errno::NOTSOCK);
    }
    Ok(file)
}

pub(crate) fn listen_in_namespace(name: &str) -> Result<Socket> {
    listen_at(&SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

pub(crate) fn connect_in_namespace(name: &str) -> Result<Socket> {
    connect_to(&SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

/// A socket's entry in a directory, which goes when this is dropped.
#[derive(Debug)]
pub(crate) struct Entry {
    directory: OwnedFd,
    name: String,
}

impl Drop for Entry {
    fn drop(&mut self) {
        // It fails only if somebody else has removed it.
        let _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
    }
}

/// Any user may connect, as to an abstract socket.
pub(crate) fn listen_in_directory(path: &Path, name: &str) -> Result<(Socket, Entry)> {
    let (directory, name) = (open_directory(path)?, name.to_owned());
    let socket = listen_at(&SocketAddrUnix::new(format!(
        "{}/{name}",
        path_of(&directory)
    ))?)?;
    let entry = Entry { directory, name };
    let file = open_socket_file(&entry.directory, &entry.name)?;
    fs::chmod(path_of(&file), Mode::from_raw_mode(0o666))?;
    Ok((socket, entry))
}

pub(crate) fn connect_in_directory(path: &Path, name: &str) -> Result<Socket> {
    let file = open_socket_file(&open_directory(path)?, name)?;
    connect_to(&SocketAddrUnix::new(path_of(&file))?)
}

pub(crate) fn accept(listener: &Socket) -> Result<Option<Socket>> {
    match ParentOnly::open(|| net::accept_with(listener, FLAGS)) {
        Err(Errno::AGAIN) => Ok(None),
        accepted => accepted.map(Some),
    }
}

pub(crate) fn send_file(socket: &Socket, bytes: &[u8], file: BorrowedFd<'_>) -> Result<()> {
    let (mut space, files) = (
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        [file],
    );
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let bytes = [IoSlice::new(bytes)];
    net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// The first `N` bytes, if they have come. It takes no descriptor that came with them.
pub(crate) fn peek<const N: usize>(socket: &Socket) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    let (len, _) = net::recv(socket, &mut bytes, RecvFlags::PEEK).ok()?;
    (len == N).then_some(bytes)
}

/// Reads `N` bytes, and returns the descriptor that came with them.
pub(crate) fn receive_file<const N: usize>(socket: &Socket) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let (bytes, flags) = (&mut [0; N], RecvFlags::CMSG_CLOEXEC);
    net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    if file.is_none() {
        // The kernel drops one that the process has no room for, and does not say why.
        socket.as_fd().try_clone_to_owned()?;
    }
    Ok(file)
}
