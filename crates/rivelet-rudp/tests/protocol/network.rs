//! A path that loses, repeats, reorders, delays and queues, shared by any number of flows.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rivelet_rudp::{Acceptor, Admission, Body, Config, Connection, Header, Identity};

pub(crate) const CLIENT: usize = 0;
pub(crate) const SERVER: usize = 1;
/// The IPv4 and UDP headers, which also take up a bottleneck.
const WIRE_OVERHEAD: usize = 28;

#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) loss: f64,
    /// The chance that a loss is followed by another.
    pub(crate) burst: f64,
    pub(crate) repeats: f64,
    /// One way.
    pub(crate) delay: Duration,
    pub(crate) jitter: Duration,
    pub(crate) mtu: usize,
    /// Whether the sender's host refuses a larger datagram. If not, it vanishes on the way.
    pub(crate) mtu_is_local: bool,
    /// Bits a second, and how much may wait for them, in each direction.
    pub(crate) bottleneck: Option<(f64, Duration)>,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            loss: 0.0,
            burst: 0.0,
            repeats: 0.0,
            delay: Duration::from_millis(1),
            jitter: Duration::ZERO,
            mtu: 1472,
            mtu_is_local: false,
            bottleneck: None,
        }
    }
}

pub(crate) struct Network {
    pub(crate) now: Instant,
    pub(crate) path: Path,
    pub(crate) random: Rng,
    config: Config,
    acceptor: Acceptor,
    /// Each flow's client, and its server once that exists.
    flows: Vec<[Option<Connection>; 2]>,
    travelling: BTreeMap<(Instant, u64), (usize, usize, Vec<u8>)>,
    count: u64,
    losing: [bool; 2],
    busy_until: [Instant; 2],
    pub(crate) lost_data_bytes: u64,
    /// Every datagram that was sent, with its sender, while this is `Some`.
    pub(crate) log: Option<Vec<(usize, Vec<u8>)>>,
}

pub(crate) fn address(flow: usize) -> SocketAddr {
    ([192, 0, 2, 1], 1000 + flow as u16).into()
}

impl Network {
    pub(crate) fn new(seed: u64, config: Config, path: Path) -> Self {
        let now = Instant::now();
        let mut network = Self {
            now,
            path,
            random: Rng::with_seed(seed),
            config,
            acceptor: Acceptor::new(now, [9; 16]),
            flows: Vec::new(),
            travelling: BTreeMap::new(),
            count: 0,
            losing: [false; 2],
            busy_until: [now; 2],
            lost_data_bytes: 0,
            log: None,
        };
        network.add_flow();
        network
    }

    /// One established flow on a clean path.
    pub(crate) fn connected(config: Config) -> Self {
        let mut network = Self::new(0, config, Path::default());
        network.run_for(Duration::from_millis(20));
        assert!(network.end(SERVER).is_established());
        network
    }

    /// Most start just below the point at which 16 or 32 bits wrap.
    pub(crate) fn identity(&mut self) -> Identity {
        let mut bytes = self.random.u128(..).to_be_bytes();
        let wrap = [1 << 16, 0, 1 << 31, self.random.u32(..)][self.random.usize(..4)];
        bytes[4..8].copy_from_slice(&wrap.wrapping_sub(self.random.u32(..60)).to_be_bytes());
        Identity::from_random(bytes)
    }

    pub(crate) fn add_flow(&mut self) {
        let identity = self.identity();
        self.flows.push([
            Some(Connection::connect(self.now, self.config, identity)),
            None,
        ]);
    }

    pub(crate) fn side(&mut self, flow: usize, side: usize) -> Option<&mut Connection> {
        self.flows[flow][side].as_mut()
    }

    /// An end of the first flow.
    pub(crate) fn end(&mut self, side: usize) -> &mut Connection {
        self.side(0, side).unwrap()
    }

