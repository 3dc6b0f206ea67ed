use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;
use std::{fmt, mem};

use rivelet_core::drive::{Operation, Signal, Wait, after_unlock};
use rivelet_core::fork::Inherited;

use super::Driver;
use crate::engine::{Engine, Owner, Topic};
use crate::worker::{Outcome, Started};
use crate::{Error, Status, Worker};

/// An operation that is under way. Await it on any executor, [`wait`](Self::wait) for it, or give
/// it a [callback](Self::on_complete).
///
/// The worker owns the operation's buffers, so dropping or leaking this is always safe. Unless the
/// call that made it says otherwise, a dropped operation still goes on.
///
/// # Errors
///
/// A call that makes a request never fails itself. The request does: at once, for an argument or a
/// limit, or if the context was built without what it needs; and later with [`Error::Ucx`], if the
/// peer fails, the endpoint is closed by force or the request is cancelled.
#[must_use = "await this, or call `wait` or `on_complete`, to learn whether it succeeded"]
pub struct Request<T> {
    wait: Wait<Task<T>>,
    canceller: Canceller,
}

/// Cancels a [`Request`] from any thread, even once that has been given a callback.
#[derive(Clone, Debug)]
pub struct Canceller {
    driver: Driver,
    topic: Topic,
}

type Attempt<T> = Box<dyn FnMut(&mut Engine) -> Result<Option<T>, Error> + Send>;

/// It may hold handles, so it is never dropped under the lock.
struct Task<T> {
    topic: Topic,
    /// Whether the topic is this task's own, and not that of a queue.
    owns_topic: bool,
    takes_turns: bool,
    attempt: Attempt<T>,
    is_finished: bool,
}

impl<T> Task<T> {
    fn try_finish(&mut self, engine: &mut Engine) -> Option<Result<T, Error>> {
        let result = if engine.board.is_open(self.topic) {
            (self.attempt)(engine).transpose()?
        } else {
            Err(Status::CANCELED.into_error("finish"))
        };
        self.release(engine);
        self.is_finished = true;
        Some(result)
    }

    fn release(&self, engine: &mut Engine) {
        if self.owns_topic {
            engine.cancel(self.topic);
            engine.board.close(self.topic);
        }
    }
}

impl<T> Operation for Task<T> {
    type Source = Engine;
    type Handle = Driver;
    type Output = Result<T, Error>;

    const STARTS_AT_ONCE: bool = true;

    fn takes_turns(&self) -> bool {
        self.takes_turns
    }

    fn attempt(&mut self, _: &Driver, engine: &mut Engine) -> Option<Self::Output> {
        self.try_finish(engine)
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.board.signal(self.topic)
    }

    fn cancel(&mut self, _: &Driver, engine: &mut Engine) {
        self.release(engine);
    }

    fn fail(&mut self, error: Inherited) -> Self::Output {
        Err(error.into())
    }
}

impl<T: Send + 'static> Request<T> {
    fn new(driver: &Driver, topic: Topic, owns_topic: bool, attempt: Attempt<T>) -> Self {
        let task = Task {
            topic,
            owns_topic,
            takes_turns: false,
            attempt,
            is_finished: false,
        };
        Self {
            wait: Wait::new(driver.clone(), task),
            canceller: Canceller {
                driver: driver.clone(),
                topic,
            },
        }
    }

    /// Tries `attempt` whenever `topic` is notified. It starts nothing, so a drop loses nothing.
    pub(crate) fn watch(
        driver: &Driver,
        topic: Topic,
        attempt: impl FnMut(&mut Engine) -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        Self::new(driver, topic, false, Box::new(attempt))
    }

    /// Like [`Self::watch`], for a queue. Those that wait for one are served in order.
    pub(crate) fn queue(
        driver: &Driver,
        topic: Topic,
        attempt: impl FnMut(&mut Engine) -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        let mut request = Self::watch(driver, topic, attempt);
        request.wait.operation_mut().takes_turns = true;
        request
    }

    /// Like [`Self::watch`], for a topic that ends with this request.
    pub(super) fn own(
        driver: &Driver,
        topic: Topic,
        attempt: impl FnMut(&mut Engine) -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        Self::new(driver, topic, true, Box::new(attempt))
    }

    /// Waits for the request that was started on `topic`. `finish` is called at most once.
    pub(super) fn of(
        driver: &Driver,
        topic: Topic,
        mut finish: impl FnMut(&mut Engine, Outcome) -> Result<T, Error> + Send + 'static,
    ) -> Self {
        Self::own(driver, topic, move |engine| {
            let outcome = engine.board.take_result(topic).transpose()?;
            outcome.map(|outcome| finish(engine, outcome)).transpose()
        })
    }

    /// Starts a request, and makes its output with `finish`.
    pub(crate) fn start(
        driver: &Driver,
        owner: Owner,
        post: impl FnOnce(&mut Worker, u64) -> Result<Started, Error>,
        mut finish: impl FnMut(Outcome) -> T + Send + 'static,
    ) -> Self {
        let topic = driver
            .with(|engine| engine.start(owner, post))
            .unwrap_or(Topic::NONE);
        Self::of(driver, topic, move |_, outcome| Ok(finish(outcome)))
    }

    /// Blocks this thread until it is done.
    ///
    /// # Errors
    ///
    /// The operation's.
    pub fn wait(self) -> Result<T, Error> {
        self.wait.wait()
    }

    /// Blocks this thread for at most `timeout`, which may be zero. After `None` it is still under way.
    ///
    /// # Panics
    ///
    /// If it has already given its result.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T, Error>> {
        self.wait.wait_timeout(timeout)
    }

    /// Has `callback` called once with the result, never from inside this call.
    ///
    /// It runs on whichever thread is driving the worker, outside UCX and with no lock held. It may
    /// start operations, but must not block. Its panic is reported as usual, and goes no further.
    ///
    /// # Panics
    ///
    /// If it has already given its result.
    pub fn on_complete(mut self, callback: impl FnOnce(Result<T, Error>) + Send + 'static) {
        let Canceller { driver, topic } = self.canceller.clone();
        let spent = Task {
            topic,
            owns_topic: false,
            takes_turns: false,
            attempt: Box::new(|_| Ok(None)),
            is_finished: true,
        };
        let task = mem::replace(self.wait.operation_mut(), spent);
        assert!(
            !task.is_finished,
            "a request was given a callback after it finished"
        );
        if let Err(error) = driver.peek(|_| ()) {
            return callback(Err(error.into()));
        }
        // The driver goes along, so that the worker lives until the callback has run.
        let mut pending = Some((task, callback, driver));
        let try_finish = move |engine: &mut Engine| {
            let Some(result) = pending
                .as_mut()
                .and_then(|(task, ..)| task.try_finish(engine))
            else {
                return false;
            };
            let finished = pending.take();
            after_unlock(move || {
                if let Some((_task, callback, _driver)) = finished {
                    callback(result);
                }
            });
            true
        };
        self.canceller
            .driver
            .tidy(|engine| engine.board.add_callback(topic, Box::new(try_finish)));
    }

    /// A way to cancel this request and still learn how it ended.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }
}

impl Canceller {
    /// Makes a tagged receive that no message has matched yet fail with [`Status::CANCELED`].
    /// UCX can cancel nothing else, so any other request goes on.
    pub fn cancel(&self) {
        self.driver.tidy(|engine| engine.cancel(self.topic));
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.wait).poll(cx)
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}
