//! The socket that wakes a peer.
//!
//! An eventfd would not do: the peer shares its flags, and could make a write block. Each end of a
//! socket has flags of its own.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rivelet_core::fork::ParentOnly;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::duplex::Bell;

/// From Linux 6.16's `asm-generic/socket.h`.
const SO_PASSRIGHTS: libc::c_int = 83;

#[derive(Debug)]
pub(crate) struct Doorbell(ParentOnly<OwnedFd>);

impl Doorbell {
    /// Where the kernel can, it refuses descriptors from now on: discarding one can block.
    pub(crate) fn new(socket: ParentOnly<OwnedFd>) -> Self {
        let off: libc::c_int = 0;
        // SAFETY: the pointer and the length are those of `off`.
        unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                SO_PASSRIGHTS,
                (&raw const off).cast(),
                size_of_val(&off) as libc::socklen_t,
            )
        };
        Self(socket)
    }

    /// Forgets the rings so far, and returns whether the peer is still there.
    pub(crate) fn clear(&self) -> bool {
        match recv(self, &mut [0; 256], RecvFlags::DONTWAIT) {
            Ok((len, _)) => len > 0,
            Err(error) => matches!(error, Errno::AGAIN | Errno::INTR),
        }
    }
}

impl Bell for Doorbell {
    fn ring(&self) {
        // It fails only if the peer has gone, or has many rings to hear already.
        let _ = send(self, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
