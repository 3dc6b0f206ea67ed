//! The sender and the receiver on rivelet. They run until they are killed, and check every byte.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use rivelet::{Connection, Endpoint, Error, LeaseToken, Listener, Span};
use rivelet_harness::clock::now;
use rivelet_harness::network::Host;

use crate::PORT;
use crate::progress::{BLOCK, Progress, block};

/// One pull, whose time includes waiting for the slowest rail's last piece.
const PULL: usize = 64 << 20;

fn lent_bytes() -> Vec<u8> {
    Vec::from_iter((0..(PULL / BLOCK) as u64).map(block)).concat()
}

/// Further rails need the listener to stay open.
fn accept() -> Result<(Listener, Connection)> {
    let endpoint = Endpoint::builder().from_env()?.build()?;
    let listener = endpoint.listen(SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT)))?;
    Progress::Listening.report()?;
    let connection = listener.accept().wait()?.context("the listener closed")?;
    Ok((listener, connection))
}

fn connect() -> Result<(Endpoint, Connection)> {
    let endpoint = Endpoint::builder().from_env()?.build()?;
    let address = format!("{}:{PORT}", Host::Listener.address(0));
    let connection = endpoint.connect(address.as_str()).wait()?;
    let path = connection.path().to_string();
    Progress::Connected { path }.report()?;
    Ok((endpoint, connection))
}

pub(crate) fn lend() -> Result<()> {
    let (_listener, connection) = accept()?;
    let lease = connection.lend(lent_bytes()).map_err(Error::from)?;
    let token = lease.token().to_string().into_bytes();
    connection.send(token).wait().map_err(Error::from)?;
    Ok(connection.closed().wait().map(drop)?)
}

pub(crate) fn pull() -> Result<()> {
    let (endpoint, connection) = connect()?;
    let offer = connection.recv().wait()?.context("the sender closed")?;
    let token: LeaseToken = str::from_utf8(offer.payload())?.parse()?;
    let (expected, mut memory) = (lent_bytes(), vec![0; PULL]);
    loop {
        let (start, whole) = (now(), vec![Span::new(0, 0, PULL as u64)]);
        memory = (endpoint.pull_into(&token, memory, whole).wait()).map_err(Error::from)?;
        let during = start..now();
        ensure!(memory == expected, "a pull was changed");
        memory.fill(0);
        Progress::Pulled {
            bytes: PULL,
            during,
        }
        .report()?;
    }
}

pub(crate) fn send() -> Result<()> {
    let (_listener, connection) = accept()?;
    (0..).try_for_each(|number| {
        let sent = connection.send(block(number).to_vec()).wait();
        Ok(sent.map_err(Error::from)?)
    })
}

pub(crate) fn receive() -> Result<()> {
    let (_endpoint, connection) = connect()?;
    (0..).try_for_each(|number| {
        let message = connection.recv().wait()?.context("the sender closed")?;
        ensure!(message.payload() == block(number), "a message was changed");
        Progress::BlockArrived(now()).report()
    })
}