    fn launch(&mut self, flow: usize, from: usize, datagram: &[u8]) {
        self.log
            .iter_mut()
            .for_each(|log| log.push((from, datagram.to_vec())));
        let Path {
            loss,
            burst,
            repeats,
            delay,
            jitter,
            mtu,
            mtu_is_local,
            bottleneck,
        } = self.path;
        if mtu_is_local
            && datagram.len() > mtu
            && let Some(end) = &mut self.flows[flow][from]
        {
            return end.handle_too_large(self.now, datagram.len());
        }
        self.losing[from] = self.random.f64()
            < if self.losing[from] {
                burst.max(loss)
            } else {
                loss
            };
        let mut departure = self.now;
        let mut lost = self.losing[from] || datagram.len() > mtu;
        if let Some((rate, queue)) = bottleneck.filter(|_| !lost) {
            departure = self.busy_until[from].max(self.now)
                + Duration::from_secs_f64((datagram.len() + WIRE_OVERHEAD) as f64 * 8.0 / rate);
            lost = departure - self.now > queue;
            self.busy_until[from] = if lost {
                self.busy_until[from]
            } else {
                departure
            };
        }
        if lost {
            let is_data = matches!(Header::decode(datagram).unwrap().0.body, Body::Data { .. });
            self.lost_data_bytes += if is_data { datagram.len() as u64 } else { 0 };
            return;
        }
        for _ in 0..=u8::from(self.random.f64() < repeats) {
            self.count += 1;
            assert!(self.travelling.len() < 100_000, "it never stops sending");
            let arrival = departure + delay + jitter.mul_f64(self.random.f64());
            self.travelling
                .insert((arrival, self.count), (flow, 1 - from, datagram.to_vec()));
        }
    }

    /// Sends what is due, then moves to the next event, or to `until` if that is sooner.
    pub(crate) fn step(&mut self, until: Instant) {
        let mut buffer = [0; Config::MAX_DATAGRAM];
        for (flow, side) in (0..self.flows.len()).flat_map(|flow| [(flow, CLIENT), (flow, SERVER)])
        {
            // A caller is promised that nothing is due before the time that the connection names.
            let now = self.now;
            while let Some(end) = self.side(flow, side)
                && end.poll_timeout().is_some_and(|at| at <= now)
            {
                end.handle_timeout(now);
                match end.poll_transmit(now, &mut buffer) {
                    Some(len) => self.launch(flow, side, &buffer[..len]),
                    None => assert!(
                        end.poll_timeout().is_none_or(|at| at > now),
                        "a timer fired for nothing"
                    ),
                }
            }
        }
        let timers = self
            .flows
            .iter()
            .flatten()
            .flatten()
            .filter_map(Connection::poll_timeout);
        self.now = timers
            .chain(self.travelling.keys().next().map(|key| key.0))
            .fold(until, Instant::min)
            .max(self.now);
        while let Some(entry) = self.travelling.first_entry()
            && entry.key().0 <= self.now
        {
            let (flow, side, datagram) = entry.remove();
            self.arrive(flow, side, &datagram);
        }
    }

    fn arrive(&mut self, flow: usize, side: usize, datagram: &[u8]) {
        let now = self.now;
        if let Some(end) = self.side(flow, side) {
            end.handle_datagram(now, datagram);
            return;
        }
        match self.acceptor.handle_request(now, address(flow), datagram) {
            Admission::Answer(answer) => self.launch(flow, SERVER, &answer),
            Admission::Proven(request) => {
                let identity = self.identity();
                self.flows[flow][SERVER] =
                    Some(Connection::accept(now, self.config, identity, &request));
            }
            _ => {}
        }
    }

    /// Steps until `application` returns true, and returns whether it did in time.
    pub(crate) fn run(
        &mut self,
        limit: Duration,
        mut application: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let until = self.now + limit;
        while self.now < until {
            if application(self) {
                return true;
            }
            self.step(until);
        }
        false
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        self.run(time, |_| false);
    }
}
