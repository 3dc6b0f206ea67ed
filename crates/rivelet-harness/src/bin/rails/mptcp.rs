//! The sender and the receiver on Linux's MPTCP, in the clear, with its default scheduler and timers.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use rivelet_harness::clock::now;
use rivelet_harness::network::{Host, Network, interface};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType, ipproto};

use crate::PORT;
use crate::progress::{BLOCK, Progress, block};

fn socket() -> Result<OwnedFd, Errno> {
    net::socket(
        AddressFamily::INET,
        SocketType::STREAM,
        Some(ipproto::MPTCP),
    )
}

/// Why it cannot be measured here, if it cannot.
pub(crate) fn lack() -> Result<Option<&'static str>> {
    match socket() {
        Ok(_) => Ok(None),
        Err(Errno::PROTONOSUPPORT | Errno::INVAL) => Ok(Some("this kernel lacks MPTCP")),
        Err(Errno::NOPROTOOPT) => Ok(Some("this kernel has MPTCP switched off")),
        Err(error) => Err(error.into()),
    }
}

/// Has the listener announce its further addresses, and the dialler open a subflow to each.
pub(crate) fn announce_rails(network: &Network) -> Result<()> {
    let further = network.rails() - 1;
    for host in Host::BOTH {
        let limits = format!("subflows {further} add_addr_accepted {further}");
        network.run(host, &format!("ip mptcp limits set {limits}"))?;
    }
    for rail in 1..network.rails() {
        let (address, device) = (Host::Listener.address(rail), interface(rail));
        let line = format!("ip mptcp endpoint add {address} dev {device} signal");
        network.run(Host::Listener, &line)?;
    }
    Ok(())
}

pub(crate) fn send() -> Result<()> {
    let socket = socket()?;
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT)))?;
    net::listen(&socket, 8)?;
    Progress::Listening.report()?;
    let listener = TcpListener::from(socket);
    let (mut stream, _) = listener.accept()?;
    Ok((0..).try_for_each(|number| stream.write_all(block(number)))?)
}

pub(crate) fn receive() -> Result<()> {
    let socket = socket()?;
    net::connect(
        &socket,
        &SocketAddr::from((Host::Listener.address(0), PORT)),
    )?;
    let path = "mptcp".to_owned();
    Progress::Connected { path }.report()?;
    let (mut stream, mut bytes) = (TcpStream::from(socket), vec![0; BLOCK]);
    (0..).try_for_each(|number| {
        stream.read_exact(&mut bytes)?;
        ensure!(bytes == block(number), "a block was changed");
        Progress::BlockArrived(now()).report()
    })
}
