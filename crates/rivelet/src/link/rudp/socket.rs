//! A UDP socket that many links share.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rivelet_core::fork::ParentOnly;
use rivelet_rudp::{Config, Header};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::batch::Outlet;

/// What is asked of the kernel, which grants at most `net.core.rmem_max` and `wmem_max`.
const SOCKET_BUFFER: usize = 4 << 20;
/// About what the kernel charges a socket for one Ethernet-sized datagram.
const PACKET_COST: usize = 2304;
const MAX_WINDOW: usize = 1024;

const SLOTS: usize = 8;
/// Receive offload can join datagrams up to the size of one IP packet.
const SLOT_SIZE: usize = 1 << 16;

pub(super) struct UdpSocket {
    socket: ParentOnly<Socket>,
    state: UdpSocketState,
    local: SocketAddr,
    /// `quinn-udp`'s own figure falls to 1 for good on any EINVAL, which a shrunken MTU can cause.
    max_segments: AtomicUsize,
}

/// Room for one call's worth of datagrams.
#[derive(Default)]
pub(super) struct Received {
    bytes: Vec<u8>,
    slots: [RecvMeta; SLOTS],
    count: usize,
}

pub(super) struct Datagram<'a> {
    pub(super) from: SocketAddr,
    pub(super) to: Option<IpAddr>,
    pub(super) bytes: &'a [u8],
}

pub(super) enum ErrorEntry {
    PortUnreachable {
        peer: SocketAddr,
        quoted: [u8; Header::LEN],
    },
    Other,
}

impl Received {
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Datagram<'_>> {
        self.slots[..self.count]
            .iter()
            .zip(self.bytes.chunks(SLOT_SIZE))
            .flat_map(|(slot, bytes)| {
                let joined = bytes[..slot.len].chunks(slot.stride.max(1));
                joined
                    .chain((slot.len == 0).then_some(&[][..]))
                    .map(|bytes| Datagram {
                        from: slot.addr,
                        to: slot.dst_ip,
                        bytes,
                    })
            })
    }
}

impl UdpSocket {
    pub(super) fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket =
            ParentOnly::open(|| Socket::new(Domain::for_address(address), Type::DGRAM, None))?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        socket.set_send_buffer_size(SOCKET_BUFFER)?;
        let state = UdpSocketState::new((&socket).into())?;
        state.enable_transport_errors((&socket).into())?;
        let local = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self {
            socket,
            max_segments: state.max_gso_segments().into(),
            state,
            local,
        })
    }

    pub(super) fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// A window that fits the buffer that was granted. Where datagrams may be fragmented, probing
    /// would find a size that the path does not really have.
    pub(super) fn config(&self) -> Config {
        let window =
            (self.socket.recv_buffer_size().unwrap_or(0) / PACKET_COST).clamp(32, MAX_WINDOW);
        let config = Config::default().window(window as u16);
        if self.state.may_fragment() {
            config.max_datagram(0)
        } else {
            config
        }
    }

    pub(super) fn outlet(&self, to: SocketAddr, from: IpAddr) -> impl Outlet {
        Flow {
            socket: self,
            to,
            from: self.local.ip().is_unspecified().then_some(from),
        }
    }

    /// Answers a datagram that has no connection. If the answer is lost, its sender asks again.
    pub(super) fn answer(&self, datagram: &Datagram<'_>, answer: &[u8]) {
        let _ = self
            .outlet(datagram.from, datagram.to.unwrap_or(self.local.ip()))
            .send(answer, answer.len());
    }

    /// Returns whether more may be waiting.
    pub(super) fn receive(&self, into: &mut Received) -> bool {
        if into.bytes.is_empty() {
            into.bytes = vec![0; SLOTS * SLOT_SIZE];
        }
        let mut chunks = into.bytes.chunks_mut(SLOT_SIZE);
        let mut buffers: [_; SLOTS] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        // Any error but "nothing there" only announces an entry of the error queue.
        into.count = self
            .state
            .recv((&self.socket).into(), &mut buffers, &mut into.slots)
            .unwrap_or(0);
        into.count == SLOTS
    }

    /// Takes one entry of the error queue. `quinn-udp` tells neither where the datagram was going nor
    /// its header, and a shared socket needs both.
    pub(super) fn take_error(&self) -> Option<ErrorEntry> {
        let (mut quoted, mut control) = ([0; Header::LEN], [0; 512]);
        let mut buffers = [IoSliceMut::new(&mut quoted)];
        let entry = recvmsg::<SockaddrStorage>(
            self.socket.as_raw_fd(),
            &mut buffers,
            Some(&mut control),
            MsgFlags::MSG_ERRQUEUE,
        )
        .ok()?;
        let is_refusal = entry
            .cmsgs()
            .into_iter()
            .flatten()
            .any(|message| match message {
                ControlMessageOwned::Ipv4RecvErr(error, _)
                | ControlMessageOwned::Ipv6RecvErr(error, _) => {
                    error.ee_errno == nix::libc::ECONNREFUSED as u32
                }
                _ => false,
            });
        let address = entry
            .address
            .filter(|_| is_refusal && entry.bytes == Header::LEN)
            .and_then(|address| {
                address
                    .as_sockaddr_in()
                    .map(|&v4| SocketAddr::from(v4))
                    .or(address.as_sockaddr_in6().map(|&v6| v6.into()))
            });
        Some(match address {
            Some(peer) => ErrorEntry::PortUnreachable { peer, quoted },
            None => ErrorEntry::Other,
        })
    }
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The datagrams from one local address to one peer.
struct Flow<'a> {
    socket: &'a UdpSocket,
    to: SocketAddr,
    from: Option<IpAddr>,
}

impl Outlet for Flow<'_> {
    fn max_segments(&self) -> usize {
        self.socket.max_segments.load(Ordering::Relaxed)
    }

    fn stop_offload(&self) {
        self.socket.max_segments.store(1, Ordering::Relaxed);
    }

    fn send(&self, contents: &[u8], segment: usize) -> io::Result<()> {
        let UdpSocket { socket, state, .. } = self.socket;
        let transmit = Transmit {
            destination: self.to,
            ecn: None,
            contents,
            segment_size: (contents.len() > segment).then_some(segment),
            src_ip: self.from,
        };
        match state.try_send(socket.into(), &transmit) {
            // These may report an ICMP error about an earlier datagram, perhaps to another peer.
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::CONNREFUSED | Errno::MSGSIZE)
                ) =>
            {
                state.try_send(socket.into(), &transmit)
            }
            result => result,
        }
    }
}
