//! Many threads pass one baton between two endpoints, waiting in every way and dropping futures.
//!
//! Nothing else moves, and there are no heartbeats, so one lost wake-up stops them all for good.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use rivelet::{Connection, Endpoint, Frozen, Lease, Transport};
use rivelet_harness::noise;
use serde::{Deserialize, Serialize};
use tokio::runtime::{self, Runtime};

use crate::pair::{Pair, builder};
use crate::trial::Trial;
use crate::{Args, PATIENCE};

const CONNECTIONS: usize = 3;
const THREADS_PER_END: usize = 4;
/// With no spin every wait sleeps, and with the default most race the sleep.
const SPINS: [Duration; 2] = [Duration::ZERO, Duration::from_micros(50)];
const BATON: u16 = 1;
const LENT: usize = 20_000;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    passes: AtomicU64,
    sent: AtomicU64,
    received: AtomicU64,
    dropped: AtomicU64,
}

pub(crate) fn check(args: &Args) -> Result<()> {
    let seconds = if args.short { 2 } else { 60 };
    let threads = 2 * CONNECTIONS * THREADS_PER_END;
    println!("\n{threads} threads that pass one baton for {seconds} s");
    for &link in &args.link {
        let counts: Counts = Trial::Wakeups { seconds }.run(link)?;
        println!(
            "{link:<5}{:?} passes, {:?} messages, {:?} futures dropped while waiting, no hang",
            counts.passes, counts.received, counts.dropped
        );
    }
    Ok(())
}

/// One endpoint's half of the game.
struct Team {
    endpoint: Endpoint,
    connections: Vec<Connection>,
    /// What the other team has lent.
    lease: Lease<Frozen>,
    until: Instant,
    counts: Arc<Counts>,
    workers: Arc<Runtime>,
}

struct Player<'a> {
    team: &'a Team,
    random: Rng,
    own_runtime: Runtime,
}

pub(crate) fn trial(link: Transport, seconds: u64) -> Result<Counts> {
    let counts = Arc::new(Counts::default());
    let mut workers = runtime::Builder::new_multi_thread();
    let workers = Arc::new(workers.worker_threads(2).enable_all().build()?);
    for spin in SPINS {
        let settings = builder(link).liveness_timeout(Duration::MAX);
        let pair = Pair::new(settings.window_messages(2).spin(spin))?;
        let ends: Result<(Vec<_>, Vec<_>)> = (0..CONNECTIONS).map(|_| pair.connect()).collect();
        let (near, far) = ends?;
        near[0]
            .send(rivelet::Message::default().with_tag(BATON))
            .wait()?;
        counts.sent.fetch_add(1, SeqCst);

        let until = Instant::now() + Duration::from_secs(seconds) / SPINS.len() as u32;
        let mut players = Vec::new();
        for (endpoint, connections, other) in [
            (&pair.client, near, &pair.server),
            (&pair.server, far, &pair.client),
        ] {
            let team = Arc::new(Team {
                endpoint: endpoint.clone(),
                connections,
                lease: other.lend(Frozen::from(noise::bytes(0, LENT).to_vec()))?,
                until,
                counts: counts.clone(),
                workers: workers.clone(),
            });
            for place in 0..CONNECTIONS * THREADS_PER_END {
                let team = team.clone();
                players.push(thread::spawn(move || play(&team, place % CONNECTIONS)));
            }
        }

        let (mut passes, mut moved) = (0, Instant::now());
        while !players.iter().all(thread::JoinHandle::is_finished) {
            thread::sleep(Duration::from_millis(50));
            let now = counts.passes.load(SeqCst);
            if std::mem::replace(&mut passes, now) != now {
                moved = Instant::now();
            }
            ensure!(
                moved.elapsed() < PATIENCE,
                "it hung after {passes} passes, with a spin of {spin:?}"
            );
        }
        (players.into_iter()).for_each(|player| player.join().expect("a panic aborts"));
    }
    let (sent, received) = (counts.sent.load(SeqCst), counts.received.load(SeqCst));
    ensure!(sent == received, "{sent} were sent and {received} received");
    Ok(Arc::into_inner(counts).expect("every player has ended"))
}

fn play(team: &Team, place: usize) {
    let mut player = Player {
        team,
        random: Rng::new(),
        own_runtime: (runtime::Builder::new_current_thread().enable_all().build())
            .expect("a runtime can be made"),
    };
    let own = &team.connections[place];
    while let Some(message) =
        (player.finish(|| own.recv(), |it| it.wait())).expect("the connection lives")
    {
        team.counts.received.fetch_add(1, SeqCst);
        if message.tag() != BATON {
            continue;
        } else if Instant::now() > team.until {
            let report = team.endpoint.shutdown(Duration::MAX).wait();
            assert_eq!(report.closed, CONNECTIONS);
        } else {
            player.pass_baton();
        }
    }
}

impl Player<'_> {
    /// Starts a call, perhaps drops it and starts again, and waits for it in some way.
    fn finish<F>(&mut self, start: impl Fn() -> F, block: fn(F) -> F::Output) -> F::Output
    where
        F: Future<Output: Send> + Unpin + Send + 'static,
    {
        // One that is kept and never polled again must block nobody. Each holds its queue up for 100 ms,
        // so they are rare.
        let mut _forsaken = None;
        while self.random.u8(..3) == 0 {
            let mut future = start();
            let polls = 1 << self.random.u8(..7);
            let cx = &mut Context::from_waker(Waker::noop());
            let _in_reactor = self.random.bool().then(|| self.own_runtime.enter());
            for _ in 0..polls {
                if let Poll::Ready(output) = Pin::new(&mut future).poll(cx) {
                    return output;
                }
            }
            self.team.counts.dropped.fetch_add(1, SeqCst);
            if self.random.u16(..500) == 0 {
                _forsaken = Some(future);
            }
        }
        match self.random.u8(..5) {
            0 => block(start()),
            1 => futures_executor::block_on(start()),
            2 => self.own_runtime.block_on(start()),
            3 => futures_executor::block_on(self.team.workers.spawn(start()))
                .expect("a panic aborts"),
            _ => {
                let limit = Duration::from_micros(self.random.u64(..2000));
                let timed = async { tokio::time::timeout(limit, start()).await };
                self.own_runtime.block_on(timed).unwrap_or_else(|_| {
                    self.team.counts.dropped.fetch_add(1, SeqCst);
                    block(start())
                })
            }
        }
    }

    fn pass_baton(&mut self) {
        let team = self.team;
        let next = &team.connections[self.random.usize(..CONNECTIONS)];
        let mut fillers = 0;
        match self.random.u8(..16) {
            // Around the time at which the background thread takes over.
            0 => thread::sleep(Duration::from_micros(self.random.u64(..2500))),
            1 => _ = (self.finish(|| next.ping(), |it| it.wait())).expect("the connection lives"),
            2 => {
                let pulled = self.finish(|| team.endpoint.pull(team.lease.token()), |it| it.wait());
                assert!(*pulled.expect("the lease lives") == *noise::bytes(0, LENT));
            }
            // More than the window, so that the sender waits for credit.
            3 | 4 => fillers = 4,
            _ => {}
        }
        team.counts.passes.fetch_add(1, SeqCst);
        for tag in std::iter::repeat_n(0, fillers).chain([BATON]) {
            let size = [8, 8, 8, LENT][self.random.usize(..4)];
            let message = || rivelet::Message::from(noise::bytes(1, size)).with_tag(tag);
            team.counts.sent.fetch_add(1, SeqCst);
            (self.finish(|| next.send(message()), |it| it.wait())).expect("the connection lives");
        }
    }
}
