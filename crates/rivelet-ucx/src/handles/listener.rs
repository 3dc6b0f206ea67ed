use std::net::SocketAddr;

use super::{Driver, Endpoint, EndpointOptions, Request};
use crate::Error;
use crate::engine::{Engine, WaitKey};
use crate::worker::{ConnRequest, Destination, ListenerId};

/// A port that peers can [`dial`](crate::AsyncWorker::dial).
///
/// Dropping it closes the port and rejects every unanswered request. Endpoints stay open.
#[derive(Debug)]
pub struct Listener {
    driver: Driver,
    id: ListenerId,
    token: usize,
    wait_key: WaitKey,
    address: SocketAddr,
}

impl Listener {
    pub(super) fn open(driver: &Driver, address: SocketAddr) -> Result<Self, Error> {
        driver.with(|engine| {
            let token = engine.listeners.vacant_key();
            let (id, address) = engine.worker.listen(address, token as u64)?;
            let wait_key = engine.waiters.open();
            engine.listeners.insert(wait_key);
            Ok(Self {
                driver: driver.clone(),
                id,
                token,
                wait_key,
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
        Request::in_turn(&self.driver, self.wait_key, move |engine| {
            let conn_request = engine.worker.next_conn_request(id)?;
            Ok(conn_request.map(|conn_request| ConnectionRequest {
                driver: driver.clone(),
                conn_request,
            }))
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        reject_then_poll(&self.driver, |engine| {
            engine.worker.stop_listening(self.id);
            engine.listeners.remove(self.token);
            engine.waiters.close(self.wait_key);
        });
    }
}

/// A peer that has dialled a [`Listener`]. Dropping it rejects the peer.
#[derive(Debug)]
pub struct ConnectionRequest {
    driver: Driver,
    conn_request: ConnRequest,
}

impl ConnectionRequest {
    /// Where the peer dialled from, if the transport tells.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.conn_request.address
    }

    /// The peer's client id, if it [sent one](EndpointOptions::send_client_id).
    pub fn client_id(&self) -> Option<u64> {
        self.conn_request.client_id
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
        Endpoint::open(
            &self.driver,
            Destination::ConnRequest(&self.conn_request),
            options,
        )
    }

    /// Makes the peer's endpoint fail with [`Status::REJECTED`](crate::Status::REJECTED).
    pub fn reject(self) {}
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        reject_then_poll(&self.driver, |engine| {
            engine.worker.reject(&self.conn_request)
        });
    }
}

/// Rejecting closes a socket, and can leave an event for its descriptor queued in the worker. Unless a
/// poll discards that at once, UCX gives it to the next socket with that number, and hangs or crashes.
fn reject_then_poll(driver: &Driver, reject: impl FnOnce(&mut Engine)) {
    // `try_now` polls between two attempts. The first rejects, and the second ends the call.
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
