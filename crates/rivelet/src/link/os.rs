//! Small calls to the operating system, and its errors in this crate's words.

use std::net::{SocketAddr, ToSocketAddrs};
use std::{fmt, io};

use rivelet_blob::DialPoint;
use rivelet_proto::{Error, ErrorKind};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

/// Bytes from the secure source.
pub(crate) fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot get random bytes: {error}")))?;
    Ok(bytes)
}

/// Looks a name up, which can block for seconds.
pub(crate) fn resolve(point: &DialPoint) -> Result<Vec<SocketAddr>, Error> {
    match (point.host(), point.port()).to_socket_addrs() {
        Ok(found) => Ok(found.collect()),
        Err(error) => {
            let text = format!("the name {} is unknown: {error}", point.host());
            Err(Error::new(ErrorKind::Unreachable, text))
        }
    }
}

/// The address that this host would send to `peer` from, with port 0. It sends nothing.
pub(super) fn source_for(peer: SocketAddr) -> io::Result<SocketAddr> {
    let socket = Socket::new(Domain::for_address(peer), Type::DGRAM, None)?;
    socket.connect(&peer.into())?;
    let source = socket.local_addr()?.as_socket();
    let mut source = source.ok_or(io::ErrorKind::InvalidData)?;
    source.set_port(0);
    Ok(source)
}

/// An IPv4 peer of a dual-stack socket, as people know it.
pub(super) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE)
    )
}

/// The error for a call that makes a descriptor.
pub(crate) fn io_error(doing: impl fmt::Display, error: impl Into<io::Error>) -> Error {
    match error.into() {
        error if Errno::from_io_error(&error) == Some(Errno::MFILE) => Error::new(
            ErrorKind::Io,
            format!("cannot {doing}: {error}; raise the limit with `ulimit -n`"),
        ),
        error => Error::io(doing, error),
    }
}

/// The error for a dial that failed.
pub(super) fn unreachable_error(error: &io::Error) -> Error {
    match error.kind() {
        _ if let Some(errno @ (Errno::MFILE | Errno::NFILE)) = Errno::from_io_error(error) => {
            io_error("open a socket", errno)
        }
        io::ErrorKind::ConnectionRefused => Error::port_closed(),
        _ => Error::new(ErrorKind::Unreachable, error.to_string()),
    }
}
