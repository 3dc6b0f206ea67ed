use std::convert::Infallible;
use std::mem;
use std::sync::Arc;

use rivelet_core::{Buffer, Piece};

use super::{Driver, Received, RemoteMemory, Request, Target};
use crate::engine::{EndpointWaitKeys, Owner, UserData, WaitKey};
use crate::worker::{Destination, EndpointParams, PostedRequest};
use crate::{EndpointId, Error, ErrorHandling, Lane, MemoryKey, Outgoing, Worker};

/// Settings for an [`Endpoint`], and the caller's data for it.
#[derive(Clone, Debug, Default)]
pub struct EndpointOptions<T = ()> {
    params: EndpointParams,
    data: T,
}

impl EndpointOptions {
    /// Peer error handling, no flags and no data.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<T> EndpointOptions<T> {
    /// Chooses what happens when the peer fails.
    #[must_use]
    pub fn error_handling(mut self, mode: ErrorHandling) -> Self {
        self.params.error_handling = mode;
        self
    }

    /// Makes an endpoint to this same worker pair with the next such endpoint, not with itself.
    #[must_use]
    pub fn no_loopback(mut self) -> Self {
        self.params.no_loopback = true;
        self
    }

    /// When dialling, shows the worker's [client id](crate::AsyncWorkerBuilder::client_id) to the listener.
    #[must_use]
    pub fn send_client_id(mut self) -> Self {
        self.params.sends_client_id = true;
        self
    }

    /// Sets what [`Endpoint::data`] and [`Message::sender`](crate::Message::sender) give.
    pub fn data<U>(self, data: U) -> EndpointOptions<U> {
        EndpointOptions {
            params: self.params,
            data,
        }
    }
}

/// A connection to one peer, with the caller's data of type `T`.
///
/// A send starts when it is called, cannot be cancelled, and is complete when its buffers are free,
/// which may be before the peer has the data. Once the peer has failed, every operation fails.
///
/// Dropping it closes it by force: unfinished operations fail, and what they sent may or may not
/// arrive. To deliver everything, use [`Self::close`]. Where remote memory is in use, UCX is left
/// to flush it in the background, because a forced close could crash the peer.
#[derive(Debug)]
pub struct Endpoint<T = ()> {
    pub(crate) guard: EndpointGuard,
    wait_keys: EndpointWaitKeys,
    data: Arc<T>,
}

/// Closes an endpoint by force when it is dropped.
#[derive(Debug)]
pub(crate) struct EndpointGuard {
    driver: Driver,
    pub(crate) id: EndpointId,
}

impl Drop for EndpointGuard {
    fn drop(&mut self) {
        self.driver.with_if_usable(|engine| engine.abort(self.id));
    }
}

impl<T: Send + Sync + 'static> Endpoint<T> {
    pub(super) fn open(
        driver: &Driver,
        destination: Destination<'_>,
        options: EndpointOptions<T>,
    ) -> Result<Self, Error> {
        let data = Arc::new(options.data);
        let shared: UserData = data.clone();
        let (id, wait_keys) =
            driver.with(|engine| engine.open(destination, options.params, &shared))??;
        let guard = EndpointGuard {
            driver: driver.clone(),
            id,
        };
        Ok(Self {
            guard,
            wait_keys,
            data,
        })
    }
}

impl<T> Endpoint<T> {
    /// What was given to [`EndpointOptions::data`].
    pub fn data(&self) -> &T {
        &self.data
    }

    /// The lanes that UCX really chose.
    ///
    /// # Errors
    ///
    /// The endpoint has failed.
    pub fn lanes(&self) -> Result<Vec<Lane>, Error> {
        self.guard
            .driver
            .peek(|engine| engine.worker.lanes(self.guard.id))?
    }

    pub(crate) fn send(
        &self,
        post: impl FnOnce(&mut Worker, EndpointId, u64) -> Result<PostedRequest, Error>,
    ) -> Request<()> {
        let EndpointGuard { ref driver, id } = self.guard;
        Request::start(
            driver,
            Owner::Endpoint(id),
            |worker, token| post(worker, id, token),
            drop,
        )
    }

    /// Sends a tagged message. A long one is complete only once the peer has received it.
    pub fn send_tagged(&self, tag: u64, data: impl Into<Buffer>) -> Request<()> {
        let parts = [data.into()];
        self.send(|worker, id, token| worker.send_tagged(id, tag, parts, token))
    }

