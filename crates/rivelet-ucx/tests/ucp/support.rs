use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_ucx::{
    AsyncWorker, AsyncWorkerBuilder, Context, ContextBuilder, Endpoint, EndpointOptions, Error,
    ErrorHandling, Request, Version,
};
use rivelet_ucx::{Buffer, Frozen};

pub(crate) const ID: u16 = 9;
pub(crate) const EXACT: u64 = u64::MAX;
/// Only a test that has failed waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Where rendezvous begins, in every context of these tests.
pub(crate) const THRESHOLD: usize = 32 << 10;
pub(crate) const LONG: usize = 300_007;
/// Short, one segment, several segments, and both sides of the threshold.
pub(crate) const SIZES: [usize; 7] = [0, 1, 1000, 20_000, THRESHOLD - 1, THRESHOLD + 1, LONG];

pub(crate) fn with_everything(builder: ContextBuilder) -> Context {
    // UCX's log then shows beside a test that fails.
    let _ = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_test_writer()
        .try_init();
    // SAFETY: the threshold is far above the size of an inline buffer.
    let builder = unsafe { builder.set("RNDV_THRESH", &THRESHOLD.to_string()) };
    let builder = builder.tags().streams();
    // SAFETY: the only peers are these tests' own workers, which keep to the keys that they are given.
    unsafe { builder.remote_memory() }.build().unwrap()
}

pub(crate) fn shared_memory() -> Context {
    with_everything(Context::builder().transports("posix,cma"))
}

pub(crate) fn tcp() -> Context {
    with_everything(Context::builder().tcp("lo"))
}

pub(crate) fn mixed() -> Context {
    with_everything(Context::builder().tcp("lo").transports("tcp,posix,cma"))
}

pub(crate) fn worker() -> AsyncWorkerBuilder {
    AsyncWorker::builder().message_ids(ID..=ID)
}

pub(crate) fn has_atomics_with_error_handling() -> bool {
    let version = Version::current().to_string();
    version.split('.').nth(1).unwrap().parse::<u8>().unwrap() < 16
}

/// Two workers, and the two ends of a connection between them.
pub(crate) struct Pair {
    /// That of `far`.
    pub(crate) context: Context,
    pub(crate) near: AsyncWorker,
    pub(crate) far: AsyncWorker,
    pub(crate) to_far: Endpoint,
    pub(crate) to_near: Endpoint,
}

impl Pair {
    pub(crate) fn new(context: impl Fn() -> Context) -> Self {
        Self::with(context, &worker(), &EndpointOptions::new())
    }

    pub(crate) fn with(
        context: impl Fn() -> Context,
        builder: &AsyncWorkerBuilder,
        options: &EndpointOptions,
    ) -> Self {
        let (near, context) = (builder.build(&context()).unwrap(), context());
        let far = builder.build(&context).unwrap();
        let to_far = near
            .connect(&far.address().unwrap(), options.clone())
            .unwrap();
        let to_near = far
            .connect(&near.address().unwrap(), options.clone())
            .unwrap();
        greet(&to_far, &to_near);
        Self {
            context,
            near,
            far,
            to_far,
            to_near,
        }
    }

    /// With peer error handling, if this UCX has atomic operations together with that.
    pub(crate) fn for_atomics(context: fn() -> Context) -> Self {
        let mode = if has_atomics_with_error_handling() {
            ErrorHandling::Peer
        } else {
            ErrorHandling::None
        };
        Self::with(
            context,
            &worker(),
            &EndpointOptions::new().error_handling(mode),
        )
    }

    pub(crate) fn each() -> impl Iterator<Item = Self> {
        [shared_memory, tcp].into_iter().map(Self::new)
    }
}

/// Proves that two endpoints are the ends of one connection.
pub(crate) fn greet<T, U>(one: &Endpoint<T>, other: &Endpoint<U>) {
    one.send_stream("hello").done();
    assert_eq!(
        other.recv_stream_all(vec![0; 5]).done().into_bytes(),
        b"hello"
    );
    other.send_stream("again").done();
    assert_eq!(
        one.recv_stream_all(vec![0; 5]).done().into_bytes(),
        b"again"
    );
}

/// Waits for a request, but not for ever.
pub(crate) trait Finish<T> {
    fn ended(self) -> Result<T, Error>;
    fn done(self) -> T;
    fn error(self) -> Error;
    /// Asserts that it has not ended.
    fn pending(self) -> Self;
}

impl<T: Debug + Send + 'static> Finish<T> for Request<T> {
    #[track_caller]
    fn ended(mut self) -> Result<T, Error> {
        self.wait_timeout(PATIENCE)
            .expect("the request never ended")
    }

    #[track_caller]
    fn done(self) -> T {
        self.ended().unwrap()
    }

    #[track_caller]
    fn error(self) -> Error {
        self.ended().unwrap_err()
    }

    #[track_caller]
    fn pending(mut self) -> Self {
        let result = self.wait_timeout(Duration::from_millis(2));
        assert!(result.is_none(), "{result:?}");
        self
    }
}

#[track_caller]
pub(crate) fn until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done() {
        assert!(Instant::now() < deadline, "no progress");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// Tells how many of the buffers that it made are still alive.
#[derive(Default)]
pub(crate) struct Ledger(Arc<()>);

struct Counted(
    Vec<u8>,
    #[expect(dead_code, reason = "it is counted")] Arc<()>,
);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Counted {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Ledger {
    pub(crate) fn source(&self, len: usize) -> Buffer {
        Frozen::from_owner(Counted(pattern(len), self.0.clone()))
            .try_into()
            .unwrap()
    }

    pub(crate) fn target(&self, len: usize) -> rivelet_ucx::Piece {
        rivelet_ucx::Region::new(Counted(vec![0; len], self.0.clone())).into_piece()
    }

    pub(crate) fn alive(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
