//! Taking RDMA connections.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rivelet_verbs::Listener;

use super::serving::accept;
use crate::Error;
use crate::link::{Candidate, Listening};

pub(crate) fn listen(address: SocketAddr) -> Result<Box<dyn Listening>, Error> {
    Ok(Box::new(Listener::bind(address)?))
}

impl Listening for Listener {
    fn fd(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }

    fn local_addr(&self) -> SocketAddr {
        self.local_addr()
    }

    fn next(&mut self) -> Result<Option<(SocketAddr, Candidate)>, Error> {
        let Some(request) = self.next_request(Duration::ZERO)? else {
            return Ok(None);
        };
        Ok(Some((
            request.peer_addr(),
            Box::new(|settings| accept(request, settings)),
        )))
    }
}