    /// Sends `parts`, joined, as one tagged message.
    pub fn send_tagged_vectored(&self, tag: u64, parts: Vec<Buffer>) -> Request<()> {
        self.send(|worker, id, token| worker.send_tagged(id, tag, parts, token))
    }

    /// Sends an active message.
    pub fn send_message(&self, message: Outgoing) -> Request<()> {
        self.send(|worker, id, token| worker.send_message(id, message, token))
    }

    /// Appends to the stream.
    pub fn send_stream(&self, data: impl Into<Buffer>) -> Request<()> {
        let parts = [data.into()];
        self.send(|worker, id, token| worker.send_stream(id, parts, token))
    }

    /// Appends `parts` to the stream, in order.
    pub fn send_stream_vectored(&self, parts: Vec<Buffer>) -> Request<()> {
        self.send(|worker, id, token| worker.send_stream(id, parts, token))
    }

    /// Receives as much of the stream as has arrived and fits, and waits if nothing has. Bytes that
    /// came before the peer failed or closed can still be received.
    ///
    /// It takes its bytes only as it finishes, so dropping it loses nothing. For the same reason,
    /// wait for one receive at a time, or give each a callback: those are served in order.
    pub fn recv_stream<B: Target>(&self, buffer: B) -> Request<Received<B>> {
        self.recv_at_least(1, buffer)
    }

    /// Like [`Self::recv_stream`], but waits until it can fill `buffer`, which must be no longer
    /// than the worker's [queue limit](crate::AsyncWorkerBuilder::queue_limit).
    pub fn recv_stream_all<B: Target>(&self, buffer: B) -> Request<Received<B>> {
        self.recv_at_least(usize::MAX, buffer)
    }

    fn recv_at_least<B: Target>(&self, least: usize, buffer: B) -> Request<Received<B>> {
        let (id, mut pieces) = (self.guard.id, buffer.into_pieces());
        let least = least.min(pieces.iter().map(Piece::len).sum());
        Request::in_turn(&self.guard.driver, self.wait_keys.on_bytes, move |engine| {
            let size = engine.read_stream(id, &mut pieces, least)?;
            Ok(size.map(|size| Received {
                buffer: B::from_pieces(mem::take(&mut pieces)),
                size,
                tag: None,
            }))
        })
    }

    /// Makes the memory behind `key` reachable. The key must come from this endpoint's peer.
    ///
    /// # Errors
    ///
    /// The context lacks [remote memory](crate::ContextBuilder::remote_memory), the key is of
    /// another release of UCX, or the endpoint has failed.
    pub fn unpack(&self, key: &MemoryKey) -> Result<RemoteMemory, Error> {
        RemoteMemory::unpack(&self.guard.driver, self.guard.id, key)
    }

    /// Waits until the puts, gets and atomic operations that were started before this call are
    /// complete, both here and at the peer.
    pub fn flush(&self) -> Request<()> {
        let EndpointGuard { ref driver, id } = self.guard;
        let wait_key = driver
            .with(|engine| engine.start_flush(Some(id)))
            .unwrap_or(WaitKey::NONE);
        Request::for_result(driver, wait_key, |_, _| Ok(()))
    }

    /// Waits until the endpoint has failed, and gives the reason as its error. On shared memory
    /// that is when the peer's process has ended; a peer that only drops its worker goes unnoticed.
    pub fn failure(&self) -> Request<Infallible> {
        let id = self.guard.id;
        Request::watch(
            &self.guard.driver,
            self.wait_keys.on_failure,
            move |engine| {
                engine.check_endpoint(id)?;
                Ok(None)
            },
        )
    }

    /// Waits for the endpoint's sends, flushes it and closes it. If the peer has failed or has
    /// closed first, the endpoint is closed all the same, and the result is that error.
    ///
    /// Dropping the request closes the endpoint by force.
    pub fn close(self) -> Request<()> {
        let driver = self.guard.driver.clone();
        let wait_key = driver
            .with(|engine| engine.close(self.guard.id))
            .unwrap_or(WaitKey::NONE);
        Request::for_result(&driver, wait_key, move |_, _| {
            // The request owns the guard, so that dropping the request forces the close.
            let _guard = &self.guard;
            Ok(())
        })
    }
}
