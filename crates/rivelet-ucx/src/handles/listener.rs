use std::net::SocketAddr;

use super::{Driver, Endpoint, EndpointOptions, Request};
use crate::Error;
use crate::engine::{Engine, Topic};
use crate::worker::{Caller, ListenerId, Peer};

/// A port that peers can [`dial`](crate::AsyncWorker::dial).
///
/// Dropping it closes the port and rejects every unanswered request. Endpoints stay open.
#[derive(Debug)]
pub struct Listener {
    driver: Driver,
    id: ListenerId,
    token: usize,
    topic: Topic,
    address: SocketAddr,
}

impl Listener {
    pub(super) fn open(driver: &Driver, address: SocketAddr) -> Result<Self, Error> {
        driver.with(|engine| {
            let token = engine.listeners.vacant_key();
            let (id, address) = engine.worker.listen(address, token as u64)?;
            let topic = engine.board.open();
            engine.listeners.insert(topic);
            Ok(Self {
                driver: driver.clone(),
                id,
                token,
                topic,
                address,
            })
        })?
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next caller. Up to 1,024 can be waiting, and more are rejected. Dropping the
    /// request loses nothing.
    pub fn next_request(&self) -> Request<ConnectionRequest> {
        let (driver, id) = (self.driver.clone(), self.id);
        Request::queue(&self.driver, self.topic, move |engine| {
            let caller = engine.worker.next_caller(id)?;
            Ok(caller.map(|caller| ConnectionRequest {
                driver: driver.clone(),
                caller,
            }))
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        reject_then_poll(&self.driver, |engine| {
            engine.worker.stop_listening(self.id);
            engine.listeners.remove(self.token);
            engine.board.close(self.topic);
        });
    }
}

/// A peer that has dialled a [`Listener`]. Dropping it rejects the peer.
#[derive(Debug)]
pub struct ConnectionRequest {
    driver: Driver,
    caller: Caller,
}

impl ConnectionRequest {
    /// Where the peer dialled from, if the transport tells.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.caller.address
    }

    /// The peer's client id, if it [sent one](EndpointOptions::send_client_id).
    pub fn client_id(&self) -> Option<u64> {
        self.caller.client_id
    }

    /// Makes an endpoint to the peer, on the listener's worker.
    ///
    /// # Errors
    ///
    /// UCX's, as when the caller chose another [`ErrorHandling`](crate::ErrorHandling).
    pub fn accept<T: Send + Sync + 'static>(
        self,
        options: EndpointOptions<T>,
    ) -> Result<Endpoint<T>, Error> {
        Endpoint::open(&self.driver, Peer::Caller(&self.caller), options)
    }

    /// Makes the peer's endpoint fail with [`Status::REJECTED`](crate::Status::REJECTED).
    pub fn reject(self) {}
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        reject_then_poll(&self.driver, |engine| engine.worker.reject(&self.caller));
    }
}

/// Rejecting closes a socket, and can leave an event for its descriptor queued in the worker. Unless a
/// poll discards that at once, UCX gives it to the next socket with that number, and hangs or crashes.
fn reject_then_poll(driver: &Driver, reject: impl FnOnce(&mut Engine)) {
    let mut reject = Some(reject);
    // A forked child has nothing to reject.
    let _ = driver.try_now(
        |_| None,
        |engine| match reject.take() {
            Some(reject) => {
                reject(engine);
                None
            }
            None => Some(()),
        },
    );
}
