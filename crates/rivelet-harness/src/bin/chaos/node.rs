//! One process: a single endpoint that listens, and keeps a connection to each of its neighbours.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use rivelet::{Address, DialPoint, Endpoint, ErrorKind, Incarnation, Listener, Transport};
use rivelet_blob::DialProtocol;
use rivelet_harness::network::Host;
use rivelet_harness::sandbox;

use crate::event::{Call, Event, Order, Process, now};
use crate::plan::{Edge, listeners};
use crate::rails::Pair;
use crate::{Args, traffic};

/// Below the ports that the kernel hands out, so that nothing takes one during a restart.
const FIRST_PORT: u16 = 7400;
/// Where every node listens when there is no namespace.
const SHARED_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 1, 255, 255);
const SURGE: Duration = Duration::from_millis(30);
const REDIAL: Duration = Duration::from_millis(40);
const PULSE: Duration = Duration::from_millis(50);

/// Each pair talks through an address of its own, by which the firewall can tell it from the rest.
pub(crate) fn edge_address((dialler, listener): Edge) -> Ipv4Addr {
    Ipv4Addr::new(127, 1, dialler, listener)
}

pub(crate) struct Node {
    pub(crate) args: Args,
    pub(crate) process: Process,
    pub(crate) endpoint: Endpoint,
    neighbours: Mutex<HashMap<u8, (Process, Incarnation)>>,
    /// In microseconds of the shared clock.
    surge_until: AtomicU64,
    draining: OnceLock<()>,
    leaving: AtomicBool,
}

pub(crate) fn report(event: Event) {
    let line = serde_json::to_string(&(now(), event)).expect("an event is plain data") + "\n";
    (io::stdout().write_all(line.as_bytes())).expect("the supervisor is listening");
}

pub(crate) fn run(args: Args, process: Process) -> Result<()> {
    sandbox::die_with_parent()?;
    sandbox::abort_on_panic();
    let builder = Endpoint::builder()
        .secret("known to every node of the run")
        .liveness_timeout(args.liveness)
        .connect_timeout(2 * args.liveness);
    // The dialler's order decides, so every endpoint comes to carry each kind of link.
    let (builder, host) = match &args.device {
        Some(name) => (
            builder.transports([Transport::Verbs]).device(name),
            SHARED_ADDRESS,
        ),
        None if args.rails => (
            builder.transports([Pair::of(process.node).link()]),
            Ipv4Addr::UNSPECIFIED,
        ),
        None => {
            let first = [
                Transport::Ucx,
                Transport::Tcp,
                Transport::Shm,
                Transport::Tcp,
            ];
            let first = first[usize::from(process.node) % first.len()];
            let rest = [
                Transport::Tcp,
                Transport::Rudp,
                Transport::Shm,
                Transport::Ucx,
            ];
            // Where the socket that is dialled comes first, it is the link.
            (
                builder.transports([first].into_iter().chain(rest)),
                Ipv4Addr::UNSPECIFIED,
            )
        }
    };
    let node = Node {
        endpoint: builder.build()?,
        args,
        process,
        neighbours: Mutex::default(),
        surge_until: 0.into(),
        draining: OnceLock::new(),
        leaving: false.into(),
    };
    let port = FIRST_PORT + u16::from(process.node);
    let listener = node.endpoint.listen(SocketAddr::from((host, port)))?;
    report(Event::Listening {
        incarnation: node.endpoint.id(),
    });

    thread::scope(|scope| {
        let node = &node;
        scope.spawn(|| node.watch_the_clock());
        scope.spawn(|| node.accept(&listener, scope));
        scope.spawn(move || {
            thread::scope(|scope| {
                for neighbour in listeners(process.node, &node.args) {
                    scope.spawn(move || node.keep_dialling(neighbour, scope));
                }
            });
            report(Event::Drained);
        });
        node.obey();
        node.endpoint.shutdown(node.args.patience()).wait();
    });
    let stats = node.endpoint.stats();
    ensure!(stats.connections == 0, "connections are left: {stats:?}");
    Ok(())
}

