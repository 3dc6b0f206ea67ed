use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;
use std::{fmt, mem};

use rivelet_core::drive::{Operation, Signal, Unusable, Wait, after_unlock};

use super::Driver;
use crate::engine::{Engine, Owner, WaitKey};
use crate::worker::{Outcome, PostedRequest};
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
    wait_key: WaitKey,
}

type Attempt<T> = Box<dyn FnMut(&mut Engine) -> Result<Option<T>, Error> + Send>;

/// How a task uses its wait queue.
#[derive(Clone, Copy, PartialEq)]
enum WaitMode {
    /// The queue is shared, and each of its waiters is tried at every notification.
    Broadcast,
    /// The queue is shared, and its waiters compete for items, first in, first out.
    Fifo,
    /// The queue is for this task's request alone, and is closed when the task ends.
    Exclusive,
}

/// The operation behind a [`Request`]. Its `attempt` may own handles whose destructors take the
/// driver's lock, so it is never dropped under that lock.
struct Task<T> {
    wait_key: WaitKey,
    mode: WaitMode,
    attempt: Attempt<T>,
    is_finished: bool,
}

impl<T> Task<T> {
    fn try_finish(&mut self, engine: &mut Engine) -> Option<Result<T, Error>> {
        let result = if engine.waiters.is_open(self.wait_key) {
            match (self.attempt)(engine) {
                Ok(None) => return None,
                Ok(Some(output)) => Ok(output),
                Err(error) => Err(error),
            }
        } else {
            Err(Status::CANCELED.into_error("finish"))
        };
        self.release(engine);
        self.is_finished = true;
        Some(result)
    }

    fn release(&self, engine: &mut Engine) {
        if self.mode == WaitMode::Exclusive {
            engine.cancel(self.wait_key);
            engine.waiters.close(self.wait_key);
        }
    }
}

impl<T> Operation for Task<T> {
    type Source = Engine;
    type Handle = Driver;
    type Output = Result<T, Error>;

    const STARTS_AT_ONCE: bool = true;

    fn takes_turns(&self) -> bool {
        self.mode == WaitMode::Fifo
    }

    fn attempt(&mut self, _: &Driver, engine: &mut Engine) -> Option<Self::Output> {
        self.try_finish(engine)
    }

    fn signal<'a>(&self, _: &Driver, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        engine.waiters.signal(self.wait_key)
    }

    fn cancel(&mut self, _: &Driver, engine: &mut Engine) {
        self.release(engine);
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}

impl<T: Send + 'static> Request<T> {
    fn new(driver: &Driver, wait_key: WaitKey, mode: WaitMode, attempt: Attempt<T>) -> Self {
        let task = Task {
            wait_key,
            mode,
            attempt,
            is_finished: false,
        };
        Self {
            wait: Wait::new(driver.clone(), task),
            canceller: Canceller {
                driver: driver.clone(),
                wait_key,
            },
        }
    }

    /// Tries `attempt` whenever `wait_key` is notified. It starts nothing, so a drop loses nothing.
    pub(crate) fn watch(
        driver: &Driver,
        wait_key: WaitKey,
        attempt: impl FnMut(&mut Engine) -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        Self::new(driver, wait_key, WaitMode::Broadcast, Box::new(attempt))
    }

    /// Like [`Self::watch`], for an `attempt` that takes an item. Such waiters are served in order.
    pub(crate) fn in_turn(
        driver: &Driver,
        wait_key: WaitKey,
        attempt: impl FnMut(&mut Engine) -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        Self::new(driver, wait_key, WaitMode::Fifo, Box::new(attempt))
    }

    /// Like [`Self::watch`], for a wait queue that is closed when this request ends.
    pub(super) fn exclusive(
        driver: &Driver,
        wait_key: WaitKey,
        attempt: impl FnMut(&mut Engine) -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        Self::new(driver, wait_key, WaitMode::Exclusive, Box::new(attempt))
    }

    /// Waits for the request that was started on `wait_key`. `finish` is called at most once.
    pub(super) fn for_result(
        driver: &Driver,
        wait_key: WaitKey,
        mut finish: impl FnMut(&mut Engine, Outcome) -> Result<T, Error> + Send + 'static,
    ) -> Self {
        Self::exclusive(driver, wait_key, move |engine| {
            let Some(result) = engine.waiters.take_result(wait_key) else {
                return Ok(None);
            };
            finish(engine, result?).map(Some)
        })
    }

    /// Starts a request, and makes its output with `finish`.
    pub(crate) fn start(
        driver: &Driver,
        owner: Owner,
        post: impl FnOnce(&mut Worker, u64) -> Result<PostedRequest, Error>,
        mut finish: impl FnMut(Outcome) -> T + Send + 'static,
    ) -> Self {
        let wait_key = driver
            .with(|engine| engine.start(owner, post))
            .unwrap_or(WaitKey::NONE);
        Self::for_result(driver, wait_key, move |_, outcome| Ok(finish(outcome)))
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
        let Canceller { driver, wait_key } = self.canceller.clone();
        // Takes the task's place, so that dropping `self` cancels nothing.
        let placeholder = Task {
            wait_key,
            mode: WaitMode::Broadcast,
            attempt: Box::new(|_| Ok(None)),
            is_finished: true,
        };
        let task = mem::replace(self.wait.operation_mut(), placeholder);
        assert!(
            !task.is_finished,
            "a request was given a callback after it finished"
        );
        if let Err(error) = driver.peek(|_| ()) {
            callback(Err(error.into()));
            return;
        }
        // Owning a driver keeps the worker alive until the callback has run.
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
            .with_if_usable(|engine| engine.waiters.add_callback(wait_key, Box::new(try_finish)));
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
        self.driver
            .with_if_usable(|engine| engine.cancel(self.wait_key));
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
