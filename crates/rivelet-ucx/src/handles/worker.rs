use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::message::ClaimSource;
use super::target::lend;
use super::{
    Claim, Driver, Endpoint, EndpointOptions, Listener, Message, Received, Request, Target,
};
use crate::engine::{Engine, MessageFilter, Owner, WaitKey};
use crate::worker::Destination;
use crate::{Context, Error, Worker, WorkerAddress};

/// A UCX worker that drives itself: whoever waits for one of its [`Request`]s polls it, and a
/// background thread does when nobody has for a millisecond.
///
/// Dropping it cancels its receives, probes and flushes. Its endpoints and listeners go on working.
#[derive(Debug)]
pub struct AsyncWorker {
    pub(crate) driver: Driver,
    pub(crate) on_progress: WaitKey,
    pub(crate) on_message: WaitKey,
}

/// Settings for an [`AsyncWorker`].
#[derive(Clone, Debug)]
pub struct AsyncWorkerBuilder {
    ids: RangeInclusive<u16>,
    client_id: u64,
    spin: Duration,
    queue_limit: usize,
}

impl AsyncWorkerBuilder {
    /// The ids of the active messages that the worker takes. By default it takes none.
    #[must_use]
    pub fn message_ids(self, ids: RangeInclusive<u16>) -> Self {
        Self { ids, ..self }
    }

    /// What [`EndpointOptions::send_client_id`] shows to a listener. 0, the default, means none.
    #[must_use]
    pub fn client_id(self, client_id: u64) -> Self {
        Self { client_id, ..self }
    }

    /// How long a waiter polls before it sleeps. The default is 50 µs.
    #[must_use]
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// How many unread bytes one stream, or all active messages together, may have. The default is
    /// 64 MiB. At the limit the whole worker pauses, which slows every sender, until some are read.
    #[must_use]
    pub fn queue_limit(self, bytes: usize) -> Self {
        Self {
            queue_limit: bytes.max(1),
            ..self
        }
    }

    /// Makes the worker, and starts its thread.
    ///
    /// # Errors
    ///
    /// UCX cannot make a worker, or the system refuses a thread or a descriptor.
    pub fn build(&self, context: &Context) -> Result<AsyncWorker, Error> {
        self.build_filtered(context, None)
    }

    pub(crate) fn build_filtered(
        &self,
        context: &Context,
        filter: Option<MessageFilter>,
    ) -> Result<AsyncWorker, Error> {
        let worker = Worker::with_client_id(context, self.ids.clone(), self.client_id)?;
        let engine = Engine::new(worker, self.queue_limit, filter)?;
        let (on_progress, on_message) = (engine.on_progress, engine.messages.wait_key());
        let driver = Driver::spawn("rivelet-ucx", engine, self.spin)
            .map_err(|error| Error::system("start a worker's thread", error))?;
        Ok(AsyncWorker {
            driver,
            on_progress,
            on_message,
        })
    }
}

impl AsyncWorker {
    /// A worker with the default settings.
    ///
    /// # Errors
    ///
    /// As [`AsyncWorkerBuilder::build`].
    pub fn new(context: &Context) -> Result<Self, Error> {
        Self::builder().build(context)
    }

    /// A builder with the default settings.
    pub fn builder() -> AsyncWorkerBuilder {
        AsyncWorkerBuilder {
            ids: RangeInclusive::new(1, 0),
            client_id: 0,
            spin: Driver::DEFAULT_SPIN,
            queue_limit: 64 << 20,
        }
    }

    /// What a peer needs to [`connect`](Self::connect) to this worker.
    ///
    /// # Errors
    ///
    /// UCX cannot pack it.
    pub fn address(&self) -> Result<WorkerAddress, Error> {
        self.driver.with(|engine| engine.worker.address())?
    }

    /// The longest header of an active message.
    pub fn max_header(&self) -> usize {
        self.driver
            .peek(|engine| engine.worker.max_header())
            .unwrap_or(0)
    }

