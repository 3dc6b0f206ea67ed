//! Taking RDMA connections.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rivelet_core::Pool;

use super::POOL_SIZE;
use super::serving::accept;
use crate::Error;
use crate::link::{Candidate, Listening};

pub(crate) fn listen(address: SocketAddr) -> Result<Box<dyn Listening>, Error> {
    Ok(Box::new(Listener {
        requests: rivelet_verbs::Listener::bind(address)?,
        pool: Pool::new(POOL_SIZE),
    }))
}

struct Listener {
    requests: rivelet_verbs::Listener,
    /// Its connections share this, so that idle buffers do not grow with their number.
    pool: Pool,
}

impl Listening for Listener {
    fn fd(&self) -> BorrowedFd<'_> {
        self.requests.as_fd()
    }

    fn local_addr(&self) -> SocketAddr {
        self.requests.local_addr()
    }

    fn next(&mut self) -> Result<Option<(SocketAddr, Candidate)>, Error> {
        let Some(request) = self.requests.next_request(Duration::ZERO)? else {
            return Ok(None);
        };
        let pool = self.pool.clone();
        Ok(Some((
            request.peer_addr(),
            Box::new(|settings| accept(request, settings, pool)),
        )))
    }
}
