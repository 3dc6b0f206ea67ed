//! Runs an adapter's tests on each link that needs no device, and on both of tokio's runtimes.

#[path = "../../../rivelet/examples/common/mod.rs"]
mod common;

use std::process::ExitCode;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use rivelet::{Builder, Endpoint, Listener, Transport};
use tokio::runtime;

pub(crate) use self::common::ServerProcess;

/// Far longer than anything should take. Only a hang reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// For a server that restarts. An address of its own keeps other tests from taking the port in between.
pub(crate) const OWN_HOST: &str = "127.0.0.98:0";

pub(crate) type Test = (&'static str, fn(Link) -> LocalBoxFuture<'static, ()>);

macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        &[$((stringify!($name), |link| Box::pin($name(link)))),*]
    };
}
pub(crate) use tests;

#[derive(Clone, Copy)]
pub(crate) struct Link(pub(crate) Transport);

impl Link {
    pub(crate) fn builder(self) -> Builder {
        Endpoint::builder().transports([self.0])
    }

    pub(crate) fn endpoint(self) -> Endpoint {
        self.builder().build().unwrap()
    }

    pub(crate) fn server_process(self, at: &str) -> ServerProcess {
        ServerProcess::start(at, &[("RIVELET_TRANSPORTS", self.0.name())]).unwrap()
    }
}

/// Bytes that differ with the position.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// In a [`ServerProcess`] it calls `spawn_server` in place of the tests.
pub(crate) fn run(tests: &[Test], spawn_server: fn(Listener)) -> ExitCode {
    if let Some(at) = common::serve_at() {
        let runtime = runtime::Runtime::new().unwrap();
        let endpoint = Endpoint::builder().from_env().unwrap().build().unwrap();
        let listener = endpoint.listen(at).unwrap();
        runtime.block_on(async { spawn_server(listener.clone()) });
        common::announce_and_wait(listener.address()).unwrap();
        return ExitCode::SUCCESS;
    }
    let runtimes = [
        (
            "one-thread",
            runtime::Builder::new_current_thread as fn() -> _,
        ),
        ("threads", runtime::Builder::new_multi_thread),
    ];
    let mut trials = Vec::new();
    for transport in [
        Transport::Shm,
        Transport::Tcp,
        Transport::Ucx,
        Transport::Rudp,
    ] {
        let skip = transport == Transport::Ucx && !cfg!(feature = "ucx");
        let kind = if skip {
            "SKIPPED: its feature is off"
        } else {
            ""
        };
        for (flavour, builder) in runtimes {
            trials.extend(tests.iter().map(|&(name, test)| {
                let trial = Trial::test(format!("{transport}::{flavour}::{name}"), move || {
                    let timed =
                        async { tokio::time::timeout(PATIENCE, test(Link(transport))).await };
                    Ok(builder().enable_all().build()?.block_on(timed)?)
                });
                trial.with_kind(kind).with_ignored_flag(skip)
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
