//! Socket addresses as UCX spells them, and the socket behind a listener.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::path::PathBuf;

use socket2::{SockAddr, SockAddrStorage};
use ucx1_sys::{sockaddr_storage, ucs_sock_addr_t};

/// The result points into `socket`.
pub(super) fn borrow_socket(socket: &SockAddr) -> ucs_sock_addr_t {
    ucs_sock_addr_t {
        addr: socket.as_ptr().cast(),
        addrlen: socket.len(),
    }
}

pub(super) fn read_socket(found: sockaddr_storage) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    let len = storage.size_of();
    // SAFETY: both are the system's `sockaddr_storage`, and UCX has left it empty or filled it in
    // as its family says.
    unsafe {
        *storage.view_as() = found;
        SockAddr::new(storage, len)
    }
    .as_socket()
}

/// A socket of this process that listens.
#[derive(PartialEq)]
pub(super) struct Listening {
    pub(super) fd: RawFd,
    pub(super) address: SocketAddr,
    /// Names the socket's inode, which tells it from an earlier one that had the same descriptor.
    inode: PathBuf,
}

/// Every TCP socket on which this process listens. UCX does not tell which is a listener's.
pub(super) fn all_listening() -> impl Iterator<Item = Listening> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten();
    entries.flatten().filter_map(|entry| {
        let fd = entry.file_name().to_str()?.parse().ok()?;
        Some(Listening {
            fd,
            address: listens_on(fd)?,
            inode: fs::read_link(entry.path()).ok()?,
        })
    })
}

fn listens_on(fd: RawFd) -> Option<SocketAddr> {
    // SAFETY: both calls write only to the buffers that they are given. They change nothing about a
    // descriptor, so it does no harm that most belong to other code, and may be closed by now.
    unsafe {
        let (mut is_listening, mut len) = (0i32, size_of::<i32>() as libc::socklen_t);
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_ACCEPTCONN,
            (&raw mut is_listening).cast(),
            &mut len,
        );
        let mut name: sockaddr_storage = std::mem::zeroed();
        len = size_of_val(&name) as libc::socklen_t;
        if is_listening == 0 || libc::getsockname(fd, (&raw mut name).cast(), &mut len) != 0 {
            return None;
        }
        read_socket(name)
    }
}

pub(super) fn peer_of(fd: RawFd) -> Option<SocketAddr> {
    // SAFETY: as in `listens_on`.
    unsafe {
        let mut name: sockaddr_storage = std::mem::zeroed();
        let mut len = size_of_val(&name) as libc::socklen_t;
        if libc::getpeername(fd, (&raw mut name).cast(), &mut len) != 0 {
            return None;
        }
        read_socket(name)
    }
}