    /// Makes an endpoint to another worker. When two workers connect to each other, the first
    /// endpoint of each is one connection, the second of each another, and so on.
    ///
    /// # Errors
    ///
    /// [`Error::Version`] if the peer runs another release of UCX, or UCX's own, as when no
    /// transport reaches it.
    pub fn connect<T: Send + Sync + 'static>(
        &self,
        address: &WorkerAddress,
        options: EndpointOptions<T>,
    ) -> Result<Endpoint<T>, Error> {
        Endpoint::open(&self.driver, Destination::Worker(address), options)
    }

    /// Makes an endpoint to a [`Listener`]. It can be used at once. [`Endpoint::flush`] waits until
    /// the listener has answered, and fails if the answer is no.
    ///
    /// No versions are exchanged this way, so the caller must know that the peer runs this release
    /// of UCX.
    ///
    /// # Errors
    ///
    /// UCX cannot begin to connect. A later failure reaches the endpoint's operations.
    pub fn dial<T: Send + Sync + 'static>(
        &self,
        address: SocketAddr,
        options: EndpointOptions<T>,
    ) -> Result<Endpoint<T>, Error> {
        Endpoint::open(
            &self.driver,
            Destination::Listener(&address.into()),
            options,
        )
    }

    /// Listens on `address`, which must be on one of the context's devices. Port 0 picks one.
    ///
    /// UCX trusts what it is sent, so listen only where every caller is trusted.
    ///
    /// # Errors
    ///
    /// The address is taken, or is on none of the context's devices.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener, Error> {
        Listener::open(&self.driver, address)
    }

    /// Receives the first message, from any peer, whose tag equals `tag` in the bits of `mask`.
    /// One that is longer than `buffer` is lost, with [`Error::BufferSize`]: to learn the size
    /// first, use [`Self::claim_tagged`].
    ///
    /// Dropping the request cancels it, and loses a message that it has already matched. To lose
    /// nothing, use its [`canceller`](Request::canceller) and wait for the result.
    pub fn recv_tagged<B: Target>(&self, tag: u64, mask: u64, buffer: B) -> Request<Received<B>> {
        let (views, mut take_back) = lend(buffer);
        Request::start(
            &self.driver,
            Owner::Worker,
            |worker, token| worker.receive_tagged(tag, mask, views, token),
            move |outcome| Received {
                buffer: take_back(),
                size: outcome.len,
                tag: Some(outcome.word),
            },
        )
    }

    /// Waits for a message that [`Self::recv_tagged`] would match, and gives its tag and size. The
    /// message stays where it is. To look without waiting, use a timeout of zero.
    pub fn probe_tagged(&self, tag: u64, mask: u64) -> Request<(u64, usize)> {
        Request::watch(&self.driver, self.on_progress, move |engine| {
            Ok(engine
                .worker
                .peek_tagged(tag, mask)?
                .map(|found| (found.word, found.len)))
        })
    }

    /// Like [`Self::probe_tagged`], but takes the message, so that no other receive can match it.
    /// Dropping the request loses nothing.
    pub fn claim_tagged(&self, tag: u64, mask: u64) -> Request<Claim> {
        let driver = self.driver.clone();
        Request::watch(&self.driver, self.on_progress, move |engine| {
            let taken = engine.worker.take_tagged(tag, mask)?;
            Ok(taken.map(|(found, message)| {
                Claim::new(
                    &driver,
                    ClaimSource::Tagged {
                        message,
                        tag: found.word,
                    },
                    found.len,
                )
            }))
        })
    }

    /// Receives the next active message, from any peer. Messages can overtake each other. Dropping
    /// the request loses nothing.
    pub fn recv_message(&self) -> Request<Message> {
        let driver = self.driver.clone();
        Request::in_turn(&self.driver, self.on_message, move |engine| {
            Ok(engine
                .messages
                .pop()
                .map(|queued| Message::new(&driver, queued)))
        })
    }

    /// Makes the puts, gets and atomic operations that were started before this call take effect
    /// on each peer before those that are started after it. It waits for none of them.
    ///
    /// # Errors
    ///
    /// UCX's.
    pub fn fence(&self) -> Result<(), Error> {
        self.driver.with(|engine| engine.worker.fence())?
    }

    /// Does [`Endpoint::flush`] for every endpoint. It fails if an implicit operation has failed
    /// since the last flush of the worker.
    pub fn flush(&self) -> Request<()> {
        let wait_key = self
            .driver
            .with(|engine| engine.start_flush(None))
            .unwrap_or(WaitKey::NONE);
        Request::for_result(&self.driver, wait_key, |engine, _| {
            engine.take_implicit_failure()
        })
    }
}

impl Drop for AsyncWorker {
    fn drop(&mut self) {
        self.driver.with_if_usable(Engine::cancel_worker_waits);
    }
}