impl Node {
    pub(crate) fn seed_for(&self, purpose: impl Hash) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.args.seed, purpose))
    }

    pub(crate) fn is_surging(&self) -> bool {
        (now().as_micros() as u64) < self.surge_until.load(SeqCst)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.get().is_some()
    }

    /// Waits for a call that no fault may hold up for long.
    pub(crate) fn patiently<T>(&self, what: &str, wait: impl FnOnce(Duration) -> Option<T>) -> T {
        let (start, patience) = (Instant::now(), self.args.patience());
        // A wait that only its deadline woke has hung too, even if it then finds its result.
        let output = wait(patience).filter(|_| start.elapsed() < patience);
        output.unwrap_or_else(|| {
            let thread = thread::current();
            let text = format!("{what} on {} hung", thread.name().unwrap_or("a thread"));
            report(Event::Wrong(text.clone()));
            panic!("in {}, {text}", self.process);
        })
    }

    /// Returns when the supervisor closes standard input.
    fn obey(&self) {
        for line in io::stdin().lines().map_while(Result::ok) {
            match serde_json::from_str(&line).expect("the supervisor sends orders") {
                Order::Meet {
                    process,
                    incarnation,
                } => {
                    let mut neighbours = self.neighbours.lock().expect("a panic aborts");
                    neighbours.insert(process.node, (process, incarnation));
                }
                Order::Surge => {
                    let until = (now() + SURGE).as_micros() as u64;
                    self.surge_until.store(until, SeqCst);
                    traffic::rouse_senders();
                }
                Order::Mark => traffic::send_marks(),
                Order::Redial => traffic::hang_up_all(),
                Order::Drain => _ = self.draining.set(()),
            }
        }
        self.leaving.store(true, SeqCst);
    }

    fn watch_the_clock(&self) {
        let mut since = now();
        while !self.leaving.load(SeqCst) {
            thread::sleep(PULSE);
            let woke = now();
            if woke - since > 4 * PULSE {
                report(Event::Starved { since });
            }
            since = woke;
        }
    }

    fn accept<'scope>(&'scope self, listener: &Listener, scope: &'scope Scope<'scope, '_>) {
        while let Some(connection) = listener.accept().wait().expect("accept never fails") {
            let call = serde_json::from_slice(connection.peer_hello()).expect("a hello is a call");
            scope.spawn(move || traffic::converse(self, call, &connection, scope));
        }
    }

    fn address(&self, call: Call, incarnation: Incarnation, random: &mut Rng) -> Address {
        let (host, protocol) = match self.args.device {
            Some(_) => (SHARED_ADDRESS, DialProtocol::Tcp),
            None if self.args.rails => {
                let pair = Pair::of(call.dialler.node);
                let protocol = match pair.link() {
                    Transport::Rudp => DialProtocol::Rudp,
                    _ => DialProtocol::Tcp,
                };
                (Host::Listener.address(random.u8(..pair.rails())), protocol)
            }
            None => (
                edge_address((call.dialler.node, call.listener.node)),
                [DialProtocol::Tcp, DialProtocol::Rudp][random.usize(..2)],
            ),
        };
        let point = SocketAddr::from((host, FIRST_PORT + u16::from(call.listener.node)));
        let points = vec![DialPoint::from(point).with_protocol(protocol)];
        Address::new(incarnation, points).expect("it has one dial point")
    }

    fn keep_dialling<'scope>(&'scope self, neighbour: u8, scope: &'scope Scope<'scope, '_>) {
        let mut random = Rng::with_seed(self.seed_for((self.process, neighbour)));
        let mut known = None;
        for number in 0.. {
            let met = (self.neighbours.lock().expect("a panic aborts"))
                .get(&neighbour)
                .copied();
            let Some((listener, incarnation)) = met else {
                thread::sleep(REDIAL / 4);
                continue;
            };
            let call = Call {
                dialler: self.process,
                listener,
                number,
            };
            // The first dial after a restart is to the old address.
            let wanted = known.replace(incarnation).unwrap_or(incarnation);
            let (since, is_last) = (now(), self.is_draining());
            let mut dial = (self.endpoint)
                .connect(self.address(call, wanted, &mut random))
                .hello(serde_json::to_vec(&call).expect("a call is plain data"));
            match self.patiently("connect", |limit| dial.wait_timeout(limit)) {
                Ok(_) if wanted != incarnation => {
                    report(Event::Wrong(format!("{call} reached a dead incarnation")))
                }
                Ok(connection) => {
                    if traffic::converse(self, call, &connection, scope) && is_last {
                        return;
                    }
                }
                Err(error) if error.kind() == ErrorKind::Restarted && wanted != incarnation => {
                    report(Event::ToldOfRestart)
                }
                Err(error) => {
                    let error = format!("{error:?}");
                    report(Event::Mishap { call, since, error });
                    thread::sleep(REDIAL);
                }
            }
        }
    }
}
