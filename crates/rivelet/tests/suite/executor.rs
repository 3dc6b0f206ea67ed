//! How the tests wait: by blocking, or on the executor that the environment names.

use std::sync::LazyLock;

use rivelet::{Memory, future};
use tokio::runtime::Runtime;

pub(crate) const VARIABLE: &str = "RIVELET_SUITE_EXECUTOR";
pub(crate) const NAMES: [&str; 2] = ["futures", "tokio-threads"];

enum Executor {
    Blocking,
    Futures,
    TokioThreads(Runtime),
}

static CHOSEN: LazyLock<Executor> = LazyLock::new(|| match std::env::var(VARIABLE).as_deref() {
    Err(_) => Executor::Blocking,
    Ok("futures") => Executor::Futures,
    Ok("tokio-threads") => Executor::TokioThreads(Runtime::new().unwrap()),
    Ok(other) => panic!("{VARIABLE} is {other}, and not one of {NAMES:?}"),
});

pub(crate) fn block_on<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    match &*CHOSEN {
        Executor::TokioThreads(runtime) => runtime.block_on(runtime.spawn(future)).unwrap(),
        Executor::Blocking | Executor::Futures => futures_executor::block_on(future),
    }
}

pub(crate) trait Resolve: Future {
    /// Calls `wait`, or runs the future on the chosen executor.
    fn resolve(self) -> Self::Output;
}

macro_rules! resolve {
    ($($name:ident$(<$memory:ident>)?),*) => {$(
        impl$(<$memory: Memory>)? Resolve for future::$name$(<$memory>)? {
            fn resolve(self) -> Self::Output {
                match *CHOSEN {
                    Executor::Blocking => self.wait(),
                    _ => block_on(self),
                }
            }
        }
    )*};
}

resolve!(
    Accept,
    Close,
    Closed,
    Connect,
    Ended,
    Flush,
    Ping,
    Pull,
    Reclaim<M>,
    Recv,
    RecvAny,
    Release,
    SendMessage,
    Shutdown,
    Transfer<M>
);
